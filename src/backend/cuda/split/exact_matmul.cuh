/* Quantised experts for items of many pairs, on tensor cores. A block multiplies two pairs of
 * panels by an item, and each warp one pair of panels by 32 of the item's pairs. Scaling each run's
 * dot product takes three to seven instructions, and those set the speed. */
#pragma once

#include "backend/cuda/split/exact_product.cuh"

namespace exact_matmul {

constexpr int THREADS = 256, ROWS = 4 * PANEL_ROWS, WARP_PAIRS = 32;
static_assert(THREADS / 32 / 2 * WARP_PAIRS == MOST_ITEM_PAIRS && ROWS == MOST_ITEM_PAIRS);

/* A warp's sums are 4 by 4 tiles, each of 16 rows by 8 pairs. */
constexpr int TILES = 4;
using Sums = float[TILES][TILES][4];

/* A stretch is the RUNS runs that are multiplied between two barriers. Padding spreads them over
 * the banks of shared memory. */
constexpr int RUNS = 4;

struct WeightStretch {
    uint4 bytes[2 * RUNS][ROWS + 1]; /* It is indexed by half of a run, and by line. */
    float2 parts[2][RUNS][ROWS + 4]; /* Each half's scale and minimum. */
};

struct InputStretch {
    uint4 bytes[2 * RUNS][MOST_ITEM_PAIRS + 1];
    float4 runs[RUNS][MOST_ITEM_PAIRS + 2];
};

struct Shared {
    uint32_t row_offsets[ROWS];           /* Where each line's row starts in its plane. */
    uint32_t first_runs[MOST_ITEM_PAIRS]; /* Where each pair's input starts. */
    WeightStretch weights;
    InputStretch inputs[2]; /* Cards with little shared memory have only the first. */
};

/* A panel's rows are dealt to its 32 lines so that each lane ends with four consecutive ones. */
DEVICE int row_in_panel(int line) {
    return line % 8 * 4 + line / 8 % 4;
}

/* A lane has two rows of each tile, and their parts are neighbours. */
DEVICE int place_of_parts(int line) {
    return line / 16 * 16 + line % 8 * 2 + line / 8 % 2;
}

/* Adds a run's products to a tile of sums. A dot product that starts from ROUNDER's bits becomes a
 * float by one subtraction. SHORT_SCALES have at most 22 bits, so their product with ROUNDER is
 * exact, and that subtraction can be part of the multiplication. */
template <bool HALVES, bool MINIMUMS, bool SHORT_SCALES>
DEVICE void add_tile(float (&sums)[4], uint4 weights, uint2 inputs, const float2 (&parts)[2][2],
                     const float4 (&runs)[2]) {
    const uint32_t bits = __float_as_uint(ROUNDER);
    const uint4 start = {bits, bits, bits, bits};
    const uint4 first = HALVES ? byte_mma(start, uint2{weights.x, weights.y}, inputs.x)
                               : byte_mma(start, weights, inputs);
    const uint4 second = HALVES ? byte_mma(start, uint2{weights.z, weights.w}, inputs.y) : start;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float scale = parts[i / 2][0].x, raised = __uint_as_float(word_of(first, i));
        const float scaled_dot = SHORT_SCALES ? fmaf(raised, scale, __fmul_rn(scale, -ROUNDER))
                                              : __fmul_rn(raised - ROUNDER, scale);
        const float term =
            run_term(HALVES, MINIMUMS, scaled_dot, __uint_as_float(word_of(second, i)) - ROUNDER,
                     parts[i / 2], runs[i % 2]);
        sums[i] = fmaf(term, runs[i % 2].x, sums[i]);
    }
}

/* Types with minimums, Q3_K and Q6_K have short scales: an F16 value times a small integer. */
template <bool HALVES, bool MINIMUMS, bool LONG>
DEVICE void multiply_stretch(Sums &sums, const WeightStretch &w, const InputStretch &x,
                             int first_line, int first_pair) {
    constexpr bool SHORT_SCALES = MINIMUMS || (HALVES && !LONG);
    constexpr int HELD =
        HALVES && MINIMUMS ? 2 : TILES; /* Tiles of pairs that fit the registers. */
    const int lane = lane_index();
    const int line = first_line + lane % 16, pair = first_pair + lane / 16 * 8 + lane % 8;
    const int parts_at = first_line + lane / 4 * 2, runs_at = first_pair + lane % 4 * 2;
#pragma unroll 1
    for (int run = 0; run < RUNS; run++)
#pragma unroll
        for (int first = 0; first < TILES; first += HELD) {
            uint2 inputs[HELD];
            float4 runs[HELD][2];
#pragma unroll
            for (int j = 0; j < HELD; j += 2) {
                const uint4 both =
                    load_matrices(&x.bytes[2 * run + lane / 8 % 2][pair + (first + j) * 8]);
                inputs[j] = {both.x, both.y}, inputs[j + 1] = {both.z, both.w};
            }
#pragma unroll
            for (int j = 0; j < 2 * HELD; j++)
                runs[j / 2][j % 2] = x.runs[run][runs_at + (first + j / 2) * 8 + j % 2];
#pragma unroll
            for (int i = 0; i < TILES; i++) {
                const uint4 weights = load_matrices(&w.bytes[2 * run + lane / 16][line + i * 16]);
                const float4 low = load_4(&w.parts[0][run][parts_at + i * 16].x);
                const float4 high = HALVES ? load_4(&w.parts[1][run][parts_at + i * 16].x) : low;
                const float2 parts[2][2] = {{{low.x, low.y}, {high.x, high.y}},
                                            {{low.z, low.w}, {high.z, high.w}}};
#pragma unroll
                for (int j = 0; j < HELD; j++)
                    add_tile<HALVES, MINIMUMS, SHORT_SCALES>(sums[i][first + j], weights, inputs[j],
                                                             parts, runs[j]);
            }
        }
}

/* Runs past a row's end become zeros. Pairs past the item's are left as they are, since their sums
 * are never written. Four threads fetch a pair, in whole sectors. */
DEVICE void fetch_inputs(InputStretch &to, const ExactInputs &in, const uint32_t *first_runs,
                         int n_pairs, int first) {
    const int own = threadIdx.x % RUNS, n_left = in.width / 32 - first;
#pragma unroll
    for (int i = 0; i < MOST_ITEM_PAIRS * RUNS / THREADS; i++)
        if (const int pair = (i * THREADS + threadIdx.x) / RUNS; pair < n_pairs) {
            const size_t at = first_runs[pair] + first;
            for (const int half : {own, own + RUNS})
                copy_async(&to.bytes[half][pair], (const uint4 *)in.bytes + 2 * at + half,
                           half / 2 < n_left);
            copy_async(&to.runs[own][pair], in.runs + at + own, own < n_left);
        }
    copies_commit();
}

/* Two threads decode a line. Past a row's end they decode its last runs again, which then meet
 * inputs of zero. */
static_assert(THREADS * 2 == ROWS * RUNS);
DEVICE RunPair decode_own_runs(const RowMatrix &m, RunShape shape, const uint8_t *row, int first) {
    constexpr int PREFETCH_BYTES = 256;
    const int run = first + threadIdx.x % 2 * 2;
    if (const int ahead = run * m.run_bits / 8 + PREFETCH_BYTES; ahead < m.row_bytes)
        prefetch_line(row + ahead);
    return decode_runs(m, shape, row, min(run, m.n_in / 32 - 1) / 2);
}

DEVICE void store_own_runs(WeightStretch &to, RunShape shape, const RunPair &both) {
    const int line = threadIdx.x / 2, run = threadIdx.x % 2 * 2;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const HalfRun &half = both.runs[i / 2].halves[i % 2];
        to.bytes[2 * run + i][line] = half.bytes;
        if (i % 2 == 0 || shape.has_halves)
            to.parts[i % 2][run + i / 2][place_of_parts(line)] = {half.scale, half.minimum};
    }
}

/* Both matrices have the same shape. Registers are scarce, so each shape has its own kernel, except
 * that those with LONG decoders share one. */
template <bool HALVES, bool MINIMUMS, bool LONG = false>
__global__ void __launch_bounds__(THREADS, 2)
    multiply(const __grid_constant__ ExactProduct p, bool fetches_ahead) {
    follow_previous_kernel();
    const PairItem item = p.items[blockIdx.y];
    if (item.count == 0)
        return;
    Shared &shared = *(Shared *)shared_memory();
    const int n_runs = p.in.width / 32;
    if (const int line = threadIdx.x, side = line / PANEL_ROWS % 2; line < ROWS) {
        const int first_row = p.first_row(2 * blockIdx.x + line / (2 * PANEL_ROWS), side);
        const RowMatrix &m = p.matrices[side];
        shared.row_offsets[line] = (uint32_t)(m.row(0, first_row + row_in_panel(line)) - m.data);
    } else if (const int pair = line - ROWS; pair < item.count) {
        shared.first_runs[pair] = (uint32_t)p.input_row(item.first + pair) * n_runs;
    }
    __syncthreads();
    /* Neighbouring blocks leave different schedulers idle when an item is short. */
    const int warp = uniform_warp_index(), first_pair = (warp / 2 ^ blockIdx.x % 2) * WARP_PAIRS;
    const int first_line = warp % 2 * 2 * PANEL_ROWS;
    const bool has_pairs = first_pair < item.count;
    const RunShape shape = {LONG ? p.matrices->has_halves : HALVES,
                            LONG ? p.matrices->has_minimums : MINIMUMS, LONG};
    Sums sums = {};
    const auto inputs_at = [&](int first) -> InputStretch & {
        return shared.inputs[fetches_ahead ? first / RUNS % 2 : 0];
    };
    const auto fetch = [&](int first) {
        fetch_inputs(inputs_at(first), p.in, shared.first_runs, item.count, first);
    };
    for (int first = 0; first < n_runs; first += RUNS) {
        const RowMatrix &m = p.matrices[warp / 2 % 2];
        const RunPair own = decode_own_runs(
            m, shape, m.row(item.plane, 0) + shared.row_offsets[threadIdx.x / 2], first);
        __syncthreads();
        if (first == 0 || !fetches_ahead)
            fetch(first);
        store_own_runs(shared.weights, shape, own);
        copies_wait<0>();
        __syncthreads();
        if (fetches_ahead && first + RUNS < n_runs)
            fetch(first + RUNS);
        const WeightStretch &w = shared.weights;
        const InputStretch &x = inputs_at(first);
        if (!has_pairs)
            continue;
        if (shape.has_halves && shape.has_minimums)
            multiply_stretch<true, true, LONG>(sums, w, x, first_line, first_pair);
        else if (shape.has_halves)
            multiply_stretch<true, false, LONG>(sums, w, x, first_line, first_pair);
        else if (shape.has_minimums)
            multiply_stretch<false, true, LONG>(sums, w, x, first_line, first_pair);
        else
            multiply_stretch<false, false, LONG>(sums, w, x, first_line, first_pair);
    }
    /* Each iteration writes the first tile of pairs, and moves the others up. */
#pragma unroll 1
    for (int first = first_pair; first < min(first_pair + WARP_PAIRS, item.count); first += 8) {
#pragma unroll
        for (int k = 0; k < 2; k++) {
            const int pair = first + lane_index() % 4 * 2 + k;
            const auto rows_of = [&](int i) {
                return float4{sums[i][0][k], sums[i][0][k + 2], sums[i + 1][0][k],
                              sums[i + 1][0][k + 2]};
            };
            p.write<4>(item.first + pair, pair < item.count, 2 * blockIdx.x + warp % 2, rows_of(0),
                       rows_of(2));
        }
#pragma unroll
        for (int i = 0; i < TILES * (TILES - 1) * 4; i++)
            sums[i / 4 % TILES][i / 16][i % 4] = sums[i / 4 % TILES][i / 16 + 1][i % 4];
    }
}

inline void launch(Device &device, const ExactProduct &p, int n_items) {
    const RunShape shape = p.matrices[0];
    const auto kernel = shape.has_long_decoder                   ? multiply<false, false, true>
                        : shape.has_halves && shape.has_minimums ? multiply<true, true>
                        : shape.has_halves                       ? multiply<true, false>
                        : shape.has_minimums                     ? multiply<false, true>
                                                                 : multiply<false, false>;
    const bool fetches_ahead = 2 * (int)sizeof(Shared) <= device.shared_limit;
    const int bytes = (int)(sizeof(Shared) - (fetches_ahead ? 0 : sizeof(InputStretch)));
    /* Decoders read a line of the L1 cache several times, and Q6_K is a fifth slower without it. */
    if (!device.prepared_kernels.count((const void *)kernel))
        device.note(cudaFuncSetAttribute((const void *)kernel,
                                         cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         MIN((int)sizeof(Shared), device.card_shared_limit)));
    device.keep_l1_cache((const void *)kernel);
    device.launch(kernel, dim3(CEIL_DIV(p.n_panel_pairs(), 2), n_items), THREADS, bytes, p,
                  fetches_ahead);
}

} // namespace exact_matmul
