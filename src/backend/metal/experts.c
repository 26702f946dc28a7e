/* The experts run in two phases: gate, up and SiLU; then down, the weighted sum and the residual.
 */
#include "backend/metal/products.h"
#include "base/sizes.h"

/* A batch has a row for each slot of the routed experts, or for each token of the shared one. */
typedef struct {
    const ffn *weights;
    int32_t n_rows, slots_per_input;
    const int32_t *experts; /* [n_rows]. It is NULL for the shared expert. */
    float *hidden, *ups;    /* [n_rows, gate.n_out]. `ups` is NULL when fused. */
    expert_tile *tiles;     /* Only a prefill has tiles. */
    int32_t *sorted_slots;
    int32_t n_tiles;
} ffn_batch;

static ffn_batch ffn_batch_of(encoding *e, const ffn *weights, const routing *routes,
                              bool is_fused) {
    const int32_t per_input = routes ? routes->n_slots : 1, n_rows = e->op->n_rows * per_input;
    const size_t n_hidden = (size_t)n_rows * weights->gate.n_out;
    ffn_batch n = {weights, n_rows, per_input, .experts = routes ? routes->experts : NULL,
                   .n_tiles = CEIL_DIV(n_rows, TILE_SIDE)};
    n.hidden = launch_scratch(e, n_hidden);
    n.ups = is_fused ? NULL : launch_scratch(e, n_hidden);
    if (routes && e->op->pass == PASS_PREFILL) {
        n.n_tiles = n_rows / TILE_SIDE + MIN(weights->gate.n_planes, n_rows);
        n.tiles = launch_scratch(e, n.n_tiles * sizeof(expert_tile) / sizeof(int32_t));
        n.sorted_slots = launch_scratch(e, n_rows);
    }
    return n;
}

static void group_slots(encoding *e, const ffn_batch *n) {
    const grouping_arguments arguments = {n->weights->gate.n_planes, n->n_rows, n->n_tiles};
    launch_kernel(e, &(launch){KERNEL_group_by_expert, ARGUMENTS(arguments),
                               BUFFERS(n->experts, n->tiles, n->sorted_slots),
                               .shared_bytes = arguments.n_experts * sizeof(shared_counter),
                               .n_threads = SMALL_GROUP});
}

/* With `up`, the matrix is the gate, and the product is gated. */
static void multiply(encoding *e, const ffn_batch *n, float *out, const matrix *m, const matrix *up,
                     const float *in) {
    const matmul_arguments arguments = {.weights = layout_of(m),
                                        .second = layout_of(up ? up : m),
                                        .n_rows = n->n_rows,
                                        .in_stride = m->n_in,
                                        .out_stride = m->n_out,
                                        .is_routed = n->experts != NULL,
                                        .limit = n->weights->limit,
                                        .slots_per_input =
                                            in == n->hidden ? 1 : n->slots_per_input};
    const int32_t type = m->type, second_type = up ? up->type : TYPE_F32;
    const int32_t n_weight_rows = up ? 2 * m->n_out : m->n_out;
    const void *second = up ? up->data : NULL;
    if (e->op->pass == PASS_PREFILL) {
        launch_kernel(e, &(launch){KERNEL_matmul,
                                   .constants = {type, second_type, [CONSTANT_IS_FUSED] = !!up},
                                   ARGUMENTS(arguments),
                                   BUFFERS(m->data, second, n->tiles, n->sorted_slots, in, out),
                                   .shared_bytes = TILE_FLOATS * sizeof(float),
                                   .n_groups = {n->n_tiles, CEIL_DIV(n_weight_rows, TILE_SIDE)},
                                   .n_threads = TILE_THREADS});
        return;
    }
    const int32_t lanes = lanes_per_row(m->n_in),
                  per_group = MATVEC_THREADS / lanes * MATVEC_OUTPUTS;
    launch_kernel(
        e,
        &(launch){
            KERNEL_matvec_experts,
            .constants =
                {type, second_type, [CONSTANT_LANES_PER_ROW] = lanes, [CONSTANT_IS_FUSED] = !!up},
            ARGUMENTS(arguments), BUFFERS(m->data, second, n->experts, in, out),
            .n_groups = {n->n_rows, CEIL_DIV(n_weight_rows, per_group)},
            .n_threads = MATVEC_THREADS});
}

static void first_phase(encoding *e, const ffn_batch *n, const float *in) {
    const ffn *w = n->weights;
    multiply(e, n, n->hidden, &w->gate, n->ups ? NULL : &w->up, in);
    if (!n->ups)
        return;
    launch_without_barrier(e);
    multiply(e, n, n->ups, &w->up, NULL, in);
    const slots_arguments arguments = {.width = w->gate.n_out, .limit = w->limit};
    launch_kernel(e,
                  &(launch){KERNEL_apply_gates, ARGUMENTS(arguments), BUFFERS(n->hidden, n->ups),
                            .n_groups = {CEIL_DIV(arguments.width, ELEMENTWISE_THREADS), n->n_rows},
                            .n_threads = ELEMENTWISE_THREADS});
}

static void down_in_decode(encoding *e, const float *hidden, const float *shared_hidden,
                           bool is_unrolled) {
    const experts_op *o = &e->op->experts;
    const matrix *routed = &o->routed.down, *shared = shared_hidden ? &o->shared.down : routed;
    const int32_t n_slots = o->routes.n_slots, n_parts = n_slots + (shared_hidden != NULL);
    const int32_t lanes = lanes_per_row(routed->n_in),
                  n_outputs = SIMD_LANES / lanes * MATVEC_OUTPUTS;
    const down_arguments arguments = {layout_of(routed), layout_of(shared), n_slots,
                                      shared_hidden != NULL,
                                      MIN(n_parts, DOWN_THREADS / SIMD_LANES)};
    launch_kernel(
        e, &(launch){KERNEL_down_slots,
                     .constants = {routed->type,
                                   shared->type, [CONSTANT_UNROLLED] = is_unrolled ? n_slots : 0,
                                   [CONSTANT_LANES_PER_ROW] = lanes},
                     ARGUMENTS(arguments),
                     BUFFERS(routed->data, shared->data, o->routes.experts, o->routes.weights,
                             hidden, shared_hidden, o->x),
                     .shared_bytes = sizeof(float) * n_parts * SIMD_LANES,
                     .n_groups = {e->op->n_rows, CEIL_DIV(o->width, n_outputs)},
                     .n_threads = arguments.n_simds * SIMD_LANES});
}

static void add_shared(encoding *e, const float *hidden) {
    const experts_op *o = &e->op->experts;
    encode_matmul(e, (matmul){&o->shared.down, hidden, o->x, e->op->n_rows, .accumulates = true});
}

static void down_in_prefill(encoding *e, const ffn_batch *routed, const float *shared_hidden) {
    const experts_op *o = &e->op->experts;
    float *outputs = launch_scratch(e, (size_t)routed->n_rows * o->width);
    multiply(e, routed, outputs, &o->routed.down, NULL, routed->hidden);
    if (shared_hidden) {
        launch_without_barrier(e);
        add_shared(e, shared_hidden);
    }
    encode_add_slots(e, outputs);
}

static void encode(encoding *e, bool is_fused, bool is_unrolled) {
    const experts_op *o = &e->op->experts;
    const bool has_routed = o->routes.n_slots > 0, has_shared = o->shared.gate.data != NULL;
    const ffn_batch routed =
        has_routed ? ffn_batch_of(e, &o->routed, &o->routes, is_fused) : (ffn_batch){0};
    const ffn_batch shared =
        has_shared ? ffn_batch_of(e, &o->shared, NULL, is_fused) : (ffn_batch){0};
    const float *normed = encode_norm(e, o->x, o->width, o->norm);
    if (routed.tiles)
        group_slots(e, &routed);
    if (has_routed)
        first_phase(e, &routed, normed);
    if (has_routed && has_shared)
        launch_without_barrier(e);
    if (has_shared)
        first_phase(e, &shared, normed);

    if (!has_routed)
        add_shared(e, shared.hidden);
    else if (e->op->pass == PASS_DECODE)
        down_in_decode(e, routed.hidden, shared.hidden, is_unrolled);
    else
        down_in_prefill(e, &routed, shared.hidden);
}

void encode_experts(encoding *e) {
    encode(e, true, false);
}

void encode_experts_unrolled(encoding *e) {
    encode(e, true, true);
}

void encode_experts_unfused(encoding *e) {
    encode(e, false, false);
}
