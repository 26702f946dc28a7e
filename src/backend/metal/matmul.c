/* Launches matrix products: matvec in decode, and tiles in prefill. */
#include "backend/metal/products.h"
#include "base/sizes.h"

/* A row of weights gets the most lanes that leave no more than an eighth of them idle. */
int32_t lanes_per_row(int32_t n_in) {
    const int32_t n_subblocks = CEIL_DIV(n_in, SUBBLOCK_WEIGHTS);
    int32_t lanes = SIMD_LANES;
    while (lanes > MIN_LANES_PER_ROW && 7 * ROUND_UP(n_subblocks, lanes) > 8 * n_subblocks)
        lanes /= 2;
    return lanes;
}

static void multiply(encoding *e, matmul p) {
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

/* In decode, a dispatch for the norm would cost more than repeating it for every row of weights. */
void metal_multiply(encoding *e, const matmul *products, int32_t count) {
    const float *in = products->in;
    if (e->op->pass == PASS_PREFILL)
        in = encode_norm(e, in, products->weights->n_in, products->norm);
    for (int32_t i = 0; i < count; i++) {
        matmul product = products[i];
        product.in = in;
        if (i > 0)
            launch_without_barrier(e);
        multiply(e, product);
    }
}
