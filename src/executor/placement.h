/* Fitting a plan to the memory that is free, and where the weights then lie. */
#ifndef GLOAM_EXECUTOR_PLACEMENT_H
#define GLOAM_EXECUTOR_PLACEMENT_H

#include "backend/split/split.h"
#include "executor/programs.h"
#include "model/device_weights.h"

/* Starts as its first five fields and zeros. It points into itself, so it is never copied. */
typedef struct {
    const gloam_model *model;
    backend *backend;
    engine_plan *plan;
    worker_buffers *buffers;
    program_store *programs;

    int32_t pool_tokens;
    device_weights resident;
    expert_split split; /* it has no layers if all experts are in one place */
    pager *pager;       /* NULL if the host's memory holds all mapped weights */
} placement;

/* Completes the plan, or refuses what does not fit. `resident` must list the plan's layers. */
gloam_status placement_make(placement *, const engine_options *, gloam_error *);

/* Cuts the plan down to the context, rows and pages of one that has no more of any. */
gloam_status placement_narrow(placement *, const engine_plan *least, gloam_error *);

#endif
