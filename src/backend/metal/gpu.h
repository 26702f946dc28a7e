/* All that the back end asks of Metal. gpu.m answers on a Mac, and an emulator in the tests. */
#ifndef GLOAM_BACKEND_METAL_GPU_H
#define GLOAM_BACKEND_METAL_GPU_H

#include "backend/metal/arguments.h"
#include "base/error.h"

typedef struct gpu gpu;
typedef struct gpu_buffer gpu_buffer;
typedef struct gpu_pipeline gpu_pipeline;

typedef struct {
    char name[64];            /* "Apple M3 Ultra" */
    char system[64];          /* whose compiler and driver run the kernels */
    size_t working_set_bytes; /* that all buffers together should stay within */
    size_t max_buffer_bytes;
    size_t page_bytes;
} gpu_properties;

/* Fails, with the reason, without a GPU that can run the kernels. It compiles nothing. */
gloam_status gpu_open(gpu **, gpu_properties *, gloam_error *);
void gpu_close(gpu *); /* also frees its pipelines */

gloam_status gpu_compile(gpu *, const char *source, gloam_error *);

/* The compiled kernel with these function constants, for threadgroups of up to `max_threads`. */
gloam_status gpu_specialize(gpu_pipeline **, int32_t *max_threads, gpu *, const char *kernel,
                            const int32_t constants[N_CONSTANTS], gloam_error *);

/* Memory that the host and the GPU share. Both return NULL on failure. `gpu_wrap` takes whole pages
 * of a mapped file, which outlive the buffer, and copies nothing. */
gpu_buffer *gpu_allocate(gpu *, void **contents, size_t bytes);
gpu_buffer *gpu_wrap(gpu *, const void *pages, size_t bytes);
void gpu_release(gpu *, gpu_buffer *); /* no dispatch that binds it may be pending */

typedef struct {
    gpu_buffer *buffer;
    size_t offset; /* a multiple of 4 */
} gpu_binding;

typedef struct {
    gpu_pipeline *pipeline;
    const void *arguments; /* copied, and bound at index 0 */
    size_t argument_bytes;
    gpu_binding buffers[MAX_BINDINGS]; /* from index 1 */
    size_t n_buffers;
    size_t shared_bytes; /* of threadgroup memory: a multiple of 16 */
    int32_t n_groups[3], n_threads;
    bool overlaps; /* it may run with those since the last dispatch that did not overlap */
} gpu_launch;

/* Dispatches gather in a command buffer until it is committed. */
void gpu_dispatch(gpu *, const gpu_launch *);
void gpu_commit(gpu *);

/* Waits for all that was committed, reports its first failure, and adds the GPU's time. */
gloam_status gpu_wait(gpu *, double *seconds, gloam_error *);

#endif
