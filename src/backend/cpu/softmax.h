/* What both kinds of attention are made of: running softmaxes over stretches of the cache. */
#ifndef GLOAM_BACKEND_CPU_SOFTMAX_H
#define GLOAM_BACKEND_CPU_SOFTMAX_H

#include "backend/cpu/cpu.h"

/* With few rows, each one's keys are split into spans for the threads to share. The spans depend
 * only on the row's own number of keys, and are merged in order. */
enum { MAX_SPANS = 32, MIN_SPAN_KEYS = 2 * PANEL };

static inline int32_t keys_per_span(int32_t n_keys) {
    return MAX(ROUND_UP(CEIL_DIV(n_keys, MAX_SPANS), PANEL), MIN_SPAN_KEYS);
}

/* Running softmaxes of one size. */
typedef struct {
    float *first;
    size_t n_heads, n_values;
    size_t width, stride; /* the floats of a head's sums, and of a state */
} softmax_states;

softmax_states softmax_plan(workshop *, size_t count, size_t n_heads, size_t n_values);
/* Empties a state, and returns it. */
running_softmax softmax_begin(const softmax_states *, size_t index);
/* One head's result, [n_values], from `count` consecutive states. */
void softmax_finish(float *out, const kernel_set *, const softmax_states *, size_t first,
                    size_t count, size_t head);

/* The keys of one row: some columns of its sequence's cache rows. */
typedef struct {
    const cache_rows *cache;
    const row_places *places;
    int32_t row;
    const int32_t *positions; /* of each key; NULL: key k is at position k */
    int32_t first_column, n_columns;
    int32_t key_width, first_value; /* within those columns */
    float scale;
} key_source;

/* What softmax_add needs as `decoded`: values are read in whole vectors, past the last key. */
static inline size_t decoded_key_floats(size_t n_columns) {
    return PANEL * n_columns + MAX_LANES;
}

/* Takes in the keys from `first` to `end`. There is a query, and a row of `tile`, for each head. */
void softmax_add(const running_softmax *, const kernel_set *, const input_row *queries,
                 const key_source *, int32_t first, int32_t end, float *decoded, float *tile);

#endif
