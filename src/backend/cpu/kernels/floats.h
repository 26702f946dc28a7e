/* Kernels on floats: norms, SiLU, cache rows, and products of F32, F16 and BF16 panels. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_FLOATS_H
#define GLOAM_BACKEND_CPU_KERNELS_FLOATS_H

#include "backend/cpu/kernels/vector.h"
#include "quant/blocks.h"
#include "quant/half.h"

/* Below -60 it is 0, so that no subnormals follow, and from 88.4 on infinite. NaN gives NaN. */
INLINE floats exponential(floats x) {
    const floats capped = choose(x > 89, splat(89), x);
    const floats shifted = multiply_add(capped, splat(1.44269504F), splat(ROUNDER));
    const floats n = shifted - ROUNDER;
    const floats rest =
        multiply_add(n, splat(2.12194440e-4F), multiply_add(n, splat(-0.693359375F), capped));
    const float terms[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    floats series = splat(1.0F / 720);
    FOR_UNROLLED (size_t i = 0; i < COUNT_OF(terms); i++)
        series = multiply_add(series, rest, splat(terms[i]));
    return choose(x < -60, splat(0), series * (floats)(((words)shifted + 127) << 23));
}

static void activate(float *gates, const float *ups, float limit, size_t n) {
    const floats most = splat(limit);
    for (size_t i = 0; i < n; i += LANES) {
        floats gate = load(gates + i), up = load(ups + i);
        if (limit > 0) {
            gate = choose(gate > most, most, gate);
            up = choose(up > most, most, choose(up < -most, -most, up));
        }
        store(gates + i, gate / (1 + exponential(-gate)) * up);
    }
}

static void normalize(float *out, const float *in, rms_norm norm, int32_t n) {
    if (!norm.weight) {
        memmove(out, in, n * sizeof *out);
        return;
    }
    floats squares = splat(0);
    int32_t i = 0;
    for (; i + LANES <= n; i += LANES)
        squares = multiply_add(load(in + i), load(in + i), squares);
    float total = add_lanes(squares);
    for (; i < n; i++)
        total += in[i] * in[i];
    const float scale = 1 / sqrtf(total / (float)n + norm.eps);
    for (i = 0; i + LANES <= n; i += LANES)
        store(out + i, load(in + i) * scale * load(norm.weight + i));
    for (; i < n; i++)
        out[i] = in[i] * scale * norm.weight[i];
}

static void add_scaled(float *sums, const float *values, float factor, int32_t n) {
    int32_t i = 0;
    for (; i + LANES <= n; i += LANES)
        store(sums + i, load(sums + i) + factor * load(values + i));
    for (; i < n; i++)
        sums[i] += factor * values[i];
}

INLINE size_t float_bytes(tensor_type type) {
    return type == TYPE_F32 ? sizeof(float) : sizeof(uint16_t);
}

INLINE floats load_as(tensor_type type, const uint8_t *row, ptrdiff_t i) {
    const uint8_t *from = row + i * float_bytes(type);
    return type == TYPE_F32 ? load(from) : type == TYPE_F16 ? load_f16(from) : load_bf16(from);
}

/* The values from i to n, fewer than LANES, and zeros after them. */
static floats load_rest(tensor_type type, const void *row, ptrdiff_t i, ptrdiff_t n) {
    uint8_t padded[sizeof(floats)] = {0};
    memcpy(padded, (const uint8_t *)row + i * float_bytes(type), (n - i) * float_bytes(type));
    return load_as(type, padded, 0);
}

INLINE void decode_floats(float *values, tensor_type type, const uint8_t *row, int32_t n) {
    int32_t i = 0;
    for (; i + LANES <= n; i += LANES)
        store(values + i, load_as(type, row, i));
    if (i < n) {
        const floats rest = load_rest(type, row, i, n);
        memcpy(values + i, &rest, (n - i) * sizeof *values);
    }
}

static void decode_q8_0_row(float *values, const block_q8_0 *block, int32_t n) {
    for (const float *end = values + n; values < end; values += SMALL_BLOCK, block++) {
        const floats d = low_f16(block->d + (words){0});
        for (int i = 0; i < SMALL_BLOCK; i += LANES)
            store(values + i, d * to_floats(load_signed_bytes(block->qs + i)));
    }
}

static void decode_q4_0_row(float *values, const block_q4_0 *block, int32_t n) {
    for (const float *end = values + n; values < end; values += SMALL_BLOCK, block++) {
        const floats d = low_f16(block->d + (words){0});
        for (int i = 0; i < SMALL_BLOCK / 2; i += LANES) {
            const ints pairs = load_signed_bytes(block->qs + i);
            store(values + i, d * to_floats((pairs & 15) - 8));
            store(values + SMALL_BLOCK / 2 + i, d * to_floats((pairs >> 4 & 15) - 8));
        }
    }
}

static void decode(float *values, tensor_type type, const void *blocks, int32_t n) {
    switch (type) {
    case TYPE_F16: decode_floats(values, TYPE_F16, blocks, n); break;
    case TYPE_BF16: decode_floats(values, TYPE_BF16, blocks, n); break;
    case TYPE_Q8_0: decode_q8_0_row(values, blocks, n); break;
    case TYPE_Q4_0: decode_q4_0_row(values, blocks, n); break;
    default: quant_format_of(type)->decode(values, blocks, n);
    }
}

/* Four rows of weights meet as many inputs as leave their sums in registers. */
enum { DOT_ROWS = N_REGISTERS > 16 ? 4 : 2 };

INLINE void multiply_four(float *tile, const uint8_t *const w[4], const input_row *x, int n_rows,
                          int32_t n_in, tensor_type type, uintptr_t ahead) {
    floats sums[DOT_ROWS][4] = {{{0}}};
    int32_t i = 0;
    for (; i + LANES <= n_in; i += LANES) {
        if (ahead)
            prefetch_part(ahead, float_bytes(type) * 4 * n_in, (size_t)i / LANES,
                          float_bytes(type) * 4 * LANES);
        FOR_UNROLLED (int o = 0; o < 4; o++) {
            const floats weights = load_as(type, w[o], i);
            FOR_UNROLLED (int r = 0; r < n_rows; r++)
                sums[r][o] = multiply_add(weights, load(x[r].values + i), sums[r][o]);
        }
    }
    FOR_UNROLLED (ptrdiff_t r = 0; r < n_rows; r++) {
        const quad dots = add_lanes_of_four(sums[r]);
        memcpy(tile + r * PANEL, &dots, sizeof dots);
    }
}

INLINE int rows_at_once(ptrdiff_t n_left) {
    return n_left >= DOT_ROWS ? DOT_ROWS : 1;
}

INLINE void multiply_some(float *tile, const uint8_t *const w[4], const input_row *x,
                          ptrdiff_t n_left, int32_t n_in, tensor_type type, uintptr_t ahead) {
    if (rows_at_once(n_left) == 1)
        multiply_four(tile, w, x, 1, n_in, type, ahead);
    else
        multiply_four(tile, w, x, DOT_ROWS, n_in, type, ahead);
}

/* Adds the inputs after the last whole vector. */
static void multiply_rest(float *tile, const uint8_t *const w[PANEL], const input_row *x,
                          int32_t n_rows, int32_t n, tensor_type type) {
    const int32_t first = n / LANES * LANES;
    for (int o = 0; o < PANEL && first < n; o++) {
        const floats rest = load_rest(type, w[o], first, n);
        for (ptrdiff_t r = 0; r < n_rows; r++)
            tile[r * PANEL + o] += add_lanes(rest * load_rest(TYPE_F32, x[r].values, first, n));
    }
}

INLINE void multiply_floats(float *tile, const panel *weights, const input_row *x, int32_t n_rows,
                            tensor_type type) {
    const uint8_t *w[PANEL];
    list_rows(w, weights);
    for (ptrdiff_t r = 0; r < n_rows; r += rows_at_once(n_rows - r)) {
        for (int o = 0; o < weights->n_out; o += 4) {
            const uintptr_t ahead =
                r == 0 && weights->next ? (uintptr_t)weights->next + o * weights->row_bytes : 0;
            multiply_some(tile + r * PANEL + o, w + o, x + r, n_rows - r, weights->n_in, type,
                          ahead);
        }
    }
    multiply_rest(tile, w, x, n_rows, weights->n_in, type);
}

#endif
