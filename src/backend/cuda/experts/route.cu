/* `route`, all in F32: one launch scores the experts, and a second chooses among them. */
#include "backend/cuda/experts/decode_scores.cuh"
#include "backend/cuda/experts/forms.cuh"
#include "backend/cuda/experts/prefill_scores.cuh"

namespace {

/* The second is the one that is guessed, if any is. */
struct Routers {
    route_op at[2];
};

/* For decode. The grid is (blocks of experts, blocks of rows, routers). */
template <int ROWS, int EXPERTS, int AT_ONCE>
__global__ void __launch_bounds__(SCORE_THREADS, ROWS == 1 ? 3 : 1)
    score(const __grid_constant__ Routers routers, int n_rows, RouterResults out) {
    using Team = ScoreTeam<ROWS, EXPERTS, AT_ONCE>;
    __shared__ typename Team::WarpSums sums;
    /* Unlike gate_up, the kernel for one row reads x only after its own wait. */
    if (out.is_for_one_row)
        let_next_kernel_start();
    const int which = ROWS == 1 ? blockIdx.z : 0;
    const route_op &r = routers.at[which];
    const Team team = {r, n_rows, (int)blockIdx.y * ROWS, (int)blockIdx.x * EXPERTS};
    team.run(sums, follow_previous_kernel, ReadFromL2(), [&](int at, float score, uint32_t key) {
        out.scores[which * r.n_experts + at] = score;
        if (out.keys)
            out.keys[which * r.n_experts + at] = key;
    });
    /* The last threads come first, as they have no scores to finish. */
    const int block = blockIdx.y * gridDim.x + blockIdx.x;
#pragma unroll 1
    for (int i = (block + 1) * SCORE_THREADS - 1 - threadIdx.x; i < out.n_mailboxes && which == 0;
         i += gridDim.x * gridDim.y * SCORE_THREADS)
        out.mailboxes[i] = NOT_POSTED;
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
    const dim3 grid(CEIL_DIV(o.route.n_experts, EXPERTS), CEIL_DIV(o.n_rows, ROWS),
                    out.guessed ? 2 : 1);
    Routers routers = {{o.route, out.guessed ? out.guessed->route : o.route}};
    routers.at[1].in = o.route.in;
    /* Asking for shared memory keeps blocks that start early from piling up. */
    const int padding = out.is_for_one_row ? device.shared_limit * 17 / 64 : 0;
    device.launch(score<ROWS, EXPERTS, AT_ONCE>, grid, SCORE_THREADS, padding, routers, o.n_rows,
                  out);
}

/* Larger blocks read less, once there are enough of them for the card. Only the kernels for one row
 * can score a guess. */
void launch_decode_scores(Device &device, const op &o, const RouterResults &out) {
    const int n_scores = o.n_rows > 1 ? o.n_rows * o.route.n_experts / device.n_multiprocessors : 0;
    if (n_scores >= 48)
        launch_score<8, 8, 1>(device, o, out);
    else if (n_scores >= 12)
        launch_score<4, 4, 2>(device, o, out);
    else if (n_scores >= 2)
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

size_t route_bytes(const backend *, const op *o) {
    if (o->pass == PASS_DECODE)
        return (size_t)o->n_rows * o->route.n_experts * sizeof(float);
    return prefill_scores::scratch_bytes(*o);
}

void run_route(backend *base, const op *o) {
    Device &device = device_of(base);
    float *scores = (float *)device.scratch;
    if (o->pass == PASS_PREFILL) {
        prefill_scores::launch(device, *o, scores);
        return launch_choose<true>(device, *o, scores);
    }
    RouterResults results = router_results(device, o);
    if (results.keys)
        return launch_decode_scores(device, *o, results);
    results.scores = scores;
    launch_decode_scores(device, *o, results);
    launch_choose<false>(device, *o, scores);
}
