/* Everything that the back end asks of Metal. On a Mac gpu.m implements it, and in the tests an
 * emulator does. */
#ifndef GLOAM_BACKEND_METAL_GPU_H
#define GLOAM_BACKEND_METAL_GPU_H

#include "backend/metal/arguments.h"
#include "base/error.h"

typedef struct gpu gpu;
typedef struct gpu_buffer gpu_buffer;
typedef struct gpu_pipeline gpu_pipeline;

typedef struct {
    char name[64];            /* For example, "Apple M3 Ultra". */
    char system[64];          /* The version of macOS, which determines the compiler and driver. */
    size_t working_set_bytes; /* A command buffer fails if all buffers together exceed this. */
    size_t max_buffer_bytes;
    size_t page_bytes;
    size_t installed_bytes; /* The machine's memory, or 0 if the working set cannot be raised. */
    double bytes_per_s, flops_per_s; /* Low estimates of the rates that the kernels reach. */
} gpu_properties;

/* Fails, with the reason, if no GPU can run the kernels. It compiles nothing. */
gloam_status gpu_open(gpu **, gpu_properties *, gloam_error *);

/* Also frees the pipelines. */
void gpu_close(gpu *);

gloam_status gpu_compile(gpu *, const char *source, gloam_error *);

/* Builds a kernel with these function constants, for threadgroups of up to `max_threads`. */
gloam_status gpu_specialize(gpu_pipeline **, int32_t *max_threads, gpu *, const char *kernel,
                            const int32_t constants[N_CONSTANTS], gloam_error *);

/* These make a buffer that the host and the GPU share, or return NULL. `gpu_wrap` copies nothing:
 * it takes whole pages of a mapped file, which must outlive the buffer. */
gpu_buffer *gpu_allocate(gpu *, void **contents, size_t bytes);
gpu_buffer *gpu_wrap(gpu *, const void *pages, size_t bytes);

/* No dispatch that binds the buffer may be pending. */
void gpu_release(gpu *, gpu_buffer *);

/* Wires the pages of every buffer. macOS unwires them after about a second without work or another
 * request. This alone may be called from a second thread. */
void gpu_request_residency(gpu *);

typedef struct {
    gpu_buffer *buffer;
    size_t offset; /* It must be a multiple of 4. */
} gpu_binding;

typedef struct {
    gpu_pipeline *pipeline;
    const void *arguments; /* They are copied, and bound at index 0. */
    size_t argument_bytes;
    gpu_binding buffers[MAX_BINDINGS]; /* They are bound from index 1. */
    size_t n_buffers;
    size_t shared_bytes; /* The threadgroup memory, which must be a multiple of 16 bytes. */
    int32_t n_groups[3], n_threads;
    bool overlaps; /* It needs no barrier after the dispatch before it. */
} gpu_launch;

/* Dispatches gather in a command buffer until it is committed. */
void gpu_dispatch(gpu *, const gpu_launch *);
void gpu_commit(gpu *);

/* Waits for every committed command buffer, reports the first failure, and adds the GPU's time to
 * `seconds`. The status is GLOAM_ERROR_MEMORY if the buffers did not fit in memory. */
gloam_status gpu_wait(gpu *, double *seconds, gloam_error *);

#endif
