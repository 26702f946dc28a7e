#include "runtime/scheduler.h"

#include <math.h>
#include <stdlib.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "runtime/checkpoints.h"
#include "runtime/prefill.h"

/* The next batch waits for samplers this long, or for this share of the last one's time. */
static const double SAMPLING_SECONDS = 0.004, SAMPLING_SHARE = 0.25;

typedef TAILQ_HEAD(, runtime_request) request_list;

struct scheduler {
    engine *engine;
    const engine_plan *plan;
    prefix_cache *prefixes;
    scheduler_options options;
    request_list waiting, ended;
    slot *slots;
    slot **active; /* [n_sequences]. The first n_active have a request, oldest first. */
    int32_t n_active;
    bool *is_counted; /* [n_pages] of scratch for count_spare_pages. */
    drafter drafter;
    prefill_planner prefill;
    double sampling_seconds; /* How long samplers are waited for. */
    scheduler_metrics metrics;

    /* These are for the batch that is being made. */
    slot **decodes; /* [n_sequences]. The slots that can decode. */
    int32_t n_decoding;
    double started_at;
    gloam_status start_status;
    gloam_error start_error;
};

gloam_status scheduler_create(scheduler **created, const model_config *config, engine *eng,
                              prefix_cache *prefixes, scheduler_options options,
                              gloam_error *error) {
    const engine_plan *plan = engine_plan_of(eng);
    scheduler *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (scheduler){.engine = eng,
                        .plan = plan,
                        .prefixes = prefixes,
                        .options = options,
                        .waiting = TAILQ_HEAD_INITIALIZER(self->waiting),
                        .ended = TAILQ_HEAD_INITIALIZER(self->ended),
                        .slots = calloc(plan->n_sequences, sizeof(slot)),
                        .active = calloc(plan->n_sequences, sizeof(slot *)),
                        .is_counted = calloc(plan->n_pages, sizeof(bool)),
                        .decodes = calloc(plan->n_sequences, sizeof(slot *))};
    gloam_status status = self->slots && self->active && self->is_counted && self->decodes
                              ? drafter_open(&self->drafter, plan, error)
                              : FAIL_MEMORY(error);
    if (status == GLOAM_OK)
        status = prefill_open(&self->prefill, config, eng, prefixes, error);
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
    prefill_close(&self->prefill);
    free(self->slots);
    free(self->active);
    free(self->is_counted);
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
    metrics.n_cached = self->prefill.n_cached;
    return metrics;
}

/* ---- Ending requests ---- */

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
    sampler_close(freed->sampler);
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

/* Brings the sequence of that slot into line with what its request has taken, or ends that. */
static void apply_result(scheduler *self, int32_t index, const step_result *result) {
    slot *running = self->active[index];
    runtime_request *request = running->request;
    if (result->n_generated > 0) {
        self->metrics.n_generated += result->n_generated;
        running->needs_waking = request->is_streamed;
        /* This drops the drafts that the model accepted and the request did not. */
        const int32_t length = (int32_t)request->tokens.count - 1;
        running->is_decoding = sequence_truncate(running->sequence, length) == length;
    }
    if (result->status == GLOAM_OK && !result->is_over) {
        engine_resume_drafts(self->engine, running->sequence);
        return;
    }
    if (result->status == GLOAM_OK && request->stays_active)
        running->is_over = true;
    else
        release(self, index, result->status == GLOAM_OK);
    end(self, request, result->status, &result->error);
}

/* Applies the results that samplers have by the deadline. Loops like this one go backwards, since a
 * request that ends moves the slots after it. */
static void collect_samplers(scheduler *self, double deadline, bool awaits_slow) {
    for (int32_t i = self->n_active - 1; i >= 0; i--) {
        slot *running = self->active[i];
        step_result result;
        if (!running->is_sampling ||
            !sampler_collect(&result, running->sampler,
                             running->is_slow && !awaits_slow ? 0 : deadline))
            continue;
        running->is_sampling = false;
        running->is_slow = result.seconds > self->sampling_seconds;
        apply_result(self, i, &result);
    }
}

/* ---- Starting requests ---- */

/* The pages that a text of n_tokens may have after its next batch. */
static int32_t pages_needed_by(const scheduler *self, size_t n_tokens) {
    return CEIL_DIV(MIN((int32_t)n_tokens + MAX_DRAFTS, self->plan->context), PAGE_ROWS);
}

/* The pages that the active requests leave of the pool. While that is not negative, emptying the
 * prefix cache always makes room. Looking for shared pages, which count once, takes longer. */
static int32_t count_spare_pages(scheduler *self, bool finds_shared) {
    int32_t n_spare = self->plan->n_pages;
    if (finds_shared)
        memset(self->is_counted, 0, self->plan->n_pages * sizeof *self->is_counted);
    for (int32_t i = 0; i < self->n_active; i++) {
        const slot *running = self->active[i];
        const sequence *seq = running->sequence;
        n_spare -= pages_needed_by(self, running->is_sampling ? (size_t)sequence_length(seq) + 1
                                                              : running->request->tokens.count);
        for (int32_t p = finds_shared ? sequence_n_final_pages(seq) : 0; p-- > 0;) {
            n_spare += self->is_counted[seq->pages[p]];
            self->is_counted[seq->pages[p]] = true;
        }
    }
    return n_spare;
}

/* The newest requests go back to the queue until the rest fit the pool. */
static void preempt(scheduler *self) {
    for (int32_t i = self->n_active - 1;
         i >= 0 && count_spare_pages(self, false) < 0 && count_spare_pages(self, true) < 0; i--) {
        if (self->active[i]->is_sampling)
            continue;
        const bool is_over = self->active[i]->is_over;
        runtime_request *newest = release(self, i, true);
        if (is_over)
            continue;
        TAILQ_INSERT_HEAD(&self->waiting, newest, link);
        self->metrics.n_waiting++;
        self->metrics.n_preempted++;
    }
}

/* The pages of a waiting request that it would share with active ones. A sequence may yet write to
 * its last two, so those are left out. */
static int32_t pages_shared_by(scheduler *self, const runtime_request *request) {
    const int32_t n_in_use = prefixes_n_pages_in_use(
        self->prefixes, &request->chain, request->tokens.ids, request_n_reusable(request));
    return cache_has_states(engine_cache(self->engine)) ? 0 : MAX(n_in_use - 2, 0);
}

static void start_request(scheduler *self, runtime_request *request, bool must_share) {
    slot *free_slot = self->active[self->n_active];
    gloam_error error;
    gloam_status status = sequence_check_tokens(free_slot->sequence, 0, request->tokens.ids,
                                                (int32_t)request->tokens.count, &error);
    if (status == GLOAM_OK)
        status = request_start(request, &error);
    if (status == GLOAM_OK)
        status = checkpoints_choose(request, free_slot->sequence->cache, &error);
    if (status != GLOAM_OK) {
        end(self, request, status, &error);
        return;
    }
    drafter_reset(&self->drafter, &request->drafts, free_slot->sequence);
    free_slot->request = request;
    self->n_active++;
    if (must_share)
        prefill_restore(&self->prefill, free_slot, 0);
}

static void dequeue(scheduler *self, runtime_request *request) {
    TAILQ_REMOVE(&self->waiting, request, link);
    self->metrics.n_waiting--;
}

static void start_waiting(scheduler *self) {
    for (runtime_request *request;
         (request = TAILQ_FIRST(&self->waiting)) && self->n_active < self->plan->n_sequences;) {
        const int32_t n_needed = pages_needed_by(self, request->tokens.count);
        const bool must_share = count_spare_pages(self, false) < n_needed;
        if (must_share && count_spare_pages(self, true) < n_needed - pages_shared_by(self, request))
            return;
        dequeue(self, request);
        start_request(self, request, must_share);
    }
}

static void end_cancelled_requests(scheduler *self) {
    for (int32_t i = self->n_active - 1; i >= 0; i--) {
        const slot *running = self->active[i];
        if (!running->request->is_cancelled || running->is_sampling)
            continue;
        if (running->is_over)
            release(self, i, true);
        else
            end_cancelled(self, release(self, i, true));
    }
    for (runtime_request *request = TAILQ_FIRST(&self->waiting), *next; request; request = next) {
        next = TAILQ_NEXT(request, link);
        if (!request->is_cancelled)
            continue;
        dequeue(self, request);
        end_cancelled(self, request);
    }
}

static bool is_live(const slot *running) {
    return !running->is_over && !running->is_sampling && !running->request->is_paused;
}

void scheduler_admit(scheduler *self) {
    bool has_work = false;
    for (int32_t i = 0; i < self->n_active; i++)
        has_work |= is_live(self->active[i]);
    collect_samplers(self, has_work ? 0 : clock_seconds() + SAMPLING_SECONDS, true);
    end_cancelled_requests(self);
    preempt(self);
    start_waiting(self);
}

/* ---- Starting batches ---- */

static int32_t next_checkpoint(const slot *prefill, int32_t position) {
    return cache_has_states(prefill->sequence->cache) ? checkpoints_next(prefill->request, position)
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

/* A request that was preempted may have lost the rows of its own tokens. They go through a decode
 * pass again, since prefill would give them other bits and so could change the rest of the text. */
static bool is_replaying(const slot *prefill) {
    return prefill->chunk_rows > 0 &&
           prefill->sequence->started_length >= prefill->request->n_prompt;
}

static int32_t n_chunk_rows(const scheduler *self, const batch *current, const slot *prefill) {
    const int32_t first = prefill->sequence->started_length;
    if (is_replaying(prefill))
        return MIN(MIN(slot_n_rows_left(prefill), prefill->chunk_rows),
                   batch_room(current, PASS_DECODE));
    const int32_t limit = MIN(prefill->request->n_prompt, next_checkpoint(prefill, first));
    const int32_t end = first + prefill->chunk_rows, aligned = end - end % self->prefill.alignment;
    const int32_t n_rows = (limit <= end ? limit : aligned) - first;
    return n_rows <= batch_room(current, PASS_PREFILL) ? n_rows : 0;
}

/* A chunk ends at a checkpoint, and the next one waits until that has been saved. */
static void add_chunk(const scheduler *self, batch *current, slot *prefill) {
    const int32_t first = prefill->sequence->started_length;
    const int32_t n_rows = prefill->chunk_rows > 0 ? n_chunk_rows(self, current, prefill) : 0;
    if (n_rows <= 0 || (sequence_is_started(prefill->sequence) &&
                        (is_checkpoint(prefill, first) || is_replaying(prefill))))
        return;
    segment chunk = segment_of(prefill, is_replaying(prefill) ? PASS_DECODE : PASS_PREFILL,
                               prefill->request->tokens.ids + first, n_rows);
    chunk.images = &prefill->request->images;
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
    round_choice picked = drafter_choose(&self->drafter, current);
    for (int32_t i = 0; i < self->n_active; i++)
        if (is_replaying(self->active[i])) /* Its rows cannot be part of a round of drafts. */
            picked.n_drafts = current->n_drafts = 0;
    for (int32_t i = 0; i < n_decodes; i++) {
        slot *decode = self->decodes[i];
        const int32_t n_found = self->drafter.proposals[i].n_most[SOURCE_LOOKUP];
        const int32_t n_drafts = picked.source == SOURCE_LOOKUP ? MIN(picked.n_drafts, n_found) : 0;
        segment seg = segment_of(decode, PASS_DECODE, decode->request->drafts.tokens, 1 + n_drafts);
        seg.has_drafts = true;
        batch_add(current, seg);
        decode->is_due = false;
    }
}

/* Sequences that share pages sort next to each other, so attention can read those pages once. */
static int by_page_table(const void *a, const void *b) {
    const sequence *first = (*(slot *const *)a)->sequence, *second = (*(slot *const *)b)->sequence;
    const int order = memcmp(first->pages, second->pages,
                             MIN(first->n_pages, second->n_pages) * sizeof *first->pages);
    return order ? order : first->n_pages - second->n_pages;
}

static int32_t list_waiting_decodes(scheduler *self) {
    int32_t n_listed = 0;
    for (int32_t i = 0; i < self->n_active; i++) {
        slot *running = self->active[i];
        if (is_live(running) && running->is_decoding && running->is_due &&
            !sequence_is_started(running->sequence))
            self->decodes[n_listed++] = running;
    }
    qsort(self->decodes, n_listed, sizeof(slot *), by_page_table);
    return n_listed;
}

/* If more sequences decode than a batch holds, each decodes once in a cycle of several batches.
 * These are all of about one size, and in a pipeline there is one for each stage. A sequence that
 * becomes ready waits for the next cycle, or new arrivals would keep this one from ending. */
static void fill_batch(scheduler *self, batch *current) {
    int32_t n_waiting = list_waiting_decodes(self);
    if (n_waiting == 0) {
        for (int32_t i = 0; i < self->n_active; i++)
            self->active[i]->is_due = is_live(self->active[i]) && self->active[i]->is_decoding;
        n_waiting = list_waiting_decodes(self);
    }
    const int32_t n_batches =
        MAX(self->plan->n_stages, CEIL_DIV(self->n_decoding, self->plan->decode_rows));
    const int32_t n_decodes = MIN(n_waiting, CEIL_DIV(self->n_decoding, n_batches));
    if (n_decodes > 0)
        add_decodes(self, current, n_decodes);
    /* Prompts join the last batch of a cycle, so that a token waits for one chunk at most. */
    for (int32_t i = 0; i < self->n_active && n_decodes == n_waiting; i++)
        add_chunk(self, current, self->active[i]);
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

/* Asking for more pages than the batch takes could evict a prefix that is still being shared. */
static void make_room(scheduler *self) {
    int32_t n_pages = 0;
    for (int32_t i = 0; i < self->n_active; i++) {
        const slot *running = self->active[i];
        const int32_t n_rows =
            running->chunk_rows > 0
                ? MIN(slot_n_rows_left(running), self->plan->n_stages * running->chunk_rows)
                : running->is_decoding * (1 + self->plan->max_drafts);
        n_pages +=
            sequence_n_pages_to_grow(running->sequence, running->sequence->started_length + n_rows);
    }
    prefixes_make_room(self->prefixes, n_pages);
}

bool scheduler_start_batch(scheduler *self) {
    prefill_planner *prefill = &self->prefill;
    int32_t n_live = 0;
    self->n_decoding = prefill->n_prompts = 0;
    for (int32_t i = 0; i < self->n_active; i++) {
        slot *running = self->active[i];
        running->chunk_rows = 0;
        if (!is_live(running))
            continue;
        n_live++;
        if (running->is_decoding)
            self->decodes[self->n_decoding++] = running;
        else if (slot_n_rows_left(running) > 0)
            prefill->prompts[prefill->n_prompts++] = running;
    }
    if (n_live == 0)
        return false;
    if (prefill->n_prompts > 0) {
        scheduler_wake_callers(self); /* Prefill can take long even to start. */
        prefill_restore_all(prefill);
        prefill_choose(prefill, self->decodes, self->n_decoding);
    }
    make_room(self);
    self->started_at = clock_seconds();
    self->start_status = start_batches(self, &self->start_error);
    return true;
}

/* Every segment that decodes has has_drafts set, so the others are chunks. */
static double prefill_work_of(const scheduler *self, const batch *current) {
    double work = 0;
    for (size_t i = 0; i < current->n_segments; i++) {
        const segment *seg = &current->segments[i];
        if (!seg->has_drafts)
            work += budget_work(&self->prefill.budget, seg->first, seg->n_rows);
    }
    return work;
}

double scheduler_expected_seconds(const scheduler *self) {
    const batch *current = engine_oldest_batch(self->engine);
    return current ? budget_expected_seconds(&self->prefill.budget, self->n_decoding,
                                             prefill_work_of(self, current))
                   : 0;
}

/* ---- Finishing batches ---- */

static void record_times(scheduler *self, const batch *finished) {
    const double now = clock_seconds(), seconds = now - self->started_at;
    const double work = prefill_work_of(self, finished);
    if (work == 0)
        drafter_record_time(&self->drafter, finished, now - finished->start_seconds);
    const bool has_decoded = finished->segments[0].has_drafts;
    const double prefill_seconds =
        budget_record(&self->prefill.budget, has_decoded ? self->n_decoding : 0, work, seconds);
    self->sampling_seconds =
        self->options.has_thread ? fmax(SAMPLING_SECONDS, SAMPLING_SHARE * seconds) : INFINITY;
    self->metrics.prefill_seconds += prefill_seconds;
    self->metrics.decode_seconds += has_decoded ? seconds - prefill_seconds : 0;
}

/* Learns from a finished segment and shares its pages, and returns what its request gains. */
static step_output read_segment(scheduler *self, slot *running, const batch *finished,
                                const segment *seg) {
    runtime_request *request = running->request;
    step_output output = {running->chosen, .length = sequence_length(running->sequence),
                          .context = self->plan->context};
    if (seg->has_drafts) {
        drafter_record_acceptance(&self->drafter, &request->drafts, finished, seg);
        checkpoints_save_in_answer(request, running->sequence, seg->first);
        output.n_tokens = 1 + seg->n_accepted;
        output.n_proposed = seg->n_rows - 1;
        output.is_decode = true;
        return output;
    }
    checkpoints_save_in_prompt(request, running->sequence);
    prefixes_share(self->prefixes, running->sequence, &request->chain);
    self->metrics.n_computed += seg->n_rows;
    running->prefill_work += budget_work(&self->prefill.budget, seg->first, seg->n_rows);
    output.n_tokens = (size_t)output.length == request->tokens.count;
    return output;
}

/* A slow request's result may come after the next batch has started, when a sequence that goes back
 * can no longer draft and would keep the others from drafting. So it gives up its drafts now. */
static gloam_status start_sampling(scheduler *self, slot *running, step_output output,
                                   gloam_error *error) {
    if (!running->sampler)
        TRY(sampler_open(&running->sampler, running->request, self->options.overlaps, error));
    if (running->is_slow && output.n_tokens > 1) {
        output.length = sequence_truncate(running->sequence, output.length - output.n_tokens + 1);
        output.n_tokens = 1;
        engine_resume_drafts(self->engine, running->sequence);
    }
    sampler_submit(running->sampler, &output);
    running->is_sampling = true;
    return GLOAM_OK;
}

static void take_results(scheduler *self, int32_t index, const batch *finished,
                         const segment *seg) {
    slot *running = self->active[index];
    const step_output output = read_segment(self, running, finished, seg);
    step_result result = {0};
    if (output.n_tokens > 0 && seg->logits)
        result.status = start_sampling(self, running, output, &result.error);
    else
        result = request_take_output(running->request, &output);
    if (!running->is_sampling)
        apply_result(self, index, &result);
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
    for (int32_t i = self->n_active - 1; i >= 0; i--) {
        const segment *seg = has_results ? batch_find(finished, self->active[i]->sequence) : NULL;
        if (self->active[i]->is_over || (has_results && (!seg || seg->is_cancelled)))
            continue;
        if (has_results && !seg->met_nan)
            take_results(self, i, finished, seg);
        else
            end(self, release(self, i, false), status, &error);
    }
    collect_samplers(self, clock_seconds() + self->sampling_seconds, false);
}

void scheduler_wake_callers(scheduler *self) {
    for (int32_t i = 0; i < self->n_active; i++) {
        if (self->active[i]->needs_waking)
            os_wake_one(&self->active[i]->request->changed);
        self->active[i]->needs_waking = false;
    }
}
