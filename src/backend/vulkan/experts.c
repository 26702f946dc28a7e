/* The experts. In each phase, the shared one runs beside the routed ones. */
#include "backend/vulkan/products.h"
#include "base/sizes.h"

/* The routed experts over their slots, or the shared one over the rows. */
typedef struct {
    const ffn *weights;
    const int32_t *experts; /* It is NULL for the shared one. */
    int32_t n_rows, slots_per_input;
    float *hidden;

    /* Only prefill has these. `hidden` is then the gate's product. */
    float *ups;
    rounded_rows gate_in, up_in, down_in;
} ffn_batch;

/* Lists the routed experts and then the shared one, as far as they exist. Returns their number. */
static int list_batches(ffn_batch batches[2], encoding *e) {
    const experts_op *o = &e->op->experts;
    const int32_t n_rows = e->op->n_rows, n_slots = o->routes.n_slots;
    int count = 0;
    if (n_slots > 0)
        batches[count++] = (ffn_batch){&o->routed, o->routes.experts, n_rows * n_slots,
                                       .slots_per_input = n_slots};
    if (o->shared.gate.data)
        batches[count++] = (ffn_batch){&o->shared, NULL, n_rows, .slots_per_input = 1};
    for (ffn_batch *b = batches; b < batches + count; b++) {
        const size_t n_hidden = (size_t)b->n_rows * b->weights->gate.n_out;
        b->hidden = launch_scratch(e, n_hidden);
        b->ups = uses_tiles(e) ? launch_scratch(e, n_hidden) : NULL;
    }
    return count;
}

static bool is_routed(const encoding *e, const ffn_batch *b) {
    return b->weights == &e->op->experts.routed;
}

/* ---- Decode ---- */

static void gate_and_up(encoding *e, const ffn_batch *b, const float *in) {
    const rms_norm norm = e->op->experts.norm;
    const ffn *w = b->weights;
    const int32_t n_slots = is_routed(e, b) ? b->n_rows : 1;
    const gate_up_arguments a = {layout_of(&w->gate), layout_of(&w->up), b->n_rows,
                                 b->slots_per_input,  norm.eps,          w->limit};
    launch l = {KERNEL_matvec_gate_up, ARGUMENTS(a),
                BUFFERS(w->gate.data, w->up.data, b->experts, in, norm.weight, b->hidden)};
    vulkan_shape_matvec(&l, e,
                        (matvec_shape){&w->gate, &w->up, .has_norm = norm.weight,
                                       .n_rows = b->n_rows / n_slots, .n_products = n_slots});
    l.n_groups[0] *= n_slots;
    launch_kernel(e, &l);
}

/* `shared` may be NULL. */
static void down_in_decode(encoding *e, const ffn_batch *routed, const ffn_batch *shared) {
    const experts_op *o = &e->op->experts;
    const matrix *second = shared ? &o->shared.down : &o->routed.down;
    const down_projection_arguments a = {layout_of(&o->routed.down), layout_of(second),
                                         o->routes.n_slots};
    launch l = {KERNEL_matvec_down, ARGUMENTS(a),
                BUFFERS(o->routed.down.data, shared ? second->data : NULL, o->routes.experts,
                        o->routes.weights, routed->hidden, shared ? shared->hidden : NULL, o->x)};
    vulkan_shape_matvec(&l, e,
                        (matvec_shape){&o->routed.down, second,
                                       .n_slots = o->routes.n_slots + (shared != NULL), .n_rows = 1,
                                       .n_products = e->op->n_rows});
    l.n_groups[0] = e->op->n_rows;
    launch_kernel(e, &l);
}

/* The shared expert needs no routes, so it can start while the router still chooses them. */
static void decode(encoding *e, const ffn_batch *batches, int count, const float *in) {
    const experts_op *o = &e->op->experts;
    const bool is_beside_router = count > 1 && ((const vulkan_backend *)e->device)->follows_router;
    for (int i = count - 1; i >= 0; i--) {
        if (is_beside_router ? i > 0 : i < count - 1)
            launch_without_barrier(e);
        gate_and_up(e, &batches[i], in);
    }
    if (is_routed(e, batches))
        down_in_decode(e, batches, count > 1 ? &batches[1] : NULL);
    else
        vulkan_matvec(e, &(matmul){&o->shared.down, batches->hidden, o->x, e->op->n_rows,
                                   .accumulates = true});
}

/* ---- Prefill ---- */

/* A tile has room for half as many slots again as an expert gets on average. */
static sorted_slots sort_slots(encoding *e, const ffn_batch *routed) {
    const int32_t n_slots = routed->n_rows, n_experts = routed->weights->gate.n_planes;
    sorted_slots sorted = {.shape = vulkan_tile_for(e, CEIL_DIV(3 * n_slots, 2 * n_experts))};
    sorted.n_tiles = n_slots / sorted.shape.rows + MIN(n_experts, n_slots);
    /* Room for a tile per slot does not shrink as the tiles grow. */
    sorted.tiles = launch_scratch(e, (size_t)2 * n_slots * sizeof(slot_tile) / sizeof(int32_t));
    sorted.slots = launch_scratch(e, n_slots);
    const sorting_arguments a = {n_experts, n_slots, sorted.n_tiles, sorted.shape.rows};
    launch_kernel(e, &(launch){KERNEL_sort_slots, ARGUMENTS(a),
                               BUFFERS(routed->experts, sorted.tiles, sorted.slots),
                               .n_threads = LARGE_GROUP});
    return sorted;
}

static void round_inputs(encoding *e, ffn_batch *batches, int count, const float *in) {
    const experts_op *o = &e->op->experts;
    const row_source source = {in, o->width, e->op->n_rows, .norm = o->norm};
    const matrix *first = &batches->weights->gate;
    const rounded_rows usual = vulkan_round_rows(e, source, first);
    for (ffn_batch *b = batches; b < batches + count; b++) {
        const matrix *gate = &b->weights->gate, *up = &b->weights->up;
        b->gate_in =
            vulkan_rounds_alike(e, gate, first) ? usual : vulkan_round_rows(e, source, gate);
        b->up_in = vulkan_rounds_alike(e, up, gate) ? b->gate_in : vulkan_round_rows(e, source, up);
    }
}

static void prefill(encoding *e, ffn_batch *batches, int count, const float *in) {
    const experts_op *o = &e->op->experts;
    const bool has_routed = is_routed(e, batches);
    sorted_slots sorted;
    if (has_routed) {
        sorted = sort_slots(e, batches);
        launch_without_barrier(e);
    }
    round_inputs(e, batches, count, in);
    for (ffn_batch *b = batches; b < batches + count; b++) {
        const sorted_slots *slots = is_routed(e, b) ? &sorted : NULL;
        if (b > batches)
            launch_without_barrier(e);
        vulkan_matmul(e, &(matmul){&b->weights->gate, .out = b->hidden, .n_rows = b->n_rows},
                      b->gate_in, slots, b->slots_per_input);
        launch_without_barrier(e);
        vulkan_matmul(e, &(matmul){&b->weights->up, .out = b->ups, .n_rows = b->n_rows}, b->up_in,
                      slots, b->slots_per_input);
    }
    for (ffn_batch *b = batches; b < batches + count; b++) {
        const matrix *down = &b->weights->down;
        if (b > batches)
            launch_without_barrier(e);
        b->down_in = vulkan_round_rows(e,
                                       (row_source){b->hidden, down->n_in, b->n_rows, .ups = b->ups,
                                                    .limit = b->weights->limit},
                                       down);
    }
    float *outputs = launch_scratch(e, (size_t)e->op->n_rows * o->routes.n_slots * o->width);
    for (ffn_batch *b = batches; b < batches + count; b++) {
        const bool adds = !is_routed(e, b);
        if (b > batches)
            launch_without_barrier(e);
        vulkan_matmul(e,
                      &(matmul){&b->weights->down, NULL, adds ? o->x : outputs, b->n_rows,
                                .accumulates = adds},
                      b->down_in, adds ? NULL : &sorted, 1);
    }
    if (has_routed)
        encode_add_slots(e, outputs);
}

void vulkan_experts(encoding *e, const float *in) {
    ffn_batch batches[2];
    const int count = list_batches(batches, e);
    if (count > 0 && uses_tiles(e))
        prefill(e, batches, count, in);
    else if (count > 0)
        decode(e, batches, count, in);
}
