/* An executor starts batches and later gives their results. This folder has the one that uses a
 * single worker; src/cluster has one that uses a pipeline of them. */
#ifndef GLOAM_EXECUTOR_EXECUTOR_H
#define GLOAM_EXECUTOR_EXECUTOR_H

#include "executor/batch.h"
#include "executor/worker.h"

typedef struct executor {
    /* It covers all layers. It is first, so it can be cast to the executor. */
    cache_storage storage;
    worker *worker; /* This process's worker, which has the head and the MTP block. */
    /* [worker->plan.n_stages], in the order of the layers. That many batches can be started. */
    const stage_summary *stages;

    gloam_status (*load)(struct executor *, gloam_error *);
    /* Starts a batch whose sequences have their pages. It must not move until it is finished. */
    gloam_status (*start)(struct executor *, batch *, gloam_error *);
    /* Waits for a batch, which must be the oldest, and writes its segments' outputs. */
    gloam_status (*finish)(struct executor *, batch *, gloam_error *);
    /* Fails once a stage is lost, so that no batch can run. Any thread may call it. */
    gloam_status (*status)(struct executor *, gloam_error *);
    void (*close)(struct executor *);
} executor;

executor_opener local_executor_open;

#endif
