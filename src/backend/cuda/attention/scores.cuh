/* Attention scores in registers, with the queries as the rows of mma(). */
#pragma once

#include "backend/cuda/warp.cuh"

constexpr float NO_SCORE_YET = -1e30F; /* It is finite, so that subtracting it never gives NaN. */

/* Lanes hold the scores of two queries, as mma() leaves them: score i belongs to query i / 2 % 2.
 * N of them cover 2 * N keys. */
template <int N>
DEVICE void mask_scores(float (&scores)[N], int first_key, const int (&limits)[2]) {
    if (first_key + 2 * N <= min(limits[0], limits[1]))
        return;
#pragma unroll
    for (int i = 0; i < N; i++)
        if (first_key + i / 4 * 8 + lane_index() % 4 * 2 + i % 2 >= limits[i / 2 % 2])
            scores[i] = -INFINITY;
}

template <int N>
DEVICE float highest_score(const float (&scores)[N], int query, float earlier) {
#pragma unroll
    for (int i = 2 * query; i < N; i += 4)
        earlier = fmaxf(earlier, fmaxf(scores[i], scores[i + 1]));
    return warp_reduce<4>(earlier, Larger());
}

/* Of a lane's two queries. The references are whole numbers, so that sums seldom need rescaling. */
struct RunningSoftmax {
    float reference[2] = {NO_SCORE_YET, NO_SCORE_YET}, mass[2] = {};

    /* Turns scores into weights, and gives what the sums so far must be multiplied by. */
    template <int N>
    DEVICE float2 weigh(float (&scores)[N]) {
        float rescale[2];
#pragma unroll
        for (int q = 0; q < 2; q++) {
            const float top = ceilf(highest_score(scores, q, reference[q]));
            rescale[q] = fast_exp2(reference[q] - top);
            reference[q] = top, mass[q] *= rescale[q];
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
            scores[i] = fast_exp2(scores[i] - reference[i / 2 % 2]);
            mass[i / 2 % 2] += scores[i];
        }
        return {rescale[0], rescale[1]};
    }

    DEVICE float total(int query) const {
        return warp_sum<4>(mass[query]);
    }
};

DEVICE bool warp_must_rescale(float2 by) {
    return __ballot_sync(ALL_LANES, by.x != 1 || by.y != 1);
}

template <int N>
DEVICE void rescale_sums(float (&sums)[N], float2 by) {
#pragma unroll
    for (int i = 0; i < N; i++)
        sums[i] *= i / 2 % 2 ? by.y : by.x;
}

/* The weights of 16 keys, as the left operand of the next product. */
DEVICE uint4 operand_from(const float *w) {
    return halves_from(float4{w[0], w[1], w[2], w[3]}, float4{w[4], w[5], w[6], w[7]});
}

DEVICE float reciprocal_of_mass(float mass) {
    return mass == 0 ? 0 : 1 / mass; /* A split may lie wholly ahead of a query. */
}
