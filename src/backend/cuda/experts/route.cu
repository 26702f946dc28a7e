/* `route`, all in F32: one launch scores the experts, and a second chooses among them. */
#include "backend/cuda/experts/choice.cuh"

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

/* For prefill: a block multiplies ROW_SIDE rows by SIDE experts, over one of N_SLICES slices of the
 * width. The grid is (blocks of experts, blocks of rows, slices). */
constexpr int SIDE = 64, N_SLICES = 8, SLICE_THREADS = 128, CHUNK = 32;

/* A slice's logits for a row, and then the sum of its squares. */
DEVICE float *slice_sums(float *all, const route_op &r, int row, int slice) {
    return all + ((size_t)row * N_SLICES + slice) * (r.n_experts + 1);
}

template <int ROW_SIDE>
__global__ void __launch_bounds__(SLICE_THREADS)
    score_slices(const __grid_constant__ route_op r, int n_rows, float *all_sums) {
    constexpr int LOADS = SIDE * CHUNK / 4 / SLICE_THREADS, ROW_LOADS = ROW_SIDE / 16,
                  ROWS = ROW_SIDE / 8, EXPERTS = 4;
    __shared__ float4 inputs[ROW_SIDE][CHUNK / 4 + 1], weights[SIDE][CHUNK / 4 + 1];
    const int first_row = blockIdx.y * ROW_SIDE, first_expert = blockIdx.x * SIDE;
    const int slice_width = ROUND_UP(CEIL_DIV(r.width, N_SLICES), CHUNK);
    const int end = min(((int)blockIdx.z + 1) * slice_width, r.width);
    const int line = threadIdx.x / 8, quad = threadIdx.x % 8; /* loads lines line + 16 i */
    float4 x[ROW_LOADS], w[LOADS], norm_weight;
    const auto fetch = [&](int first) {
        const int column = first + quad * 4;
        const auto at = [&](const float *rows, int index) {
            return column < end ? load_4(rows + (size_t)index * r.width + column) : float4{};
        };
        norm_weight = r.norm.weight ? at(r.norm.weight, 0) : float4{1, 1, 1, 1};
#pragma unroll
        for (int i = 0; i < ROW_LOADS; i++)
            x[i] = at(r.in, min(first_row + line + i * 16, n_rows - 1));
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            w[i] = at(r.router, min(first_expert + line + i * 16, r.n_experts - 1));
    };
    take_turn();

    float sums[ROWS][EXPERTS] = {},
          squares[ROW_LOADS] = {}; /* rows quad + 8 i, experts line + 16 j */
    fetch(blockIdx.z * slice_width);
#pragma unroll 1
    for (int first = blockIdx.z * slice_width; first < end; first += CHUNK) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < ROW_LOADS; i++)
            inputs[line + i * 16][quad] = x[i], squares[i] = add_dot(squares[i], x[i], x[i]);
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            weights[line + i * 16][quad] = w[i] * norm_weight;
        __syncthreads();
        fetch(first + CHUNK);
#pragma unroll
        for (int k = 0; k < CHUNK / 4; k++)
#pragma unroll
            for (int i = 0; i < ROWS; i++)
#pragma unroll
                for (int j = 0; j < EXPERTS; j++)
                    sums[i][j] =
                        add_dot(sums[i][j], inputs[quad + i * 8][k], weights[line + j * 16][k]);
    }
#pragma unroll
    for (int i = 0; i < ROWS * EXPERTS; i++) {
        const int row = first_row + quad + i / EXPERTS * 8,
                  expert = first_expert + line + i % EXPERTS * 16;
        if (row < n_rows && expert < r.n_experts)
            slice_sums(all_sums, r, row, blockIdx.z)[expert] = sums[i / EXPERTS][i % EXPERTS];
    }
#pragma unroll
    for (int i = 0; i < ROW_LOADS; i++) {
        const float total = warp_sum<8>(squares[i]);
        if (const int row = first_row + line + i * 16; row < n_rows && quad == 0 && blockIdx.x == 0)
            slice_sums(all_sums, r, row, blockIdx.z)[r.n_experts] = total;
    }
}

DEVICE float score_from_slices(float *all_sums, const route_op &r, int row, int expert) {
    float logit = 0, squares = 0;
#pragma unroll
    for (int slice = 0; slice < N_SLICES; slice++) {
        const float *sums = slice_sums(all_sums, r, row, slice);
        logit += sums[expert], squares += sums[r.n_experts];
    }
    return score_of(r, logit, squares);
}

/* A block of one warp chooses a row's experts. */
template <int PER_LANE, bool SLICED>
__global__ void choose(const __grid_constant__ route_op r, float *scores) {
    let_next_kernel_start();
    const int row = blockIdx.x;
    choose_among<PER_LANE>(r, await_earlier_kernels, [&](int k) {
        const int expert = k * 32 + lane_index();
        return SLICED ? score_from_slices(scores, r, row, expert)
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
    return (size_t)o->n_rows * N_SLICES * (o->route.n_experts + 1) * sizeof(float);
}

void run_route(backend *base, const op *o) {
    Device &device = device_of(base);
    float *scores = (float *)device.scratch;
    if (o->pass == PASS_PREFILL) {
        dim3 grid(CEIL_DIV(o->route.n_experts, SIDE), CEIL_DIV(o->n_rows, SIDE), N_SLICES);
        const bool fills_card = (int)(grid.x * grid.y * grid.z) >= device.n_multiprocessors;
        grid.y = fills_card ? grid.y : CEIL_DIV(o->n_rows, SIDE / 4);
        device.launch(fills_card ? score_slices<SIDE> : score_slices<SIDE / 4>, grid, SLICE_THREADS,
                      0, o->route, o->n_rows, scores);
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
