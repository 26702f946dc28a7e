/* Chooses a row's experts from their scores. */
#pragma once

#include "backend/cuda/operations.cuh"

DEVICE float score_of(const route_op &r, float product, float squares) {
    const float logit = product * norm_factor(r.norm, squares, r.width);
    return r.softmax ? logit : 1 / (1 + expf(-logit));
}

/* A reader, as PlainRead, that bypasses the L1 cache. */
struct ReadFromL2 {
    template <class Use>
    DEVICE void operator()(Use use) const {
        use([](const auto *from) { return __ldcg(from); });
    }
};

/* One slot of a row. */
struct Slot {
    int expert;
    float weight;

    /* A warp calls this, and its lane i has slot i. */
    DEVICE void store(const routing &routes, int row) const {
        if (const int at = row * routes.n_slots + lane_index(); lane_index() < routes.n_slots)
            routes.experts[at] = expert, routes.weights[at] = weight;
    }
};

/* A warp calls this after the router has ended, and its lane i gets slot i. */
DEVICE Slot stored_slot(const routing &routes, int row) {
    const int at = row * routes.n_slots + lane_index();
    if (lane_index() >= routes.n_slots)
        return {NO_EXPERT, 0};
    return {__ldcg(routes.experts + at), __ldcg(routes.weights + at)};
}

/* A warp calls this, and its lanes have the keys of experts lane, lane + 32, and so on. It removes
 * the highest key, or the first among equals, and returns its expert. */
template <int PER_LANE>
DEVICE int take_best(uint32_t (&keys)[PER_LANE]) {
    uint32_t best = 0, where = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        if (keys[i] > best)
            best = keys[i], where = i * 32 + lane_index();
    const int winner = (int)~warp_max(best == warp_max(best) ? ~where : 0);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        keys[i] = i * 32 + lane_index() == winner ? 0 : keys[i];
    return winner;
}

/* A warp calls this, and its lane i gets slot i. It calls wait() before it calls score_at(k), which
 * returns the score of expert 32 k + i. */
template <int PER_LANE, class Wait, class Score>
DEVICE Slot choose_among(const route_op &r, Wait wait, Score score_at) {
    const int lane = lane_index(), n_slots = r.routes.n_slots;
    float scores[PER_LANE], biases[PER_LANE], highest = -INFINITY, total = 0;
    uint32_t keys[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        biases[i] = r.bias && i * 32 + lane < r.n_experts ? r.bias[i * 32 + lane] : 0;
    wait();
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        const int e = i * 32 + lane;
        scores[i] = e < r.n_experts ? score_at(i) : -INFINITY;
        keys[i] = e < r.n_experts ? sort_key(scores[i] + biases[i]) : 0;
        highest = fmaxf(highest, scores[i]);
    }
    int own = 0;
    float score = 0;
#pragma unroll 1
    for (int slot = 0; slot < n_slots; slot++) {
        const int winner = take_best(keys);
        float its_score = scores[0];
#pragma unroll
        for (int i = 1; i < PER_LANE; i++)
            its_score = winner / 32 == i ? scores[i] : its_score;
        its_score = __shfl_sync(ALL_LANES, its_score, winner % 32);
        if (lane == slot)
            own = winner, score = its_score;
    }
    if (r.softmax) { /* The scores so far are then logits, which rank alike. */
        highest = warp_reduce(highest, Larger());
#pragma unroll
        for (const float logit : scores)
            total += expf(logit - highest);
        total = warp_sum(total);
        score = lane < n_slots ? expf(score - highest) / total : 0;
    }
    const float share = score / (warp_sum(score) + 1e-20F);
    if (lane >= n_slots || share < r.min_share)
        return {NO_EXPERT, 0};
    return {own, r.scale * (r.normalize ? share : score)};
}
