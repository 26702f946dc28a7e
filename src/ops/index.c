/* The lightning indexer, which selects the positions that sparse attention reads. */
#include "ops/definition.h"

static void list(op_layout *l, const op *operation) {
    const index_op *o = &operation->index;
    const size_t width = o->cache.width;
    layout_cache(l, &o->places, &o->rope, &o->cache, true);
    layout_floats(l, "keys", &o->keys, ROWS_IN, width);
    layout_floats(l, "key weight", &o->key_weight, BUFFER_READ, width);
    layout_floats(l, "key bias", &o->key_bias, BUFFER_READ, width);
    if (o->cache.pooled) {
        layout_state(l, &o->places, &o->state);
        layout_floats(l, "gates", &o->gates, ROWS_IN, width);
        layout_floats(l, "gate bias", &o->gate_bias, BUFFER_READ, POOL_SIZE * width);
    }
    if (!o->queries)
        return;
    layout_floats(l, "queries", &o->queries, MAIN_ROWS_IN, o->n_heads * width);
    layout_floats(l, "head weights", &o->head_weights, ROWS_IN, o->n_heads);
    layout_selection(l, &o->selected, ROWS_OUT);
}

static void describe(char *text, const op *operation) {
    const index_op *o = &operation->index;
    describe_cache(text, &o->cache, &o->rope);
    if (o->queries)
        describe_format(text, " heads=%d top_k=%d", o->n_heads, o->selected.top_k);
    describe_flag(text, !o->queries, "store-only");
}

static op_cost cost(const op *operation, double length) {
    const index_op *index = &operation->index;
    if (!index->queries)
        return cost_of_storing(operation, &index->cache);
    const cache_use use = cache_use_of(operation, &index->places, length, INFINITY);
    const double span = index_key_span(index);
    return (op_cost){use.n_rows_read / span * (double)index->cache.row_bytes,
                     2 * use.n_pairs / span * index->n_heads * index->cache.width};
}

static size_t scratch_floats(const op *operation) {
    const index_op *index = &operation->index;
    return ((size_t)index->n_heads + POOL_SIZE) * index->cache.width + index->places.max_length;
}

static void select_keys(const index_op *index, int32_t row, float *scratch) {
    const size_t width = index->cache.width;
    float *key = ref_take(&scratch, width);
    float *queries = ref_take(&scratch, index->n_heads * width);
    float *scores = scratch;
    for (int32_t h = 0; h < index->n_heads; h++)
        index_query(queries + h * width, index, row, h);

    const float *head_weights = index->head_weights + (size_t)row * index->n_heads;
    const int32_t span = index_key_span(index);
    for (int32_t t = 0; t < (index->places.positions[row] + 1) / span; t++) {
        cache_load(key, &index->cache, &index->places, row, t * span);
        scores[t] = 0;
        for (int32_t h = 0; h < index->n_heads; h++)
            scores[t] +=
                head_weights[h] * fmaxf(0, ref_dot(queries + h * width, key, index->cache.width));
    }
    index_select(index, row, scores);
}

static void reference(const op *operation, float *scratch, simulation *how) {
    const index_op *index = &operation->index;
    for (int32_t r = 0; r < operation->n_rows; r++) {
        if (!cache_stores_at(&index->cache, index->places.positions[r]))
            continue;
        (index->cache.pooled ? index_pool_key : index_key)(scratch, index, r);
        ref_store(how, &index->cache, &index->places, r, scratch);
    }
    if (index->cache.pooled)
        index_update_state(index, operation->n_rows);
    for (int32_t r = 0; r < operation->n_rows && index->queries; r++)
        select_keys(index, r, scratch);
}

const op_definition index_definition = {
    .name = "index",
    .list = list,
    .describe = describe,
    .cost = cost,
    .reference = reference,
    .scratch_floats = scratch_floats,
    .tolerance = TOLERANCE_OF_F32,
    .example.index = {.places = EXAMPLE_PLACES,
                      .rope = {OP_PRESENT, 32},
                      .cache = EXAMPLE_CACHE(64),
                      .keys = OP_PRESENT,
                      .key_weight = OP_PRESENT,
                      .key_bias = OP_PRESENT,
                      .key_eps = 1e-6F,
                      .n_heads = 8,
                      .queries = OP_PRESENT,
                      .head_weights = OP_PRESENT,
                      .selected = {OP_PRESENT, OP_PRESENT, 16}},
};
