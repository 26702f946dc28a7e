/* `streams`, in F32. The first kernel updates a slice of each stream and multiplies it by its part
 * of the weights. The second adds up the slices, and mixes the streams into x. */
#include "backend/cuda/hybrid/hybrid.cuh"

namespace {

constexpr int WARPS = 8, SLICE = 4 * 32, OWN_PRODUCTS = N_MIXING / WARPS;
constexpr int SQUARES = N_MIXING; /* The place of the sum of squares among a slice's 32 sums. */
constexpr int MOST_BLOCK_ROWS = 8 * WARPS;

HOST_DEVICE int slice_count(const streams_op &o) {
    return CEIL_DIV(o.width, SLICE);
}

/* Four columns of a row's streams, after the step. */
DEVICE void take_step(float4 (&now)[N_STREAMS], const streams_op &o, size_t row, int column) {
    float *streams = o.streams + row * N_STREAMS * o.width + column;
    const float *mixing = o.mixing + row * N_MIXING;
    const float4 x = o.step == STREAMS_KEEP ? float4{} : load_4(o.x + row * o.width + column);
    float4 old[N_STREAMS], input = {};
#pragma unroll
    for (int i = 0; i < N_STREAMS; i++)
        now[i] = old[i] = o.step == STREAMS_START ? x : load_4(streams + i * o.width);
    if (o.step == STREAMS_UPDATE) {
#pragma unroll
        for (int i = 0; i < N_STREAMS; i++)
            input = add_scaled(input, old[i], mixing[MIXING_PRE + i]);
#pragma unroll
        for (int j = 0; j < N_STREAMS; j++) {
            now[j] = add_scaled(x, input, -1) * mixing[MIXING_POST + j];
#pragma unroll
            for (int i = 0; i < N_STREAMS; i++)
                now[j] = add_scaled(now[j], old[i], mixing[MIXING_C + i * N_STREAMS + j]);
        }
    }
#pragma unroll
    for (int j = 0; j < N_STREAMS; j++)
        if (o.step != STREAMS_KEEP)
            *(float4 *)(streams + j * o.width) = now[j];
}

/* A warp asks the L2 cache for the block's slice of a row's streams and of its x. */
DEVICE void prefetch_slice(const streams_op &o, size_t row) {
    const int stream = lane_index() / 4, column = blockIdx.x * SLICE + lane_index() % 4 * 32;
    const float *from =
        stream < N_STREAMS ? o.streams + (row * N_STREAMS + stream) * o.width : o.x + row * o.width;
    if (stream <= N_STREAMS && column < o.width)
        prefetch_line((const uint8_t *)(from + column));
}

/* Each warp updates a row of its own, and has its own rows of the weights. Grid: slices, rows. */
__global__ void __launch_bounds__(WARPS * 32)
    step_and_multiply(const __grid_constant__ streams_op o, float *sums, int n_rows,
                      int block_rows) {
    __shared__ float4 updated[WARPS][N_STREAMS][32];
    const int column = blockIdx.x * SLICE + lane_index() * 4;
    const int end = min((int)(blockIdx.y + 1) * block_rows, n_rows);
    const bool exists = column < o.width;
    const auto sums_of = [&](size_t row) { return sums + (row * gridDim.x + blockIdx.x) * 32; };
    float4 weights[OWN_PRODUCTS][N_STREAMS] = {};
#pragma unroll
    for (int i = 0; i < OWN_PRODUCTS * N_STREAMS; i++)
        if (exists && o.weights)
            weights[i / N_STREAMS][i % N_STREAMS] =
                load_4(o.weights + (size_t)(warp_index() * OWN_PRODUCTS * N_STREAMS + i) * o.width +
                       column);
    follow_previous_kernel();

    for (int first = blockIdx.y * block_rows; first < end; first += WARPS) {
        const int row = first + warp_index();
        if (row + WARPS < end)
            prefetch_slice(o, row + WARPS);
        float4 now[N_STREAMS] = {};
        if (exists && row < end)
            take_step(now, o, row, column);
        if (!o.weights)
            continue;
        if (row < end) {
            float squares = 0;
#pragma unroll
            for (int i = 0; i < N_STREAMS; i++) {
                updated[warp_index()][i][lane_index()] = now[i];
                squares = add_dot(squares, now[i], now[i]);
            }
            squares = warp_sum(squares);
            if (lane_index() == 0)
                sums_of(row)[SQUARES] = squares;
        }
        __syncthreads();
        for (int r = 0; r < min(WARPS, end - first); r++)
#pragma unroll
            for (int m = 0; m < OWN_PRODUCTS; m++) {
                float product = 0;
#pragma unroll
                for (int i = 0; i < N_STREAMS; i++)
                    product = add_dot(product, weights[m][i], updated[r][i][lane_index()]);
                product = warp_sum(product);
                if (lane_index() == 0)
                    sums_of(first + r)[warp_index() * OWN_PRODUCTS + m] = product;
            }
        __syncthreads();
    }
}

/* Sinkhorn's iterations, by a warp whose first 16 lanes hold the scores of C and get C. The matrix
 * stays as it is, and only the factors of its rows and columns change. Every lane computes all of
 * them, which is quicker than to exchange sums in each iteration. */
DEVICE float sinkhorn(const streams_op &o, float score) {
    float own = __expf(score - warp_reduce<N_STREAMS>(score, Larger()));
    own = __fdividef(own, warp_sum<N_STREAMS>(own)) + o.eps;
    float c[N_STREAMS * N_STREAMS];
#pragma unroll
    for (int i = 0; i < N_STREAMS * N_STREAMS; i++)
        c[i] = __shfl_sync(ALL_LANES, own, i);

    struct Factors {
        float values[N_STREAMS] = {1, 1, 1, 1}, inverses[N_STREAMS] = {1, 1, 1, 1};
    } rows, columns;
    const auto normalize = [&](Factors &lines, const Factors &across, int stride, int step) {
#pragma unroll
        for (int i = 0; i < N_STREAMS; i++) {
            lines.inverses[i] *= o.eps;
#pragma unroll
            for (int j = 0; j < N_STREAMS; j++)
                lines.inverses[i] =
                    fmaf(c[i * stride + j * step], across.values[j], lines.inverses[i]);
            lines.values[i] = __fdividef(1, lines.inverses[i]);
        }
    };
#pragma unroll 1
    for (int i = 0; i < o.n_iterations; i++) {
        if (i > 0)
            normalize(rows, columns, N_STREAMS, 1);
        normalize(columns, rows, 1, N_STREAMS);
    }
#pragma unroll
    for (int i = 0; i < N_STREAMS; i++) {
        own *= lane_index() / N_STREAMS == i ? rows.values[i] : 1;
        own *= lane_index() % N_STREAMS == i ? columns.values[i] : 1;
    }
    return own;
}

/* A block mixes a row's streams into x, a lane having four columns at a time. Each warp finds the
 * coefficients for itself, a lane for each, and the last one only stores them for the next step.
 * Grid: rows, and blocks that share out the columns. */
__global__ void __launch_bounds__((WARPS + 1) * 32)
    mix(const __grid_constant__ streams_op o, const float *sums) {
    const size_t row = blockIdx.x;
    const int lane = lane_index(), n_warps = warp_count() - 1;
    const bool keeps_mixing = warp_index() == n_warps;
    const bool has_coefficient = o.weights && lane < N_MIXING;
    const float scale = has_coefficient ? o.scales[min(lane / N_STREAMS, 2)] : 0;
    const float bias = has_coefficient ? o.bias[lane] : 0;
    await_earlier_kernels();
    if (keeps_mixing && (!o.weights || blockIdx.y > 0))
        return;
    int column = keeps_mixing ? o.width : (blockIdx.y * n_warps + warp_index()) * SLICE + lane * 4;
    float4 streams[N_STREAMS] = {};
    const auto load_streams = [&] {
#pragma unroll
        for (int i = 0; i < N_STREAMS; i++)
            if (column < o.width)
                streams[i] = load_4(o.streams + (row * N_STREAMS + i) * o.width + column);
    };
    load_streams();

    float score = 0, pre = 1.0F / N_STREAMS;
    if (o.weights) {
        const int n_slices = slice_count(o);
        const float *own_sums = sums + row * n_slices * 32 + min(lane, SQUARES);
        float sum = 0;
#pragma unroll 32
        for (int slice = 0; slice < n_slices; slice++)
            sum += own_sums[slice * 32];
        const float squares = __shfl_sync(ALL_LANES, sum, SQUARES);
        score = sum * rsqrtf(squares / (float)(N_STREAMS * o.width) + o.rms_eps) * scale + bias;
        pre = logistic(score) + o.eps;
    }
    /* The next kernel floods the memory with requests for its weights, which would hold up the
     * reads above. The condition only makes this wait for them. */
    if (pre != -1)
        let_next_kernel_start();
    if (keeps_mixing) {
        constexpr int N_ENTRIES = N_STREAMS * N_STREAMS;
        float *mixing = o.mixing + row * N_MIXING;
        if (lane < MIXING_C)
            mixing[lane] = lane < MIXING_POST ? pre : 2 * logistic(score);
        const float c = sinkhorn(o, __shfl_sync(ALL_LANES, score, MIXING_C + lane % N_ENTRIES));
        if (lane < N_ENTRIES)
            mixing[MIXING_C + lane] = c;
        return;
    }

    float shares[N_STREAMS];
#pragma unroll
    for (int i = 0; i < N_STREAMS; i++)
        shares[i] = __shfl_sync(ALL_LANES, pre, MIXING_PRE + i);
#pragma unroll 1
    while (column < o.width) {
        float4 x = {};
#pragma unroll
        for (int i = 0; i < N_STREAMS; i++)
            x = add_scaled(x, streams[i], shares[i]);
        float *to = o.x + row * o.width + column;
        column += gridDim.y * n_warps * SLICE;
        load_streams();
        *(float4 *)to = x;
    }
}

struct Buffers {
    float *sums; /* [n_rows, slices, 32] */

    Buffers(Scratch &scratch, const op &o)
        : sums(scratch.take<float>((size_t)o.n_rows * slice_count(o.streams) * 32)) {}
};

} // namespace

const char *streams_unsupported(const backend *, const op *o) {
    return o->streams.width % 4 ? "the width must be a multiple of 4" : nullptr;
}

size_t streams_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_streams(backend *base, const op *o) {
    Device &device = device_of(base);
    const streams_op &what = o->streams;
    Scratch scratch(device);
    const Buffers b(scratch, *o);
    const int n_slices = slice_count(what), n_warps = MIN(n_slices, WARPS);
    /* A block reads its weights once, so it takes as many rows as leave four blocks to a
     * multiprocessor. */
    const int share = o->n_rows * n_slices / (4 * device.n_multiprocessors);
    const int block_rows = MIN(ROUND_UP(share + 1, WARPS), MOST_BLOCK_ROWS);
    device.launch(step_and_multiply, dim3(n_slices, CEIL_DIV(o->n_rows, block_rows)), WARPS * 32, 0,
                  what, b.sums, o->n_rows, block_rows);
    const bool fills_card = o->n_rows >= 4 * device.n_multiprocessors;
    device.launch(mix, dim3(o->n_rows, fills_card ? 1 : CEIL_DIV(n_slices, n_warps)),
                  (n_warps + 1) * 32, 0, what, (const float *)b.sums);
}
