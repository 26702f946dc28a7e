#include "engine/engine.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/os/clock.h"
#include "engine/mtp.h"
#include "executor/executor.h"
#include "executor/passes.h"

struct engine {
    executor *executor;
    worker *worker; /* the executor's */

    /* These exist after the load. */
    page_cache cache;
    sequence *sequences; /* by slot */
    batch *batches;      /* [n_stages], a circular queue */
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
    return resident_host_matrix(&self->worker->placement.resident, uploaded);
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

gloam_status engine_settle(engine *self, sequence *text, int32_t next, gloam_error *error) {
    return mtp_settle(self->worker, text, next, error);
}

/* ---- Batches ---- */

static batch *queued_batch(const engine *self, int32_t index) {
    return &self->batches[(self->oldest + index) % engine_n_stages(self)];
}

batch *engine_new_batch(engine *self) {
    if (self->n_started == engine_n_stages(self))
        return NULL;
    batch *work = queued_batch(self, self->n_started);
    batch_clear(work);
    return work;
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

static bool is_in_round(const batch *work, const segment *part) {
    return work->n_drafts > 0 && part->pass == PASS_DECODE;
}

static gloam_status check_segment(const batch *work, const segment *part, gloam_error *error) {
    const sequence *text = part->sequence;
    TRY(sequence_check_tokens(text, text->started_length + part->n_rows - part->n_tokens,
                              part->tokens, part->n_tokens, error));
    if (!is_in_round(work, part))
        return GLOAM_OK;
    assert(sequence_can_draft(text) && !sequence_is_started(text));
    return sequence_check_tokens(text, 0, part->given, work->n_drafts, error);
}

static gloam_status start_batch(engine *self, batch *work, gloam_error *error) {
    for (segment *part = work->segments; part < work->segments + work->n_segments; part++) {
        sequence *text = part->sequence;
        if (is_in_round(work, part)) {
            TRY(mtp_begin_round(self->worker, text, error));
            if (part->given)
                memcpy(part->drafts, part->given, work->n_drafts * sizeof *part->drafts);
        }
        part->first = text->started_length;
        part->n_cancellations = text->n_cancellations;
        sequence_start_rows(text, part->tokens, part->n_tokens, part->n_rows, part->pass);
    }
    return self->executor->start(self->executor, work, error);
}

gloam_status engine_start(engine *self, batch *work, gloam_error *error) {
    assert(work == queued_batch(self, self->n_started) && work->n_segments > 0);
    for (size_t i = 0; i < work->n_segments; i++)
        TRY(check_segment(work, &work->segments[i], error));
    work->start_seconds = clock_seconds();
    gloam_status status = model_check_files(self->worker->model, error);
    if (status == GLOAM_OK)
        status = start_batch(self, work, error);
    if (status != GLOAM_OK)
        return abort_started_rows(self, status);
    self->n_started++;
    return GLOAM_OK;
}

/* Appends to the sequence the rows that count. */
static gloam_status commit(engine *self, const batch *work, const segment *part,
                           gloam_error *error) {
    sequence *text = part->sequence;
    const float *stream = pass_stream(self->worker, work, part);
    sequence_finish_rows(text, part->n_rows);
    text->met_nan = part->met_nan;
    const int32_t n_kept = part->met_nan ? 0 : segment_n_kept(part);
    if (n_kept < part->n_rows)
        sequence_truncate(text, part->first + n_kept);
    if (n_kept == 0 || !engine_plan_of(self)->mtp)
        return GLOAM_OK;
    if (is_in_round(work, part)) {
        memcpy(text->tokens + part->first + 1, part->drafts, part->n_accepted * sizeof(int32_t));
        mtp_end_round(self->worker, text, stream, part->n_accepted);
        return GLOAM_OK;
    }
    const gloam_status status = mtp_keep_stream(self->worker, text, stream, n_kept, error);
    if (status != GLOAM_OK)
        sequence_truncate(text, part->first);
    return status;
}

static gloam_status finish_batch(engine *self, batch *work, gloam_error *error) {
    segment *const end = work->segments + work->n_segments;
    for (segment *part = work->segments; part < end; part++)
        part->is_cancelled = part->n_cancellations != part->sequence->n_cancellations;
    TRY(self->executor->finish(self->executor, work, error));
    TRY(model_check_files(self->worker->model, error));
    for (segment *part = work->segments; part < end; part++)
        if (!part->is_cancelled)
            TRY(commit(self, work, part, error));
    return GLOAM_OK;
}

gloam_status engine_finish(engine *self, batch *work, gloam_error *error) {
    assert(work == engine_oldest_batch(self));
    const gloam_status status = finish_batch(self, work, error);
    self->oldest = (self->oldest + 1) % engine_n_stages(self);
    self->n_started--;
    if (status != GLOAM_OK)
        return abort_started_rows(self, status);
    for (size_t i = 0; i < work->n_segments; i++)
        if (work->segments[i].met_nan)
            return FAIL(error, GLOAM_ERROR_NUMERIC, NOT_FINITE_MESSAGE);
    return GLOAM_OK;
}

void engine_resume_drafts(engine *self, sequence *text) {
    const batch *work = queued_batch(self, engine_n_stages(self) - 1);
    const segment *part = sequence_can_draft(text) ? NULL : batch_find(work, text);
    if (part && is_in_round(work, part) && text->length > part->first)
        mtp_end_round(self->worker, text, pass_stream(self->worker, work, part),
                      text->length - part->first - 1);
}
