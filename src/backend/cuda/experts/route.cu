/* `route`, all in F32: one launch scores the experts, and a second chooses among them. */
#include "backend/cuda/experts/decode_scores.cuh"
#include "backend/cuda/experts/prefill_scores.cuh"
#include "backend/cuda/experts/router_results.cuh"

namespace {

/* For decode. The grid is (blocks of experts, blocks of rows). */
template <int ROWS, int EXPERTS, int AT_ONCE>
__global__ void __launch_bounds__(SCORE_THREADS, ROWS == 1 ? 3 : 1)
    score(const __grid_constant__ route_op r, int n_rows, RouterResults out) {
    using Team = ScoreTeam<ROWS, EXPERTS, AT_ONCE>;
    __shared__ typename Team::WarpSums sums;
    const Team team = {r, n_rows, (int)blockIdx.y * ROWS, (int)blockIdx.x * EXPERTS};
    /* The first block's last threads, which have no scores to finish, clear the choices. */
    const int n_pairs = out.keys && blockIdx.x + blockIdx.y == 0 ? n_rows * r.routes.n_slots : 0;
    const int pair = precomputed(n_pairs - SCORE_THREADS + (int)threadIdx.x);
    team.run(sums, follow_previous_kernel, ReadFromL2(), [&](int at, float score, uint32_t key) {
        out.scores[at] = score;
        if (out.keys)
            out.keys[at] = key;
    });
    if (pair >= 0)
        out.chosen[pair] = RouterResults::NOT_CHOSEN;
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

template <int ROWS, int EXPERTS, int AT_ONCE>
void launch_score(Device &device, const op &o, const RouterResults &out) {
    const dim3 grid(CEIL_DIV(o.route.n_experts, EXPERTS), CEIL_DIV(o.n_rows, ROWS));
    device.launch(score<ROWS, EXPERTS, AT_ONCE>, grid, SCORE_THREADS, 0, o.route, o.n_rows, out);
}

/* Larger blocks read less, once there are enough of them for the card. */
void launch_decode_scores(Device &device, const op &o, const RouterResults &out) {
    const int n_scores = o.n_rows * o.route.n_experts / device.n_multiprocessors;
    if (n_scores >= 48)
        launch_score<8, 8, 1>(device, o, out);
    else if (n_scores >= 12)
        launch_score<4, 4, 2>(device, o, out);
    else if (n_scores >= 2 && o.n_rows > 1)
        launch_score<4, 2, 2>(device, o, out);
    else if (o.route.width <= 2 * SCORE_STRETCH)
        launch_score<1, 2, 2>(device, o, out);
    else
        launch_score<1, 2, 6>(device, o, out);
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
    if (experts_will_choose(device, o))
        return launch_decode_scores(device, *o, router_results(device, o->n_rows));
    launch_decode_scores(device, *o, {scores, nullptr, nullptr});
    launch_choose<false>(device, *o, scores);
}
