#include "check/cases.h"

#include <math.h>

#include "base/sizes.h"
#include "ops/states.h"

check_case shape_example(case_rows rows, op_kind kind) {
    check_case c = {op_definition_of(kind)->example, rows.n_sequences, rows.depth, 0};
    c.shape.kind = kind;
    c.shape.pass = rows.pass;
    c.shape.n_rows = rows.n_rows;
    c.shape.layer = -1;
    c.shape.label = "";
    return c;
}

static cache_rows shape_cache(tensor_type type, int32_t width) {
    return (cache_rows){OP_PRESENT, type, width, .row_bytes = quant_row_bytes(type, width)};
}

selection shape_selection(int32_t top_k) {
    return top_k ? (selection){OP_PRESENT, OP_PRESENT, top_k} : (selection){0};
}

matrix shape_matrix(tensor_type type, int32_t n_in, int32_t n_out, int32_t n_planes) {
    return (matrix){OP_PRESENT, type, n_in, n_out, n_planes, quant_row_bytes(type, n_in) * n_out,
                    false};
}

ffn shape_ffn(tensor_type gate, tensor_type up, tensor_type down, int32_t width, int32_t hidden,
              int32_t n_planes) {
    return (ffn){shape_matrix(gate, width, hidden, n_planes),
                 shape_matrix(up, width, hidden, n_planes),
                 .down = shape_matrix(down, hidden, width, n_planes)};
}

check_case shape_embed(case_rows rows, matrix table) {
    check_case c = shape_example(rows, OP_EMBED);
    embed_op *o = &c.shape.embed;
    o->table = table;
    o->table.is_table = true;
    return c;
}

check_case shape_normalize(case_rows rows, int32_t width) {
    check_case c = shape_example(rows, OP_NORMALIZE);
    normalize_op *o = &c.shape.normalize;
    o->width = o->out_stride = width;
    return c;
}

check_case shape_project(case_rows rows, int32_t n_matrices, const matrix *matrices) {
    check_case c = shape_example(rows, OP_PROJECT);
    project_op *o = &c.shape.project;
    o->n_matrices = n_matrices;
    for (int32_t i = 0; i < n_matrices; i++) {
        o->matrices[i] = matrices[i];
        o->outs[i] = OP_PRESENT;
    }
    return c;
}

check_case shape_index(case_rows rows, indexer_shape shape, tensor_type cache) {
    check_case c = shape_example(rows, OP_INDEX);
    index_op *o = &c.shape.index;
    o->rope.n_dims = shape.n_rotated;
    o->cache = shape_cache(cache, shape.width);
    o->n_heads = shape.n_heads;
    o->selected = shape_selection(shape.top_k);
    return c;
}

/* A check runs each decode row again alone, so the state must be able to undo all of a sequence's
 * rows. */
static state_rows shape_state(case_rows rows) {
    const int32_t n_own = rows.pass == PASS_DECODE ? CEIL_DIV(rows.n_rows, rows.n_sequences) : 1;
    return (state_rows){OP_PRESENT, .undo_rows = n_own + rows.depth % 3};
}

check_case shape_pooled_index(case_rows rows, indexer_shape shape, tensor_type cache) {
    check_case c = shape_index(rows, shape, cache);
    index_op *o = &c.shape.index;
    o->rope = (rope){0};
    o->cache.pooled = true;
    o->gates = o->gate_bias = OP_PRESENT;
    o->state = shape_state(rows);
    o->state.width = pool_ring_rows(o->state.undo_rows) * 2 * shape.width;
    return c;
}

check_case shape_linear(case_rows rows, int32_t n_heads, int32_t head_dims) {
    check_case c = shape_example(rows, OP_LINEAR);
    linear_op *o = &c.shape.linear;
    o->n_heads = n_heads;
    o->head_dims = head_dims;
    o->state = shape_state(rows);
    o->state.width = n_heads * head_state_of(head_dims, o->state.undo_rows).size;
    return c;
}

check_case shape_streams(case_rows rows, int32_t width, streams_step step) {
    check_case c = shape_example(rows, OP_STREAMS);
    c.shape.streams.width = width;
    c.shape.streams.step = step;
    return c;
}

check_case shape_attend(case_rows rows, attention_shape shape, tensor_type cache,
                        tensor_type weights) {
    check_case c = shape_example(rows, OP_ATTEND);
    attend_op *o = &c.shape.attend;
    o->rope = (rope){shape.n_rotated ? OP_PRESENT : NULL, shape.n_rotated};
    o->cache = shape_cache(cache, shape.rank + shape.n_rotated);
    o->cache.rotated = cache == TYPE_Q4_0;
    o->key_up = shape_matrix(weights, shape.n_plain, shape.rank, shape.n_heads);
    o->value_up = shape_matrix(weights, shape.rank, shape.n_values, shape.n_heads);
    o->scale = 1 / sqrtf((float)o->cache.width);
    return c;
}

check_case shape_grouped(case_rows rows, grouped_shape shape, tensor_type cache) {
    check_case c = shape_example(rows, OP_GROUPED);
    grouped_op *o = &c.shape.grouped;
    o->rope.n_dims = shape.n_rotated;
    o->rope_halves = shape.rope_halves;
    o->cache = shape_cache(cache, shape.n_groups * 2 * shape.head_dims);
    o->cache.rotated = cache == TYPE_Q4_0;
    o->n_heads = shape.n_heads;
    o->n_groups = shape.n_groups;
    o->head_dims = shape.head_dims;
    o->scale = 1 / sqrtf((float)shape.head_dims);
    return c;
}

check_case shape_route(case_rows rows, int32_t width, int32_t n_experts, int32_t n_slots) {
    check_case c = shape_example(rows, OP_ROUTE);
    route_op *o = &c.shape.route;
    o->width = width;
    o->n_experts = n_experts;
    o->routes.n_slots = n_slots;
    return c;
}

check_case shape_experts(case_rows rows, ffn routed, int32_t n_slots, ffn shared) {
    check_case c = shape_example(rows, OP_EXPERTS);
    experts_op *o = &c.shape.experts;
    o->width = n_slots ? routed.gate.n_in : shared.gate.n_in;
    o->routes = n_slots ? (routing){OP_PRESENT, OP_PRESENT, n_slots} : (routing){0};
    o->routed = routed;
    o->shared = shared;
    return c;
}

check_case shape_sample(case_rows rows, int32_t n_candidates) {
    check_case c = shape_example(rows, OP_SAMPLE);
    sample_op *o = &c.shape.sample;
    o->stride = o->n_candidates = n_candidates;
    return c;
}

void case_describe(char name[OP_TEXT_BYTES], const check_case *c) {
    /* In the order of case_trait's bits. */
    static const char *const traits[] = {
        "large",          "nan-input", "huge-inputs", "huge-products",     "sum-131072",
        "ties",           "skewed",    "slots-off",   "few-selected",      "close-biases",
        "falling-logits", "greedy",    "outliers",    "tiny-temperatures", "unmasked",
        "shared-prefix"};
    op_describe(name, &c->shape);
    if (op_places(&c->shape))
        describe_format(name, " depth=%d sequences=%d", c->depth, c->n_sequences);
    for (size_t i = 0; i < COUNT_OF(traits); i++)
        describe_flag(name, c->traits >> i & 1, traits[i]);
}
