#include "runtime/runtime.h"

#include <math.h>
#include <stdlib.h>

#include "base/os/clock.h"

/* Reading a page for the disk holds up the engine, so while requests run, saving may add only this
 * share to their time. The rest is saved in short spells when there are none. */
static const double SAVE_SHARE = 0.02, IDLE_SAVE_SECONDS = 0.005;
/* If the device can be read while it computes, this much of a batch's expected time costs nothing.
 */
static const double CONCURRENT_SHARE = 0.75;
static const double IDLE_SECONDS = 0.1; /* The longest wait between two calls of `should_stop`. */

struct runtime {
    const gloam_model *model;
    engine *engine;
    runtime_options options;
    prefix_cache *prefixes;
    scheduler *scheduler;
    bool overlaps; /* The device runs a batch on its own, so the host can work meanwhile. */
    bool saves_concurrently;
    bool is_started;      /* A batch has been started, and not finished. */
    double start_seconds; /* How long starting it took. */
    size_t n_ended, n_batches;
    double phase_start, phase_seconds[N_PHASES];
    double save_seconds; /* The time that saving may still take. It is negative after an overrun. */

    os_mutex lock; /* It guards the fields below. */
    os_condition has_work;
    TAILQ_HEAD(, runtime_request) submitted;
    size_t n_submitted;
    runtime_metrics metrics;
    bool is_stopping;
};

gloam_status runtime_open(runtime **opened, const gloam_model *model, engine *eng,
                          const runtime_options *options, gloam_error *error) {
    runtime *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (runtime){.model = model,
                      .engine = eng,
                      .options = *options,
                      .submitted = TAILQ_HEAD_INITIALIZER(self->submitted),
                      .metrics.n_free_pages = cache_n_free_pages(engine_cache(eng))};
    const engine_plan *plan = engine_plan_of(eng);
    self->overlaps =
        !engine_backend(eng)->host_memory && plan->n_resident_experts == plan->n_routed_experts;
    self->saves_concurrently =
        self->overlaps && engine_backend(eng)->read_concurrently && plan->n_stages == 1;
    os_mutex_init(&self->lock);
    os_condition_init(&self->has_work);
    gloam_status status = prefixes_open(&self->prefixes, engine_cache(eng), options->identity,
                                        &options->disk, options->log, error);
    if (status == GLOAM_OK)
        status = scheduler_create(&self->scheduler, &model->config, eng, self->prefixes,
                                  (scheduler_options){options->has_thread, self->overlaps}, error);
    if (status == GLOAM_OK)
        *opened = self;
    else
        runtime_close(self);
    return status;
}

void runtime_close(runtime *self) {
    if (!self)
        return;
    scheduler_free(self->scheduler);
    prefixes_close(self->prefixes);
    os_condition_destroy(&self->has_work);
    os_mutex_destroy(&self->lock);
    free(self);
}

/* The caller holds the lock. */
static size_t n_requests(const runtime *self) {
    return self->n_submitted + self->metrics.requests.n_waiting + self->metrics.requests.n_running;
}

/* The caller holds the lock. */
static gloam_status check_room(const runtime *self, gloam_error *error) {
    const int32_t limit = engine_plan_of(self->engine)->n_sequences + self->options.max_waiting;
    if (self->is_stopping)
        return FAIL(error, GLOAM_ERROR_CANCELLED, "the server is shutting down");
    if (self->options.max_waiting >= 0 && n_requests(self) >= (size_t)limit)
        return FAIL(error, GLOAM_ERROR_CANCELLED, "the server is overloaded: it has %d requests",
                    limit);
    return GLOAM_OK;
}

gloam_status runtime_submit(runtime *self, runtime_request *request, gloam_error *error) {
    const int32_t context = engine_plan_of(self->engine)->context;
    if (request->tokens.count > (size_t)context)
        return FAIL(error, GLOAM_ERROR_CONTEXT, "prompt is too long: %zu tokens > %d maximum",
                    request->tokens.count, context);
    request->n_prompt = (int32_t)request->tokens.count;
    TRY(prefix_chain_create(&request->chain, self->prefixes, request->scope, request->tokens.ids,
                            request->n_prompt, error));
    os_lock(&self->lock);
    const gloam_status status = check_room(self, error);
    if (status == GLOAM_OK) {
        request->is_submitted = true;
        TAILQ_INSERT_TAIL(&self->submitted, request, link);
        self->n_submitted++;
        os_wake_one(&self->has_work);
    } else {
        self->metrics.n_refused++;
    }
    os_unlock(&self->lock);
    return status;
}

/* Hands new requests to the scheduler, and ended ones back to their callers. The figures come
 * first, so that a caller who has an answer finds it counted. */
static void synchronize(runtime *self) {
    const prefix_counts cache = prefixes_count(self->prefixes);
    os_lock(&self->lock);
    for (runtime_request *request; (request = TAILQ_FIRST(&self->submitted));) {
        TAILQ_REMOVE(&self->submitted, request, link);
        scheduler_add(self->scheduler, request);
    }
    self->n_submitted = 0;
    self->metrics.requests = scheduler_metrics_of(self->scheduler);
    self->metrics.n_batches = self->n_batches;
    memcpy(self->metrics.phase_seconds, self->phase_seconds, sizeof self->phase_seconds);
    self->metrics.cache = cache;
    self->metrics.n_free_pages = cache_n_free_pages(engine_cache(self->engine));
    os_unlock(&self->lock);
    for (runtime_request *request; (request = scheduler_take_ended(self->scheduler));
         self->n_ended++)
        request_end(request, request->status, &request->error);
}

static void admit(runtime *self) {
    synchronize(self);
    scheduler_admit(self->scheduler);
    synchronize(self);
}

/* Counts the time since the last phase ended as that of this one, and returns it. */
static double end_phase(runtime *self, runtime_phase phase) {
    const double now = clock_seconds(), seconds = now - self->phase_start;
    self->phase_seconds[phase] += seconds;
    self->phase_start = now;
    return seconds;
}

static void start_batch(runtime *self) {
    admit(self);
    end_phase(self, PHASE_ADMIT);
    self->is_started = scheduler_start_batch(self->scheduler);
    self->start_seconds = end_phase(self, PHASE_START);
}

static void finish_batch(runtime *self) {
    scheduler_finish_batch(self->scheduler);
    self->is_started = false;
    self->n_batches++;
}

/* Saving is free until that time. If it then takes longer than its share allows, the next batches
 * save less or nothing. */
static void save_pages(runtime *self, double free_until) {
    const double start = fmax(clock_seconds(), free_until);
    if (self->saves_concurrently)
        prefixes_save_concurrently(self->prefixes, start + self->save_seconds);
    else
        prefixes_save(self->prefixes, start + self->save_seconds);
    self->save_seconds = fmin(self->save_seconds - fmax(clock_seconds() - start, 0), 0);
    end_phase(self, PHASE_SAVE);
}

/* On a GPU the next batch is started before the callers hear of this one, so that their work
 * overlaps it. A CPU computes a batch as it starts, and that would only delay them. */
bool runtime_step(runtime *self) {
    const size_t n_ended = self->n_ended;
    self->phase_start = clock_seconds();
    if (!self->is_started)
        start_batch(self);
    if (!self->is_started)
        return self->n_ended > n_ended;
    finish_batch(self);
    self->save_seconds += SAVE_SHARE * (self->start_seconds + end_phase(self, PHASE_FINISH));
    if (!self->saves_concurrently)
        save_pages(self, 0);
    if (self->overlaps)
        start_batch(self);
    else
        synchronize(self);
    const double started_at = self->phase_start - self->start_seconds;
    scheduler_wake_callers(self->scheduler);
    end_phase(self, PHASE_ADMIT);
    if (self->saves_concurrently && engine_oldest_batch(self->engine))
        save_pages(self,
                   started_at + CONCURRENT_SHARE * scheduler_expected_seconds(self->scheduler));
    return true;
}

void runtime_wait(runtime_request *request, double seconds) {
    if (!request->is_done)
        os_wait_for(&request->changed, &request->lock, seconds);
}

void runtime_cancel(runtime *self, runtime_request *request) {
    if (!request->is_submitted)
        return;
    request->is_cancelled = true;
    if (self->options.has_thread) {
        os_lock(&request->lock);
        while (!request->is_done)
            os_wait(&request->changed, &request->lock);
        os_unlock(&request->lock);
    } else if (!request->is_done || request->stays_active) {
        if (self->is_started)
            finish_batch(self);
        admit(self);
    }
}

/* Saves for a spell, or sleeps until there is a request. False once the runtime is to end. */
static bool idle(runtime *self) {
    const bool has_more_to_save =
        prefixes_save(self->prefixes, clock_seconds() + IDLE_SAVE_SECONDS);
    synchronize(self);
    os_lock(&self->lock);
    const bool is_over = self->is_stopping && n_requests(self) == 0;
    if (!is_over && n_requests(self) == 0)
        os_wait_for(&self->has_work, &self->lock,
                    has_more_to_save ? IDLE_SAVE_SECONDS / 5 : IDLE_SECONDS);
    os_unlock(&self->lock);
    return !is_over;
}

void runtime_run(runtime *self, bool (*should_stop)(void *user), void *user) {
    do {
        if (should_stop(user) || engine_is_broken(self->engine, NULL)) {
            os_lock(&self->lock);
            self->is_stopping = true;
            os_unlock(&self->lock);
        }
    } while (runtime_step(self) || idle(self));
}

runtime_metrics runtime_metrics_of(runtime *self) {
    os_lock(&self->lock);
    runtime_metrics metrics = self->metrics;
    metrics.requests.n_waiting += self->n_submitted;
    os_unlock(&self->lock);
    return metrics;
}

gloam_status runtime_check(runtime *self, gloam_error *error) {
    os_lock(&self->lock);
    const bool is_stopping = self->is_stopping;
    os_unlock(&self->lock);
    if (is_stopping)
        return FAIL(error, GLOAM_ERROR_CANCELLED, "the server is shutting down");
    return model_check_files(self->model, error);
}
