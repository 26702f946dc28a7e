/* Kernels of attention and of the indexer. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_ATTENTION_H
#define GLOAM_BACKEND_CPU_KERNELS_ATTENTION_H

#include "backend/cpu/kernels/floats.h"

enum { MIX_ROWS = 4, MIX_VECTORS = N_REGISTERS / 8, SCORE_VECTORS = 2 };

/* sums[r] += factors[r * stride] * (the vectors of `row` from `column` on) */
INLINE void mix(floats sums[MIX_ROWS][MIX_VECTORS], int n_rows, int n_vectors, const float *factors,
                size_t stride, tensor_type type, const void *row, ptrdiff_t column) {
    FOR_UNROLLED (int r = 0; r < n_rows; r++) {
        const floats factor = splat(factors[r * stride]);
        FOR_UNROLLED (ptrdiff_t v = 0; v < n_vectors; v++)
            sums[r][v] = multiply_add(factor, load_as(type, row, column + v * LANES), sums[r][v]);
    }
}

/* Called between steps of the arithmetic, since a burst of prefetches stalls it. */
static void prefetch_key(const key_block *keys, int32_t *n_fetched) {
    if (*n_fetched == keys->n_later)
        return;
    const uint8_t *row = keys->later[(*n_fetched)++];
    for (size_t at = 0; at < keys->later_bytes; at += CACHE_LINE)
        prefetch((uintptr_t)row + at);
}

/* Turns one head's scores into softmax terms, and keeps its sums relative to the highest score. */
static void weigh_keys(const running_softmax *state, ptrdiff_t head, float *scores, float scale,
                       int32_t n_keys) {
    FOR_UNROLLED (int k = 0; k < PANEL; k += LANES)
        store(scores + k, load(scores + k) * scale);
    for (int32_t k = n_keys; k < PANEL; k++)
        scores[k] = -INFINITY;
    floats highest = splat(state->peaks[head]);
    FOR_UNROLLED (int k = 0; k < PANEL; k += LANES)
        highest = choose(load(scores + k) > highest, load(scores + k), highest);
    float peak = state->peaks[head];
    if (add_lanes(to_floats(highest > peak)) != 0) /* seldom, after the first keys */
        for (int i = 0; i < LANES; i++)
            peak = MAX(highest[i], peak);

    if (peak > state->peaks[head]) {
        const floats shrink = exponential(splat(state->peaks[head] - peak));
        float *sums = state->sums + head * state->width;
        for (int32_t i = 0; i < state->width; i += LANES)
            store(sums + i, load(sums + i) * shrink);
        state->totals[head] *= shrink[0];
        state->peaks[head] = peak;
    }
    floats total = splat(0);
    FOR_UNROLLED (int k = 0; k < PANEL; k += LANES) {
        const floats terms = exponential(load(scores + k) - peak);
        store(scores + k, terms);
        total += terms;
    }
    state->totals[head] += add_lanes(total);
}

INLINE void mix_heads(const running_softmax *state, ptrdiff_t first, int n_heads, int32_t column,
                      int n_vectors, const float *terms, const key_block *keys, tensor_type type) {
    const size_t width = state->width;
    float *out = state->sums + first * width + column;
    floats sums[MIX_ROWS][MIX_VECTORS];
    FOR_UNROLLED (int h = 0; h < n_heads; h++)
        FOR_UNROLLED (ptrdiff_t v = 0; v < n_vectors; v++)
            sums[h][v] = load(out + h * width + v * LANES);
    for (int32_t k = 0; k < keys->n_keys; k++)
        mix(sums, n_heads, n_vectors, terms + first * PANEL + k, PANEL, type, keys->rows[k],
            keys->first_value + column);
    FOR_UNROLLED (int h = 0; h < n_heads; h++)
        FOR_UNROLLED (ptrdiff_t v = 0; v < n_vectors; v++)
            store(out + h * width + v * LANES, sums[h][v]);
}

/* A strip of columns stays in the first-level cache while all the heads use it. */
INLINE void mix_strip(const running_softmax *state, int32_t column, int n_vectors,
                      const float *terms, const key_block *keys, tensor_type type) {
    ptrdiff_t h = 0;
    for (; h + MIX_ROWS <= state->n_heads; h += MIX_ROWS)
        mix_heads(state, h, MIX_ROWS, column, n_vectors, terms, keys, type);
    for (; h < state->n_heads; h++)
        mix_heads(state, h, 1, column, n_vectors, terms, keys, type);
}

INLINE void attend_as(const running_softmax *state, float *tile, const input_row *queries,
                      float scale, const key_block *keys, tensor_type type) {
    const int32_t n_heads = state->n_heads;
    int32_t n_fetched = 0;
    for (ptrdiff_t h = 0; h < n_heads; h += rows_at_once(n_heads - h))
        for (int k = 0; k < keys->n_keys; k += 4) {
            prefetch_key(keys, &n_fetched);
            multiply_some(tile + h * PANEL + k, keys->rows + k, queries + h, n_heads - h,
                          keys->width, type, 0);
        }
    multiply_rest(tile, keys->rows, queries, n_heads, keys->width, type);
    while (n_fetched < keys->n_later)
        prefetch_key(keys, &n_fetched);

    for (ptrdiff_t h = 0; h < n_heads; h++)
        weigh_keys(state, h, tile + h * PANEL, scale, keys->n_keys);
    int32_t column = 0;
    for (; column + MIX_VECTORS * LANES <= state->width; column += MIX_VECTORS * LANES)
        mix_strip(state, column, MIX_VECTORS, tile, keys, type);
    for (; column < state->width; column += LANES)
        mix_strip(state, column, 1, tile, keys, type);
}

static void attend(const running_softmax *state, float *tile, const input_row *queries, float scale,
                   const key_block *keys) {
    switch (keys->type) {
    case TYPE_F16: attend_as(state, tile, queries, scale, keys, TYPE_F16); break;
    case TYPE_BF16: attend_as(state, tile, queries, scale, keys, TYPE_BF16); break;
    default: attend_as(state, tile, queries, scale, keys, TYPE_F32);
    }
}

/* A lane is a head. */
static void score(float *scores, const index_queries *row, const float *keys) {
    const size_t width = row->width;
    for (int first = 0; first < PANEL; first += MIX_ROWS) {
        floats totals[MIX_ROWS] = {{0}};
        for (ptrdiff_t h = 0; h < row->n_heads; h += (ptrdiff_t)SCORE_VECTORS * LANES) {
            floats dots[MIX_ROWS][MIX_VECTORS] = {{{0}}};
            for (size_t i = 0; i < width; i++)
                mix(dots, MIX_ROWS, SCORE_VECTORS, keys + first * width + i, width, TYPE_F32,
                    row->queries + i * row->n_heads, h);
            FOR_UNROLLED (int k = 0; k < MIX_ROWS; k++)
                FOR_UNROLLED (ptrdiff_t v = 0; v < SCORE_VECTORS; v++)
                    totals[k] = multiply_add(choose(dots[k][v] > 0, dots[k][v], splat(0)),
                                             load(row->weights + h + v * LANES), totals[k]);
        }
        const quad four = add_lanes_of_four(totals);
        memcpy(scores + first, &four, sizeof four);
    }
}

#endif
