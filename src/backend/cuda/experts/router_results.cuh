/* What the router passes to the kernels of the experts in decode, when those choose for themselves.
 * That saves the launch of a kernel that only chooses. */
#pragma once

#include "backend/cuda/experts/choice.cuh"
#include "backend/cuda/mailbox.cuh"
#include "backend/cuda/products/precomputed.cuh"

constexpr int MOST_CHOSEN_LATER = 384; /* This is a number of experts. */
static_assert(2 * MOST_CHOSEN_LATER <= MAX_EXPERTS, "a row's scores leave room for a guess");

/* Calls use(n) with a constant n such that 32 n is at least n_experts. */
template <class Use>
DEVICE auto with_experts_per_lane(int n_experts, Use use) {
    return n_experts <= 64    ? use(std::integral_constant<int, 2>())
           : n_experts <= 256 ? use(std::integral_constant<int, 8>())
                              : use(std::integral_constant<int, MOST_CHOSEN_LATER / 32>());
}

/* They lie at the start of the scratch memory. A guess is scored as one more row. */
struct RouterResults {
    float *scores;  /* [rows, n_experts] */
    uint32_t *keys; /* [rows, n_experts], by which the experts are ranked */
    /* The router clears these. They are for each pair's expert, or for one row's hidden values. */
    uint32_t *mailboxes;
    int n_mailboxes;
    bool is_for_one_row;
    const op *guessed; /* A later router, which is tried on this one's input, or NULL. */

    RouterResults() = default;
    RouterResults(Scratch &scratch, int n_rows, int mailbox_count)
        : scores(scratch.take<float>(n_rows * MAX_EXPERTS)),
          keys(scratch.take<uint32_t>((n_rows + 1) * MOST_CHOSEN_LATER)),
          mailboxes(scratch.take<uint32_t>(mailbox_count)), n_mailboxes(mailbox_count),
          is_for_one_row(false), guessed(nullptr) {}

    /* A warp calls this after the router has ended, and its lane i gets slot i. Without keys, the
     * router has stored the routes. */
    DEVICE Slot slot_of(const route_op &r, const routing &routes, int row) const {
        if (!keys)
            return stored_slot(routes, row);
        const float *own = scores + row * r.n_experts + lane_index();
        return with_experts_per_lane(r.n_experts, [&](auto per_lane) {
            return choose_among<decltype(per_lane)::value>(
                r, [] {}, [&](int k) { return __ldcg(own + k * 32); });
        });
    }

    /* The same for the experts of the first n_best slots alone, which is quicker. It calls wait()
     * before it reads the router's results. */
    template <class Wait>
    DEVICE int expert_of(const route_op &r, const routing &routes, int row, int n_best,
                         Wait wait) const {
        if (!keys)
            return wait(), stored_slot(routes, row).expert;
        const uint32_t *from = precomputed(keys + row * r.n_experts + lane_index());
        const int n_left = precomputed(r.n_experts - lane_index());
        return with_experts_per_lane(r.n_experts, [&](auto per_lane) {
            constexpr int PER_LANE = decltype(per_lane)::value;
            uint32_t own_keys[PER_LANE];
            wait();
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                own_keys[i] = i * 32 < n_left ? __ldcg(from + i * 32) : 0;
            int own = NO_EXPERT;
#pragma unroll 1
            for (int rank = 0; rank < n_best; rank++)
                if (const int best = take_best(own_keys); rank == lane_index())
                    own = best;
            return own;
        });
    }
};
