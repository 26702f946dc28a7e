/* A model on a back end: a plan, a cache of sequences, and an executor whose batches extend them.
 * One thread uses an engine and its sequences at a time. Generating text is in runtime/. */
#ifndef GLOAM_ENGINE_ENGINE_H
#define GLOAM_ENGINE_ENGINE_H

#include "backend/selector.h"
#include "backend/split/split.h"
#include "executor/batch.h"
#include "executor/observer.h"

typedef struct engine engine;

/* Opens the back end, chooses the kernels and plans the memory, but uploads and allocates nothing
 * there. What does not fit is refused here. The model must outlive the engine. */
gloam_status engine_create(engine **, const gloam_model *, const engine_options *, gloam_error *);

/* Carries out the plan. Sequences and batches need it. */
gloam_status engine_load(engine *, gloam_error *);

/* engine_create, then engine_load. */
gloam_status engine_open(engine **, const gloam_model *, const engine_options *, gloam_error *);

/* Also ends its sequences. Accepts NULL. */
void engine_close(engine *);

/* These four are of this process's worker, which in a pipeline is the last stage. */
const engine_plan *engine_plan_of(const engine *);
split_counts engine_split_counts(const engine *);
backend *engine_backend(const engine *);
const selector *engine_selector(const engine *);

int32_t engine_n_stages(const engine *);
const stage_summary *engine_stages(const engine *); /* in the order of the layers */

/* Whether it has lost another stage, and so can run no more batches. For any thread. */
bool engine_is_broken(const engine *, gloam_error *why);

/* The operations of a pass over n_rows rows that reaches `length` positions, with their variants,
 * to list or to cost. It needs no engine_load. They last until the engine's next call. */
gloam_status engine_describe(const op **ops, size_t *n_ops, engine *, pass_kind, int32_t n_rows,
                             int32_t length, gloam_error *);

/* NULL stops it. */
void engine_observe(engine *, const observer *);

/* The host's form of a matrix that an operation names. */
matrix engine_host_matrix(const engine *, const matrix *uploaded);

page_cache *engine_cache(engine *);

/* ---- Sequences ---- */

/* An empty one. Fails when n_sequences exist. */
gloam_status sequence_create(sequence **, engine *, gloam_error *);

/* Completes all of a sequence's positions in its pages. `next` is the token that follows them. */
gloam_status engine_settle(engine *, sequence *, int32_t next, gloam_error *);

/* ---- Batches ----
 *
 * A sequence that meets a NaN fails alone: its segment is taken back and marked met_nan, the others
 * are completed as usual, and then GLOAM_ERROR_NUMERIC is returned. Bad tokens and overflow are
 * refused before anything changes. Any other failure cancels every started batch. */

/* An empty batch to fill and start, or NULL if as many are started as the executor has stages. */
batch *engine_new_batch(engine *);

/* Starts that batch, and does not wait for it. In a round, the decode segments' sequences must be
 * able to draft. */
gloam_status engine_start(engine *, batch *, gloam_error *);

/* The batch that was started first, or NULL. Its segments' `chosen` and `logits` may be changed. */
batch *engine_oldest_batch(engine *);

/* Waits for that batch, and appends its tokens to their sequences. Its segments can be read until
 * the next engine_new_batch. */
gloam_status engine_finish(engine *, batch *, gloam_error *);

/* A sequence that goes back into its round of the batch just finished cannot draft, and so would
 * keep the next batch from being a round. This mends that, if no other batch has started since. */
void engine_resume_drafts(engine *, sequence *);

/* Runs segments of any length, in as many batches as they need, and waits for them. After a failure
 * each sequence holds a prefix of what was asked for. */
gloam_status engine_step(engine *, const segment *, size_t n_segments, gloam_error *);

/* Runs a round of n_drafts over decode segments that fit one batch, and fills in their results. */
gloam_status engine_draft(engine *, segment *, size_t n_segments, int32_t n_drafts, bool short_head,
                          gloam_error *);

#endif
