/* `route`, all in F32: blocks compute scores, and the last to finish a set of rows chooses. */
#pragma once

#include "backend/cuda/device.cuh"

constexpr int ROUTE_WARPS = 8; /* a block has a multiple of this many */

struct Router : route_op {
    int n_rows;
    float *scores; /* [n_rows, n_experts] */
    unsigned *tickets;
    int n_expert_blocks;

    Router() = default;
    Router(const Device &device, const op &o, int experts_per_block)
        : route_op(o.route), n_rows(o.n_rows), scores((float *)device.scratch),
          tickets(device.tickets), n_expert_blocks(CEIL_DIV(n_experts, experts_per_block)) {}
};

/* The shared expert needs no routes, so its first launch has room for the router's blocks. */
inline bool experts_take_over(const op *route, const op *experts) {
    return route && experts && route->kind == OP_ROUTE && experts->kind == OP_EXPERTS &&
           route->pass == PASS_DECODE && experts->pass == PASS_DECODE &&
           experts->experts.shared.gate.data;
}

/* A warp chooses one row's experts. Lane i holds the scores of experts i, i + 32, and so on. */
template <int PER_LANE>
DEVICE void choose(const route_op &r, int row, const float *all_scores) {
    const int lane = lane_index(), n_slots = r.routes.n_slots;
    float scores[PER_LANE], highest = -INFINITY, total = 0;
    uint32_t keys[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        const int e = i * 32 + lane;
        scores[i] = e < r.n_experts ? __ldcg(all_scores + e) : -INFINITY;
        keys[i] = e < r.n_experts ? sort_key(scores[i] + (r.bias ? r.bias[e] : 0)) : 0;
        highest = fmaxf(highest, scores[i]);
    }
    int own = 0; /* lane i ends up with slot i */
    float score = 0;
#pragma unroll 1
    for (int slot = 0; slot < n_slots; slot++) {
        uint32_t best = 0, where = 0;
        float its_score = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            if (keys[i] > best)
                best = keys[i], where = i * 32 + lane, its_score = scores[i];
        const int winner = (int)~warp_max(best == warp_max(best) ? ~where : 0);
        its_score = __shfl_sync(ALL_LANES, its_score, winner % 32);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            keys[i] = i * 32 + lane == winner ? 0 : keys[i];
        if (lane == slot)
            own = winner, score = its_score;
    }
    if (r.softmax) { /* then the scores so far are logits, which are in the same order */
        highest = warp_reduce(highest, Larger());
#pragma unroll
        for (const float logit : scores)
            total += expf(logit - highest);
        total = warp_sum(total);
        score = lane < n_slots ? expf(score - highest) / total : 0;
    }
    const float share = score / (warp_sum(score) + 1e-20F);
    if (lane < n_slots) {
        const bool off = share < r.min_share;
        r.routes.experts[row * n_slots + lane] = off ? (int)NO_EXPERT : own;
        r.routes.weights[row * n_slots + lane] = off ? 0 : r.scale * (r.normalize ? share : score);
    }
}

/* A team of TEAM warps scores ROWS rows against EXPERTS experts, its lanes along the width. */
template <int ROWS, int EXPERTS, int TEAM>
DEVICE void route_block(const Router &r, int expert_block, int row_block) {
    const int n_rows = r.n_rows;
    float *scores = r.scores;
    __shared__ float sums[TEAM == 1 ? ROUTE_WARPS : 32][ROWS]
                         [EXPERTS + 1]; /* and the row's squares */
    const int first_row = row_block * ROWS, team = warp_index() / TEAM;
    const int first_expert = (expert_block * (warp_count() / TEAM) + team) * EXPERTS;
    const auto router_row = [&](int i) {
        return r.router + (size_t)min(first_expert + i, r.n_experts - 1) * r.width;
    };
    if constexpr (TEAM > 1) {
        if (warp_index() == TEAM - 1 && r.norm.weight)
            warp_prefetch((const uint8_t *)r.norm.weight, r.width * sizeof(float));
        if (r.bias && threadIdx.x * 8 < (unsigned)r.n_experts)
            prefetch_line((const uint8_t *)(r.bias + threadIdx.x * 8));
        if (warp_index() % TEAM < EXPERTS)
            warp_prefetch((const uint8_t *)router_row(warp_index() % TEAM),
                          r.width * sizeof(float));
    }
    TEAM > 1 ? take_turn() : await_earlier_kernels();

    float own[ROWS][EXPERTS + 1] = {};
#pragma unroll(ROWS == 1 ? 3 : 2)
    for (int column = threadIdx.x % (TEAM * 32) * 4; column < r.width; column += TEAM * 128) {
        const float4 weight = r.norm.weight ? load_4(r.norm.weight + column) : float4{1, 1, 1, 1};
        float4 router[EXPERTS];
#pragma unroll
        for (int i = 0; i < EXPERTS; i++)
            router[i] = load_4(router_row(i) + column) * weight;
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const float4 x =
                load_4(r.in + (size_t)min(first_row + row, n_rows - 1) * r.width + column);
#pragma unroll
            for (int i = 0; i <= EXPERTS; i++)
                own[row][i] = add_dot(own[row][i], x, i < EXPERTS ? router[i % EXPERTS] : x);
        }
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++)
#pragma unroll
        for (int i = 0; i <= EXPERTS; i++) {
            const float sum = warp_sum(own[row][i]);
            if (lane_index() == 0)
                sums[warp_index()][row][i] = sum;
        }
    __syncthreads();

    for (int at = threadIdx.x % (TEAM * 32); at < ROWS * EXPERTS; at += TEAM * 32) {
        const int row = at / EXPERTS, i = at % EXPERTS;
        float logit = 0, squares = 0;
        for (int warp = team * TEAM; warp < (team + 1) * TEAM; warp++)
            logit += sums[warp][row][i], squares += sums[warp][row][EXPERTS];
        logit *= norm_factor(r.norm, squares, r.width);
        if (first_row + row < n_rows && first_expert + i < r.n_experts)
            scores[(first_row + row) * r.n_experts + first_expert + i] =
                r.softmax ? logit : 1 / (1 + expf(-logit));
    }

    const int row = first_row + warp_index();
    if (!is_last_block(r.tickets + row_block, r.n_expert_blocks) || warp_index() >= ROWS ||
        row >= n_rows)
        return;
    scores += row * r.n_experts;
    if (r.n_experts <= 64)
        choose<2>(r, row, scores);
    else if (r.n_experts <= 256)
        choose<8>(r, row, scores);
    else
        choose<MAX_EXPERTS / 32>(r, row, scores);
}

/* In decode, one row or four to a block: the same sums in the same order. */
constexpr int DECODE_ROUTE_EXPERTS = 2; /* of a team */

HOST_DEVICE int decode_route_blocks(const Router &r) {
    return r.n_expert_blocks * CEIL_DIV(r.n_rows, 4);
}

DEVICE void route_decode_block(const Router &r, int block) {
    if (r.n_rows == 1)
        route_block<1, DECODE_ROUTE_EXPERTS, ROUTE_WARPS>(r, block, 0);
    else
        route_block<4, DECODE_ROUTE_EXPERTS, ROUTE_WARPS>(r, block % r.n_expert_blocks,
                                                          block / r.n_expert_blocks);
}
