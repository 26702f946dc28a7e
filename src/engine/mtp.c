#include "engine/mtp.h"

#include "executor/passes.h"

static size_t stream_floats(const worker *self, int32_t n_rows) {
    return (size_t)n_rows * self->model->config.width;
}

/* Returns the hidden states that the slot keeps, from its first unsettled position on. */
static float *kept_stream(const worker *self, const sequence *seq) {
    return self->buffers.cache.stream + stream_floats(self, seq->slot * STREAM_ROWS);
}

/* Computes the MTP cache rows of the next n_rows positions from their hidden states. */
static gloam_status settle_rows(worker *self, sequence *seq, const float *stream, int32_t n_rows,
                                gloam_error *error) {
    if (n_rows == 0)
        return GLOAM_OK;
    sequence_own_pages(seq, seq->settled_length, seq->settled_length + n_rows);
    TRY(pass_store_mtp_rows(self, seq, stream, n_rows, error));
    seq->settled_length += n_rows;
    return GLOAM_OK;
}

/* Copies the stream of the last n_rows positions to its place among the kept rows. */
static void keep_rows(const worker *self, const sequence *seq, const float *stream,
                      int32_t n_rows) {
    const int32_t n_before = seq->length - n_rows - seq->settled_length;
    self->backend->copy(self->backend, kept_stream(self, seq) + stream_floats(self, n_before),
                        stream, stream_floats(self, n_rows) * sizeof *stream);
}

gloam_status mtp_keep_stream(worker *self, sequence *seq, const float *stream, int32_t n_rows,
                             gloam_error *error) {
    const int32_t n_unsettled = seq->length - seq->settled_length;
    if (n_unsettled > STREAM_ROWS)
        TRY(settle_rows(self, seq, kept_stream(self, seq), n_unsettled - n_rows, error));
    if (n_rows > STREAM_ROWS) {
        TRY(settle_rows(self, seq, stream, n_rows - 1, error));
        stream += stream_floats(self, n_rows - 1);
        n_rows = 1;
    }
    keep_rows(self, seq, stream, n_rows);
    return GLOAM_OK;
}

gloam_status mtp_begin_round(worker *self, sequence *seq, gloam_error *error) {
    const int32_t n_behind = seq->length - 1 - seq->settled_length;
    const float *kept = kept_stream(self, seq);
    TRY(settle_rows(self, seq, kept, n_behind, error));
    if (n_behind > 0)
        keep_rows(self, seq, kept + stream_floats(self, n_behind), 1);
    sequence_own_pages(seq, seq->length - 1, seq->length);
    return GLOAM_OK;
}

void mtp_end_round(worker *self, sequence *seq, const float *stream, int32_t n_accepted) {
    seq->settled_length = seq->length - 1;
    keep_rows(self, seq, stream + stream_floats(self, n_accepted), 1);
}

gloam_status mtp_settle(worker *self, sequence *seq, int32_t next, gloam_error *error) {
    if (!sequence_can_draft(seq))
        return GLOAM_OK;
    seq->tokens[seq->length] = next;
    return settle_rows(self, seq, kept_stream(self, seq), seq->length - seq->settled_length, error);
}
