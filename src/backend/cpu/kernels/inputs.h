/* Rounds inputs to runs of bytes. Each step is a loop of its own over several runs, because the
 * steps of one run wait for each other. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_INPUTS_H
#define GLOAM_BACKEND_CPU_KERNELS_INPUTS_H

#include "backend/cpu/kernels/vector.h"
#include "quant/half.h"

/* Sets the run's scale, and returns the factor that takes its values to bytes. That is 0 if they
 * are too small to have one, or not finite. */
INLINE float scale_run(input_run *run, const float *values) {
    int32_t largest_bits = 0; /* As integers, infinity and NaN are the largest. */
    for (int i = 0; i < RUN; i++) {
        const int32_t bits = (int32_t)(f32_to_bits(values[i]) & 0x7FFFFFFF);
        largest_bits = MAX(largest_bits, bits);
    }
    const float largest = f32_from_bits((uint32_t)largest_bits);
    if (!isfinite(largest) || largest < 0x1p-120F) {
        run->scale = isfinite(largest) ? 0 : NAN;
        return 0;
    }
    run->scale = largest * (1.0F / 127);
    return 127 / largest;
}

INLINE void round_run(int8_t *restrict rounded, const float *restrict values, float factor) {
    if (factor == 0)
        memset(rounded, 0, RUN);
    else
        for (int i = 0; i < RUN; i++)
            rounded[i] = (int8_t)f32_to_bits(values[i] * factor + ROUNDER);
}

INLINE void transpose_run(input_run *run) {
    for (int8_t *half = run->bytes; half < run->bytes + RUN; half += sizeof(byte_table)) {
        byte_table b;
        memcpy(&b, half, sizeof b);
        b = (byte_table){b[0], b[4], b[8],  b[12], b[1], b[5], b[9],  b[13],
                         b[2], b[6], b[10], b[14], b[3], b[7], b[11], b[15]};
        memcpy(half, &b, sizeof b);
    }
}

/* Sets the sums of up to LANES runs, one in each lane. */
INLINE void sum_runs(input_run *runs, ptrdiff_t n_runs) {
    typedef int16_t signed_shorts __attribute__((vector_size(4 * LANES)));
    const uint8_t *rows[LANES];
    FOR_UNROLLED (ptrdiff_t i = 0; i < LANES; i++)
        rows[i] = (const uint8_t *)runs[MIN(i, n_runs - 1)].bytes;
    words w[8];
    read_8_columns(w, rows, 0);
    /* For each half, the sums of the first and of the last pairs of its words. */
    signed_shorts halves[2] = {{0}};
    FOR_UNROLLED (int k = 0; k < 8; k++)
        halves[k / 4] +=
            ((signed_shorts)((unsigned_shorts)w[k] << 8) >> 8) + ((signed_shorts)w[k] >> 8);
    const words whole = (words)(halves[0] + halves[1]);
    const floats minus_sums = to_floats(-add_halves(whole));
    const ints offsets[3] = {make_offsets(whole), make_offsets((words)halves[0]),
                             make_offsets((words)halves[1])};
    for (ptrdiff_t i = 0; i < n_runs; i++) {
        runs[i].minus_sum = minus_sums[i];
        runs[i].offsets = offsets[0][i];
        runs[i].half_offsets[0] = offsets[1][i];
        runs[i].half_offsets[1] = offsets[2][i];
    }
}

static void quantize(input_run *runs, float *lost, const float *values, int32_t n,
                     run_order order) {
    for (ptrdiff_t first = 0; first < n; first += (ptrdiff_t)LANES * RUN, runs += LANES) {
        const ptrdiff_t n_runs = MIN((n - first) / RUN, LANES);
        float factors[LANES];
        for (ptrdiff_t r = 0; r < n_runs; r++)
            factors[r] = scale_run(&runs[r], values + first + r * RUN);
        for (ptrdiff_t r = 0; r < n_runs; r++)
            round_run(runs[r].bytes, values + first + r * RUN, factors[r]);
        for (ptrdiff_t r = 0; lost && r < n_runs; r++)
            FOR_UNROLLED (ptrdiff_t i = 0; i < RUN; i += LANES)
                store(lost + first + r * RUN + i,
                      load(values + first + r * RUN + i) -
                          runs[r].scale * to_floats(load_signed_bytes(runs[r].bytes + i)));
        for (ptrdiff_t r = 0; order == TRANSPOSED && r < n_runs; r++)
            transpose_run(&runs[r]);
        sum_runs(runs, n_runs);
    }
}

#endif
