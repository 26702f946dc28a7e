/* Runs a model that is larger than the GPU's working set. The GPU wires the first experts of each
 * layer, and the CPU reads the others from the same mapped file. No expert ever moves. */
#include "backend/split/split.h"

#include <string.h>

#include "backend/metal/metal.h"
#include "base/sizes.h"

typedef struct {
    float *inputs, *sums; /* Copies of x. The CPU adds its experts' outputs to `sums`. */
    routing on_gpu, on_cpu;
} split_buffers;

static size_t max_rows(const expert_split *split) {
    return MAX(split->chunk_rows, split->decode_rows);
}

split_bytes metal_split_cost(const backend *base, const expert_split *split) {
    (void)base;
    const size_t row_values = 2 * (size_t)split->width + 4 * (size_t)split->n_slots;
    return (split_bytes){.own = max_rows(split) * row_values * sizeof(float)};
}

gloam_status metal_start_split(backend *base, expert_split *split, gloam_error *error) {
    metal_backend *self = (metal_backend *)base;
    TRY(base->allocate(base, &self->split_memory, metal_split_cost(base, split).own, error));
    self->split = split;
    return GLOAM_OK;
}

static split_buffers buffers_of(const metal_backend *self, int32_t n_slots) {
    const size_t n_values = max_rows(self->split) * self->split->width;
    const size_t n_routes = max_rows(self->split) * self->split->n_slots;
    float *rows = self->split_memory, *weights = rows + 2 * n_values;
    int32_t *experts = (int32_t *)(void *)(weights + 2 * n_routes);
    return (split_buffers){rows,
                           rows + n_values,
                           {experts, weights, n_slots},
                           {experts + n_routes, weights + n_routes, n_slots}};
}

/* Gives each slot to one side, and switches it off on the other. */
static void divide_routes(const split_buffers *to, const split_layer *layer, const op *o) {
    const routing *all = &o->experts.routes;
    for (int32_t i = 0; i < o->n_rows * all->n_slots; i++) {
        const bool is_absent = residency_lacks(&layer->residents, all->experts[i]);
        const routing *side = is_absent ? &to->on_cpu : &to->on_gpu;
        const routing *other = is_absent ? &to->on_gpu : &to->on_cpu;
        side->experts[i] = all->experts[i];
        side->weights[i] = all->weights[i];
        other->experts[i] = NO_EXPERT;
        other->weights[i] = 0;
    }
}

static void compute_on_cpu(expert_split *split, const split_layer *layer, const op *o,
                           const split_buffers *parts) {
    const int32_t n_slots = parts->on_cpu.n_slots, step = split_cpu_rows(split);
    for (int32_t row = 0; row < o->n_rows; row += step) {
        const size_t slot = (size_t)row * n_slots;
        const routing routes = {parts->on_cpu.experts + slot, parts->on_cpu.weights + slot,
                                n_slots};
        split_compute(split, layer, o->pass, parts->sums + (size_t)row * split->width, routes,
                      MIN(step, o->n_rows - row));
    }
}

/* The CPU and the GPU work at the same time. */
static void run_on_both(metal_backend *self, const split_layer *layer, const op *o) {
    const split_buffers parts = buffers_of(self, o->experts.routes.n_slots);
    const size_t n_values = (size_t)o->n_rows * o->experts.width;
    float *x = o->experts.x;
    divide_routes(&parts, layer, o);
    memcpy(parts.inputs, x, n_values * sizeof *x);
    memcpy(parts.sums, x, n_values * sizeof *x);

    op on_gpu = *o;
    on_gpu.experts.routes = parts.on_gpu;
    on_gpu.variant->run(&self->shaders.base, &on_gpu);
    metal_commit(self);
    compute_on_cpu(self->split, layer, o, &parts);
    metal_wait(self);
    for (size_t i = 0; i < n_values; i++)
        x[i] += parts.sums[i] - parts.inputs[i];
}

void metal_run_op(metal_backend *self, const op *o) {
    split_layer *layer = split_layer_of(self->split, o);
    if (layer)
        metal_wait(self); /* The host needs the routes, which a failure leaves unwritten. */
    if (layer && self->fault == GLOAM_OK &&
        split_note(self->split, layer, &o->experts.routes, o->n_rows))
        run_on_both(self, layer, o);
    else
        o->variant->run(&self->shaders.base, o);
}
