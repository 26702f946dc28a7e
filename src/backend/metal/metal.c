/* The Metal back end. It has one queue, on which a decode step is usually one command buffer. */
#include "backend/metal/metal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "ops/table.h"

/* While a display is attached, macOS kills a command buffer that keeps the GPU from the window
 * server. Apple publishes no limit, so each gets about this much work, by a pessimistic estimate.
 */
static const double COMMAND_BUFFER_SECONDS = 0.25;

static gloam_status finish(backend *base, gloam_error *error) {
    metal_backend *self = (metal_backend *)base;
    metal_wait(self);
    const gloam_status fault = self->fault;
    if (self->is_compiled)
        self->fault = GLOAM_OK;
    if (fault == GLOAM_OK)
        return GLOAM_OK;
    return FAIL(error, fault, "Metal: %s%s", self->fault_error.message,
                fault == GLOAM_ERROR_MEMORY ? "; close other programs, or set a lower --vram" : "");
}

/* The memory is shared, and between steps the GPU is idle, so the host copies. */
static void copy(backend *base, void *to, const void *from, size_t bytes) {
    metal_wait((metal_backend *)base);
    memcpy(to, from, bytes);
}

static gloam_status read_back(backend *base, void *to, const void *address, size_t bytes,
                              gloam_error *error) {
    TRY(finish(base, error));
    memcpy(to, address, bytes);
    return GLOAM_OK;
}

/* Ends the open command buffer if this operation would make it too long. */
static void make_room_for(metal_backend *self, const op *o) {
    const row_places *places = op_places(o);
    const peak_rates rates = {self->properties.bytes_per_s, self->properties.flops_per_s};
    const double seconds = cost_seconds(cost_of_op(o, places ? places->max_length : 0), &rates);
    if (self->queued_seconds + seconds > COMMAND_BUFFER_SECONDS)
        metal_commit(self);
    self->queued_seconds += seconds;
}

/* Metal times only whole command buffers, so a timed operation gets its own. */
static void run(backend *base, program *list, double *seconds) {
    metal_backend *self = (metal_backend *)base;
    if (seconds)
        metal_wait(self);
    for (size_t i = 0; i < list->n_ops; i++) {
        const double before = self->gpu_seconds;
        make_room_for(self, &list->ops[i]);
        metal_run_op(self, &list->ops[i]);
        if (seconds) {
            metal_wait(self);
            seconds[i] = self->gpu_seconds - before;
        }
    }
    metal_commit(self);
}

static void submit(shader_backend *base) {
    metal_commit((metal_backend *)base);
}

static void forget(backend *base, program *list) {
    (void)base, (void)list;
}

static void close_device(backend *base) {
    metal_backend *self = (metal_backend *)base;
    metal_wait(self);
    metal_end_residency(self);
    memory_free(self);
    gpu_close(self->gpu);
    buffer_free(&self->pipelines);
    free(self);
}

gloam_status metal_open(backend **opened, const backend_options *options, gloam_error *error) {
    (void)options;
    metal_backend *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    const gloam_status status = gpu_open(&self->gpu, &self->properties, error);
    if (status != GLOAM_OK) {
        free(self);
        return status;
    }
    self->shaders.base = (backend){
        .name = "metal",
        .prefill_rows = 2048,
        .decode_rows = 32,
        .most_allocation_bytes = self->properties.max_buffer_bytes,
        .self_test_key = random_hash(random_hash(0, metal_source), self->properties.system),
        .close = close_device,
        .write = copy,
        .copy = copy,
        .run = run,
        .read = read_back,
        .finish = finish,
        .forget = forget,
        .measure_peak = metal_measure_peak,
        .split_cost = metal_split_cost,
        .start_split = metal_start_split};
    self->shaders.dispatch = metal_dispatch;
    self->shaders.submit = submit;
    self->shaders.max_submit_flops = COMMAND_BUFFER_SECONDS * self->properties.flops_per_s;
    snprintf(self->shaders.base.device, sizeof self->shaders.base.device, "%s",
             self->properties.name);
    snprintf(self->shaders.base.driver, sizeof self->shaders.base.driver, "%s",
             self->properties.system);
    self->fault = gpu_compile(self->gpu, metal_source, &self->fault_error);
    self->is_compiled = self->fault == GLOAM_OK;
    if (!self->is_compiled)
        error_prefix(&self->fault_error, "the kernels do not compile");
    memory_set_up(&self->shaders.base);
    metal_list_variants(&self->shaders);
    *opened = &self->shaders.base;
    return GLOAM_OK;
}
