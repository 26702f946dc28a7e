/* Each block stays on its multiprocessor, and works through every gridDim.x-th item.
 *
 * Its first warpgroup only loads: two warps bring the weights and two the rows, a tile of columns
 * at a time, into rings in shared memory. They run ahead into the next item while this one is
 * finished. In the other warpgroups, each warp decodes a whole tile of its strip into registers,
 * multiplies it by the rows, and adds the scaled result to its sums. With wgmma and many rows the
 * two groups take turns, so that one decodes while the other has the tensor cores. */
#include "backend/cuda/products/product.cuh"

#include "backend/cuda/clamp.cuh"
#include "backend/cuda/products/product_layout.cuh"

namespace {

constexpr int LOADER_REGISTERS = 56, MULTIPLIER_REGISTERS = 224;
constexpr int HALF_GROUP = GROUP_WARPS * STRIP_ROWS / 2; /* outputs */
constexpr int PREFETCH_TILES = 3; /* ahead of a ring too short to hide the memory's latency */

struct Launch {
    Product product;
    ProductLayout layout;
};

/* Rows of one plane by a strip for each multiplying warp. All lanes of a warp have the same. */
struct Item {
    int part = 0, column, plane = 0, first_row = 0, n_rows = 0; /* no rows: past the last item */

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
        header = {item.part, item.plane, first, item.n_rows};
        n_tiles = part.weights->n_tiles;
#pragma unroll
        for (int warp = 0; warp < GROUP_WARPS; warp++) {
            const Weights &w = part.weights[warp / 2];
            tiles[warp] = w.strip(item.plane, min(first + (warp & (n_strips - 1)), w.n_strips - 1));
            bytes[warp] = w.bytes_per_tile;
        }
    }

    DEVICE void prefetch(int first, int count, CopyMode copies) const {
#pragma unroll
        for (int warp = 0; warp < GROUP_WARPS; warp++)
            warp_prefetch(tiles[warp] + first * bytes[warp], count * bytes[warp], copies);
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
    DEVICE ResultRows &results(int group) const {
        return ((ResultRows *)(base + layout.results_at))[group];
    }
};

/* A tile of each of an item's rows. Eight rows lie together, in four slabs of 64 columns, and the
 * 16-byte pieces of a slab's row r are permuted by r % 8, so that a column covers all the banks. */
struct RowStage {
    static constexpr int EIGHT_ROWS = 8 * TILE_ROW_BYTES, SLAB = 1024;
    uint8_t *values;
    float *scales;      /* what undoes the scaling of each row's tile */
    RowTarget *targets; /* only in the stage of an item's last tile */

    DEVICE RowStage(const Shared &shared, int index)
        : values(shared.base + index * shared.layout.rows * TILE_ROW_BYTES),
          scales((float *)(shared.base + shared.layout.scales_at) + index * shared.layout.rows),
          targets((RowTarget *)(shared.base + shared.layout.targets_at) +
                  index * shared.layout.rows) {}

    /* Of one of the first eight rows. */
    DEVICE uint8_t *piece(int row, int slab, int at) const {
        return values + slab * SLAB + row * 128 + (at ^ row) * 16;
    }
    DEVICE uint32_t start() const {
        return __shfl_sync(ALL_LANES, (shared_address(values) & 0x3FFFF) / 16, 0);
    }
};

/* ---- Loading ----
 *
 * A lone warp takes several cycles for each instruction, so these loops work out all that they can
 * once for an item, and never wait for a load of their own. */

/* By one warp for each group. */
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
            ring.filled[cursor.stage].warp_copy(shared.weight_slot(cursor.stage, group, 0),
                                                layout.slot_bytes, strips.tiles, strips.bytes,
                                                layout.copies);
            cursor.advance(layout.weight_stages);
            if (n_left == min(strips.n_tiles, 3))
                next = Item(l, index);
            if (prefetches && n_left > PREFETCH_TILES)
                strips.prefetch(PREFETCH_TILES, 1, layout.copies);
#pragma unroll
            for (int warp = 0; warp < GROUP_WARPS; warp++)
                strips.tiles[warp] += strips.bytes[warp];
        }
        if (prefetches && next.n_rows) {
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

/* By two warps. Eight lanes copy one of every eight rows, and each lane sees to the scale of one
 * row in every 64. */
template <int MOST_ROWS>
DEVICE void load_rows(const Launch &l, const Shared &shared, int warp) {
    constexpr int EIGHTS = MOST_ROWS / 8, OWN_ROWS = CEIL_DIV(MOST_ROWS, 64);
    auto &ring = shared.barriers().rows;
    const int lane = lane_index(), first_own = lane / 4 * 8 + warp * 4 + lane % 4;
    Cursor cursor;
#pragma unroll 1
    for (int index = blockIdx.x;; index += gridDim.x) {
        const Item item(l, index);
        if (item.n_rows == 0)
            return;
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
        uint32_t sources[EIGHTS]; /* in pieces of 16 bytes */
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++)
            sources[eight] =
                __shfl_sync(ALL_LANES, inputs[eight / 8] * (uint32_t)(part.in.stride / 8),
                            eight % 8 * 4 + lane / 8);
        const uint4 *values = (const uint4 *)part.in.values + lane % 8;
        const float *scales = part.in.scales;
#pragma unroll 1
        for (int tile = 0; tile < n_tiles; tile++, values += TILE_COLUMNS / 8) {
            const RowStage stage(shared, cursor.stage);
            const int n_left = width - tile * TILE_COLUMNS - lane % 8 * 8;
            uint8_t *to = stage.piece(warp * 4 + lane / 8, 0, lane % 8);
            ring.emptied[cursor.stage].await(cursor.parity ^ 1);
#pragma unroll
            for (int eight = 0; eight < EIGHTS; eight++) {
                if (eight * 8 + warp * 4 >= item.n_rows)
                    break;
#pragma unroll
                for (int slab = 0; slab < 4; slab++)
                    copy_async(to + eight * RowStage::EIGHT_ROWS + slab * RowStage::SLAB,
                               values + sources[eight] + slab * 8, slab * 64 < n_left);
            }
#pragma unroll
            for (int i = 0; i < OWN_ROWS; i++) {
                const int row = first_own + i * 64;
                if (row >= item.n_rows)
                    continue;
                copy_or_one(stage.scales + row, scales, inputs[i] * n_tiles + tile);
                if (tile == n_tiles - 1) {
                    stage.targets[row].output = outputs[i];
                    copy_or_one(&stage.targets[row].factor, part.in.factors, inputs[i]);
                }
            }
            ring.filled[cursor.stage].attach_copies();
            ring.filled[cursor.stage].warp_arrive();
            cursor.advance(l.layout.row_stages);
        }
    }
}

/* ---- Multiplying ---- */

/* Adds a tile's products to the sums. `factors` are those of the lane's two rows of weights. Rows
 * past the item's last hold anything, which reaches only their own sums. */
template <int N>
DEVICE void add_scaled(float *sums, const float (&c)[N], float2 factors, const float *scales) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
        const float2 back = *(const float2 *)(scales + i * 2 + lane_index() % 4 * 2);
#pragma unroll
        for (int j = 0; j < 4; j++)
            sums[i + j] = fmaf(c[i + j] * (j < 2 ? factors.x : factors.y), j % 2 ? back.y : back.x,
                               sums[i + j]);
    }
}

/* Multiplies the fewest rows that cover n_rows. `issued` is called once the last product is. */
template <int ROWS, int MOST_ROWS, class Issued>
DEVICE void add_by_wgmma(float *sums, DecodedTile &tile, const RowStage &stage, uint32_t start,
                         int n_rows, Issued issued) {
    if constexpr (ROWS < MOST_ROWS) {
        constexpr int MIDDLE = (ROWS + MOST_ROWS) / 2 / ROW_STEP * ROW_STEP;
        if (n_rows > MIDDLE)
            return add_by_wgmma<MIDDLE + ROW_STEP, MOST_ROWS>(sums, tile, stage, start, n_rows,
                                                              issued);
        return add_by_wgmma<ROWS, MIDDLE>(sums, tile, stage, start, n_rows, issued);
    } else {
        const auto descriptor = [&](int step) {
            constexpr uint64_t SWIZZLE_128 = 1ULL << 62,
                               STRIDE = (uint64_t)RowStage::EIGHT_ROWS / 16 << 32;
            return SWIZZLE_128 | STRIDE |
                   (start + (1 << 16) + (step / 4 * RowStage::SLAB + step % 4 * 32) / 16);
        };
        float c[ROWS / 2];
        wgmma_begin_afresh(c, tile.operands);
        wgmma<ROWS, false, false>(c, tile.operands[0], descriptor(0));
#pragma unroll
        for (int step = 1; step < TILE_STEPS; step++)
            wgmma<ROWS>(c, tile.operands[step], descriptor(step));
        wgmma_commit();
        issued();
        wgmma_wait(c);
        add_scaled(sums, c, tile.factors, stage.scales);
    }
}

template <int ROWS, class Tile>
DEVICE void add_by_mma(float *sums, const Tile &tile, const RowStage &stage, int first_row) {
    const int lane = lane_index();
    float c[ROWS / 2] = {};
#pragma unroll
    for (int step = 0; step < TILE_STEPS; step += 2) {
        const uint4 even = tile.operand(step), odd = tile.operand(step + 1);
        uint4 b[ROWS / 8];
#pragma unroll
        for (int i = 0; i < ROWS / 8; i++) {
            b[i] = load_matrices(stage.piece(lane % 8, step / 4, step % 4 * 2 + lane / 8) +
                                 (first_row + i * 8) * TILE_ROW_BYTES);
            mma(c + i * 4, even, b[i].x, b[i].y);
        }
#pragma unroll
        for (int i = 0; i < ROWS / 8; i++)
            mma(c + i * 4, odd, b[i].z, b[i].w);
    }
    add_scaled(sums + first_row / 2, c, tile.row_factors(), stage.scales + first_row);
}

/* Reading the rows from shared memory bounds this, so it takes the fewest that cover n_rows. */
template <int MOST_ROWS, class Tile>
DEVICE void add_rows_by_mma(float *sums, const Tile &tile, const RowStage &stage, int n_rows) {
#pragma unroll
    for (int first = 0; first < MOST_ROWS; first += 32) {
        if (MOST_ROWS > 16 && n_rows > first + 16)
            add_by_mma<MOST_ROWS == 16 ? 16 : 32>(sums, tile, stage, first);
        else if (n_rows > first + 8)
            add_by_mma<16>(sums, tile, stage, first);
        else if (first == 0 || n_rows > first)
            add_by_mma<8>(sums, tile, stage, first);
    }
}

/* For the last few outputs of a matrix, and for rows that are not aligned. */
DEVICE void write_singly(void *values, Write how, size_t at, float4 v, int count) {
#pragma unroll 1
    for (int i = 0; i < count; i++, at++, v = {v.y, v.z, v.w, 0}) {
        if (how == Write::HALVES)
            ((Half *)values)[at] = half_from(v.x);
        else if (how == Write::ADD)
            atomicAdd((float *)values + at, v.x);
        else
            ((float *)values)[at] = v.x;
    }
}

/* OPERANDS need a multiple of four outputs. */
template <Write HOW>
DEVICE void write_4(void *values, size_t at, float4 v) {
    if constexpr (HOW == Write::FLOATS) {
        *(float4 *)((float *)values + at) = v;
    } else if constexpr (HOW == Write::ADD) {
        add_to_memory((float *)values + at, v);
    } else if constexpr (HOW == Write::HALVES) {
        *(uint2 *)((Half *)values + at) = halves_from(v);
    } else {
        *(Halves *)((Half *)values + at) = halves_from(v.x, v.y);
        *(Halves *)((Half *)values + at + operand_place(0, 2)) = halves_from(v.z, v.w);
    }
}

/* The sums pass through shared memory, ROW_STEP rows at a time. There a row's outputs become
 * neighbours and the gate meets the up matrix. Eight threads then write each row:
 * write(output row, four values of the group's first half, the same four of its second half). */
template <int MOST_ROWS, class WriteRow>
DEVICE void pass_results(ResultRows &results, const float (&sums)[MOST_ROWS / 2],
                         const RowStage &stage, int group, int n_rows, float factor,
                         WriteRow write) {
    const int lane = lane_index(), own_row = threadIdx.x % 128 / 8;
    float *to = &results[lane % 4 * 2][warp_index() % GROUP_WARPS * STRIP_ROWS + lane / 4];
    const float *from = &results[own_row][lane % 8 * 4];
#pragma unroll
    for (int first = 0; first < MOST_ROWS; first += ROW_STEP) {
        if (first >= n_rows)
            break;
        const RowTarget target = stage.targets[first + own_row];
        warpgroup_barrier(group);
#pragma unroll
        for (int i = 0; i < ROW_STEP / 2; i++)
            to[(i / 4 * 8 + i % 2) * COUNT_OF(results[0]) + i / 2 % 2 * 8] = sums[first / 2 + i];
        warpgroup_barrier(group);
        const float both = target.factor * factor;
        if (first + own_row < n_rows)
            write(target.output, load_4(from) * both, load_4(from + HALF_GROUP) * both);
    }
}

template <int MOST_ROWS>
DEVICE void write_results(const ProductPart &part, const ItemHeader &item, ResultRows &results,
                          const float (&sums)[MOST_ROWS / 2], const RowStage &stage, int group) {
    const Output out = part.out;
    const int first = item.first_strip * STRIP_ROWS, n_out = part.weights->n_out;
    const int column = first + lane_index() % 8 * 4;
    const float limit = part.limit;
    const bool gated = part.gated, are_operands = out.how == Write::OPERANDS;
    const size_t start = are_operands
                             ? item.plane / 8 * out.plane_offset + operand_place(item.plane, column)
                             : (size_t)item.plane * out.plane_offset + column;
    const auto pass = [&](auto write) {
        pass_results<MOST_ROWS>(
            results, sums, stage, group, item.n_rows, out.factor,
            [&](int row, float4 a, float4 b) { write(start + (size_t)row * out.stride, a, b); });
    };
    const auto pass_whole = [&](auto how) {
        constexpr Write HOW = decltype(how)::value;
        constexpr int SECOND = HOW == Write::OPERANDS ? HALF_GROUP / 16 * 128 : HALF_GROUP;
        const bool has_first = column < n_out, has_second = column + HALF_GROUP < n_out;
        pass([&](size_t at, float4 a, float4 b) {
            if (has_first)
                write_4<HOW>(out.values, at, a);
            if (has_second)
                write_4<HOW>(out.values, at + SECOND, b);
        });
    };
    if (gated)
        pass([&](size_t at, float4 gate, float4 up) {
            if (column < n_out)
                write_4<Write::FLOATS>(out.values, at, swiglu(gate, up, limit));
        });
    else if ((n_out | out.stride | out.plane_offset) % 4)
        pass([&](size_t at, float4 a, float4 b) {
            write_singly(out.values, out.how, at, a, min(n_out - column, 4));
            write_singly(out.values, out.how, at + HALF_GROUP, b,
                         min(n_out - column - HALF_GROUP, 4));
        });
    else if (out.how == Write::FLOATS)
        pass_whole(std::integral_constant<Write, Write::FLOATS>());
    else if (out.how == Write::ADD)
        pass_whole(std::integral_constant<Write, Write::ADD>());
    else if (out.how == Write::HALVES)
        pass_whole(std::integral_constant<Write, Write::HALVES>());
    else
        pass_whole(std::integral_constant<Write, Write::OPERANDS>());
}

template <Cores CORES, int MOST_ROWS>
DEVICE void multiply(const Launch &l, const Shared &shared, int group, int warp) {
    const ProductLayout &layout = l.layout;
    ProductBarriers &barriers = shared.barriers();
    auto &ring = barriers.weights[group];
    const bool takes_turns = layout.n_groups > 1;
    Cursor weights, rows;
    int turn = group ^ 1;
#pragma unroll 1
    for (;;) {
        ring.filled[weights.stage].await(weights.parity);
        ItemHeader item = barriers.headers[group][weights.stage];
        /* The compiler can then tell that all lanes take the same branches. */
        item.n_rows = __shfl_sync(ALL_LANES, item.n_rows, 0);
        item.part = __shfl_sync(ALL_LANES, item.part, 0);
        if (item.n_rows == 0)
            return;
        const ProductPart &part = l.product.parts[item.part];
        const Weights &w = part.weights[warp / 2];
        const tensor_type type = w.type;
        float sums[MOST_ROWS / 2] = {};
#pragma unroll 1
        for (int n_left = w.n_tiles;;) {
            const RowStage stage(shared, rows.stage);
            const uint8_t *slot = shared.weight_slot(weights.stage, group, warp);
            if constexpr (MOST_ROWS <= FEW_ITEM_ROWS) {
                /* Few rows leave the tensor cores' latency exposed, so decoding fills the waits. */
                barriers.rows.filled[rows.stage].await(rows.parity);
                with_tile(
                    type, w, [&](auto empty) __attribute__((always_inline)) {
                        auto tile = scaled(empty);
                        tile.load(slot, 0);
                        add_rows_by_mma<MOST_ROWS>(sums, tile, stage, item.n_rows);
                    });
                ring.emptied[weights.stage].warp_arrive();
            } else {
                const uint32_t start = stage.start();
                DecodedTile tile;
                tile.decode(type, w, slot, 0);
                ring.emptied[weights.stage].warp_arrive();
                barriers.rows.filled[rows.stage].await(rows.parity);
                if constexpr (CORES == Cores::WGMMA) {
                    wgmma_publish(); /* the loaders' copies, which this thread has now seen */
                    if (takes_turns)
                        barriers.turns[group].await(turn);
                    turn ^= 1;
                    add_by_wgmma<ROW_STEP, MOST_ROWS>(sums, tile, stage, start, item.n_rows, [&] {
                        if (takes_turns)
                            barriers.turns[group ^ 1].warp_arrive();
                    });
                } else {
                    add_rows_by_mma<MOST_ROWS>(sums, tile, stage, item.n_rows);
                }
            }
            weights.advance(layout.weight_stages);
            if (--n_left == 0)
                break;
            barriers.rows.emptied[rows.stage].warp_arrive();
            rows.advance(layout.row_stages);
            ring.filled[weights.stage].await(weights.parity);
        }
        write_results<MOST_ROWS>(part, item, shared.results(group), sums,
                                 RowStage(shared, rows.stage), group);
        barriers.rows.emptied[rows.stage].warp_arrive();
        rows.advance(layout.row_stages);
    }
}

DEVICE void prepare_barriers(ProductBarriers &barriers, const ProductLayout &layout) {
    if (const int i = threadIdx.x; i < MOST_GROUPS * MOST_WEIGHT_STAGES) {
        barriers.weights[i % MOST_GROUPS].filled[i / MOST_GROUPS].prepare(1);
        barriers.weights[i % MOST_GROUPS].emptied[i / MOST_GROUPS].prepare(GROUP_WARPS);
        if (i < MOST_ROW_STAGES) {
            barriers.rows.filled[i].prepare(2);
            barriers.rows.emptied[i].prepare(layout.n_groups * GROUP_WARPS);
        }
        if (i < MOST_GROUPS)
            barriers.turns[i].prepare(GROUP_WARPS);
    }
    __syncthreads();
}

DEVICE void await_inputs(const ProductLayout &layout) {
    layout.lets_next_start ? take_turn() : await_earlier_kernels();
}

/* With few rows, the bound of 512 threads leaves a quarter of the registers to other kernels. With
 * the fewest, two blocks share a multiprocessor. */
template <Cores CORES, int MOST_ROWS>
__global__ void __launch_bounds__(MOST_ROWS == FEW_ITEM_ROWS ? 512 : 384,
                                  MOST_ROWS == ROW_STEP ? 2 : 1)
    product(const __grid_constant__ Launch l) {
    if constexpr (CORES == Cores::MMA || HAS_WGMMA) {
        constexpr bool DIVIDES_REGISTERS = MOST_ROWS > 64;
        const int warp = uniform_warp_index();
        const Shared shared = {l.layout};
        prepare_barriers(shared.barriers(), l.layout);
        if (warp < GROUP_WARPS) {
            if constexpr (DIVIDES_REGISTERS)
                give_up_registers<LOADER_REGISTERS>();
            if (warp >= MOST_GROUPS) {
                await_inputs(l.layout);
                load_rows<MOST_ROWS>(l, shared, warp - MOST_GROUPS);
            } else if (warp < l.layout.n_groups) {
                load_weights(l, shared, warp);
            }
        } else {
            if constexpr (DIVIDES_REGISTERS)
                take_registers<MULTIPLIER_REGISTERS>();
            await_inputs(l.layout);
            if (const int group = warp / GROUP_WARPS - 1; group < l.layout.n_groups)
                multiply<CORES, MOST_ROWS>(l, shared, group, warp % GROUP_WARPS);
        }
    }
}

} // namespace

void launch_product(Device &device, Product p, Cores cores) {
    constexpr Cores MMA = Cores::MMA, WGMMA = Cores::WGMMA;
    const ProductLayout layout(device, p, cores);
    device.launch(layout.n_blocks > device.n_multiprocessors ? product<MMA, ROW_STEP>
                  : layout.rows <= FEW_ITEM_ROWS             ? product<MMA, FEW_ITEM_ROWS>
                  : cores == WGMMA                           ? product<WGMMA, most_item_rows(WGMMA)>
                                                             : product<MMA, most_item_rows(MMA)>,
                  layout.n_blocks, (1 + MOST_GROUPS) * GROUP_WARPS * 32, layout.shared_bytes,
                  Launch{p, layout});
}
