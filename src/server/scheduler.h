/* Continuous batching. Each turn gives every running job its next tokens, then reads one chunk of
 * one prompt. Jobs start in order as sequences and pages allow. When those that run outgrow the
 * pool, the newest goes back to the queue, and later resumes from the prefix cache. */
#ifndef GLOAM_SERVER_SCHEDULER_H
#define GLOAM_SERVER_SCHEDULER_H

#include "server/job.h"
#include "server/prefixes.h"

typedef struct scheduler scheduler;

/* It takes all of the engine's sequences. The engine and the cache must outlive it. */
gloam_status scheduler_create(scheduler **, engine *, prefix_cache *, int32_t max_waiting,
                              gloam_error *);
void scheduler_free(scheduler *); /* accepts NULL */

/* Works on the calling thread until `stop` is set and every job is done. */
void scheduler_run(scheduler *, const atomic_bool *stop);

/* These are for any thread. */

/* GLOAM_ERROR_CANCELLED if the queue is full or it is stopping. Otherwise the job will be ended. */
gloam_status scheduler_submit(scheduler *, job *, gloam_error *);

typedef struct {
    bool is_stopping;
    size_t n_running, n_waiting, n_free_pages;
    prefix_counts cache;
    /* Since the start. */
    size_t n_finished, n_failed, n_abandoned, n_refused, n_preempted;
    size_t n_computed, n_cached, n_generated, n_proposed, n_accepted; /* tokens */
    double prefill_seconds, decode_seconds;
} scheduler_figures;

scheduler_figures scheduler_report(scheduler *);

#endif
