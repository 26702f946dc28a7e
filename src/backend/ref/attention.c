/* The indexer, latent attention in its absorbed form, and grouped-query attention. */
#include <string.h>

#include "backend/formulas.h"
#include "backend/ref/kernels.h"

size_t ref_index_scratch(const backend *device, const op *operation) {
    (void)device;
    const index_op *index = &operation->index;
    return (((size_t)index->n_heads + 1) * index->cache.width + index->places.max_length) *
           sizeof(float);
}

static void select_keys(const index_op *index, int32_t row, float *scratch) {
    const size_t width = index->cache.width;
    float *key = ref_take(&scratch, width);
    float *queries = ref_take(&scratch, index->n_heads * width);
    float *scores = scratch;
    for (int32_t h = 0; h < index->n_heads; h++)
        index_query(queries + h * width, index, row, h);

    const float *head_weights = index->head_weights + (size_t)row * index->n_heads;
    const int32_t length = index->places.positions[row] + 1;
    for (int32_t t = 0; t < length; t++) {
        cache_load(key, &index->cache, &index->places, row, t);
        scores[t] = 0;
        for (int32_t h = 0; h < index->n_heads; h++)
            scores[t] +=
                head_weights[h] * fmaxf(0, ref_dot(queries + h * width, key, index->cache.width));
    }
    const selection *selected = &index->selected;
    selected->counts[row] = select_top(selected->positions + (size_t)row * selected->top_k, scores,
                                       length, selected->top_k);
}

void ref_index(backend *device, const op *operation) {
    const index_op *index = &operation->index;
    float *scratch = ref_scratch(device);
    for (int32_t r = 0; r < operation->n_rows; r++) {
        index_key(scratch, index, r);
        cache_store(&index->cache, &index->places, r, scratch);
    }
    for (int32_t r = 0; r < operation->n_rows && index->queries; r++)
        select_keys(index, r, scratch);
}

size_t ref_attend_scratch(const backend *device, const op *operation) {
    (void)device;
    const attend_op *attend = &operation->attend;
    const size_t n_heads = attend->key_up.n_planes, width = attend->cache.width;
    return (2 * width * n_heads * operation->n_rows + n_heads * attend->places.max_length + width +
            attend->key_up.n_in) *
           sizeof(float);
}

/* queries[r][h] = [key_up[h] query[0:dn] ; rope(query[dn:])], each as wide as a cache row. */
static void absorb_queries(float *queries, const attend_op *attend, int32_t n_rows,
                           float *scratch) {
    const size_t n_heads = attend->key_up.n_planes, width = attend->cache.width;
    const size_t n_plain = attend->key_up.n_in, head_dims = n_plain + attend->rope.n_dims;
    for (size_t h = 0; h < n_heads; h++) {
        ref_multiply(queries + h * width, n_heads * width, &attend->key_up, (int32_t)h,
                     attend->queries + h * head_dims, n_heads * head_dims, n_rows, scratch);
        for (int32_t r = 0; r < n_rows; r++) {
            float *turned = queries + (r * n_heads + h) * width + attend->key_up.n_out;
            memcpy(turned, attend->queries + (r * n_heads + h) * head_dims + n_plain,
                   attend->rope.n_dims * sizeof *turned);
            rope_apply(turned, attend->rope, attend->places.positions[r]);
        }
    }
}

/* mixes[h] = the cache rows that `row` sees, weighted by the attention of head h. */
static void mix_latents(float *restrict mixes, const float *queries, const attend_op *attend,
                        int32_t row, float *scratch) {
    const size_t n_heads = attend->key_up.n_planes, width = attend->cache.width;
    const selection *selected = &attend->selected;
    const int32_t *listed =
        selected->positions ? selected->positions + (size_t)row * selected->top_k : NULL;
    const size_t n_keys = listed ? selected->counts[row] : attend->places.positions[row] + 1;
    float *latent = ref_take(&scratch, width);
    float *weights = scratch; /* [n_heads, n_keys] */

    for (size_t k = 0; k < n_keys; k++) {
        cache_load(latent, &attend->cache, &attend->places, row, listed ? listed[k] : (int32_t)k);
        for (size_t h = 0; h < n_heads; h++)
            weights[h * n_keys + k] =
                attend->scale * ref_dot(queries + h * width, latent, attend->cache.width);
    }
    for (size_t h = 0; h < n_heads; h++)
        softmax_apply(weights + h * n_keys, n_keys);

    memset(mixes, 0, n_heads * width * sizeof *mixes);
    for (size_t k = 0; k < n_keys; k++) {
        cache_load(latent, &attend->cache, &attend->places, row, listed ? listed[k] : (int32_t)k);
        for (size_t h = 0; h < n_heads; h++)
            for (int32_t i = 0; i < attend->key_up.n_out; i++)
                mixes[h * width + i] += weights[h * n_keys + k] * latent[i];
    }
}

void ref_attend(backend *device, const op *operation) {
    const attend_op *attend = &operation->attend;
    const int32_t n_rows = operation->n_rows;
    float *scratch = ref_scratch(device);
    for (int32_t r = 0; r < n_rows && attend->latents; r++) {
        attend_latent(scratch, attend, r);
        cache_store(&attend->cache, &attend->places, r, scratch);
    }
    if (!attend->queries)
        return;

    const size_t n_heads = attend->key_up.n_planes, width = attend->cache.width;
    const size_t stride = n_heads * width, value_dims = attend->value_up.n_out;
    float *queries = ref_take(&scratch, n_rows * stride);
    float *mixes = ref_take(&scratch, n_rows * stride);
    absorb_queries(queries, attend, n_rows, scratch);
    for (int32_t r = 0; r < n_rows; r++)
        mix_latents(mixes + r * stride, queries + r * stride, attend, r, scratch);
    for (size_t h = 0; h < n_heads; h++)
        ref_multiply(attend->out + h * value_dims, n_heads * value_dims, &attend->value_up,
                     (int32_t)h, mixes + h * width, stride, n_rows, scratch);
}

size_t ref_grouped_scratch(const backend *device, const op *operation) {
    (void)device;
    const grouped_op *grouped = &operation->grouped;
    return ((size_t)grouped->n_heads * (grouped->head_dims + grouped->places.max_length) +
            grouped->cache.width + grouped->rope.n_dims) *
           sizeof(float);
}

static void mix_values(const grouped_op *grouped, int32_t row, const float *turns, float *scratch) {
    const size_t n_heads = grouped->n_heads, n = grouped->head_dims;
    const size_t group_heads = n_heads / grouped->n_groups;
    const size_t n_keys = grouped->places.positions[row] + 1;
    float *entry = ref_take(&scratch, grouped->cache.width);
    float *queries = ref_take(&scratch, n_heads * n);
    float *weights = scratch; /* [n_heads, n_keys] */
    grouped_queries(queries, grouped, row, turns);

    for (size_t k = 0; k < n_keys; k++) {
        cache_load(entry, &grouped->cache, &grouped->places, row, (int32_t)k);
        for (size_t h = 0; h < n_heads; h++) {
            const float *key = entry + h / group_heads * 2 * n;
            weights[h * n_keys + k] = grouped->scale * ref_dot(queries + h * n, key, (int32_t)n);
        }
    }
    for (size_t h = 0; h < n_heads; h++)
        softmax_apply(weights + h * n_keys, n_keys);

    float *out = memset(grouped->out + row * n_heads * n, 0, n_heads * n * sizeof *out);
    for (size_t k = 0; k < n_keys; k++) {
        cache_load(entry, &grouped->cache, &grouped->places, row, (int32_t)k);
        for (size_t h = 0; h < n_heads; h++) {
            const float *value = entry + h / group_heads * 2 * n + n;
            for (size_t i = 0; i < n; i++)
                out[h * n + i] += weights[h * n_keys + k] * value[i];
        }
    }
}

/* A row sees only itself and the rows before it, so it may attend as soon as it is stored. */
void ref_grouped(backend *device, const op *operation) {
    const grouped_op *grouped = &operation->grouped;
    float *scratch = ref_scratch(device);
    float *turns = ref_take(&scratch, grouped->rope.n_dims);
    for (int32_t r = 0; r < operation->n_rows; r++) {
        rope_turns(turns, grouped->rope, grouped->places.positions[r]);
        grouped_entry(scratch, grouped, r, turns);
        cache_store(&grouped->cache, &grouped->places, r, scratch);
        if (grouped->queries.in)
            mix_values(grouped, r, turns, scratch);
    }
}
