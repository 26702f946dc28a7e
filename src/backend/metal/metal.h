/* The Metal back end's state. Its addresses are those at which the host sees its buffers. */
#ifndef GLOAM_BACKEND_METAL_METAL_H
#define GLOAM_BACKEND_METAL_METAL_H

#include "backend/metal/gpu.h"
#include "backend/metal/products.h"
#include "base/buffer.h"
#include "base/os/thread.h"

/* The files of kernels/ as one text, which the build writes. */
extern const char metal_source[];

/* The thread that keeps the buffers resident while the GPU is idle. */
typedef struct {
    os_thread *thread; /* It is NULL until the first dispatch. */
    os_mutex lock;
    os_condition wake;
    bool stops;
} keep_alive;

typedef struct {
    shader_backend shaders;
    gpu *gpu;
    gpu_properties properties;
    buffer regions, files; /* The buffers and the mapped files that memory.c knows. */
    size_t taken_bytes;
    bool has_new_buffers; /* Some were made after the last dispatch, and may not be resident. */
    keep_alive keep_alive;
    double queued_seconds; /* An estimate of the work in the open command buffer. */
    double gpu_seconds;    /* The time of all command buffers that were waited for. */
    struct expert_split *split;
    void *split_memory;
    bool is_compiled;   /* If the kernels did not compile, `fault` says why and is never cleared. */
    buffer pipelines;   /* Those that dispatch.c has built. */
    gloam_status fault; /* The first since the last report. Nothing is dispatched meanwhile. */
    gloam_error fault_error;
} metal_backend;

/* Ends the open command buffer, and does not wait for it. */
static inline void metal_commit(metal_backend *self) {
    gpu_commit(self->gpu);
    self->queued_seconds = 0;
}

/* Waits for all that was dispatched, keeps a failure for the next report, and returns the GPU's
 * time. */
static inline double metal_wait(metal_backend *self) {
    double seconds = 0;
    metal_commit(self);
    if (self->fault == GLOAM_OK)
        self->fault = gpu_wait(self->gpu, &seconds, &self->fault_error);
    else
        gpu_wait(self->gpu, &seconds, NULL);
    self->gpu_seconds += seconds;
    return seconds;
}

/* ---- memory.c ---- */

void memory_set_up(backend *);
void memory_free(metal_backend *);

/* The buffer that holds an address, and the offset of the last multiple of 4 at or before it. */
gpu_binding memory_binding(const metal_backend *, const void *address);

/* ---- keep_alive.c ---- */

/* Makes every buffer resident, and keeps it so until metal_end_residency. */
gloam_status metal_keep_resident(metal_backend *, gloam_error *);
void metal_end_residency(metal_backend *);

/* ---- split.c ---- */

split_bytes metal_split_cost(const backend *, const struct expert_split *);
gloam_status metal_start_split(backend *, struct expert_split *, gloam_error *);

/* Queues an operation, and computes on the CPU whichever of its experts the GPU does not hold. */
void metal_run_op(metal_backend *, const op *);

/* ---- dispatch.c and peak.c ---- */

void metal_dispatch(shader_backend *, const launch *, bool overlaps);
gloam_status metal_measure_peak(backend *, peak_rates *, gloam_error *);

#endif
