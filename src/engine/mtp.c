#include "engine/mtp.h"

#include "executor/passes.h"

static size_t stream_floats(const worker *self, int32_t n_rows) {
    return (size_t)n_rows * self->model->config.width;
}

static int32_t n_unsettled(const sequence *seq) {
    return seq->length - seq->settled_length;
}

/* Returns the hidden states that the slot keeps, from its first unsettled position on. */
static float *kept_stream(const worker *self, const sequence *seq) {
    return self->buffers.cache.stream + stream_floats(self, seq->slot * STREAM_ROWS);
}

/* Computes the runs' MTP cache rows from the hidden states in `stream`, or from the kept ones. */
static gloam_status settle_runs(worker *self, const mtp_run *runs, size_t n_runs,
                                const float *stream, gloam_error *error) {
    for (const mtp_run *run = runs; run < runs + n_runs; run++) {
        const int32_t first = run->sequence->settled_length;
        sequence_own_pages(run->sequence, first, first + run->n_rows);
    }
    TRY(pass_store_mtp_rows(self, runs, n_runs, stream, error));
    for (const mtp_run *run = runs; run < runs + n_runs; run++)
        run->sequence->settled_length += run->n_rows;
    return GLOAM_OK;
}

static gloam_status settle_rows(worker *self, sequence *seq, const float *stream, int32_t n_rows,
                                gloam_error *error) {
    return n_rows > 0 ? settle_runs(self, &(mtp_run){seq, n_rows}, 1, stream, error) : GLOAM_OK;
}

/* Copies the stream of the last n_rows positions to its place among the kept rows. */
static void keep_rows(const worker *self, const sequence *seq, const float *stream,
                      int32_t n_rows) {
    const int32_t n_before = n_unsettled(seq) - n_rows;
    self->backend->copy(self->backend, kept_stream(self, seq) + stream_floats(self, n_before),
                        stream, stream_floats(self, n_rows) * sizeof *stream);
}

gloam_status mtp_keep_stream(worker *self, sequence *seq, const float *stream, int32_t n_rows,
                             gloam_error *error) {
    if (n_unsettled(seq) > STREAM_ROWS)
        TRY(settle_rows(self, seq, NULL, n_unsettled(seq) - n_rows, error));
    if (n_rows > STREAM_ROWS) {
        TRY(settle_rows(self, seq, stream, n_rows - 1, error));
        stream += stream_floats(self, n_rows - 1);
        n_rows = 1;
    }
    keep_rows(self, seq, stream, n_rows);
    return GLOAM_OK;
}

/* Settles runs that leave each sequence one position, which moves to the start of its kept rows. */
static gloam_status settle_all_but_last(worker *self, const mtp_run *runs, size_t n_runs,
                                        gloam_error *error) {
    if (n_runs > 0)
        TRY(settle_runs(self, runs, n_runs, NULL, error));
    for (const mtp_run *run = runs; run < runs + n_runs; run++)
        keep_rows(self, run->sequence,
                  kept_stream(self, run->sequence) + stream_floats(self, run->n_rows), 1);
    return GLOAM_OK;
}

/* Once one sequence must settle, all of them do, since a few large programs take much less time
 * than one for each. */
gloam_status mtp_begin_batch(worker *self, const batch *current, gloam_error *error) {
    enum { MOST_RUNS = 64 };
    const segment *const end = current->segments + current->n_segments;
    bool is_due = current->n_drafts > 0;
    for (const segment *seg = current->segments; seg < end; seg++)
        is_due |=
            seg->pass == PASS_DECODE && n_unsettled(seg->sequence) + seg->n_rows > STREAM_ROWS;
    mtp_run runs[MOST_RUNS];
    int32_t n_runs = 0, n_rows = 0;
    for (const segment *seg = current->segments; is_due && seg < end; seg++) {
        const int32_t n_behind = n_unsettled(seg->sequence) - 1;
        if (seg->pass != PASS_DECODE || n_behind <= 0)
            continue;
        if (n_runs == MOST_RUNS || n_rows + n_behind > self->plan.decode_rows) {
            TRY(settle_all_but_last(self, runs, n_runs, error));
            n_runs = n_rows = 0;
        }
        runs[n_runs++] = (mtp_run){seg->sequence, n_behind};
        n_rows += n_behind;
    }
    return settle_all_but_last(self, runs, n_runs, error);
}

void mtp_end_round(worker *self, sequence *seq, const float *stream, int32_t n_accepted) {
    seq->settled_length = seq->length - 1;
    keep_rows(self, seq, stream + stream_floats(self, n_accepted), 1);
}

gloam_status mtp_settle(worker *self, sequence *seq, int32_t next, gloam_error *error) {
    if (!sequence_can_draft(seq))
        return GLOAM_OK;
    seq->tokens[seq->length] = next;
    return settle_rows(self, seq, NULL, n_unsettled(seq), error);
}
