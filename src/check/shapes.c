#include "check/cases.h"

#include <math.h>

const char case_present = 0;

static const rms_norm NORM = {.weight = CASE_PRESENT, .eps = 1e-5F};
static const row_places PLACES = {CASE_PRESENT, CASE_PRESENT, CASE_PRESENT, 0};

static check_case begin(op_kind kind, case_rows rows) {
    return (check_case){
        .shape = {.kind = kind, .pass = rows.pass, .n_rows = rows.n_rows, .layer = -1, .label = ""},
        .n_sequences = rows.n_sequences,
        .depth = rows.depth};
}

static cache_rows shape_cache(tensor_type type, int32_t width) {
    return (cache_rows){CASE_PRESENT, type, width, quant_row_bytes(type, width), false};
}

static routing shape_routes(int32_t n_slots) {
    return n_slots ? (routing){CASE_PRESENT, CASE_PRESENT, n_slots} : (routing){0};
}

selection shape_selection(int32_t top_k) {
    return top_k ? (selection){CASE_PRESENT, CASE_PRESENT, top_k} : (selection){0};
}

matrix shape_matrix(tensor_type type, int32_t n_in, int32_t n_out, int32_t n_planes) {
    return (matrix){CASE_PRESENT, type, n_in, n_out, n_planes, quant_row_bytes(type, n_in) * n_out,
                    false};
}

ffn shape_ffn(tensor_type gate, tensor_type up, tensor_type down, int32_t width, int32_t hidden,
              int32_t n_planes) {
    return (ffn){shape_matrix(gate, width, hidden, n_planes),
                 shape_matrix(up, width, hidden, n_planes),
                 shape_matrix(down, hidden, width, n_planes)};
}

check_case shape_embed(case_rows rows, matrix table) {
    check_case c = begin(OP_EMBED, rows);
    table.is_table = true;
    c.shape.embed = (embed_op){table, CASE_PRESENT, CASE_PRESENT, 1.5F};
    return c;
}

check_case shape_normalize(case_rows rows, int32_t width) {
    check_case c = begin(OP_NORMALIZE, rows);
    c.shape.normalize =
        (normalize_op){CASE_PRESENT, CASE_PRESENT, NORM, width, CASE_PRESENT, width};
    return c;
}

check_case shape_project(case_rows rows, int32_t n_matrices, const matrix *matrices) {
    check_case c = begin(OP_PROJECT, rows);
    c.shape.project = (project_op){.in = CASE_PRESENT, .norm = NORM, .n_matrices = n_matrices};
    for (int32_t i = 0; i < n_matrices; i++) {
        c.shape.project.matrices[i] = matrices[i];
        c.shape.project.outs[i] = CASE_PRESENT;
    }
    return c;
}

check_case shape_index(case_rows rows, indexer_shape shape, tensor_type cache) {
    check_case c = begin(OP_INDEX, rows);
    c.shape.index = (index_op){.places = PLACES,
                               .rope = {CASE_PRESENT, shape.n_rotated},
                               .cache = shape_cache(cache, shape.width),
                               .keys = CASE_PRESENT,
                               .key_weight = CASE_PRESENT,
                               .key_bias = CASE_PRESENT,
                               .key_eps = 1e-6F,
                               .n_heads = shape.n_heads,
                               .queries = CASE_PRESENT,
                               .head_weights = CASE_PRESENT,
                               .selected = shape_selection(shape.top_k)};
    return c;
}

check_case shape_attend(case_rows rows, attention_shape shape, tensor_type cache,
                        tensor_type weights) {
    check_case c = begin(OP_ATTEND, rows);
    c.shape.attend =
        (attend_op){.places = PLACES,
                    .rope = {CASE_PRESENT, shape.n_rotated},
                    .cache = shape_cache(cache, shape.rank + shape.n_rotated),
                    .latents = CASE_PRESENT,
                    .latent_norm = NORM,
                    .queries = CASE_PRESENT,
                    .key_up = shape_matrix(weights, shape.n_plain, shape.rank, shape.n_heads),
                    .value_up = shape_matrix(weights, shape.rank, shape.n_values, shape.n_heads),
                    .scale = 1 / sqrtf((float)(shape.rank + shape.n_rotated)),
                    .out = CASE_PRESENT};
    c.shape.attend.cache.rotated = cache == TYPE_Q4_0;
    return c;
}

check_case shape_grouped(case_rows rows, grouped_shape shape, tensor_type cache) {
    check_case c = begin(OP_GROUPED, rows);
    const head_inputs normed = {CASE_PRESENT, CASE_PRESENT, NORM};
    c.shape.grouped =
        (grouped_op){.places = PLACES,
                     .rope = {CASE_PRESENT, shape.n_rotated},
                     .rope_halves = shape.rope_halves,
                     .cache = shape_cache(cache, shape.n_groups * 2 * shape.head_dims),
                     .n_heads = shape.n_heads,
                     .n_groups = shape.n_groups,
                     .head_dims = shape.head_dims,
                     .queries = normed,
                     .keys = normed,
                     .values = {.in = CASE_PRESENT, .bias = CASE_PRESENT},
                     .scale = 1 / sqrtf((float)shape.head_dims),
                     .out = CASE_PRESENT};
    c.shape.grouped.cache.rotated = cache == TYPE_Q4_0;
    return c;
}

check_case shape_route(case_rows rows, int32_t width, int32_t n_experts, int32_t n_slots) {
    check_case c = begin(OP_ROUTE, rows);
    c.shape.route = (route_op){.in = CASE_PRESENT,
                               .norm = NORM,
                               .width = width,
                               .n_experts = n_experts,
                               .router = CASE_PRESENT,
                               .bias = CASE_PRESENT,
                               .normalize = true,
                               .scale = 1.8F,
                               .routes = shape_routes(n_slots)};
    return c;
}

check_case shape_experts(case_rows rows, ffn routed, int32_t n_slots, ffn shared) {
    check_case c = begin(OP_EXPERTS, rows);
    const int32_t width = n_slots ? routed.gate.n_in : shared.gate.n_in;
    c.shape.experts =
        (experts_op){CASE_PRESENT, NORM, width, shape_routes(n_slots), routed, shared};
    return c;
}

check_case shape_sample(case_rows rows, int32_t n_candidates) {
    check_case c = begin(OP_SAMPLE, rows);
    c.shape.sample = (sample_op){.logits = CASE_PRESENT,
                                 .stride = n_candidates,
                                 .n_candidates = n_candidates,
                                 .how = CASE_PRESENT,
                                 .positions = CASE_PRESENT,
                                 .tokens = CASE_PRESENT};
    return c;
}
