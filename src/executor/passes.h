/* Runs the passes of a batch on one worker. Nothing here waits for the back end unless it says
 * so. */
#ifndef GLOAM_EXECUTOR_PASSES_H
#define GLOAM_EXECUTOR_PASSES_H

#include "executor/batch.h"
#include "executor/worker.h"

/* Starts the batch's decode or prefill pass, which must have rows. */
gloam_status pass_start(worker *, batch *, pass_kind, gloam_error *);

/* Returns whether the batch's two passes should be started together, as one program. */
bool pass_is_mixed(const batch *);
gloam_status pass_start_mixed(worker *, batch *, gloam_error *);

/* Waits for the batch's passes, and gives its segments their outputs. */
gloam_status pass_finish(worker *, batch *, gloam_error *);

/* Returns the trunk's hidden states for a segment's rows. They are valid until the next batch
 * starts. */
const float *pass_stream(const worker *, const batch *, const segment *);

/* The next n_rows unsettled positions of a sequence. */
typedef struct {
    sequence *sequence;
    int32_t n_rows;
} mtp_run;

/* Starts to compute the MTP block's cache rows for those positions, from the tokens after them and
 * the trunk's hidden states. These are either `stream`, for one run, or else those that the slots
 * keep, for up to a decode pass's rows. */
gloam_status pass_store_mtp_rows(worker *, const mtp_run *, size_t n_runs, const float *stream,
                                 gloam_error *);

/* ---- For the stages of a pipeline ---- */

/* Makes a round's drafts, and waits for them, since the earlier stages need them for the check. */
gloam_status pass_draft(worker *, batch *, gloam_error *);

/* Returns the tokens, positions and page tables of a pass's rows, as one array of pass_row_bytes.
 * It is valid until the worker's next call. */
const int32_t *pass_list_rows(worker *, const batch *, pass_kind);
size_t pass_row_bytes(int32_t n_rows);

/* Returns the highest position in such a list, plus one. */
int32_t pass_length(const int32_t *rows, int32_t n_rows);

/* Starts the worker's layers of the trunk over such rows. The first stage needs the `embeddings` of
 * those that are an image's. */
gloam_status pass_start_rows(worker *, pass_kind, const int32_t *rows, int32_t n_rows,
                             const void *embeddings, gloam_error *);

#endif
