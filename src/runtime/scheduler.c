#include "runtime/scheduler.h"

#include <math.h>
#include <stdlib.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "runtime/budget.h"

static const double RESTORE_SECONDS = 0.01; /* The longest that a batch waits for the disk. */

/* A smaller chunk would take about as long as one of this much work. */
static const double LEAST_CHUNK_WORK = 32;

/* Beyond the pages that its rows fill, a sequence may copy two shared ones and begin another. */
enum { SPARE_PAGES = 3 };

/* A sequence, and the request that runs on it. */
typedef struct {
    sequence *sequence;
    runtime_request *request;
    int32_t chosen[MAX_DRAFTS + 1]; /* Its segment writes the model's tokens here. */
    int32_t chunk_rows;             /* The prefill that it has been given for each new batch. */
    bool is_decoding;  /* The sequence holds all of the request's tokens but the newest. */
    bool has_had_turn; /* It has decoded in this turn, when not all that decode fit one batch. */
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
    slot **prefills, **decodes; /* [n_sequences]: the slots that can prefill, and that can decode */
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
                        .decodes = calloc(plan->n_sequences, sizeof(slot *)),
                        .budget.doubling_depth = 12.0 * config->width * config->width / n_attended};
    gloam_status status = self->slots && self->active && self->prefills && self->decodes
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
    free(self->decodes);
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
    gloam_status status = sequence_check_tokens(free_slot->sequence, 0, request->tokens.ids,
                                                (int32_t)request->tokens.count, &error);
    if (status == GLOAM_OK)
        status = request_start(request, &error);
    if (status != GLOAM_OK) {
        end(self, request, status, &error);
        return;
    }
    drafter_reset(&self->drafter, free_slot->sequence);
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
        if (other != prefill && other->chunk_rows > 0 && other->request->chain.n_shared <= page &&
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
    const bool is_first_share = prefill->chunk_rows == 0;
    if (room->n_rows == 0)
        return;
    if (is_first_share) {
        /* A prompt with the same start may have got further since the cache was last asked. */
        restore(self, prefill, room->deadline);
        if (!prefill->is_restored || awaits_shared_page(self, prefill, n_prefills))
            return;
    }
    const int32_t first = prefill->sequence->started_length + prefill->chunk_rows;
    const double work = fmax(share * room->work, is_first_share ? LEAST_CHUNK_WORK : 0);
    const int32_t n_timely = MAX(budget_rows(&self->budget, first, work),
                                 is_first_share ? least_chunk_rows(self, prefill) : 0);
    const int32_t n_rows = MIN(MIN(n_rows_left(prefill) - prefill->chunk_rows, n_timely),
                               MAX((int32_t)(share * room->n_rows), 1));
    prefill->chunk_rows += n_rows;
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

/* ---- Starting batches ---- */

static int32_t next_checkpoint(const slot *prefill, int32_t position) {
    return cache_has_states(prefill->sequence->cache)
               ? request_next_checkpoint(prefill->request, position)
               : INT32_MAX;
}

static bool is_checkpoint(const slot *prefill, int32_t position) {
    return next_checkpoint(prefill, position - 1) == position;
}

static segment segment_of(slot *running, pass_kind pass, const int32_t *tokens, int32_t n_tokens) {
    return (segment){running->sequence, tokens,
                     n_tokens,          pass,
                     OUTPUT_ALL,        running->request->constraints.how,
                     running->chosen,   .logits = request_logits(running->request)};
}

/* A chunk ends at a checkpoint, and the next one waits until that has been saved. */
static void add_chunk(batch *current, slot *prefill) {
    const int32_t first = prefill->sequence->started_length;
    const int32_t n_rows = MIN(MIN(n_rows_left(prefill), prefill->chunk_rows),
                               next_checkpoint(prefill, first) - first);
    if (n_rows <= 0 || n_rows > batch_room(current, PASS_PREFILL) ||
        (sequence_is_started(prefill->sequence) && is_checkpoint(prefill, first)))
        return;
    segment chunk = segment_of(prefill, PASS_PREFILL, prefill->request->tokens.ids + first, n_rows);
    chunk.reader = request_prompt_reader(prefill->request);
    /* Every chunk has an output, so that a NaN is found before its pages are shared. */
    chunk.outputs = chunk.reader.read ? OUTPUT_ALL : OUTPUT_LAST;
    batch_add(current, chunk);
}

static void add_decodes(scheduler *self, batch *current, int32_t n_decodes) {
    for (int32_t i = 0; i < n_decodes; i++) {
        runtime_request *request = self->decodes[i]->request;
        drafter_propose(&self->drafter, &request->drafts, self->decodes[i]->sequence,
                        request->tokens.ids[request->tokens.count - 1]);
    }
    const round_choice picked = drafter_choose(&self->drafter, current);
    for (int32_t i = 0; i < n_decodes; i++) {
        slot *decode = self->decodes[i];
        const int32_t n_found = self->drafter.proposals[i].n_most[SOURCE_LOOKUP];
        const int32_t n_drafts = picked.source == SOURCE_LOOKUP ? MIN(picked.n_drafts, n_found) : 0;
        segment seg = segment_of(decode, PASS_DECODE, decode->request->drafts.tokens, 1 + n_drafts);
        seg.has_drafts = true;
        batch_add(current, seg);
        decode->has_had_turn = true;
    }
}

static bool is_live(const slot *running) {
    return !running->is_over && !running->request->is_paused;
}

static int32_t list_waiting_decodes(scheduler *self) {
    int32_t n_listed = 0;
    for (int32_t i = 0; i < self->n_active; i++) {
        slot *running = self->active[i];
        if (is_live(running) && running->is_decoding && !running->has_had_turn &&
            !sequence_is_started(running->sequence))
            self->decodes[n_listed++] = running;
    }
    return n_listed;
}

/* If more sequences decode than a batch holds, each decodes once in a turn of several batches.
 * These are all of about one size, and in a pipeline there is one for each stage. */
static void fill_batch(scheduler *self, batch *current) {
    int32_t n_waiting = list_waiting_decodes(self);
    if (n_waiting == 0) {
        for (int32_t i = 0; i < self->n_active; i++)
            self->active[i]->has_had_turn = false;
        n_waiting = list_waiting_decodes(self);
    }
    const int32_t n_batches =
        MAX(self->plan->n_stages, CEIL_DIV(self->n_decoding, self->plan->decode_rows));
    const int32_t n_decodes = MIN(n_waiting, CEIL_DIV(self->n_decoding, n_batches));
    if (n_decodes > 0)
        add_decodes(self, current, n_decodes);
    /* Prompts join the last batch of a turn, so that a token waits for one chunk at most. */
    for (int32_t i = 0; i < self->n_active && n_decodes == n_waiting; i++)
        add_chunk(current, self->active[i]);
}

/* A pipeline takes a batch for each of its stages. */
static gloam_status start_batches(scheduler *self, gloam_error *error) {
    for (batch *current; (current = engine_new_batch(self->engine));) {
        fill_batch(self, current);
        if (current->n_segments == 0)
            break;
        TRY(engine_start(self->engine, current, error));
    }
    return GLOAM_OK;
}

static void make_room(scheduler *self) {
    int64_t n_rows = 0;
    for (int32_t i = 0; i < self->n_active; i++)
        if (self->active[i]->chunk_rows > 0)
            n_rows += n_rows_left(self->active[i]);
    n_rows = MIN(n_rows, (int64_t)self->plan->n_stages * self->plan->chunk_rows);
    prefixes_make_room(self->prefixes,
                       (int32_t)(n_rows / PAGE_ROWS) + SPARE_PAGES * self->n_active);
}

bool scheduler_start_batch(scheduler *self) {
    int32_t n_prefills = 0, n_live = 0;
    self->n_decoding = 0;
    for (int32_t i = 0; i < self->n_active; i++) {
        slot *running = self->active[i];
        running->chunk_rows = 0;
        if (!is_live(running))
            continue;
        n_live++;
        if (running->is_decoding)
            self->n_decoding++;
        else if (n_rows_left(running) > 0)
            self->prefills[n_prefills++] = running;
    }
    if (n_live == 0)
        return false;
    if (n_prefills > 0) {
        scheduler_wake_callers(self); /* Prefill can take long even to start. */
        choose_prefill(self, n_prefills, self->n_decoding);
    }
    make_room(self);
    self->started_at = clock_seconds();
    self->start_status = start_batches(self, &self->start_error);
    return true;
}

/* ---- Finishing batches ---- */

static void record_times(scheduler *self, const batch *finished) {
    const double now = clock_seconds(), seconds = now - self->started_at;
    drafter_record_time(&self->drafter, finished, now - finished->start_seconds);
    bool has_decoded = false;
    double work = 0;
    for (size_t i = 0; i < finished->n_segments; i++) {
        const segment *seg = &finished->segments[i];
        has_decoded |= seg->pass == PASS_DECODE;
        if (seg->pass == PASS_PREFILL)
            work += budget_work(&self->budget, seg->first, seg->n_rows);
    }
    const double prefill_seconds =
        budget_record(&self->budget, has_decoded ? self->n_decoding : 0, work, seconds);
    self->metrics.prefill_seconds += prefill_seconds;
    self->metrics.decode_seconds += has_decoded ? seconds - prefill_seconds : 0;
}

/* Learns from a finished segment and shares its pages, and returns what its request gains. */
static step_output read_segment(scheduler *self, slot *running, const batch *finished,
                                const segment *seg) {
    runtime_request *request = running->request;
    step_output output = {running->chosen, .length = sequence_length(running->sequence),
                          .context = self->plan->context};
    if (seg->pass == PASS_DECODE) {
        drafter_record_acceptance(&request->drafts, finished, seg);
        output.n_tokens = 1 + seg->n_accepted;
        output.n_proposed = seg->n_rows - 1;
        output.is_decode = true;
        return output;
    }
    if (is_checkpoint(running, output.length))
        sequence_checkpoint(running->sequence);
    prefixes_share(self->prefixes, running->sequence, &request->chain);
    self->metrics.n_computed += seg->n_rows;
    output.n_tokens = (size_t)output.length == request->tokens.count;
    return output;
}

static void take_results(scheduler *self, int32_t index, const batch *finished,
                         const segment *seg) {
    slot *running = self->active[index];
    runtime_request *request = running->request;
    const step_output output = read_segment(self, running, finished, seg);
    const int32_t n_before = request->n_generated;
    bool is_over = false;
    gloam_error error;
    const gloam_status status = request_take_output(&is_over, request, &output, &error);
    if (request->n_generated > n_before) {
        self->metrics.n_generated += request->n_generated - n_before;
        running->needs_waking = request->is_streamed;
        /* This drops the drafts that the model accepted and the request did not. */
        const int32_t length = (int32_t)request->tokens.count - 1;
        running->is_decoding = sequence_truncate(running->sequence, length) == length;
    }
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
    batch *finished = engine_oldest_batch(self->engine);
    bool has_results = false;
    if (status == GLOAM_OK) {
        if (!finished)
            return;
        /* A NaN fails only the requests that met it. Any other failure fails all that run. */
        status = engine_finish(self->engine, finished, &error);
        has_results = status == GLOAM_OK || status == GLOAM_ERROR_NUMERIC;
    }
    if (has_results)
        record_times(self, finished);
    /* This goes backwards, since a request that ends moves the slots after it. */
    for (int32_t i = self->n_active - 1; i >= 0; i--) {
        const segment *seg = has_results ? batch_find(finished, self->active[i]->sequence) : NULL;
        if (self->active[i]->is_over || (has_results && (!seg || seg->is_cancelled)))
            continue;
        if (has_results && !seg->met_nan)
            take_results(self, i, finished, seg);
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
