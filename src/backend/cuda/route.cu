/* `route`, all in F32: blocks compute scores, and the last to finish a set of rows chooses. */
#include "backend/cuda/operations.cuh"

namespace {

constexpr int WARPS = 8;

/* A warp finds what a softmax over a row's logits makes of one of them. */
DEVICE float softmax_of(float logit, const float *logits, int n) {
    float highest = -INFINITY, total = 0;
    for (int e = lane_index(); e < n; e += 32)
        highest = fmaxf(highest, __ldcg(logits + e));
    highest = warp_reduce(highest, Larger());
    for (int e = lane_index(); e < n; e += 32)
        total += expf(__ldcg(logits + e) - highest);
    return expf(logit - highest) / warp_sum(total);
}

/* A warp chooses one row's experts. `keys` is shared memory for one per expert. */
DEVICE void choose(const route_op &r, int row, const float *scores, uint32_t *keys) {
    const int lane = lane_index(), n_slots = r.routes.n_slots;
    for (int e = lane; e < r.n_experts; e += 32)
        keys[e] = sort_key(__ldcg(scores + e) + (r.bias ? r.bias[e] : 0));
    int own = 0; /* lane i ends up with slot i */
    for (int slot = 0; slot < n_slots; slot++) {
        uint32_t best = 0, where = 0;
        for (int e = lane; e < r.n_experts; e += 32)
            if (keys[e] > best)
                best = keys[e], where = e;
        const int winner = (int)~warp_max(best == warp_max(best) ? ~where : 0);
        if (lane == winner % 32)
            keys[winner] = 0;
        if (lane == slot)
            own = winner;
    }
    float score = __ldcg(scores + own);
    if (r.softmax) /* then the scores so far are logits, which are in the same order */
        score = softmax_of(score, scores, r.n_experts);
    score = lane < n_slots ? score : 0;
    const float share = score / (warp_sum(score) + 1e-20F);
    if (lane < n_slots) {
        const bool off = share < r.min_share;
        r.routes.experts[row * n_slots + lane] = off ? (int)NO_EXPERT : own;
        r.routes.weights[row * n_slots + lane] = off ? 0 : r.scale * (r.normalize ? share : score);
    }
}

/* A team of TEAM warps scores ROWS rows against EXPERTS experts, its lanes along the width. */
template <int ROWS, int EXPERTS, int TEAM>
__global__ void __launch_bounds__(WARPS * 32)
    route(const __grid_constant__ route_op r, int n_rows, float *scores, unsigned *tickets) {
    __shared__ float sums[WARPS][ROWS][EXPERTS + 1]; /* and the row's squares */
    const int first_row = blockIdx.y * ROWS, team = warp_index() / TEAM;
    const int first_expert = (blockIdx.x * (WARPS / TEAM) + team) * EXPERTS;
    const auto router_row = [&](int i) {
        return r.router + (size_t)min(first_expert + i, r.n_experts - 1) * r.width;
    };
    if constexpr (TEAM > 1) {
        if (warp_index() == WARPS - 1 && r.norm.weight)
            warp_prefetch((const uint8_t *)r.norm.weight, r.width * sizeof(float));
        if (r.bias && threadIdx.x * 8 < (unsigned)r.n_experts)
            prefetch_line((const uint8_t *)(r.bias + threadIdx.x * 8));
        if (warp_index() < EXPERTS)
            warp_prefetch((const uint8_t *)router_row(warp_index()), r.width * sizeof(float));
    }
    TEAM > 1 ? take_turn() : await_earlier_kernels();

    float own[ROWS][EXPERTS + 1] = {};
#pragma unroll 2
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
    if (is_last_block(tickets + blockIdx.y, gridDim.x) && warp_index() < ROWS && row < n_rows)
        choose(r, row, scores + row * r.n_experts,
               (uint32_t *)shared_memory() + warp_index() * r.n_experts);
}

template <int ROWS, int EXPERTS, int TEAM>
void launch_route(Device &device, const op &o) {
    const route_op &r = o.route;
    const dim3 grid(CEIL_DIV(r.n_experts, WARPS / TEAM * EXPERTS), CEIL_DIV(o.n_rows, ROWS));
    device.launch(route<ROWS, EXPERTS, TEAM>, grid, WARPS * 32,
                  ROWS * r.n_experts * sizeof(uint32_t), r, o.n_rows, (float *)device.scratch,
                  device.tickets);
}

} // namespace

size_t route_bytes(const backend *, const op *o) {
    return (size_t)o->n_rows * o->route.n_experts * sizeof(float);
}

void run_route(backend *base, const op *o) {
    if (o->pass == PASS_PREFILL)
        launch_route<8, 8, 1>(device_of(base), *o);
    else if (o->n_rows == 1) /* the same sums in the same order, with less to do */
        launch_route<1, 1, WARPS>(device_of(base), *o);
    else
        launch_route<4, 2, WARPS>(device_of(base), *o);
}
