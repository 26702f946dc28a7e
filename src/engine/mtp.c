#include "engine/mtp.h"

#include "executor/passes.h"

static size_t stream_floats(const worker *owner, int32_t n_rows) {
    return (size_t)n_rows * owner->model->config.width;
}

/* The stream that is kept for the first unsettled position, and those after it. */
static float *kept_stream(const worker *owner, const sequence *text) {
    return owner->buffers.cache.stream + stream_floats(owner, text->slot * STREAM_ROWS);
}

/* Settles the next n_rows positions from the rows of `stream`. */
static gloam_status settle_rows(worker *owner, sequence *text, const float *stream, int32_t n_rows,
                                gloam_error *error) {
    if (n_rows == 0)
        return GLOAM_OK;
    sequence_own_pages(text, text->settled_length, text->settled_length + n_rows);
    TRY(pass_store_mtp_rows(owner, text, stream, n_rows, error));
    text->settled_length += n_rows;
    return GLOAM_OK;
}

/* Copies the stream of the last n_rows positions to its place among the kept rows. */
static void keep_rows(const worker *owner, const sequence *text, const float *stream,
                      int32_t n_rows) {
    const int32_t n_before = text->length - n_rows - text->settled_length;
    owner->backend->copy(owner->backend, kept_stream(owner, text) + stream_floats(owner, n_before),
                         stream, stream_floats(owner, n_rows) * sizeof *stream);
}

gloam_status mtp_keep_stream(worker *owner, sequence *text, const float *stream, int32_t n_rows,
                             gloam_error *error) {
    const int32_t n_unsettled = text->length - text->settled_length;
    if (n_unsettled > STREAM_ROWS)
        TRY(settle_rows(owner, text, kept_stream(owner, text), n_unsettled - n_rows, error));
    if (n_rows > STREAM_ROWS) {
        TRY(settle_rows(owner, text, stream, n_rows - 1, error));
        stream += stream_floats(owner, n_rows - 1);
        n_rows = 1;
    }
    keep_rows(owner, text, stream, n_rows);
    return GLOAM_OK;
}

gloam_status mtp_begin_round(worker *owner, sequence *text, gloam_error *error) {
    const int32_t n_behind = text->length - 1 - text->settled_length;
    const float *kept = kept_stream(owner, text);
    TRY(settle_rows(owner, text, kept, n_behind, error));
    if (n_behind > 0)
        keep_rows(owner, text, kept + stream_floats(owner, n_behind), 1);
    sequence_own_pages(text, text->length - 1, text->length);
    return GLOAM_OK;
}

void mtp_end_round(worker *owner, sequence *text, const float *stream, int32_t n_accepted) {
    text->settled_length = text->length - 1;
    keep_rows(owner, text, stream + stream_floats(owner, n_accepted), 1);
}

gloam_status mtp_settle(worker *owner, sequence *text, int32_t next, gloam_error *error) {
    if (!sequence_can_draft(text))
        return GLOAM_OK;
    text->tokens[text->length] = next;
    return settle_rows(owner, text, kept_stream(owner, text), text->length - text->settled_length,
                       error);
}
