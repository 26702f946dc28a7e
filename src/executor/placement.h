/* Fits a plan to the free memory, and decides where the weights go. */
#ifndef GLOAM_EXECUTOR_PLACEMENT_H
#define GLOAM_EXECUTOR_PLACEMENT_H

#include "backend/split/split.h"
#include "executor/programs.h"
#include "model/device_weights.h"

/* Set its first five fields, and zero the rest. It points into itself, so never copy it. */
typedef struct {
    const gloam_model *model;
    backend *backend;
    engine_plan *plan;
    worker_buffers *buffers;
    program_store *programs;

    int32_t pool_tokens;
    device_weights resident;
    expert_split split; /* It has no layers if all experts are in one place. */
    pager *pager;       /* It is NULL if the host's memory holds all mapped weights. */
} placement;

/* Completes the plan, or refuses what does not fit. `resident` must list the plan's layers. */
gloam_status placement_make(placement *, const engine_options *, gloam_error *);

/* Reduces the plan's context, rows and pages to those of `least`, so that all stages agree. */
gloam_status placement_narrow(placement *, const engine_plan *least, gloam_error *);

#endif
