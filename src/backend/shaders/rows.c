/* The operations that work on each row by itself. */
#include "backend/shaders/operations.h"
#include "base/sizes.h"

weights_layout layout_of(const matrix *m) {
    return (weights_layout){m->plane_bytes, (uint32_t)quant_row_bytes(m->type, m->n_in),
                            (uintptr_t)m->data % 4, m->n_in, m->n_out};
}

static void normalize_rows(encoding *e, const normalize_op *o) {
    const normalize_arguments arguments = {.width = o->width,
                                           .out_stride = o->out_stride,
                                           .n_threads = launch_threads(o->width, 8, SMALL_GROUP),
                                           .gathers = o->sources != NULL,
                                           .has_weight = o->norm.weight != NULL,
                                           .eps = o->norm.eps};
    launch_kernel(e, &(launch){KERNEL_normalize_rows, ARGUMENTS(arguments),
                               BUFFERS(o->in, o->sources, o->norm.weight, o->out),
                               .shared_bytes = SIMD_LANES * sizeof(float),
                               .n_groups = {e->op->n_rows}, .n_threads = arguments.n_threads});
}

const float *encode_norm(encoding *e, const float *in, int32_t width, rms_norm norm) {
    if (!norm.weight)
        return in;
    float *normed = launch_scratch(e, (size_t)e->op->n_rows * width);
    normalize_rows(e, &(normalize_op){in, NULL, norm, width, normed, width});
    return normed;
}

void encode_normalize(encoding *e) {
    normalize_rows(e, &e->op->normalize);
}

void encode_epilogue(encoding *e) {
    const epilogue_op *o = &e->op->epilogue;
    const epilogue_arguments a = {.n_heads = o->n_heads,
                                  .head_dims = o->head_dims,
                                  .has_bias = o->bias != NULL,
                                  .has_norm = o->norm.weight != NULL,
                                  .has_norm_bias = o->norm_bias != NULL,
                                  .has_rotations = o->rotations != NULL,
                                  .has_gelu = o->gelu,
                                  .has_gates = o->gates != NULL,
                                  .has_gate_bias = o->gate_bias != NULL,
                                  .eps = o->norm.eps,
                                  .limit = o->limit};
    launch_kernel(e, &(launch){KERNEL_apply_epilogue, ARGUMENTS(a),
                               BUFFERS(o->x, o->bias, o->norm.weight, o->norm_bias, o->rotations,
                                       o->gates, o->gate_bias),
                               .n_groups = {o->n_heads, e->op->n_rows}, .n_threads = SIMD_LANES});
}

void encode_embed(encoding *e) {
    const embed_op *o = &e->op->embed;
    const embed_arguments a = {layout_of(&o->table), o->scale};
    launch_kernel(e, &(launch){KERNEL_embed_rows, .constants = {[CONSTANT_TYPE] = o->table.type},
                               ARGUMENTS(a), BUFFERS(o->table.data, o->tokens, o->out),
                               .n_groups = {CEIL_DIV(a.table.n_in, SIMD_LANES * SUBBLOCK_WEIGHTS),
                                            e->op->n_rows},
                               .n_threads = SIMD_LANES});
}

void encode_project(encoding *e) {
    const project_op *o = &e->op->project;
    matmul products[MAX_PROJECTIONS];
    for (int32_t i = 0; i < o->n_matrices; i++)
        products[i] = (matmul){&o->matrices[i], o->in,           o->outs[i],
                               e->op->n_rows,   .norm = o->norm, .accumulates = o->accumulate};
    e->products->multiply(e, products, o->n_matrices);
}

void encode_add_slots(encoding *e, const float *outputs) {
    const experts_op *o = &e->op->experts;
    const slots_arguments arguments = {.width = o->width, .n_slots = o->routes.n_slots};
    launch_kernel(
        e, &(launch){KERNEL_add_slots, ARGUMENTS(arguments),
                     BUFFERS(o->routes.experts, o->routes.weights, outputs, o->x),
                     .n_groups = {CEIL_DIV(o->width / 4, ELEMENTWISE_THREADS), e->op->n_rows},
                     .n_threads = ELEMENTWISE_THREADS});
}

route_arguments route_arguments_of(const route_op *o) {
    return (route_arguments){.n_experts = o->n_experts,
                             .n_slots = o->routes.n_slots,
                             .has_bias = o->bias != NULL,
                             .is_softmax = o->softmax,
                             .normalizes = o->normalize,
                             .scale = o->scale,
                             .min_share = o->min_share};
}

void encode_route(encoding *e) {
    const route_op *o = &e->op->route;
    float *products = launch_scratch(e, (size_t)e->op->n_rows * o->n_experts);
    const matrix router = {.data = o->router,
                           .type = TYPE_F32,
                           .n_in = o->width,
                           .n_out = o->n_experts,
                           .n_planes = 1};
    encode_matmul(
        e, (matmul){&router, o->in, products, e->op->n_rows, .norm = o->norm, .needs_f32 = true});
    const route_arguments arguments = route_arguments_of(o);
    launch_kernel(e, &(launch){KERNEL_choose_experts, ARGUMENTS(arguments),
                               BUFFERS(products, o->bias, o->routes.experts, o->routes.weights),
                               .shared_bytes = o->n_experts * sizeof(uint32_t),
                               .n_groups = {e->op->n_rows}, .n_threads = SIMD_LANES});
}

void encode_sample(encoding *e) {
    const sample_op *o = &e->op->sample;
    const sample_arguments arguments = {o->stride, o->n_candidates,
                                        launch_threads(o->n_candidates, 16, LARGE_GROUP),
                                        o->probabilities != NULL};
    launch_kernel(e,
                  &(launch){KERNEL_choose_tokens, ARGUMENTS(arguments),
                            BUFFERS(o->logits, o->how, o->positions, o->tokens, o->probabilities),
                            .shared_bytes = SIMD_LANES * sizeof(float), .n_groups = {e->op->n_rows},
                            .n_threads = arguments.n_threads});
}
