/* How weights and rows reach the warps of a product that multiply them.
 *
 * Two warps copy the weights and two the rows into rings of stages in shared memory, one tile of
 * columns at a time. After an item's last tile, the ring of rows has one more stage, through which
 * the results leave. The loaders run ahead into the next item while this one is finished. */
#pragma once

#include "backend/cuda/products/bulk_copies.cuh"
#include "backend/cuda/products/product_layout.cuh"

constexpr int BLOCK_WARPS = (1 + MOST_GROUPS) * GROUP_WARPS;
/* These run ahead of a ring that is too short to hide the memory's latency. */
constexpr int PREFETCH_TILES = 3;

struct Launch {
    Product product;
    ProductLayout layout;
};

/* Rows of one plane by a strip for each multiplying warp. All lanes of a warp have the same. */
struct Item {
    /* Past the last item, there are no rows. */
    int part = 0, column, plane = 0, first_row = 0, n_rows = 0;

    DEVICE Item(const Launch &l, int index) {
        const Product &p = l.product;
        while (part + 1 < p.n_parts && index >= p.parts[part].n_items)
            index -= p.parts[part++].n_items;
        const ProductPart &own = p.parts[part];
        const int block = index / own.n_columns;
        column = index - block * own.n_columns;
        if (index >= own.n_items)
            return;
        if (own.groups.blocks) {
            if (!own.groups.is_settled)
                await_earlier_kernels();
            const ExpertRows *rows = own.groups.blocks + block;
            plane = __ldcg(&rows->expert);
            first_row = __ldcg(&rows->first), n_rows = __ldcg(&rows->count);
        } else {
            plane = block % own.n_planes, first_row = block / own.n_planes * l.layout.rows;
            n_rows = min(l.layout.rows, own.n_rows - first_row);
        }
    }
};

/* A warpgroup's share of an item's weights. In a gated part, its first two warps have the gate and
 * the others the up matrix. */
struct GroupStrips {
    ItemHeader header;
    const uint8_t *tiles[GROUP_WARPS];
    int bytes[GROUP_WARPS], n_tiles;

    DEVICE GroupStrips(const Launch &l, const Item &item, int group) {
        const ProductPart &part = l.product.parts[item.part];
        const int n_strips = part.gated ? GROUP_WARPS / 2 : GROUP_WARPS;
        const int first = (item.column * l.layout.n_groups + group) * n_strips;
        /* The shuffles tell the compiler that all lanes agree, which makes copies quick to start.
         */
        header = {item.part, __shfl_sync(ALL_LANES, item.plane, 0), first,
                  __shfl_sync(ALL_LANES, item.n_rows, 0)};
        n_tiles = part.weights->n_tiles;
#pragma unroll
        for (int warp = 0; warp < GROUP_WARPS; warp++) {
            const Weights &w = part.weights[warp / 2];
            tiles[warp] =
                w.strip(header.plane, min(first + (warp & (n_strips - 1)), w.n_strips - 1));
            bytes[warp] = w.bytes_per_tile;
        }
    }

    DEVICE void prefetch(int first, int count, CopyMode copies) const {
        prefetch_ranges(tiles, bytes, first, count, copies);
    }
};

/* A place in a ring. */
struct Cursor {
    int stage = 0, parity = 0;

    DEVICE void advance(int n_stages) {
        if (++stage == n_stages)
            stage = 0, parity ^= 1;
    }
};

/* The block's shared memory. */
struct Shared {
    const ProductLayout &layout;
    uint8_t *base = held_shared_memory();

    DEVICE ProductBarriers &barriers() const {
        return *(ProductBarriers *)(base + layout.barriers_at);
    }
    DEVICE uint8_t *weight_slot(int stage, int group, int warp) const {
        const int slot = (stage * layout.n_groups + group) * GROUP_WARPS + warp;
        return base + layout.weights_at + slot * layout.slot_bytes;
    }
};

/* A tile of each of an item's rows. Eight rows lie together, in four slabs of 64 columns, and the
 * 16-byte pieces of a slab's row r are permuted by r % 8, so that a column covers all the banks. */
struct RowStage {
    static constexpr int EIGHT_ROWS = 8 * TILE_ROW_BYTES, SLAB = 1024;
    uint8_t *values;
    float *scales; /* They undo the scaling of each row's tile, and lie at scale_place(row). */

    DEVICE RowStage(const Shared &shared, int index)
        : values(shared.base + index * shared.layout.rows * TILE_ROW_BYTES),
          scales((float *)(shared.base + shared.layout.scales_at) +
                 index * 2 * shared.layout.rows) {}

    /* In a stage for results, these take the place of the scales. */
    DEVICE RowTarget *targets() const {
        return (RowTarget *)scales;
    }
    /* The four rows of every 16 whose sums one lane holds are neighbours. */
    DEVICE static int scale_place(int row) {
        return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
    }
    /* The row must be one of the first eight. */
    DEVICE uint8_t *piece(int row, int slab, int at) const {
        return values + slab * SLAB + row * 128 + (at ^ row) * 16;
    }
    /* The operand of a wgmma(), for one step of 16 columns. */
    DEVICE uint64_t descriptor(int step) const {
        constexpr uint64_t SWIZZLE_128 = 1ULL << 62, STRIDE = (uint64_t)EIGHT_ROWS / 16 << 32;
        const uint32_t start = (shared_address(values) & 0x3FFFF) / 16 + (1 << 16);
        return SWIZZLE_128 | STRIDE | (start + (step / 4 * SLAB + step % 4 * 32) / 16);
    }
};

static_assert(MOST_WEIGHT_STAGES + MOST_ROW_STAGES / MOST_GROUPS < BLOCK_WARPS);

/* A warp prepares barriers one after another, so each warp has only a few. */
DEVICE void prepare_barriers(ProductBarriers &barriers, const ProductLayout &layout) {
    const int warp = warp_index(), lane = lane_index();
    if (lane < MOST_GROUPS) {
        const int row_stage = (warp - MOST_WEIGHT_STAGES) * MOST_GROUPS + lane;
        if (row_stage < 0) {
            barriers.weights[lane].filled[warp].prepare(1);
            barriers.weights[lane].emptied[warp].prepare(GROUP_WARPS);
        } else if (row_stage < MOST_ROW_STAGES) {
            barriers.rows.filled[row_stage].prepare(2);
            barriers.rows.emptied[row_stage].prepare(layout.n_groups * GROUP_WARPS);
        } else if (warp == BLOCK_WARPS - 1) {
            barriers.turns[lane].prepare(GROUP_WARPS);
        }
    }
    __syncthreads();
}

/* ---- Loading ----
 *
 * A lone warp takes several cycles for each instruction, so these loops work out all that they can
 * once for an item, and never wait for a load of their own. */

/* One warp calls this for each group. */
DEVICE void load_weights(const Launch &l, const Shared &shared, int group) {
    const ProductLayout &layout = l.layout;
    auto &ring = shared.barriers().weights[group];
    const bool prefetches = layout.weight_stages <= PREFETCH_TILES;
    Cursor cursor;
    Item next(l, blockIdx.x);
#pragma unroll 1
    for (int index = blockIdx.x + gridDim.x;; index += gridDim.x) {
        GroupStrips strips(l, next, group);
        ring.emptied[cursor.stage].await(cursor.parity ^ 1);
        if (lane_index() == 0)
            shared.barriers().headers[group][cursor.stage] = strips.header;
        if (strips.header.n_rows == 0)
            return ring.filled[cursor.stage].warp_arrive();
#pragma unroll 1
        for (int n_left = strips.n_tiles; n_left > 0; n_left--) {
            if (n_left < strips.n_tiles)
                ring.emptied[cursor.stage].await(cursor.parity ^ 1);
            copy_ranges(ring.filled[cursor.stage], shared.weight_slot(cursor.stage, group, 0),
                        layout.slot_bytes, strips.tiles, strips.bytes, layout.copies);
            cursor.advance(layout.weight_stages);
            if (n_left == min(strips.n_tiles, 3))
                next = Item(l, index);
            if (prefetches && n_left > PREFETCH_TILES)
                strips.prefetch(PREFETCH_TILES, 1, layout.copies);
#pragma unroll
            for (int warp = 0; warp < GROUP_WARPS; warp++)
                strips.tiles[warp] += strips.bytes[warp];
        }
        if (prefetches && __shfl_sync(ALL_LANES, next.n_rows, 0)) {
            const GroupStrips coming(l, next, group);
            coming.prefetch(0, min(coming.n_tiles, PREFETCH_TILES), layout.copies);
        }
    }
}

DEVICE void copy_or_one(float *to, const float *from, int index) {
    if (from)
        copy_async(to, from + index);
    else
        *to = 1;
}

/* The warps that multiply need not call this, since they write nothing until rows have come. */
DEVICE void await_inputs(const ProductLayout &layout) {
    layout.lets_next_start ? follow_previous_kernel() : await_earlier_kernels();
}

/* Two warps call this. Eight lanes copy one of every eight rows, and each lane sees to the scale of
 * one row in every 64. The last row's scale is repeated up to a multiple of ROW_STEP. */
template <int MOST_ROWS>
DEVICE void load_rows(const Launch &l, const Shared &shared, int warp) {
    constexpr int EIGHTS = MOST_ROWS / 8, OWN_ROWS = CEIL_DIV(MOST_ROWS, 64);
    auto &ring = shared.barriers().rows;
    const int lane = lane_index(), first_own = lane / 4 * 8 + warp * 4 + lane % 4;
    Cursor cursor;
    const auto hand_over = [&] {
        ring.filled[cursor.stage].attach_copies();
        ring.filled[cursor.stage].warp_arrive();
        cursor.advance(l.layout.row_stages);
    };
#pragma unroll 1
    for (int index = blockIdx.x;; index += gridDim.x) {
        const Item item(l, index);
        if (item.n_rows == 0)
            return await_inputs(l.layout);
        const ProductPart &part = l.product.parts[item.part];
        const int width = part.weights->n_in, n_tiles = part.weights->n_tiles;
        int outputs[OWN_ROWS], inputs[OWN_ROWS];
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++) {
            const int row = item.first_row + min(first_own + i * 64, item.n_rows - 1);
            outputs[i] = part.groups.blocks ? __ldcg(part.groups.order + row) : row;
        }
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            inputs[i] = part.groups.blocks        ? outputs[i] / part.groups.pairs_per_row
                        : part.inputs_per_row > 1 ? outputs[i] * part.inputs_per_row + item.plane
                                                  : outputs[i];
        uint32_t sources[EIGHTS]; /* They count pieces of 16 bytes. */
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++)
            sources[eight] =
                __shfl_sync(ALL_LANES, inputs[eight / 8] * (uint32_t)(part.in.stride / 8),
                            eight % 8 * 4 + lane / 8);
        const uint4 *values = (const uint4 *)part.in.values + lane % 8;
        const float *scales = part.in.scales;
        if (index == (int)blockIdx.x)
            await_inputs(l.layout);
#pragma unroll 1
        for (int tile = 0; tile < n_tiles; tile++, values += TILE_COLUMNS / 8) {
            const RowStage stage(shared, cursor.stage);
            const int n_left = width - tile * TILE_COLUMNS - lane % 8 * 8;
            uint8_t *to = stage.piece(warp * 4 + lane / 8, 0, lane % 8);
            ring.emptied[cursor.stage].await(cursor.parity ^ 1);
#pragma unroll
            for (int eight = 0; eight < EIGHTS; eight++) {
                if ((eight < 4 || eight % 2 == 0) && eight * 8 + warp * 4 >= item.n_rows)
                    break;
#pragma unroll
                for (int slab = 0; slab < 4; slab++)
                    copy_async(to + eight * RowStage::EIGHT_ROWS + slab * RowStage::SLAB,
                               values + sources[eight] + slab * 8, slab * 64 < n_left);
            }
#pragma unroll
            for (int i = 0; i < OWN_ROWS; i++)
                if (const int row = first_own + i * 64; row < ROUND_UP(item.n_rows, ROW_STEP))
                    copy_or_one(stage.scales + RowStage::scale_place(row), scales,
                                inputs[i] * n_tiles + tile);
            hand_over();
        }
        RowTarget *targets = RowStage(shared, cursor.stage).targets();
        ring.emptied[cursor.stage].await(cursor.parity ^ 1);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            if (const int row = first_own + i * 64; row < item.n_rows) {
                targets[row].output = outputs[i];
                copy_or_one(&targets[row].factor, part.in.factors, inputs[i]);
            }
        hand_over();
    }
}

/* ---- Receiving ---- */

/* A multiplying warp's end of the rings. */
class Consumer {
    const Shared &shared;
    int warp;
    Cursor weights, rows;
    int turn;

  public:
    const int group;

    DEVICE Consumer(const Shared &memory, int own_group, int own_warp)
        : shared(memory), warp(own_warp), turn(own_group ^ 1), group(own_group) {}

    /* This also waits for the item's first weights. */
    DEVICE ItemHeader await_item() const {
        await_weights();
        ItemHeader item = shared.barriers().headers[group][weights.stage];
        /* The compiler can then tell that all lanes take the same branches. */
        item.n_rows = __shfl_sync(ALL_LANES, item.n_rows, 0);
        item.part = __shfl_sync(ALL_LANES, item.part, 0);
        return item;
    }

    DEVICE void await_weights() const {
        shared.barriers().weights[group].filled[weights.stage].await(weights.parity);
    }
    DEVICE const uint8_t *tile() const {
        return shared.weight_slot(weights.stage, group, warp);
    }
    DEVICE void release_weights() {
        end_reads_before_copies();
        shared.barriers().weights[group].emptied[weights.stage].warp_arrive();
        weights.advance(shared.layout.weight_stages);
    }

    DEVICE RowStage await_rows() const {
        shared.barriers().rows.filled[rows.stage].await(rows.parity);
        return RowStage(shared, rows.stage);
    }
    DEVICE void release_rows() {
        shared.barriers().rows.emptied[rows.stage].warp_arrive();
        rows.advance(shared.layout.row_stages);
    }

    /* Two warpgroups take turns at the tensor cores, so that one decodes while the other waits. */
    DEVICE void await_turn() {
        if (shared.layout.n_groups > 1)
            shared.barriers().turns[group].await(turn);
        turn ^= 1;
    }
    DEVICE void pass_turn() const {
        shared.barriers().turns[group ^ 1].warp_arrive();
    }
};
