/* Matrix products, and the operations that are little more. */
#include "backend/shaders/operations.h"
#include "base/sizes.h"

weights_layout layout_of(const matrix *m) {
    return (weights_layout){m->plane_bytes, (uint32_t)quant_row_bytes(m->type, m->n_in),
                            (uintptr_t)m->data % 4, m->n_in, m->n_out};
}

/* How many lanes share a row of weights: the most that leave no more than an eighth of them idle.
 */
int32_t lanes_per_row(int32_t n_in) {
    const int32_t n_subblocks = CEIL_DIV(n_in, SUBBLOCK_WEIGHTS);
    int32_t lanes = SIMD_LANES;
    while (lanes > MIN_LANES_PER_ROW && 7 * ROUND_UP(n_subblocks, lanes) > 8 * n_subblocks)
        lanes /= 2;
    return lanes;
}

void encode_matmul(encoding *e, matmul p) {
    const matrix *m = p.weights;
    const matmul_arguments arguments = {.weights = layout_of(m),
                                        .n_rows = p.n_rows,
                                        .in_stride = p.in_stride ? p.in_stride : m->n_in,
                                        .in_plane_stride = p.in_plane_stride,
                                        .out_stride = p.out_stride ? p.out_stride : m->n_out,
                                        .out_plane_stride = p.out_plane_stride,
                                        .accumulates = p.accumulates,
                                        .eps = p.norm.eps};
    if (e->op->pass == PASS_PREFILL) {
        launch_kernel(e, &(launch){KERNEL_matmul, .constants = {[CONSTANT_TYPE] = m->type},
                                   ARGUMENTS(arguments),
                                   BUFFERS(m->data, NULL, NULL, NULL, p.in, p.out),
                                   .shared_bytes = TILE_FLOATS * sizeof(float),
                                   .n_groups = {CEIL_DIV(p.n_rows, TILE_SIDE),
                                                CEIL_DIV(m->n_out, TILE_SIDE), m->n_planes},
                                   .n_threads = TILE_THREADS});
        return;
    }
    const int32_t lanes = lanes_per_row(m->n_in),
                  n_outputs = MATVEC_THREADS / lanes * MATVEC_OUTPUTS;
    const int32_t n_passes = CEIL_DIV(p.n_rows, MATVEC_INPUTS);
    launch_kernel(e, &(launch){KERNEL_matvec,
                               .constants = {[CONSTANT_TYPE] = m->type,
                                             [CONSTANT_UNROLLED] = CEIL_DIV(p.n_rows, n_passes),
                                             [CONSTANT_LANES_PER_ROW] = lanes,
                                             [CONSTANT_IS_FUSED] = p.norm.weight != NULL},
                               ARGUMENTS(arguments), BUFFERS(m->data, p.in, p.norm.weight, p.out),
                               .n_groups = {n_passes, CEIL_DIV(m->n_out, n_outputs), m->n_planes},
                               .n_threads = MATVEC_THREADS});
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

void encode_embed(encoding *e) {
    const embed_op *o = &e->op->embed;
    const embed_arguments a = {layout_of(&o->table), o->scale};
    launch_kernel(e, &(launch){KERNEL_embed_rows, .constants = {[CONSTANT_TYPE] = o->table.type},
                               ARGUMENTS(a), BUFFERS(o->table.data, o->tokens, o->out),
                               .n_groups = {CEIL_DIV(a.table.n_in, SIMD_LANES * SUBBLOCK_WEIGHTS),
                                            e->op->n_rows},
                               .n_threads = SIMD_LANES});
}

/* In decode, a dispatch for the norm would cost more than repeating it for every row of weights. */
static void project_rows(encoding *e, const project_op *o) {
    matmul p = {.in = o->in, .n_rows = e->op->n_rows, .accumulates = o->accumulate};
    if (e->op->pass == PASS_DECODE)
        p.norm = o->norm;
    else
        p.in = encode_norm(e, o->in, o->matrices[0].n_in, o->norm);
    for (int32_t i = 0; i < o->n_matrices; i++) {
        if (i > 0)
            launch_without_barrier(e);
        p.weights = &o->matrices[i];
        p.out = o->outs[i];
        encode_matmul(e, p);
    }
}

void encode_project(encoding *e) {
    project_rows(e, &e->op->project);
}

void encode_route(encoding *e) {
    const route_op *o = &e->op->route;
    float *products = launch_scratch(e, (size_t)e->op->n_rows * o->n_experts);
    const matrix router = {.data = o->router,
                           .type = TYPE_F32,
                           .n_in = o->width,
                           .n_out = o->n_experts,
                           .n_planes = 1};
    project_rows(e, &(project_op){o->in, o->norm, 1, {router}, {products}, false});
    const route_arguments arguments = {.n_experts = o->n_experts,
                                       .n_slots = o->routes.n_slots,
                                       .has_bias = o->bias != NULL,
                                       .is_softmax = o->softmax,
                                       .normalizes = o->normalize,
                                       .scale = o->scale,
                                       .min_share = o->min_share};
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
