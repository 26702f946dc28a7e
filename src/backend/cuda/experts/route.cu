/* `route`, all in F32: one launch scores the experts, and a second chooses among them. */
#include "backend/cuda/experts/choice.cuh"
#include "backend/cuda/experts/prefill_scores.cuh"

namespace {

constexpr int WARPS = 8;

/* For decode: a block scores ROWS rows against EXPERTS experts, its threads along the width. The
 * order of the sums depends on neither. The grid is (blocks of experts, blocks of rows). */
template <int ROWS, int EXPERTS>
__global__ void __launch_bounds__(WARPS * 32)
    score(const __grid_constant__ route_op r, int n_rows, float *scores) {
    __shared__ float sums[WARPS][ROWS][EXPERTS + 1]; /* and the row's squares */
    const int first_row = blockIdx.y * ROWS, first_expert = blockIdx.x * EXPERTS;
    const auto router_row = [&](int i) {
        return r.router + (size_t)min(first_expert + i, r.n_experts - 1) * r.width;
    };
    const float *needed = warp_index() < EXPERTS ? router_row(warp_index()) : r.norm.weight;
    if (needed && warp_index() <= EXPERTS && blockIdx.y == 0)
        warp_prefetch((const uint8_t *)needed, r.width * sizeof(float));
    take_turn();

    float own[ROWS][EXPERTS + 1] = {};
    constexpr int AT_ONCE = 2, STRETCH = WARPS * 128;
#pragma unroll 1
    for (int first = threadIdx.x * 4; first < r.width; first += AT_ONCE * STRETCH)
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

    if (const int at = threadIdx.x; at < ROWS * EXPERTS) {
        const int row = at / EXPERTS, i = at % EXPERTS;
        float logit = 0, squares = 0;

#pragma unroll
        for (int k = 0; k < WARPS; k++)
            logit += sums[k][row][i], squares += sums[k][row][EXPERTS];
        if (first_row + row < n_rows && first_expert + i < r.n_experts)
            scores[(first_row + row) * r.n_experts + first_expert + i] =
                score_of(r, logit, squares);
    }
}

/* A block of one warp chooses a row's experts. */
template <int PER_LANE, bool SLICED>
__global__ void choose(const __grid_constant__ route_op r, float *scores) {
    let_next_kernel_start();
    const int row = blockIdx.x;
    choose_among<PER_LANE>(r, await_earlier_kernels, [&](int k) {
        const int expert = k * 32 + lane_index();
        return SLICED ? prefill_scores::score_at(scores, r, row, expert)
                      : scores[row * r.n_experts + expert];
    }).store(r.routes, row);
}

template <int ROWS, int EXPERTS>
void launch_score(Device &device, const op &o, float *scores) {
    const dim3 grid(CEIL_DIV(o.route.n_experts, EXPERTS), CEIL_DIV(o.n_rows, ROWS));
    device.launch(score<ROWS, EXPERTS>, grid, WARPS * 32, 0, o.route, o.n_rows, scores);
}

template <bool SLICED>
void launch_choose(Device &device, const op &o, float *scores) {
    const int n = o.route.n_experts;
    device.launch(n <= 64    ? choose<2, SLICED>
                  : n <= 256 ? choose<8, SLICED>
                  : n <= 384 ? choose<12, SLICED>
                             : choose<MAX_EXPERTS / 32, SLICED>,
                  o.n_rows, 32, 0, o.route, scores);
}

} // namespace

size_t route_bytes(const backend *base, const op *o) {
    if (o->pass == PASS_DECODE)
        return bytes_of<RouterScores>(base, o);
    return prefill_scores::scratch_bytes(*o);
}

void run_route(backend *base, const op *o) {
    Device &device = device_of(base);
    float *scores = (float *)device.scratch;
    if (o->pass == PASS_PREFILL) {
        prefill_scores::launch(device, *o, scores);
        return launch_choose<true>(device, *o, scores);
    }
    /* Larger blocks read less, once there are enough of them for the card. */
    const int n_scores = o->n_rows * o->route.n_experts / device.n_multiprocessors;
    if (n_scores >= 48)
        launch_score<8, 8>(device, *o, scores);
    else if (n_scores >= 12)
        launch_score<4, 4>(device, *o, scores);
    else if (o->n_rows > 1)
        launch_score<4, 2>(device, *o, scores);
    else
        launch_score<1, 2>(device, *o, scores);
    if (!experts_will_choose(device, o))
        launch_choose<false>(device, *o, scores);
}
