/* Turns a launch into a Metal pipeline and bound buffers. */
#include <assert.h>
#include <string.h>

#include "backend/metal/metal.h"
#include "base/sizes.h"

enum { SHARED_ALIGNMENT = 16 };

#define KERNEL_NAME(name) #name,
static const char *const kernel_names[] = {FOR_EACH_KERNEL(KERNEL_NAME)};

typedef struct {
    kernel_id kernel;
    int32_t constants[N_CONSTANTS];
    gpu_pipeline *built;
    int32_t max_threads;
} pipeline;

static gloam_status build_pipeline(pipeline *found, metal_backend *self, const launch *wanted,
                                   gloam_error *error) {
    *found = (pipeline){.kernel = wanted->kernel};
    memcpy(found->constants, wanted->constants, sizeof found->constants);
    const char *name = kernel_names[wanted->kernel];
    const gloam_status status = gpu_specialize(&found->built, &found->max_threads, self->gpu, name,
                                               found->constants, error);
    if (status != GLOAM_OK) {
        error_prefix(error, "%s does not compile", name);
        return status;
    }
    buffer_append(&self->pipelines, found, sizeof *found);
    return self->pipelines.failed ? FAIL_MEMORY(error) : GLOAM_OK;
}

/* A model needs a few dozen pipelines, and each is built when it is first used. */
static gloam_status find_pipeline(pipeline *found, metal_backend *self, const launch *wanted,
                                  gloam_error *error) {
    const pipeline *known = (const pipeline *)(const void *)self->pipelines.data;
    for (size_t i = 0; i < self->pipelines.length / sizeof *known; i++)
        if (known[i].kernel == wanted->kernel &&
            memcmp(known[i].constants, wanted->constants, sizeof known->constants) == 0) {
            *found = known[i];
            return GLOAM_OK;
        }
    return build_pipeline(found, self, wanted, error);
}

static gloam_status dispatch(metal_backend *self, const launch *wanted, bool overlaps,
                             gloam_error *error) {
    pipeline found;
    TRY(find_pipeline(&found, self, wanted, error));
    if (wanted->n_threads > found.max_threads)
        return FAIL(error, GLOAM_ERROR_DEVICE, "%s needs %d threads in a group, and may have %d",
                    kernel_names[wanted->kernel], wanted->n_threads, found.max_threads);
    gpu_launch bound = {.pipeline = found.built,
                        .arguments = wanted->arguments,
                        .argument_bytes = wanted->argument_bytes,
                        .n_buffers = wanted->n_buffers,
                        .shared_bytes = ROUND_UP(wanted->shared_bytes, SHARED_ALIGNMENT),
                        .n_threads = wanted->n_threads,
                        .overlaps = overlaps};
    for (size_t i = 0; i < COUNT_OF(bound.n_groups); i++)
        bound.n_groups[i] = MAX(wanted->n_groups[i], 1);
    /* Metal wants every parameter bound, so the first buffer stands in for absent ones. */
    for (size_t i = 0; i < wanted->n_buffers; i++)
        bound.buffers[i] = wanted->buffers[i] ? memory_binding(self, wanted->buffers[i])
                                              : (gpu_binding){bound.buffers[0].buffer, 0};
    assert(bound.buffers[0].buffer);
    if (self->has_new_buffers)
        TRY(metal_keep_resident(self, error));
    self->has_new_buffers = false;
    gpu_dispatch(self->gpu, &bound);
    return GLOAM_OK;
}

void metal_dispatch(shader_backend *base, const launch *wanted, bool overlaps) {
    metal_backend *self = (metal_backend *)base;
    if (self->fault == GLOAM_OK)
        self->fault = dispatch(self, wanted, overlaps, &self->fault_error);
}
