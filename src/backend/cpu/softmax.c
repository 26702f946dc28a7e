#include "backend/cpu/softmax.h"

#include <string.h>

#include "backend/formulas.h"

softmax_states softmax_plan(workshop *shop, size_t count, size_t n_heads, size_t n_values) {
    const size_t width = ROUND_UP(n_values, MAX_LANES);
    const size_t stride = ROUND_UP(n_heads * (width + 2), MAX_LANES);
    return (softmax_states){cpu_take_floats(shop, count * stride), n_heads, n_values, width,
                            stride};
}

static running_softmax state_at(const softmax_states *states, size_t index) {
    float *sums = states->first + index * states->stride;
    float *peaks = sums + states->n_heads * states->width;
    return (running_softmax){peaks, peaks + states->n_heads, sums, (int32_t)states->n_heads,
                             (int32_t)states->width};
}

running_softmax softmax_begin(const softmax_states *states, size_t index) {
    const running_softmax state = state_at(states, index);
    memset(state.sums, 0, states->stride * sizeof(float));
    for (size_t h = 0; h < states->n_heads; h++)
        state.peaks[h] = -INFINITY;
    return state;
}

void softmax_finish(float *out, const kernel_set *kernels, const softmax_states *states,
                    size_t first, size_t count, size_t head) {
    float peak = -INFINITY, total = 0, factors[MAX_SPANS];
    for (size_t i = 0; i < count; i++)
        peak = fmaxf(peak, state_at(states, first + i).peaks[head]);
    for (size_t i = 0; i < count; i++) {
        const running_softmax state = state_at(states, first + i);
        factors[i] = expf(state.peaks[head] - peak);
        total += factors[i] * state.totals[head];
    }
    memset(out, 0, states->n_values * sizeof *out);
    for (size_t i = 0; i < count; i++)
        kernels->add_scaled(out, state_at(states, first + i).sums + head * states->width,
                            factors[i] / total, (int32_t)states->n_values);
}

/* Lists the keys from `first` to `end`, at most PANEL, as those to come later. */
static void find_keys(key_block *keys, const key_source *from, int32_t first, int32_t end) {
    const size_t offset = quant_row_bytes(from->cache->type, from->first_column);
    keys->n_later = 0;
    for (int32_t key = first; key < end && keys->n_later < PANEL; key++) {
        const uint8_t *row = cache_row(from->cache, from->places, from->row,
                                       from->positions ? from->positions[key] : key);
        keys->later[keys->n_later++] = row + offset;
    }
}

/* Makes the keys that were to come later the block's own, in place or `decoded`. */
static void take_keys(key_block *keys, const kernel_set *kernels, const key_source *from,
                      float *decoded) {
    keys->type = decoded ? TYPE_F32 : from->cache->type;
    keys->n_keys = keys->n_later;
    for (int32_t k = 0; k < keys->n_keys; k++) {
        keys->rows[k] = keys->later[k];
        if (!decoded)
            continue;
        float *row = decoded + (size_t)k * from->n_columns;
        kernels->decode(row, from->cache->type, keys->later[k], from->n_columns);
        keys->rows[k] = (const uint8_t *)row;
    }
    for (int32_t k = keys->n_keys; k < PANEL; k++)
        keys->rows[k] = keys->rows[keys->n_keys - 1];
}

void softmax_add(const running_softmax *state, const kernel_set *kernels, const input_row *queries,
                 const key_source *from, int32_t first, int32_t end, float *decoded, float *tile) {
    /* Floats are used where they lie, unless whole vectors of values would pass the columns. */
    const bool in_place =
        is_float_type(from->cache->type) && from->first_value + state->width <= from->n_columns;
    key_block keys = {.width = from->key_width,
                      .first_value = from->first_value,
                      .later_bytes = quant_row_bytes(from->cache->type, from->n_columns)};
    find_keys(&keys, from, first, end);
    while (keys.n_later > 0) {
        take_keys(&keys, kernels, from, in_place ? NULL : decoded);
        first += PANEL;
        find_keys(&keys, from, first, end);
        kernels->attend(state, tile, queries, from->scale, &keys);
    }
}
