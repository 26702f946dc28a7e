/* Kernels of attention and of the indexer, on keys that are already decoded. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_ATTENTION_H
#define GLOAM_BACKEND_CPU_KERNELS_ATTENTION_H

#include "backend/cpu/kernels/floats.h"

enum { MIX_ROWS = 4, MIX_VECTORS = N_REGISTERS / 8, SCORE_VECTORS = 2 };

/* sums[r] += the sum over k < n of factors[r][k] * vectors[k]; strides count floats. */
INLINE void mix(floats sums[MIX_ROWS][MIX_VECTORS], int n_rows, int n_vectors, const float *factors,
                size_t factor_stride, const float *vectors, size_t vector_stride, int32_t n) {
    for (int32_t k = 0; k < n; k++, vectors += vector_stride)
        UNROLL for (int r = 0; r < n_rows; r++) {
            const floats factor = splat(factors[r * factor_stride + k]);
            UNROLL for (ptrdiff_t v = 0; v < n_vectors; v++) sums[r][v] =
                multiply_add(factor, load(vectors + v * LANES), sums[r][v]);
        }
}

/* Turns one head's scores into softmax terms, and keeps its sums relative to the highest score. */
static void weigh_keys(const running_softmax *state, ptrdiff_t head, float *scores, float scale,
                       int32_t n_keys) {
    for (int32_t k = 0; k < PANEL; k++)
        scores[k] = k < n_keys ? scores[k] * scale : -INFINITY;
    floats highest = splat(state->peaks[head]);
    UNROLL for (int k = 0; k < PANEL; k += LANES) highest =
        choose(load(scores + k) > highest, load(scores + k), highest);
    float peak = highest[0];
    UNROLL for (int i = 1; i < LANES; i++) peak = MAX(highest[i], peak);

    if (peak > state->peaks[head]) {
        const floats shrink = exponential(splat(state->peaks[head] - peak));
        float *sums = state->sums + head * state->width;
        for (int32_t i = 0; i < state->width; i += LANES)
            store(sums + i, load(sums + i) * shrink);
        state->totals[head] *= shrink[0];
        state->peaks[head] = peak;
    }
    floats total = splat(0);
    UNROLL for (int k = 0; k < PANEL; k += LANES) {
        const floats terms = exponential(load(scores + k) - peak);
        store(scores + k, terms);
        total += terms;
    }
    state->totals[head] += add_lanes(total);
}

INLINE void mix_heads(float *out, size_t width, int n_heads, int n_vectors, const float *terms,
                      const float *values, int32_t n_keys, size_t stride) {
    floats sums[MIX_ROWS][MIX_VECTORS];
    UNROLL for (int h = 0; h < n_heads; h++) UNROLL for (ptrdiff_t v = 0; v < n_vectors; v++)
        sums[h][v] = load(out + h * width + v * LANES);
    mix(sums, n_heads, n_vectors, terms, PANEL, values, stride, n_keys);
    UNROLL for (int h = 0; h < n_heads; h++) UNROLL for (ptrdiff_t v = 0; v < n_vectors; v++)
        store(out + h * width + v * LANES, sums[h][v]);
}

/* A strip of columns stays in the first-level cache while all the heads use it. */
INLINE void mix_strip(const running_softmax *state, int32_t column, int n_vectors,
                      const float *terms, const float *values, int32_t n_keys, size_t stride) {
    const size_t width = state->width;
    float *out = state->sums + column;
    ptrdiff_t h = 0;
    for (; h + MIX_ROWS <= state->n_heads; h += MIX_ROWS)
        mix_heads(out + h * width, width, MIX_ROWS, n_vectors, terms + h * PANEL, values + column,
                  n_keys, stride);
    for (; h < state->n_heads; h++)
        mix_heads(out + h * width, width, 1, n_vectors, terms + h * PANEL, values + column, n_keys,
                  stride);
}

static void attend(const running_softmax *state, float *scores, float scale, const float *values,
                   int32_t n_keys, size_t stride) {
    for (ptrdiff_t h = 0; h < state->n_heads; h++)
        weigh_keys(state, h, scores + h * PANEL, scale, n_keys);
    int32_t column = 0;
    for (; column + MIX_VECTORS * LANES <= state->width; column += MIX_VECTORS * LANES)
        mix_strip(state, column, MIX_VECTORS, scores, values, n_keys, stride);
    for (; column < state->width; column += LANES)
        mix_strip(state, column, 1, scores, values, n_keys, stride);
}

/* A lane is a head. */
static void score(float *scores, const index_queries *row, const float *keys) {
    const size_t width = row->width;
    for (int first = 0; first < PANEL; first += MIX_ROWS) {
        floats totals[MIX_ROWS] = {{0}};
        for (ptrdiff_t h = 0; h < row->n_heads; h += (ptrdiff_t)SCORE_VECTORS * LANES) {
            floats dots[MIX_ROWS][MIX_VECTORS] = {{{0}}};
            mix(dots, MIX_ROWS, SCORE_VECTORS, keys + first * width, width, row->queries + h,
                row->n_heads, row->width);
            UNROLL for (int k = 0; k < MIX_ROWS; k++)
                UNROLL for (ptrdiff_t v = 0; v < SCORE_VECTORS; v++) totals[k] =
                    multiply_add(choose(dots[k][v] > 0, dots[k][v], splat(0)),
                                 load(row->weights + h + v * LANES), totals[k]);
        }
        const quad four = add_lanes_of_four(totals);
        memcpy(scores + first, &four, sizeof four);
    }
}

#endif
