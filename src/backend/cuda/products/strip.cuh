/* The decode product: a block multiplies consecutive strips of a plane by a group of up to 8 rows.
 *
 * The block puts the rows in shared memory as F16, each tile of each row with a scale of its own.
 * Its warps multiply a tile at a time, and a strip's tiles are then added in order. Rows are the
 * columns of a tensor-core operand, where they do not meet. So a row's bits depend neither on its
 * batch nor on which warp took which tile.
 *
 * Small products take as long as one warp's chain of instructions, so all that needs no input
 * happens before the wait for the previous kernel. */
#pragma once

#include "backend/cuda/products/half_rows.cuh"
#include "backend/cuda/products/strip_layout.cuh"

/* Past the L1 cache, which is only sure to be current after a wait. */
DEVICE float4 load_inputs(const float *from) {
    return __ldcg((const float4 *)from);
}

/* A warp's tiles of one matrix: from `next` on, every `stride`th of the block's `count`. */
struct Share {
    int next, stride, count;
};

/* A warp's only tile, decoded into its registers. */
class HeldTile {
    DecodedTile tile;

  public:
    static constexpr int MOST_THREADS = 20 * 32; /* so 96 registers, which fit beside others */
    static constexpr bool IS_HELD = true;

    DEVICE HeldTile(const StripLayout &, int) {}

    DEVICE void fetch(const StripLayout &layout, const Weights &w, const uint8_t *tiles,
                      const Share &share) {
        tile.decode(w.type, w, tiles + min(share.next, share.count - 1) * w.bytes_per_tile,
                    layout.copies.policy);
    }

    template <class Use>
    DEVICE void take_until(const StripLayout &, const Weights &, Share &share, int end, Use use) {
        if (share.next < end)
            use(tile);
    }
};

/* A warp's tiles on their way through its own ring of slots in shared memory. */
class TileQueue {
    uint8_t *slots;
    Arrival<32> *arrivals;
    const uint8_t *source; /* of the next request */
    int slot = 0, phase = 0;

    DEVICE void request(const StripLayout &layout, int stride, int bytes, int to) {
        arrivals[to].copy(slots + to * layout.slot_bytes, source, bytes, layout.copies);
        source += stride * bytes;
    }

  public:
    static constexpr int MOST_THREADS = MOST_STRIP_WARPS * 32;
    static constexpr bool IS_HELD = false;

    DEVICE TileQueue(const StripLayout &layout, int warp)
        : slots(shared_memory() + layout.slots_at + warp * layout.depth * layout.slot_bytes),
          arrivals((Arrival<32> *)(shared_memory() + layout.arrivals_at) + warp * layout.depth),
          source(nullptr) {
        if (warp < layout.n_multipliers && lane_index() < layout.depth)
            arrivals[lane_index()].prepare(1, layout.copies);
        __syncwarp();
    }

    DEVICE void fetch(const StripLayout &layout, const Weights &w, const uint8_t *tiles,
                      const Share &share) {
        source = tiles + share.next * w.bytes_per_tile;
#pragma unroll 1
        for (int i = 0; i < layout.depth && share.next + i * share.stride < share.count; i++)
            request(layout, share.stride, w.bytes_per_tile, i);
    }

    template <class Use>
    DEVICE void take_until(const StripLayout &layout, const Weights &w, Share &share, int end,
                           Use use) {
        const int last_requester = share.count - layout.depth * share.stride;
        with_scaled_tile(w, [&](auto tile) {
#pragma unroll 1
            for (; share.next < end; share.next += share.stride) {
                arrivals[slot].await(phase);
                tile.load(slots + slot * layout.slot_bytes, 0);
                use(tile);

                __syncwarp();
                if (share.next < last_requester)
                    request(layout, share.stride, tile.bytes(), slot);
                if (++slot == layout.depth)
                    slot = 0, phase ^= 1;
            }
        });
    }
};

#define STRIP_KERNEL(Supply) __global__ void __launch_bounds__(Supply::MOST_THREADS, 1)

/* The tile's 16 rows by the inputs, as mma() leaves them. */
template <class Tile>
DEVICE float4 multiply_tile(const Tile &weights, const uint8_t *inputs) {
    float c[4] = {};
#pragma unroll
    for (int step = 0; step < TILE_STEPS; step += 2) {
        const uint4 b = load_matrices(inputs + step * 32);
        mma(c, weights.operand(step), b.x, b.y);
        mma(c, weights.operand(step + 1), b.z, b.w);
    }
    const float2 factors = weights.row_factors();
    return float4{c[0], c[1], c[2], c[3]} * float4{factors.x, factors.x, factors.y, factors.y};
}

/* With MATRICES = 2, the warps alternate between `matrices[0]` and `matrices[1]`. */
template <class Supply, int MATRICES = 1>
class StripBlock {
    const StripLayout &layout;
    const Weights *matrices;
    int warp, first_strip, n_strips;
    Share share;
    int column_tile; /* of share.next */
    Supply supply;

    DEVICE const Weights &own() const {
        return matrices[warp % MATRICES];
    }
    DEVICE TileScale &scales_of(int tile, int row) const {
        return ((TileScale *)(shared_memory() + layout.scales_at))[(tile << layout.row_bits) + row];
    }
    /* Tiles are counted from the round's first. Each has mma()'s results for the rows in use. */
    DEVICE float *sums_of(int tile, int matrix) const {
        return (float *)(shared_memory() + layout.sums_at) +
               ((tile * MATRICES + matrix) * STRIP_ROWS << layout.row_bits);
    }

    template <class Fetch>
    DEVICE InputTile fetch_inputs(int job, const rms_norm &norm, Fetch fetch) const {
        const int row = layout.n_tiles.quotient(job), tile = job - row * layout.n_tiles.value;
        return InputTile(tile, matrices->n_in, norm, [&](int at) { return fetch(row, at); });
    }

    DEVICE void stage_inputs(int job, const rms_norm &norm, const InputTile &in) const {
        const int row = layout.n_tiles.quotient(job), tile = job - row * layout.n_tiles.value;
        Half *halves = (Half *)(shared_memory() + row * layout.row_bytes) + tile * TILE_COLUMNS;
        const TileScale scale = in.round(norm, halves, TILE_COLUMNS);
        if (lane_index() == 0)
            scales_of(tile, row) = scale;
    }

    DEVICE void multiply_round(int n_rows, int first, int end) {
        const int lane = lane_index(), n_tiles = own().n_tiles, row = lane % 4 * 2;
        const uint8_t *inputs =
            shared_memory() + min(lane % 8, n_rows - 1) * layout.row_bytes + lane / 8 * 16;
        const int advance = Supply::IS_HELD ? 0 : share.stride % n_tiles;
        float *sums = sums_of(share.next - first * n_tiles, warp % MATRICES) +
                      (lane / 4 * 2 << layout.row_bits) + row * 2;
        supply.take_until(layout, own(), share, end * n_tiles, [&](const auto &tile) {
            const float4 c =
                multiply_tile(tile, inputs + column_tile * (TILE_COLUMNS * sizeof(Half)));
            if (row < n_rows)
                *(float4 *)sums = c;
            if (Supply::IS_HELD)
                return;
            sums += share.stride * MATRICES * STRIP_ROWS << layout.row_bits;
            column_tile += advance;
            column_tile -= column_tile >= n_tiles ? n_tiles : 0;
            let_next_kernel_start();
        });
    }

    template <class Store>
    DEVICE void add_round(int n_rows, const rms_norm &norm, int first, int end, Store store) const {
        const int n_tiles = matrices->n_tiles, bits = layout.row_bits + 4;
#pragma unroll 1
        for (int job = threadIdx.x; job < (end - first) << bits; job += blockDim.x) {
            const int strip = job >> bits, at = job - (strip << bits);
            const int row = (at / 4 * 2 & ((1 << layout.row_bits) - 1)) + at % 2;
            const int output = (first_strip + first + strip) * STRIP_ROWS +
                               (at >> (layout.row_bits + 1)) + at / 2 % 2 * 8;
            if (row >= n_rows || output >= matrices->n_out)
                continue;
            float values[MATRICES] = {}, squares = 0;
#pragma unroll 1
            for (int batch = 0; batch < n_tiles; batch += 4)
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const int tile = min(batch + i, n_tiles - 1);
                    const TileScale scale = scales_of(tile, row);
                    squares += tile == batch + i ? scale.squares : 0;
#pragma unroll
                    for (int m = 0; m < MATRICES; m++)
                        values[m] = fmaf(sums_of(strip * n_tiles + tile, m)[at],
                                         tile == batch + i ? scale.back : 0, values[m]);
                }
            const float factor = norm_factor(norm, squares, matrices->n_in);
#pragma unroll
            for (float &value : values)
                value *= factor;
            store(row, output, values);
        }
    }

  public:
    DEVICE StripBlock(const StripLayout &l, const Weights *weights, int block)
        : StripBlock(l, weights, block, l.strips_per_block) {}

    /* With no more strips to a block than the layout has. */
    DEVICE StripBlock(const StripLayout &l, const Weights *weights, int block, int strips_per_block)
        : layout(l), matrices(weights), warp(uniform_warp_index()),
          first_strip(block * strips_per_block),
          n_strips(min(strips_per_block, weights->n_strips - first_strip)), supply(l, warp) {
        const int count = n_strips * weights->n_tiles;
        share = {warp < l.n_multipliers ? warp / MATRICES : count, l.n_multipliers / MATRICES,
                 count};
        column_tile = share.next % weights->n_tiles;
    }

    /* This and `stage` come in either order, and then `multiply`. */
    DEVICE void fetch_weights(int plane, const rms_norm &norm = {}) {
        if (norm.weight && warp == warp_count() - 1)
            warp_prefetch((const uint8_t *)norm.weight, matrices->n_in * sizeof(float));
        supply.fetch(layout, own(), own().strip(plane, first_strip), share);
    }

    /* fetch(row, column) gives four inputs. */
    template <class Fetch>
    DEVICE void stage(int n_rows, const rms_norm &norm, Fetch fetch) const {
        const int n_jobs = n_rows * layout.n_tiles.value;
        constexpr bool IN_PAIRS = !Supply::IS_HELD; /* as registers allow */
#pragma unroll 1
        for (int job = warp; job < n_jobs; job += (1 + IN_PAIRS) * warp_count()) {
            const int other = job + warp_count();
            const bool has_other = IN_PAIRS && other < n_jobs;
            const InputTile first = fetch_inputs(job, norm, fetch);
            const InputTile second = has_other ? fetch_inputs(other, norm, fetch) : InputTile();
            stage_inputs(job, norm, first);
            if (has_other)
                stage_inputs(other, norm, second);
        }
    }

    /* store(row, output, values) takes each matrix's result. If the next kernel has not been let
     * start, it is once the first weights are in, so that its own queue behind the rest. */
    template <class Store>
    DEVICE void multiply(int n_rows, const rms_norm &norm, Store store) {
        int first = 0;
#pragma unroll 1
        do {
            const int end =
                Supply::IS_HELD ? n_strips : min(first + layout.strips_per_round, n_strips);
            __syncthreads();
            multiply_round(n_rows, first, end);
            __syncthreads();
            add_round(n_rows, norm, first, end, store);
            first = end;
        } while (first < n_strips);
    }
};
