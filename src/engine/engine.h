/* An engine is a model on a back end: a plan, a cache of sequences, and an executor whose batches
 * extend them. One thread at a time may use an engine and its sequences. The code that generates
 * text is in runtime/. */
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

/* Uploads the weights and allocates the memory. Call it before using sequences or batches. */
gloam_status engine_load(engine *, gloam_error *);

/* Calls engine_create and then engine_load. */
gloam_status engine_open(engine **, const gloam_model *, const engine_options *, gloam_error *);

/* Frees the engine and its sequences. Accepts NULL. */
void engine_close(engine *);

/* These four describe this process's worker, which in a pipeline is the last stage. */
const engine_plan *engine_plan_of(const engine *);
split_counts engine_split_counts(const engine *);
backend *engine_backend(const engine *);
const selector *engine_selector(const engine *);

int32_t engine_n_stages(const engine *);
const stage_summary *engine_stages(const engine *); /* They are in layer order. */

/* Returns true once another stage is lost, so that no batch can run. Any thread may call it. */
bool engine_is_broken(const engine *, gloam_error *why);

/* Lists the operations, with their kernels, of a pass over n_rows rows that reaches `length`
 * positions. It works before engine_load. The list is valid until the engine's next call. */
gloam_status engine_describe(const op **ops, size_t *n_ops, engine *, pass_kind, int32_t n_rows,
                             int32_t length, gloam_error *);

/* Sets the observer of every later pass. NULL removes it. */
void engine_observe(engine *, const observer *);

/* Returns the host's copy of an uploaded matrix. */
matrix engine_host_matrix(const engine *, const matrix *uploaded);

page_cache *engine_cache(engine *);

/* ---- Sequences ---- */

/* Creates an empty sequence. Fails if the plan's n_sequences exist already. */
gloam_status sequence_create(sequence **, engine *, gloam_error *);

/* Computes the MTP cache rows that a sequence still lacks, so that its pages can be shared. `next`
 * is the token that follows the sequence. */
gloam_status engine_settle(engine *, sequence *, int32_t next, gloam_error *);

/* ---- Batches ----
 *
 * A sequence that meets a NaN fails alone: its segment is taken back and marked met_nan, the others
 * are completed as usual, and then GLOAM_ERROR_NUMERIC is returned. Bad tokens and overflow are
 * refused before anything changes. Any other failure cancels every started batch. */

/* Returns an empty batch to fill and start, or NULL if every stage already has a batch. */
batch *engine_new_batch(engine *);

/* Starts that batch without waiting for it. In a round of MTP drafts, sequence_can_draft must be
 * true of every decode segment. */
gloam_status engine_start(engine *, batch *, gloam_error *);

/* Returns the unfinished batch that was started first, or NULL. */
batch *engine_oldest_batch(engine *);

/* Waits for that batch, and appends its tokens to their sequences. Its segments can be read until
 * the next engine_new_batch. */
gloam_status engine_finish(engine *, batch *, gloam_error *);

/* Truncating a sequence within the round that has just finished leaves it unable to draft, which
 * would keep the whole next batch from drafting. This repairs it, if no batch has started since. */
void engine_resume_drafts(engine *, sequence *);

/* Runs segments of any length, in as many batches as they need, and waits for them. After a failure
 * each sequence holds a prefix of what was asked for. */
gloam_status engine_step(engine *, const segment *, size_t n_segments, gloam_error *);

/* Runs a round of n_drafts over decode segments that fit one batch, and fills in their results. */
gloam_status engine_draft(engine *, segment *, size_t n_segments, int32_t n_drafts, bool short_head,
                          gloam_error *);

#endif
