/* An executor starts batches and later gives their results. This folder has the one that uses a
 * single worker; src/cluster has one that uses a pipeline of them. */
#ifndef GLOAM_EXECUTOR_EXECUTOR_H
#define GLOAM_EXECUTOR_EXECUTOR_H

#include "executor/batch.h"
#include "executor/worker.h"

typedef struct executor {
    cache_storage storage; /* of all layers; it is first, so that it leads back here */
    worker *worker;        /* of this process, with the head and the MTP block */
    /* [worker->plan.n_stages], in the order of the layers. That many batches can be started. */
    const stage_summary *stages;

    gloam_status (*load)(struct executor *, gloam_error *);
    /* The batch's sequences have their pages. It stays in place until it is finished. */
    gloam_status (*start)(struct executor *, batch *, gloam_error *);
    /* Waits for the oldest started batch, which this must be, and gives it its outputs. */
    gloam_status (*finish)(struct executor *, batch *, gloam_error *);
    /* Fails once it has lost a stage, and so can run no more batches. For any thread. */
    gloam_status (*status)(struct executor *, gloam_error *);
    void (*close)(struct executor *);
} executor;

executor_opener local_executor_open;

#endif
