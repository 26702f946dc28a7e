#include "backend/cuda/split/exact_experts.cuh"

#include "backend/cuda/split/byte_mma.cuh"
#include "backend/cuda/split/weight_runs.cuh"

namespace {

/* A block multiplies BLOCK_ROWS rows of a matrix by an item, STRETCH_RUNS runs at a time. */
constexpr int BLOCK_ROWS = 64, STRETCH_RUNS = 8, THREADS = BLOCK_ROWS * STRETCH_RUNS;
/* Four warps share out the rows, and four such teams the item's tiles of 8 pairs. */
constexpr int N_TEAMS = 4, TEAM_TILES = 4, MOST_ITEM_PAIRS = N_TEAMS * TEAM_TILES * 8;
constexpr int LINE_BYTES = STRETCH_RUNS * 32 + 16; /* padded, so that eight rows cover the banks */

/* The grid is (blocks of rows, items, matrices). */
struct ExactProduct {
    RowMatrix matrices[2];
    float *outputs[2];
    ExactInputs in;
    const PairItem *items;
    const int32_t *order;
    int n_slots;     /* 0 for the down matrix, which reads by place and writes by pair */
    int room;        /* the pairs that shared memory holds */
    int float_lanes; /* as in expert_split */

    DEVICE size_t input_row(int place) const {
        return n_slots ? order[place] / n_slots : place;
    }
    DEVICE void write(int place, int row, float value) const {
        const int n_out = matrices[blockIdx.z].n_out;
        if (row < n_out)
            outputs[blockIdx.z][(size_t)(n_slots ? place : order[place]) * n_out + row] = value;
    }
};

/* A stretch in shared memory. */
struct Stretch {
    float4 *scales; /* [run][row]: both halves' scales, then their minimums */
    float4 *runs;   /* [run][pair], as in ExactInputs */
    uint8_t *weights, *inputs;
    int32_t *input_rows;
    int room;

    DEVICE explicit Stretch(int n_pairs)
        : scales((float4 *)shared_memory()), runs(scales + STRETCH_RUNS * (BLOCK_ROWS + 1)),
          weights((uint8_t *)(runs + STRETCH_RUNS * n_pairs)),
          inputs(weights + BLOCK_ROWS * LINE_BYTES),
          input_rows((int32_t *)(inputs + n_pairs * LINE_BYTES)), room(n_pairs) {}

    static constexpr int bytes(int n_pairs) {
        return (BLOCK_ROWS + 1 + n_pairs) * (STRETCH_RUNS * 16 + LINE_BYTES + 4);
    }
    DEVICE float4 &scales_of(int run, int row) const {
        return scales[run * (BLOCK_ROWS + 1) + row];
    }
};

/* Runs past a row's end, and pairs past the item's in its last tile, become zeros. */
DEVICE void fetch_inputs(const Stretch &to, const ExactInputs &in, int n_pairs, int first_run) {
    const int n_runs = in.width / 32;
    for (int i = threadIdx.x; i < ROUND_UP(n_pairs, 8) * STRETCH_RUNS; i += THREADS) {
        const int pair = i / STRETCH_RUNS, run = i % STRETCH_RUNS;
        const bool is_real = pair < n_pairs && first_run + run < n_runs;
        const size_t at = is_real ? (size_t)to.input_rows[pair] * n_runs + first_run + run : 0;
        uint8_t *bytes = to.inputs + pair * LINE_BYTES + run * 32;
        copy_async(bytes, in.bytes + at * 32, is_real);
        copy_async(bytes + 16, in.bytes + at * 32 + 16, is_real);
        copy_async(to.runs + run * to.room + pair, in.runs + at, is_real);
    }
    copies_commit();
}

/* A sum that starts as the bits of this float becomes a float again by one subtraction. */
constexpr float ROUNDER = 0x1.8p23F;

template <bool HALVES, bool MINIMUMS>
DEVICE void add_run(float (&sums)[4], uint4 weights, uint2 inputs, const float4 (&scales)[2],
                    const float4 *runs) {
    const uint32_t start = __float_as_uint(ROUNDER);
    const uint4 first = byte_mma({start, start, start, start}, weights.x, weights.y, inputs.x);
    const uint4 second = byte_mma(HALVES ? uint4{start, start, start, start} : first, weights.z,
                                  weights.w, inputs.y);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float4 &w = scales[i / 2], x = runs[i % 2];
        const auto dot = [&](uint4 all) { return __uint_as_float(word_of(all, i)) - ROUNDER; };
        float term = __fmul_rn(dot(HALVES ? first : second), w.x);
        if (MINIMUMS)
            term = fmaf(HALVES ? x.z : x.y, w.z, term);
        if (HALVES)
            term = fmaf(dot(second), w.y, term);
        if (HALVES && MINIMUMS)
            term = fmaf(x.w, w.w, term);
        sums[i] = fmaf(term, x.x, sums[i]);
    }
}

DEVICE int first_pair_of(int tile) {
    return (tile * N_TEAMS + warp_index() / 4) * 8;
}

template <bool HALVES, bool MINIMUMS>
DEVICE void multiply_stretch(float (&sums)[TEAM_TILES][4], const Stretch &s, int n_pairs) {
    const int lane = lane_index(), first_row = warp_index() % 4 * 16;
    const uint8_t *weights = s.weights + (first_row + lane % 16) * LINE_BYTES + lane / 16 * 16;
    /* One load serves two tiles. The second may lie past the item, and then the first stands in. */
    const auto inputs_of = [&](int tile) {
        const int pair = first_pair_of(tile + (lane >= 16 && first_pair_of(tile + 1) < n_pairs));
        return s.inputs + (pair + lane % 8) * LINE_BYTES + lane / 8 % 2 * 16;
    };
#pragma unroll 1
    for (int run = 0; run < STRETCH_RUNS; run++) {
        const uint4 a = load_matrices(weights + run * 32);
        const float4 scales[2] = {s.scales_of(run, first_row + lane / 4),
                                  s.scales_of(run, first_row + lane / 4 + 8)};
        const float4 *runs = s.runs + run * s.room + lane % 4 * 2;
#pragma unroll
        for (int tile = 0; tile < TEAM_TILES; tile += 2) {
            if (first_pair_of(tile) >= n_pairs)
                break;
            const uint4 b = load_matrices(inputs_of(tile) + run * 32);
            add_run<HALVES, MINIMUMS>(sums[tile], a, {b.x, b.y}, scales,
                                      runs + first_pair_of(tile));
            if (first_pair_of(tile + 1) < n_pairs)
                add_run<HALVES, MINIMUMS>(sums[tile + 1], a, {b.z, b.w}, scales,
                                          runs + first_pair_of(tile + 1));
        }
    }
}

/* Each thread decodes one run of each stretch. The threads of a row fetch it a kilobyte ahead. */
__global__ void __launch_bounds__(THREADS, 2)
    multiply_runs(const __grid_constant__ ExactProduct p) {
    take_turn();
    const PairItem item = p.items[blockIdx.y];
    if (item.count == 0)
        return;
    const RowMatrix &m = p.matrices[blockIdx.z];
    const Stretch s(p.room);
    const int own_row = threadIdx.x / STRETCH_RUNS, own_run = threadIdx.x % STRETCH_RUNS;
    const uint8_t *row = m.row(item.plane, blockIdx.x * BLOCK_ROWS + own_row);
    const int n_runs = m.n_in / 32, stretch_bytes = m.row_bytes * STRETCH_RUNS / n_runs;
    int ahead = own_run * 128;
    if ((int)threadIdx.x < item.count)
        s.input_rows[threadIdx.x] = (int32_t)p.input_row(item.first + threadIdx.x);
    float sums[TEAM_TILES][4] = {};
    for (int first = 0, reach = 1024; first < n_runs;
         first += STRETCH_RUNS, reach += stretch_bytes) {
        if (ahead < min(reach, m.row_bytes))
            prefetch_line(row + ahead), ahead += STRETCH_RUNS * 128;
        __syncthreads();
        fetch_inputs(s, p.in, item.count, first);
        const WeightRun run =
            first + own_run < n_runs ? decode_run(m, row, first + own_run) : WeightRun{};
        uint4 *bytes = (uint4 *)(s.weights + own_row * LINE_BYTES) + own_run * 2;
        bytes[0] = run.halves[0].bytes, bytes[1] = run.halves[1].bytes;
        s.scales_of(own_run, own_row) = {run.halves[0].scale, run.halves[1].scale,
                                         run.halves[0].minimum, run.halves[1].minimum};
        copies_wait<0>();
        __syncthreads();
        if (first_pair_of(0) >= item.count)
            continue;
        if (m.has_halves)
            m.has_minimums ? multiply_stretch<true, true>(sums, s, item.count)
                           : multiply_stretch<true, false>(sums, s, item.count);
        else
            m.has_minimums ? multiply_stretch<false, true>(sums, s, item.count)
                           : multiply_stretch<false, false>(sums, s, item.count);
    }
#pragma unroll
    for (int i = 0; i < TEAM_TILES * 4; i++)
        if (const int pair = first_pair_of(i / 4) + lane_index() % 4 * 2 + i % 2; pair < item.count)
            p.write(item.first + pair,
                    blockIdx.x * BLOCK_ROWS + warp_index() % 4 * 16 + lane_index() / 4 +
                        i / 2 % 2 * 8,
                    sums[i / 4][i % 4]);
}

/* Each thread is one lane of the CPU's vectors, for FLOAT_ROWS rows and FLOAT_PAIRS pairs. */
constexpr int FLOAT_ROWS = 4, FLOAT_PAIRS = 8;

__global__ void multiply_floats(const __grid_constant__ ExactProduct p) {
    take_turn();
    const PairItem item = p.items[blockIdx.y];
    const RowMatrix &m = p.matrices[blockIdx.z];
    const int first_row = blockIdx.x * BLOCK_ROWS + threadIdx.x / p.float_lanes * FLOAT_ROWS;
    const int lane = threadIdx.x % p.float_lanes, end = item.first + item.count;
    for (int first = item.first; first < end; first += FLOAT_PAIRS) {
        const float *inputs[FLOAT_PAIRS];
#pragma unroll
        for (int j = 0; j < FLOAT_PAIRS; j++)
            inputs[j] = p.in.values + p.input_row(min(first + j, end - 1)) * p.in.width;
        float sums[FLOAT_ROWS * FLOAT_PAIRS] = {};
#pragma unroll 2
        for (int column = lane; column < m.n_in; column += p.float_lanes)
#pragma unroll
            for (int r = 0; r < FLOAT_ROWS; r++) {
                const float weight = plain_value(m.row(item.plane, first_row + r), m.type, column);
#pragma unroll
                for (int j = 0; j < FLOAT_PAIRS; j++)
                    sums[r * FLOAT_PAIRS + j] =
                        fmaf(weight, inputs[j][column], sums[r * FLOAT_PAIRS + j]);
            }
#pragma unroll
        for (int i = 0; i < FLOAT_ROWS * FLOAT_PAIRS; i++) {
            if (first + i % FLOAT_PAIRS >= end)
                continue;
            for (const int distance : {1, 2, 8, 4})
                if (distance < p.float_lanes)
                    sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
            if (lane == 0)
                p.write(first + i % FLOAT_PAIRS, first_row + i / FLOAT_PAIRS, sums[i]);
        }
    }
}

DEVICE float exponential(float x) {
    const float capped = x > 89 ? 89 : x;
    const float shifted = fmaf(capped, 1.44269504F, ROUNDER), n = shifted - ROUNDER;
    const float rest = fmaf(n, 2.12194440e-4F, fmaf(n, -0.693359375F, capped));
    float series = 1.0F / 720;
    for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
        series = fmaf(series, rest, term);
    return x < -60 ? 0 : __fmul_rn(series, __uint_as_float((__float_as_uint(shifted) + 127) << 23));
}

/* The grid is (places from `first` on, stretches of columns). */
__global__ void activate(ExactInputs hidden, const float *ups, int first, float limit) {
    take_turn();
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column / 32 * 32 >= hidden.width)
        return;
    const size_t place = first + blockIdx.x,
                 at = place * hidden.width + min(column, hidden.width - 1);
    const float most = limit > 0 ? limit : INFINITY;
    const float gate = hidden.values[at] > most ? most : hidden.values[at];
    const float up = ups[at] > most ? most : ups[at] < -most ? -most : ups[at];
    hidden.store(place, column, gate / (1 + exponential(-gate)) * up);
}

void launch_products(Device &device, ExactProduct p, int n_matrices, int n_items) {
    if (n_matrices == 2 && p.matrices[0].is_float() != p.matrices[1].is_float()) {
        launch_products(device, p, 1, n_items);
        p.matrices[0] = p.matrices[1], p.outputs[0] = p.outputs[1], n_matrices = 1;
    }
    const dim3 grid(CEIL_DIV(p.matrices[0].n_out, BLOCK_ROWS), n_items, n_matrices);
    if (p.matrices[0].is_float())
        device.launch(multiply_floats, grid, BLOCK_ROWS / FLOAT_ROWS * p.float_lanes, 0, p);
    else
        device.launch(multiply_runs, grid, THREADS, Stretch::bytes(p.room), p);
}

} // namespace

PairBuffers::PairBuffers(const expert_split &split, Scratch &own, Scratch spare) {
    const size_t n_rows = MAX(split.chunk_rows, split.decode_rows),
                 n_pairs = n_rows * split.n_slots;
    size_t n_hidden = 0;
    for (int i = 0; i < split.n_layers; i++)
        n_hidden = MAX(n_hidden, (size_t)split.layers[i].host.gate.n_out);
    const auto later = [&](size_t bytes) {
        return (spare.used + bytes <= split.spare_bytes ? spare : own).take<uint8_t>(bytes);
    };
    normed = {own.take<float>(n_rows * split.width), own.take<int8_t>(n_rows * split.width),
              own.take<float4>(n_rows * split.width / 32), split.width};
    order = own.take<int32_t>(n_pairs);
    items = own.take<PairItem>(n_pairs);
    cpu_rows = own.take<int32_t>(n_pairs);
    outputs = (float *)later(n_pairs * split.width * sizeof(float));
    ups = (float *)later(n_pairs * n_hidden * sizeof(float));
    hidden = {(float *)later(n_pairs * n_hidden * sizeof(float)),
              (int8_t *)later(n_pairs * n_hidden),
              (float4 *)later(n_pairs * n_hidden / 32 * sizeof(float4)), 0};
}

int item_capacity(const Device &device) {
    return Stretch::bytes(MOST_ITEM_PAIRS) <= device.shared_limit ? MOST_ITEM_PAIRS
                                                                  : MOST_ITEM_PAIRS / 2;
}

void launch_exact_experts(Device &device, const expert_split &split, const PairBuffers &buffers,
                          const ffn &experts, int n_slots, PairRange range) {
    if (range.n_items == 0)
        return;
    ExactInputs hidden = buffers.hidden;
    hidden.width = experts.gate.n_out;
    ExactProduct p = {{RowMatrix(experts.gate), RowMatrix(experts.up)},
                      {hidden.values, buffers.ups},
                      buffers.normed,
                      buffers.items + range.first_item,
                      buffers.order,
                      n_slots,
                      ROUND_UP(range.most_item_pairs, 8),
                      split.float_lanes};
    launch_products(device, p, 2, range.n_items);
    device.launch(activate, dim3(range.count, CEIL_DIV(hidden.width, 256)), 256, 0, hidden,
                  (const float *)buffers.ups, range.first, experts.limit);
    p.matrices[0] = RowMatrix(experts.down), p.outputs[0] = buffers.outputs;
    p.in = hidden, p.n_slots = 0;
    launch_products(device, p, 1, range.n_items);
}
