#include "runtime/scheduler.h"

#include <math.h>
#include <stdlib.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "runtime/budget.h"

static const double RESTORE_SECONDS = 0.01; /* The longest that a batch waits for the disk. */

/* A smaller chunk would take about as long as one of this much work. */
static const double LEAST_CHUNK_WORK = 32;

/* A sequence, and the request that runs on it. */
typedef struct {
    sequence *sequence;
    runtime_request *request;
    generation generation;
    bool is_restored;  /* It has all that the prefix cache had for it when it was last asked. */
    bool needs_waking; /* Its caller is yet to be woken. */
    bool is_over;      /* Its request has ended, but stays active. */
} slot;

typedef TAILQ_HEAD(, runtime_request) request_list;

struct scheduler {
    engine *engine;
    const engine_plan *plan;
    prefix_cache *prefixes;
    request_list waiting, ended;
    slot *slots;
    slot **active; /* [n_sequences]: first the n_active that have a request, oldest first */
    int32_t n_active;
    drafter drafter;
    prefill_budget budget;
    bool favours_oldest; /* It alternates, for batches that can hold only one prompt. */
    scheduler_metrics metrics;

    /* These are for the batch that is being made. */
    slot **prefills; /* [n_sequences]: those with prompt left */
    generation **generations;
    int32_t n_decoding;
    double started_at;
    gloam_status start_status;
    gloam_error start_error;
};

gloam_status scheduler_create(scheduler **created, const model_config *config, engine *eng,
                              prefix_cache *prefixes, gloam_error *error) {
    const engine_plan *plan = engine_plan_of(eng);
    scheduler *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    /* In each layer, a row is multiplied by about 12 width^2 weights, and by this many values for
     * each position that it attends to. */
    const double n_attended =
        (double)config->n_heads * (config->nope_dims + config->rope_dims + config->value_dims);
    *self = (scheduler){.engine = eng,
                        .plan = plan,
                        .prefixes = prefixes,
                        .waiting = TAILQ_HEAD_INITIALIZER(self->waiting),
                        .ended = TAILQ_HEAD_INITIALIZER(self->ended),
                        .slots = calloc(plan->n_sequences, sizeof(slot)),
                        .active = calloc(plan->n_sequences, sizeof(slot *)),
                        .prefills = calloc(plan->n_sequences, sizeof(slot *)),
                        .generations = calloc(plan->n_sequences, sizeof(generation *)),
                        .budget.doubling_depth = 12.0 * config->width * config->width / n_attended};
    gloam_status status = self->slots && self->active && self->prefills && self->generations
                              ? drafter_open(&self->drafter, plan, error)
                              : FAIL_MEMORY(error);
    for (int32_t i = 0; i < plan->n_sequences && status == GLOAM_OK; i++) {
        self->active[i] = &self->slots[i];
        status = sequence_create(&self->slots[i].sequence, eng, error);
    }
    if (status == GLOAM_OK)
        *created = self;
    else
        scheduler_free(self);
    return status;
}

void scheduler_free(scheduler *self) {
    if (!self)
        return;
    for (int32_t i = 0; self->slots && i < self->plan->n_sequences; i++)
        sequence_free(self->slots[i].sequence);
    drafter_close(&self->drafter);
    free(self->slots);
    free(self->active);
    free(self->prefills);
    free(self->generations);
    free(self);
}

void scheduler_add(scheduler *self, runtime_request *request) {
    TAILQ_INSERT_TAIL(&self->waiting, request, link);
    self->metrics.n_waiting++;
}

runtime_request *scheduler_take_ended(scheduler *self) {
    runtime_request *first = TAILQ_FIRST(&self->ended);
    if (first)
        TAILQ_REMOVE(&self->ended, first, link);
    return first;
}

scheduler_metrics scheduler_metrics_of(const scheduler *self) {
    scheduler_metrics metrics = self->metrics;
    metrics.n_running = self->n_active;
    return metrics;
}

/* ---- Starting and ending requests ---- */

static void end(scheduler *self, runtime_request *request, gloam_status status,
                const gloam_error *error) {
    self->metrics.n_finished += status == GLOAM_OK;
    self->metrics.n_cancelled += status == GLOAM_ERROR_CANCELLED;
    self->metrics.n_failed += status != GLOAM_OK && status != GLOAM_ERROR_CANCELLED;
    self->metrics.n_proposed += request->n_proposed;
    self->metrics.n_accepted += request->n_accepted;
    request->status = status;
    if (status != GLOAM_OK)
        request->error = *error;
    TAILQ_INSERT_TAIL(&self->ended, request, link);
}

static void end_cancelled(scheduler *self, runtime_request *request) {
    end(self, request, GLOAM_ERROR_CANCELLED, &(gloam_error){"the request was cancelled"});
}

/* Frees the slot of that index. With `keeps_pages`, its pages go to the prefix cache. */
static runtime_request *release(scheduler *self, int32_t index, bool keeps_pages) {
    slot *freed = self->active[index];
    runtime_request *request = freed->request;
    sequence *seq = freed->sequence;
    const int32_t length = sequence_truncate(seq, sequence_length(seq));
    if (keeps_pages)
        sequence_checkpoint(seq);
    /* With max_tokens 0, no token follows the prompt, so its last position stays unsettled. */
    if (keeps_pages &&
        ((size_t)length == request->tokens.count ||
         engine_settle(self->engine, seq, request->tokens.ids[length], NULL) == GLOAM_OK))
        prefixes_keep(self->prefixes, seq, &request->chain, request->n_prompt - 1);
    sequence_truncate(seq, 0);
    *freed = (slot){.sequence = seq};
    self->n_active--;
    memmove(&self->active[index], &self->active[index + 1],
            (self->n_active - index) * sizeof(slot *));
    self->active[self->n_active] = freed;
    return request;
}

/* The pages that a request may have after its next batch. While those of all requests fit the pool,
 * emptying the prefix cache always makes room. */
static int32_t pages_needed_by(const scheduler *self, const runtime_request *request) {
    const int32_t length = (int32_t)request->tokens.count + MAX_DRAFTS;
    return CEIL_DIV(MIN(length, self->plan->context), PAGE_ROWS);
}

static void start_request(scheduler *self, runtime_request *request) {
    slot *free_slot = self->active[self->n_active];
    gloam_error error;
    const gloam_status status =
        request_start(request, &free_slot->generation, free_slot->sequence, &error);
    if (status != GLOAM_OK) {
        end(self, request, status, &error);
        return;
    }
    free_slot->request = request;
    self->n_active++;
}

void scheduler_admit(scheduler *self) {
    int32_t n_spare_pages = self->plan->n_pages;
    for (int32_t i = self->n_active - 1; i >= 0; i--) {
        const slot *running = self->active[i];
        if (!running->request->is_cancelled)
            n_spare_pages -= pages_needed_by(self, running->request);
        else if (running->is_over)
            release(self, i, true);
        else
            end_cancelled(self, release(self, i, true));
    }
    while (n_spare_pages < 0) {
        const bool is_over = self->active[self->n_active - 1]->is_over;
        runtime_request *newest = release(self, self->n_active - 1, true);
        n_spare_pages += pages_needed_by(self, newest);
        if (is_over)
            continue;
        TAILQ_INSERT_HEAD(&self->waiting, newest, link);
        self->metrics.n_waiting++;
        self->metrics.n_preempted++;
    }
    bool has_room = true;
    for (runtime_request *request = TAILQ_FIRST(&self->waiting), *next; request; request = next) {
        next = TAILQ_NEXT(request, link);
        const bool is_cancelled = request->is_cancelled;
        if (!is_cancelled) {
            n_spare_pages -= pages_needed_by(self, request);
            has_room = has_room && self->n_active < self->plan->n_sequences && n_spare_pages >= 0;
            if (!has_room)
                continue;
        }
        TAILQ_REMOVE(&self->waiting, request, link);
        self->metrics.n_waiting--;
        (is_cancelled ? end_cancelled : start_request)(self, request);
    }
}

/* ---- Choosing the prefill of a batch ---- */

static void restore(scheduler *self, slot *prefill, double deadline) {
    runtime_request *request = prefill->request;
    if (sequence_is_started(prefill->sequence))
        return;
    const int32_t n_before = sequence_length(prefill->sequence);
    prefill->is_restored =
        prefixes_restore(self->prefixes, prefill->sequence, &request->chain, request->tokens.ids,
                         request_n_reusable(request), deadline);
    /* A model with states can go on only from a checkpoint. */
    if (sequence_length(prefill->sequence) > n_before)
        sequence_truncate(prefill->sequence, sequence_length(prefill->sequence));
    /* What a preempted request finds again of its own pages has been counted already. */
    const int32_t n_restored = sequence_length(prefill->sequence) - MAX(n_before, request->n_read);
    if (n_restored <= 0 || request->n_generated > 0)
        return;
    self->metrics.n_cached += n_restored;
    os_lock(&request->lock);
    request->n_cached += n_restored;
    request->n_read = sequence_length(prefill->sequence);
    os_unlock(&request->lock);
}

static int32_t n_rows_left(const slot *prefill) {
    return (int32_t)prefill->request->tokens.count - prefill->sequence->started_length;
}

static int by_rows_left(const void *a, const void *b) {
    const slot *first = *(slot *const *)a, *second = *(slot *const *)b;
    if (n_rows_left(first) != n_rows_left(second))
        return n_rows_left(first) < n_rows_left(second) ? -1 : 1;
    return (first->request->started_at > second->request->started_at) -
           (first->request->started_at < second->request->started_at);
}

/* Whether another prompt of this batch is about to compute this one's next page, which it can then
 * take from the prefix cache. */
static bool awaits_shared_page(const scheduler *self, const slot *prefill, int32_t n_prefills) {
    const int32_t page = prefill->sequence->started_length / PAGE_ROWS;
    if (prefill->request->scores_prompt)
        return false;
    for (int32_t i = 0; i < n_prefills; i++) {
        const slot *other = self->prefills[i];
        if (other != prefill && !other->generation.is_paused &&
            other->request->chain.n_shared <= page &&
            prefix_chains_agree(&other->request->chain, &prefill->request->chain, page))
            return true;
    }
    return false;
}

/* What is left of a batch for prefill. */
typedef struct {
    int32_t n_rows;
    double work;
    double deadline; /* for reading from the disk */
} prefill_room;

/* A GPU may expand all of a prompt's cache for each chunk. Deep in a prompt, only a chunk of this
 * many rows repays that. */
static int32_t least_chunk_rows(const scheduler *self, const slot *prefill) {
    const int32_t repaying =
        MIN(prefill->sequence->started_length / 16, self->plan->chunk_rows / 4);
    return engine_backend(self->engine)->host_memory || repaying < LEAST_CHUNK_WORK ? 1 : repaying;
}

/* Gives a prompt up to that share of the room, on top of any rows that it has. */
static void give_rows(scheduler *self, prefill_room *room, slot *prefill, int32_t n_prefills,
                      double share) {
    generation *g = &prefill->generation;
    if (room->n_rows == 0)
        return;
    if (g->is_paused) {
        /* A prompt with the same start may have got further since the cache was last asked. */
        restore(self, prefill, room->deadline);
        if (!prefill->is_restored || awaits_shared_page(self, prefill, n_prefills))
            return;
    }
    const int32_t first = prefill->sequence->started_length + g->max_chunk_rows;
    const double work = fmax(share * room->work, g->is_paused ? LEAST_CHUNK_WORK : 0);
    const int32_t n_timely = MAX(budget_rows(&self->budget, first, work),
                                 g->is_paused ? least_chunk_rows(self, prefill) : 0);
    const int32_t n_rows = MIN(MIN(n_rows_left(prefill) - g->max_chunk_rows, n_timely),
                               MAX((int32_t)(share * room->n_rows), 1));
    g->is_paused = false;
    g->max_chunk_rows += n_rows;
    room->n_rows = self->plan->shares_chunks ? room->n_rows - n_rows : 0;
    room->work -= budget_work(&self->budget, first, n_rows);
}

/* The oldest prompt is sure of half of the room, or of every second batch, so none starves. The
 * rest goes to the shortest first, which keeps the mean wait for a first token low. */
static void choose_prefill(scheduler *self, int32_t n_prefills, int32_t n_decoding) {
    slot *oldest = self->prefills[0];
    prefill_room room = {self->plan->chunk_rows, .deadline = clock_seconds() + RESTORE_SECONDS};
    for (int32_t i = 0; i < n_prefills; i++)
        if (!self->prefills[i]->is_restored && (i == 0 || clock_seconds() < room.deadline))
            restore(self, self->prefills[i], room.deadline);
    qsort(self->prefills, n_prefills, sizeof(slot *), by_rows_left);
    const slot *shortest = self->prefills[0];
    room.work = budget_allowance(
        &self->budget, n_decoding, n_prefills,
        budget_work(&self->budget, shortest->sequence->started_length, n_rows_left(shortest)));
    if (room.work == 0)
        return;
    self->favours_oldest = !self->favours_oldest;
    const bool shares = self->plan->shares_chunks && least_chunk_rows(self, oldest) == 1;
    if (shares || self->favours_oldest)
        give_rows(self, &room, oldest, n_prefills, shares ? 0.5 : 1);
    for (int32_t i = 0; i < n_prefills && ((i == 0 && shares) || room.work > 0); i++)
        if (self->prefills[i]->is_restored)
            give_rows(self, &room, self->prefills[i], n_prefills, 1);
}

/* ---- Batches ---- */

static generation *const *list_generations(scheduler *self) {
    for (int32_t i = 0; i < self->n_active; i++)
        self->generations[i] = &self->active[i]->generation;
    return self->generations;
}

bool scheduler_start_batch(scheduler *self) {
    int32_t n_prefills = 0, n_decoding = 0, n_live = 0;
    for (int32_t i = 0; i < self->n_active; i++) {
        slot *running = self->active[i];
        generation *g = &running->generation;
        const bool is_live = !running->is_over && !running->request->is_paused;
        const bool is_prefilling = generation_in_prompt(g);
        g->is_paused = !is_live || is_prefilling;
        g->max_chunk_rows = 0;
        n_live += is_live;
        n_decoding += !g->is_paused;
        if (is_live && is_prefilling && n_rows_left(running) > 0)
            self->prefills[n_prefills++] = running;
    }
    if (n_live == 0)
        return false;
    if (n_prefills > 0) {
        scheduler_wake_callers(self); /* Prefill can take long even to start. */
        choose_prefill(self, n_prefills, n_decoding);
    }
    generation *const *all = list_generations(self);
    prefixes_make_room(self->prefixes,
                       generation_n_pages_needed(self->engine, all, self->n_active));
    self->n_decoding = n_decoding;
    self->started_at = clock_seconds();
    self->start_status =
        generation_submit(self->engine, &self->drafter, all, self->n_active, &self->start_error);
    return true;
}

static void record_batch(scheduler *self) {
    const double seconds = clock_seconds() - self->started_at;
    bool has_decoded = false;
    double work = 0;
    for (int32_t i = 0; i < self->n_active; i++) {
        const generation *g = &self->active[i]->generation;
        has_decoded |= g->n_prefilled == 0 && g->n_tokens > 0;
        work += budget_work(&self->budget, sequence_length(g->sequence) - g->n_prefilled,
                            g->n_prefilled);
        self->metrics.n_computed += g->n_prefilled;
    }
    const double prefill_seconds =
        budget_record(&self->budget, has_decoded ? self->n_decoding : 0, work, seconds);
    self->metrics.prefill_seconds += prefill_seconds;
    self->metrics.decode_seconds += has_decoded ? seconds - prefill_seconds : 0;
}

static void take_results(scheduler *self, int32_t index) {
    slot *running = self->active[index];
    runtime_request *request = running->request;
    generation *g = &running->generation;
    if (g->n_prefilled == 0 && g->n_tokens == 0)
        return;
    if (g->n_prefilled > 0)
        prefixes_share(self->prefixes, running->sequence, &request->chain);
    bool is_over = false;
    gloam_error error;
    const gloam_status status = request_take_tokens(&is_over, request, g, &error);
    self->metrics.n_generated += g->n_tokens;
    running->needs_waking = g->n_tokens > 0 && request->is_streamed;
    if (status == GLOAM_OK && !is_over) {
        engine_resume_drafts(self->engine, running->sequence);
        return;
    }
    if (status == GLOAM_OK && request->stays_active)
        running->is_over = true;
    else
        release(self, index, status == GLOAM_OK);
    end(self, request, status, &error);
}

void scheduler_finish_batch(scheduler *self) {
    gloam_error error = self->start_error;
    gloam_status status = self->start_status;
    if (status == GLOAM_OK)
        status = generation_collect(self->engine, &self->drafter, list_generations(self),
                                    self->n_active, &error);
    /* A NaN fails only the requests that met it. Any other failure fails all that are running. */
    const bool has_results = status == GLOAM_OK || status == GLOAM_ERROR_NUMERIC;
    if (has_results)
        record_batch(self);
    /* Backwards, since a request that ends moves the slots after it. */
    for (int32_t i = self->n_active - 1; i >= 0; i--) {
        const slot *running = self->active[i];
        if (running->is_over)
            continue;
        if (has_results && running->generation.stop != STOP_NAN)
            take_results(self, i);
        else
            end(self, release(self, i, false), status, &error);
    }
}

void scheduler_wake_callers(scheduler *self) {
    for (int32_t i = 0; i < self->n_active; i++) {
        if (self->active[i]->needs_waking)
            os_wake_one(&self->active[i]->request->changed);
        self->active[i]->needs_waking = false;
    }
}
