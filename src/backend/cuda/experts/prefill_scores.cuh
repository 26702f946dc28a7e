/* The router's logits for many rows, on tensor cores but as precisely as F32 gives them.
 *
 * Each value is scaled by a power of two and split into two F16 values, which hold 22 of its bits.
 * Three products then stand for one. A block multiplies 64 rows by 64 experts, over one of N_SLICES
 * slices of the width, and whoever needs a score adds the slices in order. */
#pragma once

#include "backend/cuda/experts/choice.cuh"

namespace prefill_scores {

constexpr int WARPS = 4, SIDE = WARPS * 16, N_SLICES = 8;
constexpr int STEPS = 4, CHUNK = STEPS * 16; /* A chunk's columns share a scale. */

/* A slice's logits for a row, and then the sum of its squares. */
DEVICE float *slice_sums(float *all, const route_op &r, int row, int slice) {
    return all + ((size_t)row * N_SLICES + slice) * (r.n_experts + 1);
}

/* A chunk of one row, which four neighbouring lanes hold: each has four columns of every step. */
struct RowChunk {
    float4 values[STEPS];

    DEVICE void load(const float *row, int first, int end) {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const int column = first + step * 16 + lane_index() % 4 * 4;
            values[step] = column < end ? load_4(row + column) : float4{};
        }
    }

    /* Gives each step's high parts in x and y and its low parts in z and w. Returns what undoes
     * their scale. */
    DEVICE float split(uint4 (&parts)[STEPS]) const {
        uint32_t magnitude = 0;
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            magnitude = max(magnitude, magnitude_bits(values[step]));
        const HalfRange range(warp_reduce<4>(magnitude, Larger()));
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const float4 scaled = values[step] * range.to_half;
            const uint2 high = halves_from(scaled);
            const uint2 low = halves_from(scaled + floats_from(high.x, high.y) * -1.0F);
            parts[step] = {high.x, high.y, low.x, low.y};
        }
        return range.back;
    }
};

/* The grid is (blocks of experts, blocks of rows, slices). Each warp splits 16 experts for the
 * whole block, and 16 rows for itself. */
static __global__ void __launch_bounds__(WARPS * 32, 3)
    score_slices(const __grid_constant__ route_op r, int n_rows, float *all_sums) {
    __shared__ uint4 expert_parts[SIDE / 8][STEPS][32];
    __shared__ float2 expert_scales[SIDE / 2];
    /* A lane also has own + 8. */
    const int lane = lane_index(), own = warp_index() * 16 + lane / 4;
    const int first_row = blockIdx.y * SIDE, first_expert = blockIdx.x * SIDE;
    const int slice_width = ROUND_UP(CEIL_DIV(r.width, N_SLICES), CHUNK);
    const int start = blockIdx.z * slice_width, end = min(start + slice_width, r.width);
    RowChunk rows[2], experts[2], norm;
    const auto load_weights = [&](int first) {
        if (r.norm.weight)
            norm.load(r.norm.weight, first, end);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const size_t expert = min(first_expert + own + i * 8, r.n_experts - 1);
            experts[i].load(r.router + expert * r.width, first, end);
        }
    };
    const auto load_rows = [&](int first) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            rows[i].load(r.in + (size_t)min(first_row + own + i * 8, n_rows - 1) * r.width, first,
                         end);
    };
    load_weights(start);
    follow_previous_kernel();
    load_rows(start);

    float sums[SIDE / 8][4] = {}, squares[2] = {};
#pragma unroll 1
    for (int first = start; first < end; first += CHUNK) {
        uint4 parts[2][STEPS];
        float scales[2];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 2; i++) {
#pragma unroll
            for (int step = 0; step < STEPS && r.norm.weight; step++)
                experts[i].values[step] = experts[i].values[step] * norm.values[step];
            ((float *)expert_scales)[own + i * 8] = experts[i].split(parts[i]);
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                expert_parts[warp_index() * 2 + i][step][lane] = parts[i][step];
                squares[i] = add_dot(squares[i], rows[i].values[step], rows[i].values[step]);
            }
            scales[i] = rows[i].split(parts[i]);
        }
        __syncthreads();
        load_weights(first + CHUNK);
        load_rows(first + CHUNK);
#pragma unroll
        for (int eight = 0; eight < SIDE / 8; eight++) {
            float large[4] = {}, small[4] = {};
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                const uint4 upper = parts[0][step], lower = parts[1][step];
                const uint4 high = {upper.x, lower.x, upper.y, lower.y};
                const uint4 b = expert_parts[eight][step][lane];
                mma(small, high, b.z, b.w);
                mma(large, high, b.x, b.y);
                mma(small, {upper.z, lower.z, upper.w, lower.w}, b.x, b.y);
            }
            const float2 back = expert_scales[eight * 4 + lane % 4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[eight][i] = fmaf((large[i] + small[i]) * (i % 2 ? back.y : back.x),
                                      scales[i / 2], sums[eight][i]);
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = first_row + own + half * 8;
        const float total = warp_sum<4>(squares[half]);
        if (row >= n_rows)
            continue;
        float *to = slice_sums(all_sums, r, row, blockIdx.z);
#pragma unroll
        for (int i = 0; i < SIDE / 4; i++)
            if (const int expert = first_expert + i / 2 * 8 + lane % 4 * 2 + i % 2;
                expert < r.n_experts)
                to[expert] = sums[i / 2][half * 2 + i % 2];
        if (lane % 4 == 0 && blockIdx.x == 0)
            to[r.n_experts] = total;
    }
}

DEVICE float score_at(float *all_sums, const route_op &r, int row, int expert) {
    float logit = 0, squares = 0;
#pragma unroll
    for (int slice = 0; slice < N_SLICES; slice++) {
        const float *sums = slice_sums(all_sums, r, row, slice);
        logit += sums[expert], squares += sums[r.n_experts];
    }
    return score_of(r, logit, squares);
}

inline size_t scratch_bytes(const op &o) {
    return (size_t)o.n_rows * N_SLICES * (o.route.n_experts + 1) * sizeof(float);
}

inline void launch(Device &device, const op &o, float *all_sums) {
    const dim3 grid(CEIL_DIV(o.route.n_experts, SIDE), CEIL_DIV(o.n_rows, SIDE), N_SLICES);
    device.launch(score_slices, grid, WARPS * 32, 0, o.route, o.n_rows, all_sums);
}

} // namespace prefill_scores
