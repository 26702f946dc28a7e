/* Grouped-query attention. */
#include <string.h>

#include "ops/definition.h"

static void list_heads(op_layout *l, const char *name, const head_inputs *heads,
                       unsigned properties, size_t n_heads) {
    const size_t head_dims = l->op->grouped.head_dims;
    layout_floats(l, name, &heads->in, properties, n_heads * head_dims);
    layout_floats(l, "bias", &heads->bias, BUFFER_READ, n_heads * head_dims);
    layout_floats(l, "norm", &heads->norm.weight, BUFFER_READ, head_dims);
}

static void list(op_layout *l, const op *operation) {
    const grouped_op *o = &operation->grouped;
    layout_cache(l, &o->places, &o->rope, &o->cache, o->keys.in != NULL);
    list_heads(l, "keys", &o->keys, ROWS_IN, o->n_groups);
    list_heads(l, "values", &o->values, ROWS_IN, o->n_groups);
    if (!o->queries.in)
        return;
    list_heads(l, "queries", &o->queries, MAIN_ROWS_IN, o->n_heads);
    layout_floats(l, "out", &o->out, ROWS_OUT, (size_t)o->n_heads * o->head_dims);
}

static void describe(char *text, const op *operation) {
    const grouped_op *o = &operation->grouped;
    describe_cache(text, &o->cache, &o->rope);
    describe_format(text, " heads=%d/%d:%d", o->n_heads, o->n_groups, o->head_dims);
    describe_flag(text, o->rope_halves, "halves");
    describe_flag(text, o->keys.bias, "bias");
    describe_flag(text, o->keys.norm.weight, "norm");
    describe_flag(text, !o->queries.in, "store-only");
    describe_flag(text, !o->keys.in, "no-store");
}

static op_cost cost(const op *operation, double length) {
    const grouped_op *grouped = &operation->grouped;
    if (!grouped->queries.in)
        return cost_of_storing(operation, &grouped->cache);
    const cache_use use = cache_use_of(operation, &grouped->places, length, INFINITY);
    return (op_cost){use.n_rows_read * (double)grouped->cache.row_bytes,
                     4 * use.n_pairs * grouped->n_heads * grouped->head_dims};
}

static size_t scratch_floats(const op *operation) {
    const grouped_op *grouped = &operation->grouped;
    return (size_t)grouped->n_heads * (grouped->head_dims + grouped->places.max_length) +
           grouped->cache.width + grouped->rope.n_dims;
}

static void mix_values(const grouped_op *grouped, int32_t row, const float *turns, float *scratch,
                       simulation *how) {
    const size_t n_heads = grouped->n_heads, n = grouped->head_dims;
    const size_t group_heads = n_heads / grouped->n_groups;
    const size_t n_keys = grouped->places.positions[row] + 1;
    float *entry = ref_take(&scratch, grouped->cache.width);
    float *queries = ref_take(&scratch, n_heads * n);
    float *weights = scratch; /* [n_heads, n_keys] */
    grouped_queries(queries, grouped, row, turns);
    for (size_t h = 0; h < n_heads; h++)
        simulate_rounding(how, queries + h * n, grouped->head_dims, NULL);

    for (size_t k = 0; k < n_keys; k++) {
        ref_load(entry, how, &grouped->cache, &grouped->places, row, (int32_t)k);
        for (size_t h = 0; h < n_heads; h++) {
            const float *key = entry + h / group_heads * 2 * n;
            weights[h * n_keys + k] = grouped->scale * ref_dot(queries + h * n, key, (int32_t)n);
        }
    }
    for (size_t h = 0; h < n_heads; h++)
        softmax_apply(weights + h * n_keys, n_keys);

    float *out = memset(grouped->out + row * n_heads * n, 0, n_heads * n * sizeof *out);
    for (size_t k = 0; k < n_keys; k++) {
        ref_load(entry, how, &grouped->cache, &grouped->places, row, (int32_t)k);
        for (size_t h = 0; h < n_heads; h++) {
            const float *value = entry + h / group_heads * 2 * n + n;
            for (size_t i = 0; i < n; i++)
                out[h * n + i] += weights[h * n_keys + k] * value[i];
        }
    }
}

/* A row sees only itself and the rows before it, so it may attend as soon as it is stored. */
static void reference(const op *operation, float *scratch, simulation *how) {
    const grouped_op *grouped = &operation->grouped;
    float *turns = ref_take(&scratch, grouped->rope.n_dims);
    for (int32_t r = 0; r < operation->n_rows; r++) {
        rope_turns(turns, grouped->rope, grouped->places.positions[r]);
        if (grouped->keys.in) {
            grouped_entry(scratch, grouped, r, turns);
            ref_store(how, &grouped->cache, &grouped->places, r, scratch);
        }
        if (grouped->queries.in)
            mix_values(grouped, r, turns, scratch, how);
    }
}

const op_definition grouped_definition = {
    .name = "grouped",
    .list = list,
    .describe = describe,
    .cost = cost,
    .reference = reference,
    .scratch_floats = scratch_floats,
    .tolerance = TOLERANCE_OF_F16,
    .example.grouped = {.places = EXAMPLE_PLACES,
                        .rope = {OP_PRESENT, 32},
                        .cache = EXAMPLE_CACHE(128),
                        .n_heads = 4,
                        .n_groups = 2,
                        .head_dims = 32,
                        .queries = {OP_PRESENT, OP_PRESENT, EXAMPLE_NORM},
                        .keys = {OP_PRESENT, OP_PRESENT, EXAMPLE_NORM},
                        .values = {.in = OP_PRESENT, .bias = OP_PRESENT},
                        .scale = 0.2F,
                        .out = OP_PRESENT},
};
