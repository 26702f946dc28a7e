/* Latent attention. The reference takes the absorbed form. */
#include <string.h>

#include "base/sizes.h"
#include "ops/definition.h"

static void list(op_layout *l, const op *operation) {
    const attend_op *o = &operation->attend;
    const size_t n_heads = o->key_up.n_planes;
    layout_cache(l, &o->places, &o->rope, &o->cache, o->latents != NULL);
    layout_floats(l, "latents", &o->latents, ROWS_IN, o->cache.width);
    layout_floats(l, "norm", &o->latent_norm.weight, BUFFER_READ, o->cache.width - o->rope.n_dims);
    if (!o->queries)
        return;
    layout_floats(l, "queries", &o->queries, MAIN_ROWS_IN,
                  n_heads * (o->key_up.n_in + o->rope.n_dims));
    if (o->selected.positions)
        layout_selection(l, &o->selected, ROWS_IN);
    layout_floats(l, "out", &o->out, ROWS_OUT, n_heads * o->value_up.n_out);
    layout_matrix(l, &o->key_up, false);
    layout_matrix(l, &o->value_up, false);
}

static void describe(char *text, const op *operation) {
    const attend_op *o = &operation->attend;
    describe_cache(text, &o->cache, &o->rope);
    describe_flag(text, !o->queries, "store-only");
    if (!o->queries)
        return;
    describe_format(text, " heads=%d", o->key_up.n_planes);
    describe_matrix(text, "key_up", &o->key_up);
    describe_matrix(text, "value_up", &o->value_up);
    if (o->selected.top_k)
        describe_format(text, " top_k=%d", o->selected.top_k);
    describe_flag(text, !o->selected.positions, "dense");
    describe_flag(text, !o->latents, "attend-only");
}

static op_cost cost(const op *operation, double length) {
    const attend_op *attend = &operation->attend;
    if (!attend->queries)
        return cost_of_storing(operation, &attend->cache);
    const double limit = attend->selected.positions ? (double)attend->selected.top_k : INFINITY;
    const cache_use use = cache_use_of(operation, &attend->places, length, limit);
    const double n_heads = attend->key_up.n_planes;
    const op_cost up = cost_sum(cost_of_product(&attend->key_up, n_heads, n_heads),
                                cost_of_product(&attend->value_up, n_heads, n_heads));
    const double latent_width = attend->cache.width + attend->key_up.n_out;
    const double head_width = attend->key_up.n_in + attend->rope.n_dims + attend->value_up.n_out;
    const double absorbed = operation->n_rows * up.flops + 2 * use.n_pairs * n_heads * latent_width;
    const double expanded = use.n_rows_read * up.flops + 2 * use.n_pairs * n_heads * head_width;
    return (op_cost){up.bytes + use.n_rows_read * (double)attend->cache.row_bytes,
                     MIN(absorbed, expanded)};
}

static size_t scratch_floats(const op *operation) {
    const attend_op *attend = &operation->attend;
    const size_t n_heads = attend->key_up.n_planes, width = attend->cache.width;
    return (2 * width * n_heads + attend->key_up.n_in) * operation->n_rows +
           n_heads * attend->places.max_length + width + attend->key_up.n_in;
}

/* queries[r][h] = [key_up[h] query[0:dn] ; rope(query[dn:])], each as wide as a cache row. */
static void absorb_queries(float *queries, const attend_op *attend, int32_t n_rows, float *scratch,
                           simulation *how) {
    const size_t n_heads = attend->key_up.n_planes, width = attend->cache.width;
    const size_t n_plain = attend->key_up.n_in, head_dims = n_plain + attend->rope.n_dims;
    float *plain = ref_take(&scratch, n_rows * n_plain);
    for (size_t h = 0; h < n_heads; h++) {
        for (int32_t r = 0; r < n_rows; r++) {
            const float *query = attend->queries + (r * n_heads + h) * head_dims;
            float *turned = queries + (r * n_heads + h) * width + attend->key_up.n_out;
            memcpy(plain + r * n_plain, query, n_plain * sizeof *query);
            simulate_rounding(how, plain + r * n_plain, attend->key_up.n_in, &attend->key_up);
            memcpy(turned, query + n_plain, attend->rope.n_dims * sizeof *query);
            rope_apply(turned, attend->rope, attend->places.positions[r]);
        }
        ref_multiply(queries + h * width, n_heads * width, &attend->key_up, (int32_t)h, plain,
                     n_plain, n_rows, scratch);
    }
    for (size_t i = 0; i < n_rows * n_heads; i++)
        simulate_rounding(how, queries + i * width, attend->cache.width, NULL);
}

/* mixes[h] = the cache rows that `row` sees, weighted by the attention of head h. */
static void mix_latents(float *restrict mixes, const float *queries, const attend_op *attend,
                        int32_t row, float *scratch, simulation *how) {
    const size_t n_heads = attend->key_up.n_planes, width = attend->cache.width;
    const selection *selected = &attend->selected;
    const int32_t *listed =
        selected->positions ? selected->positions + (size_t)row * selected->top_k : NULL;
    const size_t n_keys = listed ? selected->counts[row] : attend->places.positions[row] + 1;
    float *latent = ref_take(&scratch, width);
    float *weights = scratch; /* [n_heads, n_keys] */

    for (size_t k = 0; k < n_keys; k++) {
        ref_load(latent, how, &attend->cache, &attend->places, row,
                 listed ? listed[k] : (int32_t)k);
        for (size_t h = 0; h < n_heads; h++)
            weights[h * n_keys + k] =
                attend->scale * ref_dot(queries + h * width, latent, attend->cache.width);
    }
    for (size_t h = 0; h < n_heads; h++)
        softmax_apply(weights + h * n_keys, n_keys);

    memset(mixes, 0, n_heads * width * sizeof *mixes);
    for (size_t k = 0; k < n_keys; k++) {
        ref_load(latent, how, &attend->cache, &attend->places, row,
                 listed ? listed[k] : (int32_t)k);
        for (size_t h = 0; h < n_heads; h++)
            for (int32_t i = 0; i < attend->key_up.n_out; i++)
                mixes[h * width + i] += weights[h * n_keys + k] * latent[i];
    }
}

static void reference(const op *operation, float *scratch, simulation *how) {
    const attend_op *attend = &operation->attend;
    const int32_t n_rows = operation->n_rows;
    for (int32_t r = 0; r < n_rows && attend->latents; r++) {
        attend_latent(scratch, attend, r);
        ref_store(how, &attend->cache, &attend->places, r, scratch);
    }
    if (!attend->queries)
        return;

    const size_t n_heads = attend->key_up.n_planes, width = attend->cache.width;
    const size_t stride = n_heads * width, value_dims = attend->value_up.n_out;
    float *queries = ref_take(&scratch, n_rows * stride);
    float *mixes = ref_take(&scratch, n_rows * stride);
    absorb_queries(queries, attend, n_rows, scratch, how);
    for (int32_t r = 0; r < n_rows; r++)
        mix_latents(mixes + r * stride, queries + r * stride, attend, r, scratch, how);
    /* No kernel may round the mixes to 8 bits: value_up cancels most of a trained latent. */
    for (size_t i = 0; i < n_rows * n_heads; i++)
        simulate_rounding(how, mixes + i * width, attend->value_up.n_in, NULL);
    for (size_t h = 0; h < n_heads; h++)
        ref_multiply(attend->out + h * value_dims, n_heads * value_dims, &attend->value_up,
                     (int32_t)h, mixes + h * width, stride, n_rows, scratch);
}

const op_definition attend_definition = {
    .name = "attend",
    .list = list,
    .describe = describe,
    .cost = cost,
    .reference = reference,
    .scratch_floats = scratch_floats,
    .tolerance = TOLERANCE_OF_F16,
    .example.attend = {.places = EXAMPLE_PLACES,
                       .rope = {OP_PRESENT, 32},
                       .cache = EXAMPLE_CACHE(96),
                       .latents = OP_PRESENT,
                       .latent_norm = EXAMPLE_NORM,
                       .queries = OP_PRESENT,
                       .key_up = EXAMPLE_MATRIX(32, 64, 2),
                       .value_up = EXAMPLE_MATRIX(64, 32, 2),
                       .scale = 0.1F,
                       .out = OP_PRESENT},
};
