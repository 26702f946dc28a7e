/* The Metal back end: one queue, on which each decode step is one command buffer. */
#include "backend/metal/metal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"

static gloam_status finish(backend *base, gloam_error *error) {
    metal_backend *self = (metal_backend *)base;
    metal_wait(self);
    const gloam_status fault = self->fault;
    if (self->is_compiled)
        self->fault = GLOAM_OK;
    return fault == GLOAM_OK ? GLOAM_OK
                             : FAIL(error, fault, "Metal: %s", self->fault_error.message);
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

/* Metal times only whole command buffers, so a timed operation gets its own. */
static void run(backend *base, program *list, double *seconds) {
    metal_backend *self = (metal_backend *)base;
    if (seconds)
        metal_wait(self);
    for (size_t i = 0; i < list->n_ops; i++) {
        list->ops[i].variant->run(base, &list->ops[i]);
        if (seconds)
            seconds[i] = metal_wait(self);
    }
    gpu_commit(self->gpu);
}

static void submit(shader_backend *base) {
    gpu_commit(((metal_backend *)base)->gpu);
}

static void forget(backend *base, program *list) {
    (void)base, (void)list;
}

static void close_device(backend *base) {
    metal_backend *self = (metal_backend *)base;
    metal_wait(self);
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
        .measure_peak = metal_measure_peak};
    self->shaders.dispatch = metal_dispatch;
    self->shaders.submit = submit;
    snprintf(self->shaders.base.device, sizeof self->shaders.base.device, "%s",
             self->properties.name);
    self->fault = gpu_compile(self->gpu, metal_source, &self->fault_error);
    self->is_compiled = self->fault == GLOAM_OK;
    if (!self->is_compiled)
        error_prefix(&self->fault_error, "the kernels do not compile");
    memory_set_up(&self->shaders.base);
    metal_list_variants(&self->shaders);
    *opened = &self->shaders.base;
    return GLOAM_OK;
}
