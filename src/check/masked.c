/* Sparse attention as the model's definition states it: a mask over the whole context. */
#include <stdlib.h>
#include <string.h>

#include "check/watch.h"
#include "ops/reference.h"

/* A softmax-weighted sum that takes one key at a time. */
typedef struct {
    float highest, total;
} running_softmax;

static void take_key(running_softmax *softmax, float *restrict mix, const float *restrict latent,
                     int32_t rank, float score) {
    if (score > softmax->highest) {
        const float shrink = expf(softmax->highest - score);
        for (int32_t i = 0; i < rank; i++)
            mix[i] *= shrink;
        *softmax = (running_softmax){score, softmax->total * shrink};
    }
    const float weight = expf(score - softmax->highest);
    softmax->total += weight;
    for (int32_t i = 0; i < rank; i++)
        mix[i] += weight * latent[i];
}

static void attend_row(const attend_op *o, int32_t row, const bool *mask, running_softmax *heads,
                       float *scratch) {
    const size_t n_heads = o->key_up.n_planes, width = o->cache.width, n_plain = o->key_up.n_in;
    const int32_t rank = o->key_up.n_out, position = o->places.positions[row];
    float *queries = ref_take(&scratch, n_heads * width);
    float *mixes = ref_take(&scratch, n_heads * width);
    for (size_t h = 0; h < n_heads; h++) {
        const float *query = o->queries + (row * n_heads + h) * (n_plain + o->rope.n_dims);
        ref_multiply(queries + h * width, 0, &o->key_up, (int32_t)h, query, 0, 1, scratch);
        memcpy(queries + h * width + rank, query + n_plain, o->rope.n_dims * sizeof *query);
        rope_apply(queries + h * width + rank, o->rope, position);
        heads[h] = (running_softmax){-INFINITY, 0};
    }
    for (int32_t t = 0; t <= position; t++) {
        if (!mask[t])
            continue; /* A score of minus infinity has a weight of exactly 0. */
        cache_load(scratch, &o->cache, &o->places, row, t);
        for (size_t h = 0; h < n_heads; h++)
            take_key(&heads[h], mixes + h * width, scratch, rank,
                     o->scale * ref_dot(queries + h * width, scratch, o->cache.width));
    }
    for (size_t h = 0; h < n_heads; h++) {
        for (int32_t i = 0; i < rank; i++)
            mixes[h * width + i] /= heads[h].total;
        ref_multiply(o->out + (row * n_heads + h) * o->value_up.n_out, 0, &o->value_up, (int32_t)h,
                     mixes + h * width, 0, 1, scratch);
    }
}

bool attend_masked(const attend_op *o, int32_t row) {
    const size_t n_heads = o->key_up.n_planes;
    const int32_t position = o->places.positions[row];
    bool *mask = calloc((size_t)position + 1, sizeof *mask);
    running_softmax *heads = malloc(n_heads * sizeof *heads);
    float *scratch = calloc((2 * n_heads + 1) * o->cache.width + o->key_up.n_in, sizeof *scratch);
    const bool allocated = mask && heads && scratch;
    const int32_t *selected = o->selected.positions + (size_t)row * o->selected.top_k;
    for (int32_t i = 0; allocated && i < o->selected.counts[row]; i++)
        if (selected[i] >= 0 && selected[i] <= position)
            mask[selected[i]] = true;
    if (allocated)
        attend_row(o, row, mask, heads, scratch);
    free(scratch);
    free(heads);
    free(mask);
    return allocated;
}
