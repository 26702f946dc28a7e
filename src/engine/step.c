/* A step: spans become decode passes and prefill chunks. */
#include <assert.h>
#include <string.h>

#include "base/sizes.h"
#include "engine/state.h"

/* The part of a span that one pass holds: n_rows of its tokens from `first`, at `row`. */
typedef struct {
    const span *span;
    int32_t first, n_rows, row;
} piece;

typedef struct {
    piece pieces[MAX_DECODE_ROWS];
    int32_t n_pieces, n_rows;
    bool only_begins;
} decode_batch;

void row_inputs_set(row_inputs *rows, int32_t row, const sequence *text, int32_t position,
                    int32_t ahead, const sampling *how) {
    rows->positions[row] = position;
    rows->tables[row] = text->table;
    rows->predicted[row] = position + ahead;
    rows->how[row] = *how;
}

static const int32_t *chunk_inputs_of(const sequence *text, int32_t first, int32_t n_rows,
                                      int32_t ahead) {
    const engine *self = text->engine;
    int32_t *tokens = self->staged_chunk, *positions = tokens + n_rows,
            *tables = positions + n_rows;
    for (int32_t r = 0; r < n_rows; r++) {
        tokens[r] = text->tokens[first + r + ahead];
        positions[r] = first + r;
        tables[r] = text->table;
    }
    return tokens;
}

void chunk_inputs_write(const sequence *text, int32_t first, int32_t n_rows, int32_t ahead) {
    const engine *self = text->engine;
    self->backend->write(self->backend, self->chunk_inputs,
                         chunk_inputs_of(text, first, n_rows, ahead), 3 * sizeof(int32_t) * n_rows);
}

void chosen_check(sequence *text, const int32_t *chosen, int32_t n_chosen) {
    for (int32_t i = 0; i < n_chosen; i++)
        text->met_nan |= chosen[i] == TOKEN_NOT_FINITE;
}

gloam_status sequence_status(const sequence *text, gloam_error *error) {
    if (!text->met_nan)
        return GLOAM_OK;
    return FAIL(error, GLOAM_ERROR_NUMERIC,
                "the model produced a NaN or an infinity; its file may be damaged");
}

/* The index of the span's first token whose output is wanted. */
static int32_t first_output(const span *part) {
    return part->outputs == OUTPUT_ALL ? 0 : part->n_tokens - (part->outputs == OUTPUT_LAST);
}

static const float *stream_at(const engine *self, int32_t row) {
    return self->network.buffers.x + (size_t)row * self->model->config.width;
}

static void write_trunk_inputs(engine *self, const step_io *io) {
    self->backend->write(self->backend, self->io, io, offsetof(step_io, drafts));
}

static gloam_status read_chosen(step_io *io, engine *self, int32_t n_rows, gloam_error *error) {
    return self->backend->read(self->backend, io->chosen, self->io->chosen,
                               n_rows * sizeof *io->chosen, error);
}

/* Hands the span what it wants of the head's results for this piece. */
static gloam_status deliver(engine *self, const piece *rows, const step_io *io,
                            gloam_error *error) {
    const span *part = rows->span;
    const int32_t n_skipped = MAX(first_output(part) - rows->first, 0);
    const int32_t n_wanted = rows->n_rows - n_skipped, row = rows->row + n_skipped;
    if (n_wanted <= 0)
        return GLOAM_OK;
    const size_t output = rows->first + n_skipped - first_output(part);
    const size_t n_logits = self->model->config.n_vocabulary;
    chosen_check(part->sequence, io->chosen + row, n_wanted);
    if (part->chosen)
        memcpy(part->chosen + output, io->chosen + row, n_wanted * sizeof *part->chosen);
    if (!part->logits)
        return GLOAM_OK;
    return self->backend->read(self->backend, part->logits + output * n_logits,
                               self->network.buffers.logits + row * n_logits,
                               n_wanted * n_logits * sizeof(float), error);
}

/* Puts the piece's tokens at a position past the end of its sequence, and gives them pages. */
static void stage(const piece *rows, int32_t position) {
    sequence *text = rows->span->sequence;
    text->n_drafted = 0;
    memmove(text->tokens + position, rows->span->tokens + rows->first,
            rows->n_rows * sizeof *text->tokens);
    sequence_own_pages(text, position, position + rows->n_rows);
}

static gloam_status commit(engine *self, const piece *rows, gloam_error *error) {
    sequence *text = rows->span->sequence;
    if (text->met_nan)
        return GLOAM_OK;
    text->length += rows->n_rows;
    if (!self->plan.mtp)
        return GLOAM_OK;
    const gloam_status status = draft_keep(text, stream_at(self, rows->row), rows->n_rows, error);
    if (status != GLOAM_OK)
        sequence_truncate(text, text->length - rows->n_rows);
    return status;
}

static gloam_status run_decode(engine *self, const decode_batch *batch, gloam_error *error) {
    step_io io = {0};
    job work = {.kind = JOB_DECODE, .n_rows = batch->n_rows};
    double total_length = 0;
    for (const piece *rows = batch->pieces; rows < batch->pieces + batch->n_pieces; rows++) {
        const sequence *text = rows->span->sequence;
        stage(rows, text->length);
        for (int32_t i = 0; i < rows->n_rows; i++) {
            io.tokens[rows->row + i] = text->tokens[text->length + i];
            row_inputs_set(&io.trunk, rows->row + i, text, text->length + i, 1, &rows->span->how);
        }
        total_length += text->length + rows->n_rows; /* a sequence's rows share what they read */
        work.length = MAX(work.length, text->length + rows->n_rows);
        work.with_head |= rows->first + rows->n_rows > first_output(rows->span);
    }
    if (batch->only_begins)
        return pipeline_begin(self, &work, trunk_inputs_of(&io), error);
    TRY(pipeline_finish(self, &work, trunk_inputs_of(&io), error));
    write_trunk_inputs(self, &io);
    TRY(passes_run(self, work, total_length / batch->n_rows, error));
    TRY(work.with_head ? read_chosen(&io, self, batch->n_rows, error)
                       : self->backend->finish(self->backend, error));
    for (int32_t i = 0; i < batch->n_pieces; i++) {
        TRY(deliver(self, &batch->pieces[i], &io, error));
        TRY(commit(self, &batch->pieces[i], error));
    }
    return GLOAM_OK;
}

static gloam_status decode(engine *self, const span *spans, size_t n_spans, bool only_begins,
                           gloam_error *error) {
    decode_batch batch = {.only_begins = only_begins};
    for (const span *part = spans; part < spans + n_spans; part++)
        for (int32_t first = 0;
             part->pass == PASS_DECODE && first < part->n_tokens && !part->sequence->met_nan;) {
            const int32_t n_rows = MIN(part->n_tokens - first, MAX_DECODE_ROWS - batch.n_rows);
            batch.pieces[batch.n_pieces++] = (piece){part, first, n_rows, batch.n_rows};
            batch.n_rows += n_rows;
            first += n_rows;
            if (batch.n_rows == MAX_DECODE_ROWS) {
                TRY(run_decode(self, &batch, error));
                if (only_begins) /* later rows may follow these */
                    return GLOAM_OK;
                batch.n_pieces = batch.n_rows = 0;
            }
        }
    return batch.n_rows ? run_decode(self, &batch, error) : GLOAM_OK;
}

/* The head over the rows of a chunk whose outputs are wanted, a decode pass at a time. */
static gloam_status run_heads(engine *self, const piece *chunk, gloam_error *error) {
    const span *part = chunk->span;
    const sequence *text = part->sequence;
    for (int32_t row = MAX(first_output(part) - chunk->first, 0); row < chunk->n_rows;
         row += MAX_DECODE_ROWS) {
        const piece rows = {part, chunk->first + row, MIN(chunk->n_rows - row, MAX_DECODE_ROWS), 0};
        const job head = {.kind = JOB_HEAD, .n_rows = rows.n_rows, .stream = stream_at(self, row)};
        step_io io = {0};
        for (int32_t i = 0; i < rows.n_rows; i++)
            row_inputs_set(&io.trunk, i, text, text->length + row + i, 1, &part->how);
        write_trunk_inputs(self, &io);
        TRY(passes_run(self, head, 0, error));
        TRY(read_chosen(&io, self, rows.n_rows, error));
        TRY(deliver(self, &rows, &io, error));
    }
    return GLOAM_OK;
}

/* Begins the span's chunks from its token `first`, one for each stage. */
static gloam_status begin_chunks(engine *self, const span *part, int32_t first,
                                 gloam_error *error) {
    const sequence *text = part->sequence;
    const int32_t n_known = part->n_tokens + part->n_following, start = text->length - first;
    for (int32_t i = 0; i < engine_n_stages(self) && first < n_known; i++) {
        const int32_t end = first < part->n_tokens ? part->n_tokens : n_known;
        const piece chunk = {part, first, MIN(end - first, self->plan.chunk_rows), 0};
        const job work = {JOB_CHUNK, chunk.n_rows, .length = start + first + chunk.n_rows};
        stage(&chunk, start + first);
        TRY(pipeline_begin(self, &work, chunk_inputs_of(text, start + first, chunk.n_rows, 0),
                           error));
        first += chunk.n_rows;
    }
    return GLOAM_OK;
}

static gloam_status prefill(engine *self, const span *part, gloam_error *error) {
    const sequence *text = part->sequence;
    for (int32_t first = 0; first < part->n_tokens && !text->met_nan;
         first += self->plan.chunk_rows) {
        const piece chunk = {part, first, MIN(part->n_tokens - first, self->plan.chunk_rows), 0};
        const job work = {
            .kind = JOB_CHUNK, .n_rows = chunk.n_rows, .length = text->length + chunk.n_rows};
        TRY(begin_chunks(self, part, first, error));
        TRY(pipeline_finish(self, &work, chunk_inputs_of(text, text->length, chunk.n_rows, 0),
                            error));
        chunk_inputs_write(text, text->length, chunk.n_rows, 0);
        TRY(passes_run(self, work, 0, error));
        if (part->outputs == OUTPUT_LAST && first + chunk.n_rows == part->n_tokens)
            TRY(passes_expect_decode(self, work.length + 1, error));
        TRY(run_heads(self, &chunk, error));
        TRY(commit(self, &chunk, error));
    }
    return self->backend->finish(self->backend, error);
}

static gloam_status check_spans(const engine *self, const span *spans, size_t n_spans,
                                gloam_error *error) {
    for (size_t i = 0; i < n_spans; i++) {
        const span *part = &spans[i];
        assert(part->sequence->engine == self);
        part->sequence->met_nan = false;
        for (size_t j = 0; j < i; j++)
            assert(spans[j].sequence != part->sequence);
        TRY(engine_check_tokens(self, part->sequence->length, part->tokens,
                                part->n_tokens + part->n_following, error));
    }
    return GLOAM_OK;
}

gloam_status engine_begin_step(engine *self, const span *spans, size_t n_spans,
                               gloam_error *error) {
    TRY(check_spans(self, spans, n_spans, error));
    return decode(self, spans, n_spans, true, error);
}

gloam_status engine_step(engine *self, const span *spans, size_t n_spans, gloam_error *error) {
    TRY(check_spans(self, spans, n_spans, error));
    TRY(model_check_files(self->model, error));
    TRY(decode(self, spans, n_spans, false, error));
    for (size_t i = 0; i < n_spans; i++)
        if (spans[i].pass == PASS_PREFILL)
            TRY(prefill(self, &spans[i], error));
    TRY(model_check_files(self->model, error));
    for (size_t i = 0; i < n_spans; i++)
        TRY(sequence_status(spans[i].sequence, error));
    return GLOAM_OK;
}
