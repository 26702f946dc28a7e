/* The decode product: one warp multiplies some tiles of one strip by up to 8 rows.
 *
 * The rows are the columns of a tensor-core operand, where they do not meet. Each is scaled and
 * rounded to F16 by itself, tile by tile, and the way a strip is shared among warps depends only on
 * the matrix. So a row's bits do not depend on its batch. */
#pragma once

#include "backend/cuda/packed.cuh"

constexpr int GROUP_ROWS = 8;

/* A warp has this much shared memory for each row: first for a tile's inputs, padded against bank
 * conflicts, and at the end for its StripSums. */
constexpr int ROW_SPACE = TILE_COLUMNS * sizeof(Half) + 16;

/* Tiles that a warp asks the L2 cache for, ahead of the one it works on. */
constexpr int TILES_AHEAD = 2;

/* Consecutive tiles of one strip. */
struct TileRun {
    const uint8_t *strip;
    tensor_type type;
    int n_in, bytes_per_tile, first, end;

    DEVICE TileRun(const Weights &w, int plane, int strip_index, int part, int tiles_per_part)
        : strip(w.strip(plane, strip_index)), type(w.type), n_in(w.n_in),
          bytes_per_tile(w.bytes_per_tile), first(part * tiles_per_part),
          end(min(first + tiles_per_part, w.n_tiles)) {}

    DEVICE void prefetch() const {
        if (first < end)
            warp_prefetch(strip + first * bytes_per_tile,
                          min(end - first, TILES_AHEAD) * bytes_per_tile);
    }
};

/* Row i starts at base + (lane i's offset). A norm's factor is left to the caller. */
struct GroupInput {
    const float *base;
    int offset, n_rows;
    const float *norm_weight;
};

/* One row's results from one warp. */
struct StripSums {
    float products[STRIP_ROWS];
    float squares; /* of the inputs, if they are normed */
};

DEVICE StripSums &sums_at(uint8_t *space, int row) {
    return *(StripSums *)(space + row * ROW_SPACE);
}

/* Puts a tile's inputs in shared memory as F16. Lane i gets row i's factor back to F32, and adds
 * up its squares. */
DEVICE float stage_inputs(uint8_t *space, const GroupInput &in, int tile, int n_in,
                          float &squares) {
    const int lane = lane_index(), column = tile * TILE_COLUMNS + lane * 8;
    const bool inside = column < n_in;
    float4 low = {}, high = {}, low_weight = {1, 1, 1, 1}, high_weight = low_weight;
    const auto fetch = [&](int row) {
        const float *from = in.base + __shfl_sync(ALL_LANES, in.offset, row) + column;
        if (inside)
            low = load_4(from), high = load_4(from + 4);
    };
    fetch(0);
    if (in.norm_weight && inside)
        low_weight = load_4(in.norm_weight + column),
        high_weight = load_4(in.norm_weight + column + 4);

    float back = 0;
#pragma unroll 1
    for (int row = 0; row < in.n_rows; row++) {
        const float4 a = low * low_weight, b = high * high_weight;
        const float own_squares = add_dot(add_dot(0, low, low), high, high);
        if (row + 1 < in.n_rows)
            fetch(row + 1);
        const HalfRange range(warp_max(max(magnitude_bits(a), magnitude_bits(b))));
        ((uint4 *)(space + row * ROW_SPACE))[lane] =
            halves_from(a * range.to_half, b * range.to_half);
        const float row_squares = in.norm_weight ? warp_sum(own_squares) : 0;
        if (lane == row)
            back = range.back, squares += row_squares;
    }
    return back;
}

/* Leaves each row's StripSums in `space`, in.n_rows * ROW_SPACE bytes of the warp's own. */
DEVICE void multiply_strip(uint8_t *space, const TileRun &run, const GroupInput &in) {
    const int lane = lane_index(), g = lane / 4, row = lane % 4 * 2;
    const uint8_t *inputs = space + min(lane % 8, in.n_rows - 1) * ROW_SPACE + lane / 8 * 16;
    float sums[4] = {}, squares = 0;
#pragma unroll 1
    for (int tile = run.first; tile < run.end; tile++) {
        const uint8_t *at = run.strip + tile * run.bytes_per_tile;
        if (tile + TILES_AHEAD < run.end)
            warp_prefetch(at + TILES_AHEAD * run.bytes_per_tile, run.bytes_per_tile);
        const float back = stage_inputs(space, in, tile, run.n_in, squares);
        __syncwarp();
        float products[4] = {};
        with_tile(run.type, [&](auto weights) {
            weights.load(at);
#pragma unroll
            for (int step = 0; step < TILE_STEPS; step += 2) {
                const uint4 b = load_matrices(inputs + step * 32);
                mma(products, weights.operand(step), b.x, b.y);
                mma(products, weights.operand(step + 1), b.z, b.w);
            }
        });
        const float backs[2] = {__shfl_sync(ALL_LANES, back, row),
                                __shfl_sync(ALL_LANES, back, row + 1)};
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] = fmaf(products[i], backs[i % 2], sums[i]);
        __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (row + i % 2 < in.n_rows)
            sums_at(space, row + i % 2).products[g + i / 2 * 8] = sums[i];
    if (lane < in.n_rows)
        sums_at(space, lane).squares = squares;
}

/* How a block's warps share its strips: n_parts neighbouring warps to each. */
struct Sharing {
    int n_parts, tiles_per_part;
    int warp_bytes; /* of shared memory */

    Sharing() = default;
    Sharing(int n_tiles, int most_parts, int n_rows) {
        tiles_per_part = CEIL_DIV(n_tiles, MAX(most_parts, 1));
        n_parts = tiles_per_part ? CEIL_DIV(n_tiles, tiles_per_part) : 0;
        warp_bytes = MIN(n_rows, GROUP_ROWS) * ROW_SPACE;
    }

    DEVICE uint8_t *space(int warp) const {
        return shared_memory() + warp * warp_bytes;
    }

    /* After a barrier: one finished output of the block's strip number `strip`. */
    DEVICE float total(int strip, int row, int output, const rms_norm &norm, int n_in) const {
        float product = 0, squares = 0;
        for (int part = 0; part < n_parts; part++) {
            const StripSums &sums = sums_at(space(strip * n_parts + part), row);
            product += sums.products[output];
            squares += sums.squares;
        }
        return product * norm_factor(norm, squares, n_in);
    }
};

/* Warps in a block of these kernels: eight rows' space for each fits Turing's 64 KB. */
constexpr int MOST_STRIP_WARPS = 12;

/* A block's share of a product: consecutive strips of one plane, by one group of rows. */
struct StripBlock {
    const Weights &weights;
    const Sharing &sharing;
    int plane, first_strip, n_strips;

    DEVICE StripBlock(const Weights &w, const Sharing &s, int plane_index, int block)
        : weights(w), sharing(s), plane(plane_index) {
        const int strips_per_block = warp_count() / s.n_parts;
        first_strip = block * strips_per_block;
        n_strips = min(strips_per_block, w.n_strips - first_strip);
    }

    DEVICE TileRun own_tiles() const {
        const int strip = warp_index() / sharing.n_parts;
        return TileRun(weights, plane, first_strip + min(strip, n_strips - 1),
                       warp_index() % sharing.n_parts, sharing.tiles_per_part);
    }

    /* Calls store(row, output, value) for each result. */
    template <class Store>
    DEVICE void multiply(const float *in, int stride, int n_rows, const rms_norm &norm,
                         Store store) const {
        multiply_strip(sharing.space(warp_index()), own_tiles(),
                       {in, lane_index() * stride, n_rows, norm.weight});
        __syncthreads();
        const int n_outputs = n_strips * STRIP_ROWS;
        for (int i = threadIdx.x; i < n_rows * n_outputs; i += blockDim.x) {
            const int row = i / n_outputs, local = i % n_outputs;
            const int output = first_strip * STRIP_ROWS + local;
            if (output < weights.n_out)
                store(
                    row, output,
                    sharing.total(local / STRIP_ROWS, row, local % STRIP_ROWS, norm, weights.n_in));
        }
    }
};
