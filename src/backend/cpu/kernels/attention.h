/* Kernels of attention and of the indexer. Keys and values are arranged a strip at a time, which
 * stays in the first-level cache while all the heads use it. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_ATTENTION_H
#define GLOAM_BACKEND_CPU_KERNELS_ATTENTION_H

#include "backend/cpu/kernels/terms.h"

enum { STRIP_WORDS = 4096 / STRIP };

/* Past the last row, it is the last. */
INLINE const float *terms_of(const term_rows *rows, int32_t row) {
    return rows->terms + MIN(row, rows->n_rows - 1) * rows->stride;
}

/* Each key from `first` on becomes a column. */
static void arrange_keys(words *strip, const term_rows *keys, int32_t first, int32_t first_word,
                         int32_t n_words) {
    for (int v = 0; v < STRIP_VECTORS; v++) {
        const uint8_t *rows[LANES];
        for (int i = 0; i < LANES; i++)
            rows[i] = (const uint8_t *)(terms_of(keys, first + v * LANES + i) + first_word);
        for (ptrdiff_t word = 0; word < n_words; word += 8) {
            words columns[8];
            read_8_columns(columns, rows, word * sizeof(float));
            FOR_UNROLLED (ptrdiff_t i = 0; i < 8; i++)
                strip[(word + i) * STRIP_VECTORS + v] = columns[i];
        }
    }
}

static void add_scores(const term_rows *scores, const term_rows *queries, const term_rows *keys,
                       key_list *later) {
    words strip[STRIP_WORDS * STRIP_VECTORS];
    const int32_t n_words = count_words(keys->width, is_paired(keys));
    for (int32_t key = 0; key < keys->n_rows; key += STRIP)
        for (int32_t word = 0; word < n_words; word += STRIP_WORDS) {
            const strip_product p = {.out = scores->terms + key,
                                     .out_stride = scores->stride,
                                     .rows = queries,
                                     .first_word = word,
                                     .n_words = MIN(n_words - word, STRIP_WORDS),
                                     .strip = strip,
                                     .column_scales = keys->scales + key,
                                     .later = later};
            arrange_keys(strip, keys, key, word, p.n_words);
            multiply_strip(&p);
        }
}

/* Scales for the columns past the last key, so that no leftover NaN or subnormal is multiplied. */
static void pad_scales(const term_rows *keys) {
    for (int32_t k = keys->n_rows; k < KEY_BLOCK; k++)
        keys->scales[k] = 0;
}

static void score(const term_rows *scores, const term_rows *queries, const term_rows *keys,
                  size_t n_parts, key_list *later) {
    memset(scores->terms, 0, scores->n_rows * scores->stride * sizeof(float));
    for (size_t i = 0; i < n_parts; i++) {
        pad_scales(&keys[i]);
        add_scores(scores, &queries[i], &keys[i], later);
    }
}

/* Returns the head's highest score so far, and keeps its sums relative to that. */
static float raise_peak(const running_softmax *state, ptrdiff_t head, floats highest) {
    float peak = state->peaks[head];
    if (add_lanes(to_floats(highest > peak)) == 0) /* nearly always, after the first keys */
        return peak;
    for (int i = 0; i < LANES; i++)
        peak = highest[i] > peak ? highest[i] : peak;
    const floats shrink = exponential(splat(state->peaks[head] - peak));
    float *sums = state->sums + head * state->stride;
    for (size_t i = 0; i < state->stride; i += LANES)
        store(sums + i, load(sums + i) * shrink);
    state->totals[head] *= shrink[0];
    return state->peaks[head] = peak;
}

/* Turns a head's scores into the terms that multiply the values' terms. Integers are scaled to
 * a sum of SHORT_LIMIT. */
static void weigh_keys(const running_softmax *state, const term_rows *scores, ptrdiff_t head,
                       const term_rows *values, int32_t n_visible) {
    float *row = scores->terms + head * scores->stride;
    const int32_t n = ROUND_UP(values->n_rows, STRIP);
    floats highest = splat(-INFINITY), total = splat(0), size = splat(0);
    for (int32_t k = 0; k < n; k += LANES) {
        const floats logit =
            choose(lane_numbers() < n_visible - k, load(row + k) * state->scale, splat(-INFINITY));
        store(row + k, logit);
        highest = choose(logit > highest, logit, highest);
    }
    const float peak = raise_peak(state, head, highest);
    for (int32_t k = 0; k < n; k += LANES) {
        const floats share = exponential(load(row + k) - peak);
        const floats weight =
            choose(lane_numbers() < n_visible - k, share * load(values->scales + k), splat(0));
        store(row + k, weight);
        total += share;
        size += weight;
    }
    state->totals[head] += add_lanes(total);
    scores->scales[head] = 1;
    if (!is_paired(scores))
        return;
    const bool scaled = is_scaled(scores);
    const float sum = scaled ? add_lanes(size) : 0, factor = short_factor(sum);
    if (scaled)
        scores->scales[head] = sum * (1.0F / SHORT_LIMIT);
    for (int32_t k = 0; k < n; k += 2 * LANES)
        store(row + k / 2, round_pair(load(row + k), load(row + k + LANES), factor, scaled));
}

/* A strip of the values' columns. Their pairs of columns become pairs of keys. */
static void arrange_values(words *strip, const term_rows *values, int32_t column, int32_t n_words) {
    for (int32_t word = 0; word < n_words; word++, strip += STRIP_VECTORS) {
        if (!is_paired(values)) {
            memcpy(strip, terms_of(values, word) + column, STRIP * sizeof(float));
            continue;
        }
        const int32_t key = word + (word & -LANES);
        const float *first = terms_of(values, key), *second = terms_of(values, key + LANES);
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v += 2) {
            const int32_t at = (column + v * LANES) / 2;
            const words a = (words)load(first + at), b = (words)load(second + at);
            strip[v] = join_shorts(a, b);
            strip[v + 1] = a >> 16 | (b & 0xFFFF0000);
        }
    }
}

static void mix(const running_softmax *state, const term_rows *scores, const term_rows *values,
                const int32_t *n_visible, key_list *later) {
    pad_scales(values);
    for (ptrdiff_t h = 0; h < scores->n_rows; h++)
        weigh_keys(state, scores, h, values, n_visible[h]);
    words strip[KEY_BLOCK * STRIP_VECTORS];
    /* The weights of the keys past the last are 0, and tiles take a vector of them at a time. */
    const int32_t n_keys = ROUND_UP(values->n_rows, values->type == TERMS_BF16 ? LANES : 1);
    for (int32_t column = 0; column < values->width; column += STRIP) {
        const strip_product p = {.out = state->sums + column,
                                 .out_stride = state->stride,
                                 .rows = scores,
                                 .n_words =
                                     MIN(count_words(values->n_rows, is_paired(values)), n_keys),
                                 .strip = strip,
                                 .later = later};
        arrange_values(strip, values, column, p.n_words);
        multiply_strip(&p);
    }
}

static void add_heads(float *totals, const term_rows *scores, const float *weights) {
    for (ptrdiff_t first = 0; first < KEY_BLOCK; first += STRIP) {
        floats sums[STRIP_VECTORS] = {{0}};
        for (ptrdiff_t h = 0; h < scores->n_rows; h++)
            FOR_UNROLLED (ptrdiff_t v = 0; v < STRIP_VECTORS; v++) {
                const floats dot = load(scores->terms + h * scores->stride + first + v * LANES);
                sums[v] = multiply_add(choose(dot > 0, dot, splat(0)), splat(weights[h]), sums[v]);
            }
        memcpy(totals + first, sums, sizeof sums);
    }
}

#endif
