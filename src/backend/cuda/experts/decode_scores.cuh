/* The router's products in decode, for its own kernel and for the megakernel. */
#pragma once

#include "backend/cuda/experts/choice.cuh"
#include "backend/cuda/products/precomputed.cuh"

constexpr int SCORE_WARPS = 8, SCORE_THREADS = SCORE_WARPS * 32;
constexpr int SCORE_STRETCH = SCORE_THREADS * 4; /* The columns that a team loads together. */

/* A team of SCORE_THREADS scores ROWS rows against EXPERTS experts, with its threads along the
 * width. It loads AT_ONCE stretches at a time. None of the three affects the order of the sums. */
template <int ROWS, int EXPERTS, int AT_ONCE>
struct ScoreTeam {
    /* These lie in shared memory. A row's last are the sums of its squares. */
    using WarpSums = float[ROWS][EXPERTS + 1][SCORE_WARPS];

    const route_op &r;
    const int n_rows, first_row, first_expert;
    const unsigned thread = threadIdx.x % SCORE_THREADS;

    /* It calls wait() before it needs the inputs, reads those through `reader` (see PlainRead), and
     * passes a block-wide barrier. put(row * n_experts + expert, score, key) takes each result. */
    template <class Wait, class Read, class Put>
    DEVICE void run(WarpSums &sums, Wait wait, Read reader, Put put) const {
        const int own_row = thread / EXPERTS, own_expert = first_expert + thread % EXPERTS;
        const bool has_result = own_row < min(ROWS, n_rows - first_row) && own_expert < r.n_experts;
        const int at =
            precomputed(has_result ? (first_row + own_row) * r.n_experts + own_expert : -1);
        const float bias = has_result && r.bias ? r.bias[own_expert] : 0;

        float own[ROWS][EXPERTS + 1] = {};
#pragma unroll 1
        for (int first = 0; first < r.width; first += AT_ONCE * SCORE_STRETCH)
            add_stretches(own, first + thread * 4, reader, [&] {
                if (first == 0)
                    wait();
            });
#pragma unroll
        for (int row = 0; row < ROWS; row++)
#pragma unroll
            for (int i = 0; i <= EXPERTS; i++)
                if (const float sum = warp_sum(own[row][i]); lane_index() == 0)
                    sums[row][i][thread / 32] = sum;
        __syncthreads();
        if (at < 0)
            return;

        float product = 0, squares = 0;
#pragma unroll
        for (int warp = 0; warp < SCORE_WARPS; warp++)
            product += sums[own_row][thread % EXPERTS][warp],
                squares += sums[own_row][EXPERTS][warp];
        const float score = score_of(r, product, squares);
        put(at, score, sort_key(score + bias));
    }

    template <class Read, class Wait>
    DEVICE void add_stretches(float (&own)[ROWS][EXPERTS + 1], int column, Read reader,
                              Wait wait) const {
        const int n_left = precomputed(r.width - column);
        float4 routers[AT_ONCE][EXPERTS], x[AT_ONCE][ROWS];
        const float *in[ROWS];
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) {
            const int inside = k * SCORE_STRETCH < n_left ? column + k * SCORE_STRETCH : 0;
            const float4 weight =
                r.norm.weight ? load_4(r.norm.weight + inside) : float4{1, 1, 1, 1};
#pragma unroll
            for (int i = 0; i < EXPERTS; i++) {
                const int expert = min(first_expert + i, r.n_experts - 1);
                routers[k][i] = load_4(r.router + expert * r.width + inside) * weight;
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            in[row] = precomputed(r.in + min(first_row + row, n_rows - 1) * r.width + column);
        wait();
        reader([&](auto &&load) {
#pragma unroll
            for (int k = 0, at = 0; k < AT_ONCE; k++, at += SCORE_STRETCH)
#pragma unroll
                for (int row = 0; row < ROWS; row++)
                    x[k][row] = at < n_left ? load((const float4 *)(in[row] + at)) : float4{};
        });
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++)
#pragma unroll
            for (int row = 0; row < ROWS; row++)
#pragma unroll
                for (int i = 0; i <= EXPERTS; i++)
                    own[row][i] = add_dot(own[row][i], x[k][row],
                                          i < EXPERTS ? routers[k][i % EXPERTS] : x[k][row]);
    }
};
