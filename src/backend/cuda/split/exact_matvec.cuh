/* Quantised experts for items of one pair. A block takes a pair of panels. Its threads work out the
 * terms of all runs at once, and then one thread for each row adds them in order. */
#pragma once

#include "backend/cuda/split/exact_product.cuh"

namespace exact_matvec {

constexpr int THREADS = 512, ROWS = 2 * PANEL_ROWS;

/* The floats from one row's terms to the next. It is odd, which spreads them over the banks. */
HOST_DEVICE int stride_for(int n_in) {
    return ROUND_UP(n_in / 32, 2) + 1;
}

/* Shared memory holds each row's sum, its terms, and the input's scales. */
inline int shared_bytes(int n_in) {
    return (ROWS + (ROWS + 1) * stride_for(n_in)) * (int)sizeof(float);
}

DEVICE int dot_of(uint4 a, uint4 b) {
    return byte_dot(byte_dot(byte_dot(byte_dot(0, a.x, b.x), a.y, b.y), a.z, b.z), a.w, b.w);
}

DEVICE float term_of(const RowMatrix &m, const WeightRun &w, const uint4 *bytes, float4 x) {
    const HalfRun *halves = w.halves;
    const int first = dot_of(halves[0].bytes, bytes[0]), second = dot_of(halves[1].bytes, bytes[1]);
    return run_term(
        m.has_halves, m.has_minimums,
        __fmul_rn((float)(m.has_halves ? first : first + second), halves[0].scale), (float)second,
        {{halves[0].scale, halves[0].minimum}, {halves[1].scale, halves[1].minimum}}, x);
}

/* The down matrix is fetched while gate and up run, since the items are older than they are. */
__global__ void __launch_bounds__(THREADS, 2) multiply(const __grid_constant__ ExactProduct p) {
    if (p.n_slots)
        follow_previous_kernel();
    const int32_t *fields = &p.items[blockIdx.y].plane;
    const PairItem item = {__ldcg(fields), __ldcg(fields + 1), __ldcg(fields + 2)};
    if (item.count == 0)
        return follow_previous_kernel();
    const int n_runs = p.in.width / 32, stride = stride_for(p.in.width);
    float *sums = (float *)shared_memory(), *terms = sums + ROWS, *scales = terms + ROWS * stride;
    constexpr int ROW_THREADS = THREADS / ROWS;
    const int own_row = threadIdx.x / ROW_THREADS, side = own_row / PANEL_ROWS;
    const RowMatrix &m = p.matrices[side];
    const uint8_t *row = m.row(item.plane, p.first_row(blockIdx.x, side) + own_row % PANEL_ROWS);
    for (int at = threadIdx.x % ROW_THREADS * 128; at < m.row_bytes; at += ROW_THREADS * 128)
        prefetch_line(row + at);
    const size_t first_run = p.input_row(item.first) * n_runs;
    follow_previous_kernel();
#pragma unroll 1
    for (int pair = threadIdx.x % ROW_THREADS; 2 * pair < n_runs; pair += ROW_THREADS) {
        const RunPair w = decode_runs(m, m, row, pair);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int run = min(2 * pair + i, n_runs - 1);
            const uint4 *bytes = (const uint4 *)p.in.bytes + 2 * (first_run + run);
            const float4 x = p.in.runs[first_run + run];
            terms[own_row * stride + 2 * pair + i] = term_of(m, w.runs[i], bytes, x);
            if (own_row == 0)
                scales[run] = x.x;
        }
    }
    __syncthreads();
    if (threadIdx.x < ROWS) {
        float sum = 0;
#pragma unroll 16
        for (int run = 0; run < n_runs; run++)
            sum = fmaf(terms[threadIdx.x * stride + run], scales[run], sum);
        sums[threadIdx.x] = sum;
    }
    __syncthreads();
    if (const float *own = sums + threadIdx.x % 8 * 4; warp_index() == 0)
        p.write<1>(item.first, threadIdx.x < 8, blockIdx.x, load_4(own), load_4(own + PANEL_ROWS));
}

} // namespace exact_matvec
