/* The Metal back end's state. Its addresses are those at which the host sees its buffers. */
#ifndef GLOAM_BACKEND_METAL_METAL_H
#define GLOAM_BACKEND_METAL_METAL_H

#include "backend/metal/gpu.h"
#include "backend/metal/products.h"
#include "base/buffer.h"

/* The files of kernels/ as one text, which the build writes. */
extern const char metal_source[];

typedef struct {
    shader_backend shaders;
    gpu *gpu;
    gpu_properties properties;
    buffer regions, files; /* The buffers and the mapped files that memory.c knows. */
    size_t taken_bytes;
    bool is_compiled;   /* If the kernels did not compile, `fault` says why and is never cleared. */
    buffer pipelines;   /* Those that dispatch.c has built. */
    gloam_status fault; /* The first since the last report. Nothing is dispatched meanwhile. */
    gloam_error fault_error;
} metal_backend;

/* Waits for all that was dispatched, keeps a failure for the next report, and returns the GPU's
 * time. */
static inline double metal_wait(metal_backend *self) {
    double seconds = 0;
    gpu_commit(self->gpu);
    if (self->fault == GLOAM_OK)
        self->fault = gpu_wait(self->gpu, &seconds, &self->fault_error);
    else
        gpu_wait(self->gpu, &seconds, NULL);
    return seconds;
}

/* ---- memory.c ---- */

void memory_set_up(backend *);
void memory_free(metal_backend *);

/* The buffer that holds an address, and the offset of the last multiple of 4 at or before it. */
gpu_binding memory_binding(const metal_backend *, const void *address);

/* ---- dispatch.c and peak.c ---- */

void metal_dispatch(shader_backend *, const launch *, bool overlaps);
gloam_status metal_measure_peak(backend *, peak_rates *, gloam_error *);

#endif
