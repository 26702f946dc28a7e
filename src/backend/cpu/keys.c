#include "backend/cpu/keys.h"

#include "ops/formulas.h"

term_room terms_plan(cpu_context *cpu, size_t count, size_t most_rows, int32_t width,
                     const cache_rows *cache) {
    /* An odd number of cache lines, so that rows do not compete for the same sets. */
    const size_t row_floats = ROUND_UP((size_t)width, WIDEST_STRIP) + MAX_LANES;
    const size_t n_scales = ROUND_UP(most_rows, MAX_LANES);
    const size_t stride = n_scales + most_rows * row_floats;
    float *scales = cpu_take_floats(cpu, count * stride);
    return (term_room){{.terms = scales ? scales + n_scales : NULL,
                        .scales = scales,
                        .stride = row_floats,
                        .width = width,
                        .type = cache->type == TYPE_F32 ? TERMS_F32 : cpu->short_terms},
                       stride};
}

term_rows terms_at(const term_room *room, size_t index, size_t n_rows) {
    term_rows rows = room->first;
    rows.terms += index * room->stride;
    rows.scales += index * room->stride;
    rows.n_rows = (int32_t)n_rows;
    return rows;
}

void keys_find(key_list *keys, const key_source *from, int32_t first, int32_t end) {
    const size_t offset = quant_row_bytes(from->cache->type, from->first_column);
    keys->row_bytes = quant_row_bytes(from->cache->type, from->n_columns);
    keys->n_keys = keys->n_fetched = 0;
    keys->fetched_bytes = 0;
    const int32_t span = from->cache->pooled ? POOL_SIZE : 1;
    for (int32_t key = first; key < end && keys->n_keys < KEY_BLOCK; key++) {
        const uint8_t *row = cache_row(from->cache, from->places, from->row,
                                       from->positions ? from->positions[key] : key * span);
        keys->rows[keys->n_keys++] = row + offset;
    }
}

void keys_load(term_rows *parts, size_t n_parts, const kernel_set *kernels, const key_source *from,
               const key_list *keys, float *spare) {
    enum { KEYS_AHEAD = 2 };
    const bool in_place = from->cache->type == TYPE_F16;
    for (int32_t k = 0; k < keys->n_keys; k++) {
        /* A span's first block has not been prefetched. */
        const bool is_cold = k + KEYS_AHEAD >= keys->n_fetched && k + KEYS_AHEAD < keys->n_keys;
        for (size_t at = 0; is_cold && at < keys->row_bytes; at += CACHE_LINE)
            __builtin_prefetch(keys->rows[k + KEYS_AHEAD] + at);
        if (!in_place)
            kernels->decode(spare, from->cache->type, keys->rows[k], from->n_columns);
        const uint8_t *values = in_place ? keys->rows[k] : (const uint8_t *)spare;
        for (term_rows *part = parts; part < parts + n_parts; part++) {
            kernels->set_terms(part, k, in_place ? TYPE_F16 : TYPE_F32, values);
            values += part->width * (in_place ? sizeof(uint16_t) : sizeof(float));
        }
    }
    for (term_rows *part = parts; part < parts + n_parts; part++)
        part->n_rows = keys->n_keys;
}
