/* The request runtime: the one loop that produces tokens, with batching, drafts, constraints and
 * the prefix cache. Every front end submits requests to it, and reads their events (request.h).
 *
 * It has no thread of its own. A program with one thread drives it with runtime_step. A server
 * sets `has_thread`, gives the engine's thread to runtime_run, and makes the other calls from any
 * thread. */
#ifndef GLOAM_RUNTIME_RUNTIME_H
#define GLOAM_RUNTIME_RUNTIME_H

#include "runtime/scheduler.h"

typedef struct runtime runtime;

typedef struct {
    bool has_thread;
    int32_t max_waiting; /* Requests beyond the engine's sequences. Negative for no limit. */
    /* If disk.path is set, the prefix cache is saved there, and the next two are needed. */
    disk_options disk;
    digest identity; /* A hash of the model and of whatever else changes its cache rows. */
    logger log;
} runtime_options;

/* The model and the engine must outlive it, and it takes all of the engine's sequences. */
gloam_status runtime_open(runtime **, const gloam_model *, engine *, const runtime_options *,
                          gloam_error *);

/* Saves the prefix cache. Cancel every request first. Accepts NULL. */
void runtime_close(runtime *);

/* Fails with GLOAM_ERROR_CONTEXT if the prompt is too long, and with GLOAM_ERROR_CANCELLED if the
 * queue is full or the runtime is stopping. The request must stay in place until it is cancelled.
 */
gloam_status runtime_submit(runtime *, runtime_request *, gloam_error *);

/* Runs one batch, for a program that drives the runtime. False if no request went on or ended. */
bool runtime_step(runtime *);

/* Waits up to that long for more output. Call it with the request's lock, and `has_thread`. */
void runtime_wait(runtime_request *, double seconds);

/* Stops the request if it is still running, and returns once the runtime has let go of it. What it
 * has computed stays in the prefix cache. Accepts one that was never submitted. */
void runtime_cancel(runtime *, runtime_request *);

/* Runs until `should_stop` has said so and every request is done. It asks before each step. */
void runtime_run(runtime *, bool (*should_stop)(void *user), void *user);

/* What the engine's thread does while there are requests. */
typedef enum {
    PHASE_ADMIT,  /* It starts and ends requests, and wakes their callers. */
    PHASE_START,  /* It chooses a batch and launches it. */
    PHASE_FINISH, /* It waits for the batch, and takes its tokens. */
    PHASE_SAVE,   /* It copies pages for the disk. */
    N_PHASES
} runtime_phase;

typedef struct {
    scheduler_metrics requests;
    size_t n_batches;
    double phase_seconds[N_PHASES];
    size_t n_refused;
    prefix_counts cache;
    size_t n_free_pages;
} runtime_metrics;

runtime_metrics runtime_metrics_of(runtime *);

/* Fails if it can take no requests: it is stopping, has lost a rank, or its model has changed. */
gloam_status runtime_check(runtime *, gloam_error *);

#endif
