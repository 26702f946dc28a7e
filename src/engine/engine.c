#include "engine/engine.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/os/clock.h"
#include "engine/mtp.h"
#include "executor/executor.h"
#include "executor/images.h"
#include "executor/passes.h"

struct engine {
    executor *executor;
    worker *worker; /* The executor owns it. */

    /* These exist after the load. */
    page_cache cache;
    sequence *sequences; /* [n_sequences], indexed by slot. */
    batch *batches;      /* [n_stages], a circular queue. */
    int32_t oldest, n_started;
};

/* ---- Its life ---- */

gloam_status engine_create(engine **created, const gloam_model *model,
                           const engine_options *options, gloam_error *error) {
    executor_opener *opener = options->open_executor ? options->open_executor : local_executor_open;
    executor *opened;
    *created = NULL;
    TRY(opener(&opened, model, options, error));
    engine *self = malloc(sizeof *self);
    if (!self) {
        opened->close(opened);
        return FAIL_MEMORY(error);
    }
    *self = (engine){.executor = opened, .worker = opened->worker};
    *created = self;
    return GLOAM_OK;
}

gloam_status engine_load(engine *self, gloam_error *error) {
    const engine_plan *plan = engine_plan_of(self);
    TRY(self->executor->load(self->executor, error));
    TRY(cache_open(&self->cache, plan_cache_shape(plan), &self->executor->storage, error));
    self->sequences = calloc(plan->n_sequences, sizeof *self->sequences);
    self->batches = calloc(plan->n_stages, sizeof *self->batches);
    if (!self->sequences || !self->batches)
        return FAIL_MEMORY(error);
    for (int32_t i = 0; i < plan->n_stages; i++)
        TRY(batch_create(&self->batches[i], plan, error));
    return GLOAM_OK;
}

gloam_status engine_open(engine **opened, const gloam_model *model, const engine_options *options,
                         gloam_error *error) {
    TRY(engine_create(opened, model, options, error));
    const gloam_status status = engine_load(*opened, error);
    if (status != GLOAM_OK) {
        engine_close(*opened);
        *opened = NULL;
    }
    return status;
}

void engine_close(engine *self) {
    if (!self)
        return;
    const engine_plan *plan = engine_plan_of(self);
    for (int32_t i = 0; self->sequences && i < plan->n_sequences; i++)
        if (self->sequences[i].cache)
            sequence_free(&self->sequences[i]);
    for (int32_t i = 0; self->batches && i < plan->n_stages; i++)
        batch_free(&self->batches[i]);
    free(self->sequences);
    free(self->batches);
    cache_close(&self->cache);
    self->executor->close(self->executor);
    free(self);
}

/* ---- Its parts ---- */

const engine_plan *engine_plan_of(const engine *self) {
    return &self->worker->plan;
}

split_counts engine_split_counts(const engine *self) {
    return self->worker->placement.split.counts;
}

backend *engine_backend(const engine *self) {
    return self->worker->backend;
}

const selector *engine_selector(const engine *self) {
    return &self->worker->programs.selector;
}

int32_t engine_n_stages(const engine *self) {
    return self->worker->plan.n_stages;
}

const stage_summary *engine_stages(const engine *self) {
    return self->executor->stages;
}

bool engine_is_broken(const engine *self, gloam_error *why) {
    return self->executor->status(self->executor, why) != GLOAM_OK;
}

gloam_status engine_describe(const op **ops, size_t *n_ops, engine *self, pass_kind pass,
                             int32_t n_rows, int32_t length, gloam_error *error) {
    return programs_describe(ops, n_ops, &self->worker->programs, pass, n_rows, length, error);
}

void engine_observe(engine *self, const observer *watcher) {
    self->worker->programs.observer = watcher ? *watcher : (observer){0};
}

matrix engine_host_matrix(const engine *self, const matrix *uploaded) {
    return device_weights_host_matrix(&self->worker->placement.resident, uploaded);
}

page_cache *engine_cache(engine *self) {
    return &self->cache;
}

/* ---- Sequences ---- */

gloam_status sequence_create(sequence **created, engine *self, gloam_error *error) {
    assert(self->sequences);
    const int32_t n_slots = engine_plan_of(self)->n_sequences;
    int32_t slot = 0;
    while (slot < n_slots && self->sequences[slot].cache)
        slot++;
    if (slot == n_slots)
        return FAIL(error, GLOAM_ERROR_INPUT, "the engine was opened for %d sequences at once",
                    n_slots);
    TRY(sequence_open(&self->sequences[slot], &self->cache, slot,
                      self->worker->model->config.n_vocabulary, error));
    *created = &self->sequences[slot];
    return GLOAM_OK;
}

gloam_status engine_settle(engine *self, sequence *seq, int32_t next, gloam_error *error) {
    return mtp_settle(self->worker, seq, next, error);
}

/* ---- Batches ---- */

static batch *queued_batch(const engine *self, int32_t index) {
    return &self->batches[(self->oldest + index) % engine_n_stages(self)];
}

batch *engine_new_batch(engine *self) {
    if (self->n_started == engine_n_stages(self))
        return NULL;
    batch *current = queued_batch(self, self->n_started);
    batch_clear(current);
    return current;
}

batch *engine_oldest_batch(engine *self) {
    return self->n_started > 0 ? queued_batch(self, 0) : NULL;
}

static gloam_status abort_started_rows(engine *self, gloam_status status) {
    for (int32_t slot = 0; slot < engine_plan_of(self)->n_sequences; slot++)
        if (sequence_is_started(&self->sequences[slot]))
            sequence_abort(&self->sequences[slot]);
    return status;
}

static bool is_in_round(const batch *current, const segment *seg) {
    return current->n_drafts > 0 && seg->pass == PASS_DECODE;
}

/* The ids of an image count only in a prefill that has that image. */
static gloam_status check_images(const segment *seg, gloam_error *error) {
    const int32_t first = seg->sequence->started_length;
    int32_t n_unplaced = 0;
    for (int32_t i = 0; i < seg->n_tokens; i++)
        n_unplaced += is_image_token(seg->tokens[i]);
    for (size_t i = 0; seg->pass == PASS_PREFILL && seg->images && i < seg->images->count; i++) {
        const image_entry *entry = &seg->images->at[i];
        const int32_t end = entry->position + entry->image->summary.n_tokens;
        n_unplaced -= MAX(MIN(end, first + seg->n_tokens) - MAX(entry->position, first), 0);
    }
    return n_unplaced == 0 ? GLOAM_OK
                           : FAIL(error, GLOAM_ERROR_INPUT, "a token is outside the vocabulary");
}

static gloam_status check_segment(const batch *current, const segment *seg, gloam_error *error) {
    const sequence *seq = seg->sequence;
    TRY(sequence_check_tokens(seq, seq->started_length + seg->n_rows - seg->n_tokens, seg->tokens,
                              seg->n_tokens, error));
    TRY(check_images(seg, error));
    if (!is_in_round(current, seg))
        return GLOAM_OK;
    assert(sequence_can_draft(seq) && !sequence_is_started(seq));
    return sequence_check_tokens(seq, 0, seg->forced_drafts, current->n_drafts, error);
}

static gloam_status start_batch(engine *self, batch *current, gloam_error *error) {
    TRY(mtp_begin_batch(self->worker, current, error));
    for (segment *seg = current->segments; seg < current->segments + current->n_segments; seg++) {
        sequence *seq = seg->sequence;
        if (is_in_round(current, seg)) {
            sequence_own_pages(seq, seq->length - 1, seq->length); /* For its first MTP row. */
            if (seg->forced_drafts)
                memcpy(seg->drafts, seg->forced_drafts, current->n_drafts * sizeof *seg->drafts);
        }
        seg->first = seq->started_length;
        seg->n_cancellations = seq->n_cancellations;
        sequence_start_rows(seq, seg->tokens, seg->n_tokens, seg->n_rows, seg->pass);
    }
    gloam_status status = images_gather(self->worker, current, error);
    if (status == GLOAM_OK)
        status = self->executor->start(self->executor, current, error);
    buffer_free(&current->embeddings);
    return status;
}

gloam_status engine_start(engine *self, batch *current, gloam_error *error) {
    assert(current == queued_batch(self, self->n_started) && current->n_segments > 0);
    for (size_t i = 0; i < current->n_segments; i++)
        TRY(check_segment(current, &current->segments[i], error));
    current->start_seconds = clock_seconds();
    gloam_status status = model_check_files(self->worker->model, error);
    if (status == GLOAM_OK)
        status = start_batch(self, current, error);
    if (status != GLOAM_OK)
        return abort_started_rows(self, status);
    self->n_started++;
    return GLOAM_OK;
}

/* Appends a finished segment's rows to its sequence, without rejected drafts or a NaN. */
static gloam_status commit(engine *self, const batch *current, const segment *seg,
                           gloam_error *error) {
    sequence *seq = seg->sequence;
    const float *stream = pass_stream(self->worker, current, seg);
    sequence_finish_rows(seq, seg->n_rows);
    seq->met_nan = seg->met_nan;
    const int32_t n_kept = seg->met_nan ? 0 : segment_n_kept(seg);
    if (n_kept < seg->n_rows)
        sequence_truncate(seq, seg->first + n_kept);
    if (n_kept == 0 || !engine_plan_of(self)->mtp)
        return GLOAM_OK;
    if (is_in_round(current, seg)) {
        memcpy(seq->tokens + seg->first + 1, seg->drafts, seg->n_accepted * sizeof(int32_t));
        mtp_end_round(self->worker, seq, stream, seg->n_accepted);
        return GLOAM_OK;
    }
    const gloam_status status = mtp_keep_stream(self->worker, seq, stream, n_kept, error);
    if (status != GLOAM_OK)
        sequence_truncate(seq, seg->first);
    return status;
}

static gloam_status finish_batch(engine *self, batch *current, gloam_error *error) {
    segment *const end = current->segments + current->n_segments;
    for (segment *seg = current->segments; seg < end; seg++)
        seg->is_cancelled = seg->n_cancellations != seg->sequence->n_cancellations;
    TRY(self->executor->finish(self->executor, current, error));
    TRY(model_check_files(self->worker->model, error));
    for (segment *seg = current->segments; seg < end; seg++)
        if (!seg->is_cancelled)
            TRY(commit(self, current, seg, error));
    return GLOAM_OK;
}

gloam_status engine_finish(engine *self, batch *current, gloam_error *error) {
    assert(current == engine_oldest_batch(self));
    const gloam_status status = finish_batch(self, current, error);
    self->oldest = (self->oldest + 1) % engine_n_stages(self);
    self->n_started--;
    if (status != GLOAM_OK)
        return abort_started_rows(self, status);
    for (size_t i = 0; i < current->n_segments; i++)
        if (current->segments[i].met_nan)
            return FAIL(error, GLOAM_ERROR_NUMERIC, NOT_FINITE_MESSAGE);
    return GLOAM_OK;
}

void engine_resume_drafts(engine *self, sequence *seq) {
    const batch *current = queued_batch(self, engine_n_stages(self) - 1);
    const segment *seg = sequence_can_draft(seq) ? NULL : batch_find(current, seq);
    if (seg && is_in_round(current, seg) && seq->length > seg->first)
        mtp_end_round(self->worker, seq, pass_stream(self->worker, current, seg),
                      seq->length - seg->first - 1);
}
