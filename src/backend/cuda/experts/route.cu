/* `route`, all in F32: one launch scores the experts, and a second chooses among them. */
#include "backend/cuda/operations.cuh"

namespace {

constexpr int WARPS = 8;

/* A team of TEAM warps scores ROWS rows against EXPERTS experts, its lanes along the width. The
 * order of the sums depends on TEAM alone. The grid is (blocks of experts, blocks of rows). */
template <int ROWS, int EXPERTS, int TEAM>
__global__ void __launch_bounds__(WARPS * 32)
    score(const __grid_constant__ route_op r, int n_rows, float *scores) {
    __shared__ float sums[WARPS][ROWS][EXPERTS + 1]; /* and the row's squares */
    const int first_row = blockIdx.y * ROWS, team = warp_index() / TEAM;
    const int first_expert = (blockIdx.x * (WARPS / TEAM) + team) * EXPERTS;
    const auto router_row = [&](int i) {
        return r.router + (size_t)min(first_expert + i, r.n_experts - 1) * r.width;
    };
    if constexpr (TEAM > 1) {
        const float *needed = warp_index() < EXPERTS ? router_row(warp_index()) : r.norm.weight;
        if (needed && warp_index() <= EXPERTS)
            warp_prefetch((const uint8_t *)needed, r.width * sizeof(float));
    }
    TEAM > 1 ? take_turn() : await_earlier_kernels();

    float own[ROWS][EXPERTS + 1] = {};
    constexpr int AT_ONCE = 2, STRETCH = TEAM * 128;
#pragma unroll 1
    for (int first = threadIdx.x % (TEAM * 32) * 4; first < r.width; first += AT_ONCE * STRETCH)
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) {
            const bool inside = first + k * STRETCH < r.width;
            const int column = inside ? first + k * STRETCH : first;
            const float4 weight =
                r.norm.weight ? load_4(r.norm.weight + column) : float4{1, 1, 1, 1};
            float4 router[EXPERTS];
#pragma unroll
            for (int i = 0; i < EXPERTS; i++)
                router[i] = load_4(router_row(i) + column) * weight;
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                const float *in = r.in + (size_t)min(first_row + row, n_rows - 1) * r.width;
                const float4 x = inside ? load_4(in + column) : float4{};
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

#pragma unroll
        for (int k = 0; k < TEAM; k++)
            logit += sums[team * TEAM + k][row][i], squares += sums[team * TEAM + k][row][EXPERTS];
        logit *= norm_factor(r.norm, squares, r.width);
        if (first_row + row < n_rows && first_expert + i < r.n_experts)
            scores[(first_row + row) * r.n_experts + first_expert + i] =
                r.softmax ? logit : 1 / (1 + expf(-logit));
    }
}

/* A block of one warp chooses a row's experts. Lane i has experts i, i + 32, and so on. */
template <int PER_LANE>
__global__ void choose(const __grid_constant__ route_op r, const float *all_scores) {
    let_next_kernel_start();
    const int row = blockIdx.x, lane = lane_index(), n_slots = r.routes.n_slots;
    float scores[PER_LANE], biases[PER_LANE], highest = -INFINITY, total = 0;
    uint32_t keys[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
        biases[i] = r.bias && i * 32 + lane < r.n_experts ? r.bias[i * 32 + lane] : 0;
    await_earlier_kernels();
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        const int e = i * 32 + lane;
        scores[i] = e < r.n_experts ? all_scores[row * r.n_experts + e] : -INFINITY;
        keys[i] = e < r.n_experts ? sort_key(scores[i] + biases[i]) : 0;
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

template <int ROWS, int EXPERTS, int TEAM>
void launch_score(Device &device, const op &o, float *scores) {
    const auto kernel = score<ROWS, EXPERTS, TEAM>;
    if (TEAM == 1)
        device.keep_l1_cache((const void *)kernel);
    const dim3 grid(CEIL_DIV(o.route.n_experts, WARPS / TEAM * EXPERTS), CEIL_DIV(o.n_rows, ROWS));
    device.launch(kernel, grid, WARPS * 32, 0, o.route, o.n_rows, scores);
}

} // namespace

size_t route_bytes(const backend *base, const op *o) {
    return bytes_of<RouterScores>(base, o);
}

void run_route(backend *base, const op *o) {
    Device &device = device_of(base);
    Scratch scratch(device);
    float *scores = RouterScores(scratch, *o).values;
    if (o->pass == PASS_PREFILL)
        launch_score<8, 8, 1>(device, *o, scores);
    else if (o->n_rows > 1)
        launch_score<4, 2, WARPS>(device, *o, scores);
    else
        launch_score<1, 2, WARPS>(device, *o, scores);
    const int n = o->route.n_experts;
    device.launch(n <= 64    ? choose<2>
                  : n <= 256 ? choose<8>
                             : choose<MAX_EXPERTS / 32>,
                  o->n_rows, 32, 0, o->route, scores);
}
