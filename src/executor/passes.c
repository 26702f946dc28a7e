#include "executor/passes.h"

#include <string.h>

/* Runs the following statement for each of a batch's segments in one pass. */
#define FOR_SEGMENTS(part, work, kind)                                                             \
    for (segment * (part) = (work)->segments; (part) < (work)->segments + (work)->n_segments;      \
         (part)++)                                                                                 \
        if ((part)->pass == (kind))

/* ---- Inputs ---- */

/* A cancelled segment may have lost its pages, so its rows go to the null slot. Only a pipeline
 * starts a pass after such a cancellation. */
static int32_t slot_of(const worker *self, const segment *part) {
    return part->is_cancelled ? self->plan.n_sequences : part->sequence->slot;
}

static int32_t token_of(const segment *part, int32_t index) {
    if (part->is_cancelled)
        return 0;
    return index < part->n_tokens ? part->sequence->tokens[part->first + index]
                                  : part->drafts[index - part->n_tokens];
}

/* Describes a row that stands at `position` and predicts the token `ahead` of it. */
static void set_row(const row_inputs *rows, int32_t row, const worker *self, const segment *part,
                    int32_t position, int32_t ahead) {
    rows->positions[row] = position;
    rows->tables[row] = slot_of(self, part) * self->buffers.network.table_length;
    rows->predicted[row] = position + ahead;
    rows->how[row] = part->how;
}

static pass_io list_trunk_rows(worker *self, const batch *work, pass_kind pass) {
    const pass_io io = pass_io_at(self->host_io, work->n_rows[pass]);
    FOR_SEGMENTS (part, work, pass) {
        for (int32_t i = 0; i < part->n_rows; i++) {
            io.tokens[part->row + i] = token_of(part, i);
            set_row(&io.trunk, part->row + i, self, part, part->first + i, 1);
        }
    }
    return io;
}

/* Where a round's `tokens` has a segment's token (step 0) and its drafts (the steps after it). */
static int32_t round_row(const batch *work, const segment *part, int32_t step) {
    const int32_t n_steps = work->n_drafts + 1;
    return step * (work->n_rows[PASS_DECODE] / n_steps) + part->row / n_steps;
}

static void add_round_rows(const pass_io *io, const worker *self, const batch *work,
                           const segment *part) {
    const int32_t place = round_row(work, part, 0);
    io->drafts.stream_sources[place] = slot_of(self, part) * STREAM_ROWS;
    for (int32_t i = 0; i <= work->n_drafts; i++) {
        io->tokens[round_row(work, part, i)] = token_of(part, i);
        io->trunk.token_sources[part->row + i] = round_row(work, part, i);
    }
    for (int32_t i = 0; i < work->n_drafts; i++) {
        const int32_t draft = round_row(work, part, i), checked = place * work->n_drafts + i;
        set_row(&io->drafts, draft, self, part, part->first - 1 + i, 2);
        set_row(&io->checked, checked, self, part, part->first + i, 2);
        io->checked.token_sources[checked] = draft;
        io->checked.stream_sources[checked] = part->row + i;
    }
}

/* Writes the host's arrays from `tokens` up to `end` to the block of that pass. */
static void write_inputs(worker *self, pass_kind pass, const pass_io *io, const void *end) {
    const char *start = (const char *)io->tokens;
    self->backend->write(self->backend,
                         (char *)self->buffers.io[pass] + (start - (const char *)self->host_io),
                         start, (const char *)end - start);
}

const int32_t *pass_list_rows(worker *self, const batch *work, pass_kind pass) {
    return list_trunk_rows(self, work, pass).tokens;
}

/* The three arrays of a list of rows are those of a pass_io. */
static int32_t column_of(int32_t n_rows) {
    return ROUND_UP(n_rows, 4);
}

size_t pass_row_bytes(int32_t n_rows) {
    return sizeof(int32_t) * 3 * column_of(n_rows);
}

int32_t pass_length(const int32_t *rows, int32_t n_rows) {
    const int32_t *positions = rows + column_of(n_rows);
    int32_t length = 0;
    for (int32_t r = 0; r < n_rows; r++)
        length = MAX(length, positions[r] + 1);
    return length;
}

/* ---- Starting ---- */

/* A segment is a run of consecutive positions in one page table. Returns their number. */
static int32_t find_segments(prefill_segment *segments, const int32_t *rows, int32_t n_rows) {
    const int32_t *positions = rows + column_of(n_rows), *tables = positions + column_of(n_rows);
    int32_t n = 0;
    for (int32_t r = 0; r < n_rows; r++) {
        if (r == 0 || tables[r] != tables[r - 1] || positions[r] != positions[r - 1] + 1)
            segments[n++].n_rows = 0;
        segments[n - 1].n_rows++;
        segments[n - 1].length = positions[r] + 1;
    }
    return n;
}

/* Each of these writes a pass's inputs, and returns the shape of its program. */

static program_shape write_rows(worker *self, pass_kind pass, const int32_t *rows, int32_t n_rows) {
    program_shape shape = {PROGRAM_DECODE, n_rows, .length = pass_length(rows, n_rows)};
    if (pass == PASS_PREFILL) {
        shape.kind = PROGRAM_PREFILL;
        shape.segments = self->segments;
        shape.n_segments = find_segments(self->segments, rows, n_rows);
    }
    self->backend->write(self->backend, pass_io_at(self->buffers.io[pass], n_rows).tokens, rows,
                         pass_row_bytes(n_rows));
    return shape;
}

static program_shape write_prefill(worker *self, const batch *work) {
    return write_rows(self, PASS_PREFILL, pass_list_rows(self, work, PASS_PREFILL),
                      work->n_rows[PASS_PREFILL]);
}

static program_shape write_decode(worker *self, const batch *work) {
    const pass_io io = list_trunk_rows(self, work, PASS_DECODE);
    const bool is_round = work->n_drafts > 0;
    program_shape shape = {PROGRAM_DECODE, work->n_rows[PASS_DECODE], .n_drafts = work->n_drafts,
                           .short_head = is_round && work->short_head};
    FOR_SEGMENTS (part, work, PASS_DECODE) {
        const int32_t end = part->first + part->n_rows;
        if (is_round)
            add_round_rows(&io, self, work, part);
        shape.length = MAX(shape.length, end);
        shape.with_head |= part->outputs != OUTPUT_NONE;
        shape.drafts_given |= is_round && part->given;
        /* A sequence's rows share what they read, but the steps of a round do not. */
        shape.mean_length += (double)end * (work->n_drafts + 1) / shape.n_rows;
    }
    write_inputs(self, PASS_DECODE, &io, is_round ? io.ignored : io.drafts.positions);
    return shape;
}

static gloam_status run_decode(worker *self, batch *work, program_shape shape, gloam_error *error) {
    const uint64_t n_prepared = self->programs.n_prepared;
    TRY(programs_run(&self->programs, shape, error));
    work->is_first_run |= self->programs.n_prepared != n_prepared;
    return GLOAM_OK;
}

static gloam_status run_prefill(worker *self, const batch *work, program_shape shape,
                                gloam_error *error) {
    TRY(programs_run(&self->programs, shape, error));
    FOR_SEGMENTS (part, work, PASS_PREFILL) {
        if (part->outputs == OUTPUT_LAST)
            TRY(programs_expect_decode(&self->programs, part->first + part->n_rows + 1, error));
    }
    return GLOAM_OK;
}

gloam_status pass_start(worker *self, batch *work, pass_kind pass, gloam_error *error) {
    return pass == PASS_DECODE ? run_decode(self, work, write_decode(self, work), error)
                               : run_prefill(self, work, write_prefill(self, work), error);
}

bool pass_is_mixed(const batch *work) {
    return work->plan->mixes_passes && work->n_rows[PASS_DECODE] > 0 &&
           work->n_rows[PASS_PREFILL] > 0;
}

gloam_status pass_start_mixed(worker *self, batch *work, gloam_error *error) {
    const program_shape prefill = write_prefill(self, work);
    program_shape both = write_decode(self, work);
    both.prefill = &prefill;
    return run_prefill(self, work, both, error);
}

gloam_status pass_start_rows(worker *self, pass_kind pass, const int32_t *rows, int32_t n_rows,
                             gloam_error *error) {
    return programs_run(&self->programs, write_rows(self, pass, rows, n_rows), error);
}

gloam_status pass_store_mtp_rows(worker *self, const sequence *text, const float *stream,
                                 int32_t n_rows, gloam_error *error) {
    const pass_io io = pass_io_at(self->host_io, n_rows);
    const int32_t first = text->settled_length;
    for (int32_t r = 0; r < n_rows; r++) {
        io.tokens[r] = text->tokens[first + r + 1];
        io.trunk.positions[r] = first + r;
        io.trunk.tables[r] = text->slot * self->buffers.network.table_length;
    }
    write_inputs(self, PASS_PREFILL, &io, io.trunk.predicted);
    const program_shape shape = {PROGRAM_MTP_ROWS, n_rows, first + n_rows, .stream = stream};
    return programs_run(&self->programs, shape, error);
}

/* ---- Results ---- */

const float *pass_stream(const worker *self, const batch *work, const segment *part) {
    const ptrdiff_t width = self->model->config.width;
    if (part->pass == PASS_DECODE && pass_is_mixed(work))
        return self->buffers.streams[PASS_PREFILL] +
               (part->row - work->n_rows[PASS_DECODE]) * width;
    return self->buffers.streams[part->pass] + part->row * width;
}

/* Waits, and reads the confidences, the choices and the tokens of a decode program or a head. */
static gloam_status read_results(pass_io *io, worker *self, int32_t n_rows, gloam_error *error) {
    *io = pass_io_at(self->host_io, n_rows);
    return self->backend->read(self->backend, self->host_io, self->buffers.io[PASS_DECODE],
                               (char *)io->trunk.positions - (char *)self->host_io, error);
}

static void take_drafts(batch *work, const pass_io *io) {
    FOR_SEGMENTS (part, work, PASS_DECODE) {
        for (int32_t i = 0; i < work->n_drafts; i++) {
            part->drafts[i] = io->tokens[round_row(work, part, i + 1)];
            part->confidences[i] = io->confidences[round_row(work, part, i)];
        }
    }
}

gloam_status pass_draft(worker *self, batch *work, gloam_error *error) {
    pass_io io;
    program_shape shape = write_decode(self, work);
    shape.kind = PROGRAM_DRAFTS;
    TRY(run_decode(self, work, shape, error));
    TRY(read_results(&io, self, work->n_rows[PASS_DECODE], error));
    take_drafts(work, &io);
    return GLOAM_OK;
}

/* The index of the segment's first row whose output is wanted. */
static int32_t first_output(const segment *part) {
    if (part->is_cancelled || part->outputs == OUTPUT_NONE)
        return part->n_rows;
    return part->outputs == OUTPUT_ALL ? 0 : part->n_rows - 1;
}

/* Hands the segment n_outputs of its outputs, from the index `output`. The head has left them in
 * its rows from `row`. */
static gloam_status deliver(worker *self, segment *part, size_t output, int32_t n_outputs,
                            const pass_io *io, size_t row, gloam_error *error) {
    const size_t n_logits = self->model->config.n_vocabulary;
    for (int32_t i = 0; i < n_outputs; i++)
        part->met_nan |= io->chosen[row + i] == TOKEN_NOT_FINITE;
    if (part->chosen)
        memcpy(part->chosen + output, io->chosen + row, n_outputs * sizeof *part->chosen);
    if (!part->logits)
        return GLOAM_OK;
    return self->backend->read(self->backend, part->logits + output * n_logits,
                               self->buffers.activations.logits + row * n_logits,
                               n_outputs * n_logits * sizeof(float), error);
}

static gloam_status deliver_to_reader(worker *self, segment *part, int32_t output,
                                      int32_t n_outputs, const pass_io *io, size_t row,
                                      gloam_error *error) {
    const int32_t position = part->first + first_output(part) + output;
    for (int32_t i = 0; i < n_outputs && !part->met_nan; i++) {
        TRY(deliver(self, part, 0, 1, io, row + i, error));
        if (!part->met_nan)
            part->reader.read(part->reader.user, position + i, part->logits);
    }
    return GLOAM_OK;
}

static gloam_status finish_decode(worker *self, batch *work, gloam_error *error) {
    pass_io io;
    TRY(read_results(&io, self, work->n_rows[PASS_DECODE], error));
    if (self->plan.n_stages == 1)
        take_drafts(work, &io);
    FOR_SEGMENTS (part, work, PASS_DECODE) {
        while (part->has_drafts && part->n_accepted + 1 < part->n_rows &&
               io.chosen[part->row + part->n_accepted] == token_of(part, part->n_accepted + 1))
            part->n_accepted++;
        const int32_t first = first_output(part), end = segment_n_kept(part);
        if (first < end)
            TRY(deliver(self, part, 0, end - first, &io, (size_t)part->row + first, error));
    }
    return GLOAM_OK;
}

/* The prefill outputs of a batch are numbered through its segments. This is a segment's share of
 * those from `first` to `end` - 1, where `before` have gone before its own. */
typedef struct {
    int32_t output, n_outputs; /* of the segment */
    int32_t head_row;
} head_share;

static head_share share_of(const segment *part, int32_t *before, int32_t first, int32_t end) {
    const int32_t own_first = *before, start = MAX(own_first, first);
    *before += part->n_rows - first_output(part);
    return (head_share){start - own_first, MIN(*before, end) - start, start - first};
}

/* Runs the head over those outputs, which fit a decode pass. */
static gloam_status run_head(worker *self, batch *work, int32_t first, int32_t end,
                             gloam_error *error) {
    const worker_buffers *buffers = &self->buffers;
    const size_t width = self->model->config.width;
    pass_io io = pass_io_at(self->host_io, end - first);
    int32_t before = 0;
    FOR_SEGMENTS (part, work, PASS_PREFILL) {
        const head_share share = share_of(part, &before, first, end);
        const int32_t index = first_output(part) + share.output;
        for (int32_t i = 0; i < share.n_outputs; i++)
            set_row(&io.trunk, share.head_row + i, self, part, part->first + index + i, 1);
        if (share.n_outputs > 0)
            self->backend->copy(self->backend, buffers->head_rows + share.head_row * width,
                                pass_stream(self, work, part) + index * width,
                                share.n_outputs * width * sizeof(float));
    }
    write_inputs(self, PASS_DECODE, &io, io.drafts.positions);
    TRY(programs_run(&self->programs, (program_shape){PROGRAM_HEAD, .n_rows = end - first}, error));
    TRY(read_results(&io, self, end - first, error));
    before = 0;
    FOR_SEGMENTS (part, work, PASS_PREFILL) {
        const head_share share = share_of(part, &before, first, end);
        if (part->reader.read)
            TRY(deliver_to_reader(self, part, share.output, share.n_outputs, &io, share.head_row,
                                  error));
        else if (share.n_outputs > 0)
            TRY(deliver(self, part, share.output, share.n_outputs, &io, share.head_row, error));
    }
    return GLOAM_OK;
}

gloam_status pass_finish(worker *self, batch *work, gloam_error *error) {
    const gloam_status reported = self->failure;
    self->failure = GLOAM_OK;
    if (reported != GLOAM_OK)
        return FAIL(error, reported, "%s", self->failure_error.message);
    const int32_t n_at_once = self->plan.decode_rows;
    int32_t n_outputs = 0;
    FOR_SEGMENTS (part, work, PASS_PREFILL) {
        n_outputs += part->n_rows - first_output(part);
    }
    if (work->n_rows[PASS_DECODE] > 0)
        TRY(finish_decode(self, work, error));
    else if (n_outputs == 0)
        TRY(self->backend->finish(self->backend, error));
    for (int32_t first = 0; first < n_outputs; first += n_at_once)
        TRY(run_head(self, work, first, MIN(first + n_at_once, n_outputs), error));
    return GLOAM_OK;
}
