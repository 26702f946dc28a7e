/* The host waits for a layer's routes. Then the device works on its own experts while the CPU works
 * on the absent ones, and the device adds the CPU's result. In prefill, an absent expert that many
 * rows chose is sent to the device instead.
 *
 * The two sides round differently, so experts never change sides: that would let earlier requests
 * change an answer. */
#include "backend/vulkan/split.h"

#include <stdlib.h>
#include <string.h>

#include "backend/split/split.h"
#include "backend/vulkan/variants.h"
#include "base/sizes.h"

enum { MAX_SENT_AT_ONCE = 16, PART_ALIGNMENT = 256 };

/* An operation's rows and routes. */
typedef struct {
    float *x;
    routing routes;
} routed_rows;

typedef struct vulkan_split {
    expert_split *shared;

    routed_rows posted, posted_address; /* The host and the device see the same memory by these. */
    routed_rows for_cpu;
    void *cpu_memory;

    routed_rows on_device; /* Its x is the input, which the first experts' results overwrite. */
    char *sent_weights;
    int32_t max_sent;
} vulkan_split;

/* ---- Memory ---- */

/* Returns the size. With a null `memory` it only measures. */
static size_t lay_out_rows(routed_rows *rows, char *memory, const expert_split *shared,
                           size_t n_rows) {
    const size_t x_bytes = ROUND_UP(sizeof(float) * n_rows * shared->width, PART_ALIGNMENT);
    const size_t slot_bytes = ROUND_UP(sizeof(float) * n_rows * shared->n_slots, PART_ALIGNMENT);
    if (memory)
        *rows = (routed_rows){
            (void *)memory,
            {(void *)(memory + x_bytes), (void *)(memory + x_bytes + slot_bytes), shared->n_slots}};
    return x_bytes + 2 * slot_bytes;
}

static size_t max_rows(const expert_split *shared) {
    return MAX(shared->chunk_rows, shared->decode_rows);
}

/* The room for experts that are sent: an eighth of a layer's at most. */
static size_t sent_bytes(int32_t *max_sent, const expert_split *shared) {
    size_t expert_bytes = 0;
    *max_sent = 1;
    for (const split_layer *layer = shared->layers; layer < shared->layers + shared->n_layers;
         layer++) {
        const ffn *w = &layer->host;
        if (!w->gate.data)
            continue;
        *max_sent = MIN(CEIL_DIV(w->gate.n_planes, 8), MAX_SENT_AT_ONCE);
        expert_bytes = MAX(expert_bytes, vulkan_plane_bytes(&w->gate) + vulkan_plane_bytes(&w->up) +
                                             vulkan_plane_bytes(&w->down));
    }
    return *max_sent * expert_bytes;
}

split_bytes vulkan_split_cost(const backend *base, const expert_split *shared) {
    (void)base;
    int32_t max_sent;
    const size_t row_bytes = lay_out_rows(NULL, NULL, shared, max_rows(shared));
    return (split_bytes){row_bytes + sent_bytes(&max_sent, shared),
                         row_bytes + lay_out_rows(NULL, NULL, shared, split_cpu_rows(shared))};
}

gloam_status vulkan_start_split(backend *base, expert_split *shared, gloam_error *error) {
    vulkan_backend *self = (vulkan_backend *)base;
    vulkan_split *split = self->split = calloc(1, sizeof *split);
    if (!split ||
        !(split->cpu_memory = malloc(lay_out_rows(NULL, NULL, shared, split_cpu_rows(shared)))))
        return FAIL_MEMORY(error);
    split->shared = shared;
    base->int8_ops |= 1U << OP_EXPERTS; /* The CPU runs some of them. */
    const size_t n_rows = max_rows(shared), row_bytes = lay_out_rows(NULL, NULL, shared, n_rows);
    allocation posted, own;
    TRY(vulkan_allocate(&posted, &self->memory, row_bytes, MEMORY_HOST, error));
    TRY(vulkan_allocate(&own, &self->memory, row_bytes + sent_bytes(&split->max_sent, shared),
                        MEMORY_DEVICE, error));
    lay_out_rows(&split->for_cpu, split->cpu_memory, shared, split_cpu_rows(shared));
    lay_out_rows(&split->posted, posted.mapped, shared, n_rows);
    lay_out_rows(&split->posted_address, posted.address, shared, n_rows);
    split->sent_weights =
        own.address + lay_out_rows(&split->on_device, own.address, shared, n_rows);
    return GLOAM_OK;
}

void vulkan_stop_split(vulkan_backend *self) {
    if (self->split)
        free(self->split->cpu_memory);
    free(self->split);
}

/* ---- The device's part ---- */

static void write_expert(vulkan_backend *self, const ffn *to, int32_t plane,
                         const split_layer *layer, int32_t expert) {
    vulkan_write_plane(&self->weights, &to->gate, plane, &layer->host.gate, expert);
    vulkan_write_plane(&self->weights, &to->up, plane, &layer->host.up, expert);
    vulkan_write_plane(&self->weights, &to->down, plane, &layer->host.down, expert);
}

/* Runs the slots whose experts have a plane in `planes`, and takes them out of the posted routes.
 */
static void run_on_device(vulkan_backend *self, op part, const plane_table *planes,
                          const float *in) {
    vulkan_split *split = self->split;
    int32_t *experts = split->posted.routes.experts;
    const size_t n_slots = (size_t)part.n_rows * part.experts.routes.n_slots;
    part.experts.routes.experts = split->on_device.routes.experts;
    int32_t *staged =
        vulkan_stage(&self->queue, part.experts.routes.experts, n_slots * sizeof *staged);
    for (size_t i = 0; i < n_slots; i++) {
        staged[i] = experts[i] == NO_EXPERT ? NO_EXPERT : planes->of[experts[i]];
        if (staged[i] != NO_EXPERT)
            experts[i] = NO_EXPERT;
    }
    vulkan_experts(&(encoding){&self->shaders, &part, .products = vulkan_kernels_of(&part)}, in);
    vulkan_submit(&self->queue);
}

/* Lists the absent experts that are sent sooner than computed, and returns their number. They pass
 * through staging memory, which takes as long again as the link does. */
static int32_t list_worth_sending(int32_t *worth, const vulkan_split *split, const op *o) {
    int32_t n_rows[MAX_EXPERTS] = {0}, count = 0;
    for (int32_t i = 0; i < o->n_rows * o->experts.routes.n_slots; i++)
        if (split->posted.routes.experts[i] != NO_EXPERT)
            n_rows[split->posted.routes.experts[i]]++;
    const split_pace pace = split->shared->pace;
    for (int32_t expert = 0; expert < o->experts.routed.gate.n_planes; expert++)
        if (n_rows[expert] > 0 &&
            division_work(1, n_rows[expert]) * pace.computing_a_row > 2 * pace.sending)
            worth[count++] = expert;
    return count;
}

static void send_experts(vulkan_backend *self, const op *o, const split_layer *layer) {
    const vulkan_split *split = self->split;
    op part = *o;
    part.experts.shared = (ffn){0};
    ffn *sent = &part.experts.routed;
    sent->gate.data = split->sent_weights;
    sent->up.data = (const char *)sent->gate.data + split->max_sent * sent->gate.plane_bytes;
    sent->down.data = (const char *)sent->up.data + split->max_sent * sent->up.plane_bytes;
    int32_t worth[MAX_EXPERTS];
    const int32_t count = list_worth_sending(worth, split, o);
    for (int32_t first = 0; first < count; first += split->max_sent) {
        plane_table planes;
        for (int32_t i = 0; i < MAX_EXPERTS; i++)
            planes.of[i] = NO_EXPERT;
        for (int32_t i = 0; i < MIN(count - first, split->max_sent); i++) {
            planes.of[worth[first + i]] = (int16_t)i;
            write_expert(self, sent, i, layer, worth[first + i]);
        }
        run_on_device(self, part, &planes, split->on_device.x);
    }
}

/* ---- The CPU's part ---- */

static bool has_experts(const routing *routes, int32_t first_row, int32_t n_rows) {
    for (int32_t i = first_row * routes->n_slots; i < (first_row + n_rows) * routes->n_slots; i++)
        if (routes->experts[i] != NO_EXPERT)
            return true;
    return false;
}

/* Replaces posted rows with what their remaining experts add to them. */
static void compute_on_cpu(vulkan_split *split, const op *o, const split_layer *layer, size_t first,
                           int32_t n_rows) {
    const routed_rows *posted = &split->posted, *own = &split->for_cpu;
    const size_t n_values = (size_t)n_rows * o->experts.width, n_slots = posted->routes.n_slots;
    float *x = posted->x + first * o->experts.width;
    for (size_t i = 0; i < n_rows * n_slots; i++) {
        own->routes.experts[i] = posted->routes.experts[first * n_slots + i];
        own->routes.weights[i] =
            own->routes.experts[i] == NO_EXPERT ? 0 : posted->routes.weights[first * n_slots + i];
    }
    memcpy(own->x, x, n_values * sizeof *x);
    split_compute(split->shared, layer, o->pass, own->x, own->routes, n_rows);
    for (size_t i = 0; i < n_values; i++)
        x[i] = own->x[i] - x[i];
}

/* The posted rows become the outputs of one slot each, with weight 1 or switched off. */
static void add_cpu_rows(vulkan_backend *self, const op *o) {
    const routing *routes = &self->split->posted.routes;
    for (int32_t row = 0; row < o->n_rows; row++) {
        routes->experts[row] = has_experts(routes, row, 1) ? 0 : NO_EXPERT;
        routes->weights[row] = 1;
    }
    op sum = *o;
    sum.experts.routes = self->split->posted_address.routes;
    sum.experts.routes.n_slots = 1;
    encode_add_slots(&(encoding){&self->shaders, .op = &sum}, self->split->posted_address.x);
}

/* ---- A split operation ---- */

bool vulkan_is_split(const vulkan_backend *self, const op *o) {
    return self->split && split_layer_of(self->split->shared, o);
}

void vulkan_run_split(vulkan_backend *self, const op *o) {
    vulkan_split *split = self->split;
    vulkan_queue *queue = &self->queue;
    split_layer *layer = split_layer_of(split->shared, o);
    const routing *routes = &o->experts.routes;
    const size_t slot_bytes = sizeof(float) * o->n_rows * routes->n_slots;
    const size_t x_bytes = sizeof(float) * o->n_rows * o->experts.width;
    vulkan_copy(queue, split->posted_address.routes.experts, routes->experts, slot_bytes);
    vulkan_copy(queue, split->posted_address.routes.weights, routes->weights, slot_bytes);
    vulkan_copy(queue, split->posted_address.x, o->experts.x, x_bytes);
    vulkan_wait(queue);
    if (queue->fault != GLOAM_OK)
        return;
    const bool may_send = split_note(split->shared, layer, &split->posted.routes, o->n_rows) &&
                          o->pass == PASS_PREFILL;
    if (may_send)
        vulkan_copy(queue, split->on_device.x, o->experts.x, x_bytes);
    run_on_device(self, *o, &layer->residents.planes, o->experts.x);
    if (may_send)
        send_experts(self, o, layer);
    if (!has_experts(&split->posted.routes, 0, o->n_rows))
        return;
    const int32_t cpu_rows = split_cpu_rows(split->shared);
    for (int32_t first = 0; first < o->n_rows; first += cpu_rows)
        compute_on_cpu(split, o, layer, first, MIN(o->n_rows - first, cpu_rows));
    add_cpu_rows(self, o);
}
