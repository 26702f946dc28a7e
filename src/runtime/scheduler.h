/* Continuous batching. Requests start in order as sequences and pages allow. Each batch has the
 * decode rows of all of them, and as much of their prompts as the budget allows. When they outgrow
 * the pool, the newest goes back to the queue, and later resumes from the prefix cache.
 *
 * Only the engine's thread uses it. */
#ifndef GLOAM_RUNTIME_SCHEDULER_H
#define GLOAM_RUNTIME_SCHEDULER_H

#include "engine/engine.h"
#include "runtime/request.h"

typedef struct scheduler scheduler;

typedef struct {
    size_t n_running, n_waiting;
    /* The rest are totals since the start. */
    size_t n_finished, n_failed, n_cancelled, n_preempted;
    size_t n_computed, n_cached, n_generated, n_proposed, n_accepted; /* Counts of tokens. */
    double prefill_seconds, decode_seconds;
} scheduler_metrics;

typedef struct {
    /* Callers are on other threads, so a request whose sampler is slow can sit out some batches. */
    bool has_thread;
    bool overlaps; /* The device runs a batch on its own, so the host can work meanwhile. */
} scheduler_options;

/* It takes all of the engine's sequences. The engine and the prefix cache must outlive it. */
gloam_status scheduler_create(scheduler **, const model_config *, engine *, prefix_cache *,
                              scheduler_options, gloam_error *);
void scheduler_free(scheduler *); /* Accepts NULL. */

void scheduler_add(scheduler *, runtime_request *);

/* Lets go of cancelled requests, and starts waiting ones. */
void scheduler_admit(scheduler *);

/* Starts a batch, which a GPU then runs on its own. False if no request can go on. */
bool scheduler_start_batch(scheduler *);

/* About how long the started batch will take in all, or 0 if that is not known. */
double scheduler_expected_seconds(const scheduler *);

/* Waits for the oldest batch, and gives the requests their tokens. */
void scheduler_finish_batch(scheduler *);

/* Wakes the callers of streamed requests that have new tokens. */
void scheduler_wake_callers(scheduler *);

/* A request that is over, with its status set, for the caller to end. NULL if there is none. */
runtime_request *scheduler_take_ended(scheduler *);

scheduler_metrics scheduler_metrics_of(const scheduler *);

#endif
