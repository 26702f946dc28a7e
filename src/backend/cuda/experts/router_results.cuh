/* What the router passes to the kernels of the experts in decode, when those choose for themselves.
 * That saves the launch of a kernel that only chooses. */
#pragma once

#include "backend/cuda/experts/choice.cuh"
#include "backend/cuda/products/precomputed.cuh"

constexpr int MOST_CHOSEN_LATER = 384; /* This is a number of experts. */

/* It lies in the RouterScores of the scratch memory. */
struct RouterResults {
    static constexpr uint32_t NOT_CHOSEN = 0;

    float *scores;    /* [rows, n_experts] */
    uint32_t *keys;   /* [rows, n_experts], by which the experts are ranked */
    uint32_t *chosen; /* [rows, n_slots]: 1 + the expert. The router clears it; gate_up sets it. */
};

inline RouterResults router_results(const Device &device, int n_rows) {
    static_assert(2 * MOST_CHOSEN_LATER + MAX_EXPERTS_USED <= MAX_EXPERTS);
    uint32_t *keys = (uint32_t *)device.scratch + n_rows * MOST_CHOSEN_LATER;
    return {(float *)device.scratch, keys, keys + n_rows * MOST_CHOSEN_LATER};
}

/* Calls use(n) with a constant n such that 32 n is at least n_experts. */
template <class Use>
DEVICE auto with_experts_per_lane(int n_experts, Use use) {
    return n_experts <= 64    ? use(std::integral_constant<int, 2>())
           : n_experts <= 256 ? use(std::integral_constant<int, 8>())
                              : use(std::integral_constant<int, MOST_CHOSEN_LATER / 32>());
}

/* A warp calls this, and its lane i gets the expert with the ith highest key, for the first n_best.
 * It calls wait() before it reads the keys. */
template <class Wait>
DEVICE int best_experts(const uint32_t *all_keys, int n_experts, int n_best, Wait wait) {
    const uint32_t *from = precomputed(all_keys + lane_index());
    const int n_left = precomputed(n_experts - lane_index());
    return with_experts_per_lane(n_experts, [&](auto per_lane) {
        constexpr int PER_LANE = decltype(per_lane)::value;
        uint32_t keys[PER_LANE];
        wait();
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            keys[i] = i * 32 < n_left ? __ldcg(from + i * 32) : 0;
        int own = NO_EXPERT;
#pragma unroll 1
        for (int rank = 0; rank < n_best; rank++)
            if (const int best = take_best(keys); rank == lane_index())
                own = best;
        return own;
    });
}
