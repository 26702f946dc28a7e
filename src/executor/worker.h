/* A worker holds a model's layers, or a range of them, on one back end: their weights, their part
 * of the cache, and the programs that run them. passes.h runs batches on it. */
#ifndef GLOAM_EXECUTOR_WORKER_H
#define GLOAM_EXECUTOR_WORKER_H

#include "executor/placement.h"

typedef struct worker {
    const gloam_model *model;
    backend *backend;
    engine_plan plan;
    placement placement;
    worker_buffers buffers;
    program_store programs;
    upload_progress *progress;
    void *progress_user;

    /* These exist after the load. */
    void *activation_block, *cache_blocks[MAX_CACHE_BLOCKS];
    void *host_io;             /* A block of pass_io, which serves either pass. */
    prefill_segment *segments; /* [n_sequences], for the pass that is being built. */
    /* A back end reports a failure only once. If it did so to a read of the cache, the failure is
     * kept here, so that the next batch fails too. */
    gloam_status failure;
    gloam_error failure_error;
} worker;

/* Opens the back end, chooses the kernels and plans the memory, but uploads and allocates nothing
 * there. What does not fit is refused here. The model must outlive the worker. */
gloam_status worker_create(worker **, const gloam_model *, const engine_options *, gloam_error *);

/* Uploads the weights and allocates the memory, as planned. */
gloam_status worker_load(worker *, gloam_error *);

void worker_close(worker *); /* Accepts NULL. */

/* Carries out a command on its part of the cache. */
gloam_status worker_apply(worker *, cache_command, gloam_error *);

stage_summary worker_summary(const worker *);

#endif
