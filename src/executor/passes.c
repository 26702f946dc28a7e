#include "executor/passes.h"

#include <string.h>

/* Runs the following statement for each of a batch's segments in one pass. */
#define FOR_SEGMENTS(seg, current, kind)                                                           \
    for (segment * (seg) = (current)->segments;                                                    \
         (seg) < (current)->segments + (current)->n_segments; (seg)++)                             \
        if ((seg)->pass == (kind))

/* ---- Inputs ---- */

/* A cancelled segment may have lost its pages, so its rows go to the null slot. Only a pipeline
 * starts a pass after such a cancellation. */
static int32_t slot_of(const worker *self, const segment *seg) {
    return seg->is_cancelled ? self->plan.n_sequences : seg->sequence->slot;
}

static int32_t token_of(const segment *seg, int32_t index) {
    if (seg->is_cancelled)
        return 0;
    return index < seg->n_tokens ? seg->sequence->tokens[seg->first + index]
                                 : seg->drafts[index - seg->n_tokens];
}

/* Describes a row at `position` that predicts the token `ahead` positions later. */
static void set_row(const row_inputs *rows, int32_t row, const worker *self, const segment *seg,
                    int32_t position, int32_t ahead) {
    rows->positions[row] = position;
    rows->tables[row] = slot_of(self, seg) * self->buffers.network.table_length;
    rows->predicted[row] = position + ahead;
    rows->how[row] = seg->how;
}

static pass_io list_trunk_rows(worker *self, const batch *current, pass_kind pass) {
    const pass_io io = pass_io_at(self->host_io, current->n_rows[pass]);
    FOR_SEGMENTS (seg, current, pass) {
        for (int32_t i = 0; i < seg->n_rows; i++) {
            io.tokens[seg->row + i] = token_of(seg, i);
            set_row(&io.trunk, seg->row + i, self, seg, seg->first + i, 1);
        }
    }
    return io;
}

/* Returns the index in a round's `tokens` of a segment's token (step 0) or of one of its drafts. */
static int32_t round_row(const batch *current, const segment *seg, int32_t step) {
    const int32_t n_steps = current->n_drafts + 1;
    return step * (current->n_rows[PASS_DECODE] / n_steps) + seg->row / n_steps;
}

static void add_round_rows(const pass_io *io, const worker *self, const batch *current,
                           const segment *seg) {
    const int32_t place = round_row(current, seg, 0);
    io->drafts.stream_sources[place] = slot_of(self, seg) * STREAM_ROWS;
    for (int32_t i = 0; i <= current->n_drafts; i++) {
        io->tokens[round_row(current, seg, i)] = token_of(seg, i);
        io->trunk.token_sources[seg->row + i] = round_row(current, seg, i);
    }
    for (int32_t i = 0; i < current->n_drafts; i++) {
        const int32_t draft = round_row(current, seg, i), checked = place * current->n_drafts + i;
        set_row(&io->drafts, draft, self, seg, seg->first - 1 + i, 2);
        set_row(&io->checked, checked, self, seg, seg->first + i, 2);
        io->checked.token_sources[checked] = draft;
        io->checked.stream_sources[checked] = seg->row + i;
    }
}

/* Writes the host's arrays from `tokens` up to `end` to the block of that pass. */
static void write_inputs(worker *self, pass_kind pass, const pass_io *io, const void *end) {
    const char *start = (const char *)io->tokens;
    self->backend->write(self->backend,
                         (char *)self->buffers.io[pass] + (start - (const char *)self->host_io),
                         start, (const char *)end - start);
}

const int32_t *pass_list_rows(worker *self, const batch *current, pass_kind pass) {
    return list_trunk_rows(self, current, pass).tokens;
}

/* A list of rows has three arrays of this length, laid out as in a pass_io. */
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

/* Finds the runs of consecutive positions that share a page table, and returns their number. */
static int32_t find_segments(prefill_segment *segments, const int32_t *rows, int32_t n_rows) {
    const int32_t *positions = rows + column_of(n_rows), *tables = positions + column_of(n_rows);
    int32_t n = 0;
    for (int32_t r = 0; r < n_rows; r++) {
        if (r == 0 || tables[r] != tables[r - 1] || positions[r] != positions[r - 1] + 1)
            segments[n++] = (prefill_segment){0};
        segments[n - 1].n_rows++;
        segments[n - 1].length = positions[r] + 1;
    }
    return n;
}

/* Puts each run of an image's rows in its place in the stream. */
static void write_image_rows(worker *self, const int32_t *tokens, int32_t n_rows,
                             const char *embeddings) {
    const size_t width = self->model->config.width;
    for (int32_t first = 0, end = 0; first < n_rows; first = ++end) {
        while (end < n_rows && is_image_token(tokens[end]))
            end++;
        const size_t bytes = (end - first) * width * sizeof(float);
        if (bytes == 0)
            continue;
        self->backend->write(self->backend, self->buffers.streams[PASS_PREFILL] + first * width,
                             embeddings, bytes);
        embeddings += bytes;
    }
}

/* Each of these writes a pass's inputs, and returns the shape of its program. */

static program_shape write_rows(worker *self, pass_kind pass, const int32_t *rows, int32_t n_rows,
                                const void *embeddings) {
    program_shape shape = {PROGRAM_DECODE, n_rows, .length = pass_length(rows, n_rows)};
    if (pass == PASS_PREFILL) {
        shape.kind = PROGRAM_PREFILL;
        shape.segments = self->segments;
        shape.n_segments = find_segments(self->segments, rows, n_rows);
        shape.tokens = rows;
        if (self->plan.layers.first == 0)
            write_image_rows(self, rows, n_rows, embeddings);
    }
    self->backend->write(self->backend, pass_io_at(self->buffers.io[pass], n_rows).tokens, rows,
                         pass_row_bytes(n_rows));
    return shape;
}

/* Returns the index of the segment's first row whose output is wanted. */
static int32_t first_output(const segment *seg) {
    if (seg->is_cancelled || seg->outputs == OUTPUT_NONE)
        return seg->n_rows;
    return seg->outputs == OUTPUT_ALL ? 0 : seg->n_rows - 1;
}

/* A GPU runs a few rows hardly faster than a chunk, unless the chunk needs experts from the host.
 * A row's bits must not depend on its chunk either. They do not with latent attention on a back
 * end that mixes passes. */
static bool skips_unread_rows(const worker *self) {
    return self->backend->host_memory ||
           (self->placement.split.layers && self->backend->mixes_passes &&
            self->placement.model->config.n_groups == 0);
}

/* The prefill rows before the first one whose result is read. The MTP block and observers of
 * operations read them all. */
static int32_t count_unread_rows(const worker *self, const batch *current) {
    const observer *watcher = &self->programs.observer;
    if (self->plan.mtp || watcher->before || watcher->after || !skips_unread_rows(self))
        return 0;
    int32_t n_unread = current->n_rows[PASS_PREFILL];
    FOR_SEGMENTS (seg, current, PASS_PREFILL) {
        if (first_output(seg) < seg->n_rows)
            n_unread = MIN(n_unread, seg->row + first_output(seg));
    }
    return n_unread;
}

/* Notes how many first positions each prompt has on the same pages as the one before it. */
static void find_shared_prefixes(const batch *current, prefill_segment *found) {
    const segment *before = NULL;
    int32_t row = 0;
    FOR_SEGMENTS (seg, current, PASS_PREFILL) {
        for (; row + found->n_rows <= seg->row; found++)
            row += found->n_rows;
        if (before && !before->is_cancelled && !seg->is_cancelled) {
            const int32_t n_pages = MIN(before->first, seg->first) / PAGE_ROWS;
            int32_t n = 0;
            while (n < n_pages && before->sequence->pages[n] == seg->sequence->pages[n])
                n++;
            found->n_shared = n * PAGE_ROWS;
        }
        before = seg;
    }
}

static program_shape write_prefill(worker *self, const batch *current) {
    program_shape shape =
        write_rows(self, PASS_PREFILL, pass_list_rows(self, current, PASS_PREFILL),
                   current->n_rows[PASS_PREFILL], current->embeddings.data);
    find_shared_prefixes(current, self->segments);
    shape.n_unread_rows = count_unread_rows(self, current);
    return shape;
}

static program_shape write_decode(worker *self, const batch *current) {
    const pass_io io = list_trunk_rows(self, current, PASS_DECODE);
    const bool is_round = current->n_drafts > 0;
    program_shape shape = {PROGRAM_DECODE, current->n_rows[PASS_DECODE],
                           .n_drafts = current->n_drafts,
                           .short_head = is_round && current->short_head};
    FOR_SEGMENTS (seg, current, PASS_DECODE) {
        const int32_t end = seg->first + seg->n_rows;
        if (is_round)
            add_round_rows(&io, self, current, seg);
        shape.length = MAX(shape.length, end);
        shape.with_head |= seg->outputs != OUTPUT_NONE;
        shape.drafts_given |= is_round && seg->forced_drafts;
        /* A sequence's rows share what they read, but the steps of a round do not. */
        shape.mean_length += (double)end * (current->n_drafts + 1) / shape.n_rows;
    }
    write_inputs(self, PASS_DECODE, &io, is_round ? io.ignored : io.drafts.positions);
    return shape;
}

static gloam_status run_decode(worker *self, batch *current, program_shape shape,
                               gloam_error *error) {
    const uint64_t n_prepared = self->programs.n_prepared;
    TRY(programs_run(&self->programs, shape, error));
    current->is_first_run |= self->programs.n_prepared != n_prepared;
    return GLOAM_OK;
}

static gloam_status run_prefill(worker *self, const batch *current, program_shape shape,
                                gloam_error *error) {
    TRY(programs_run(&self->programs, shape, error));
    FOR_SEGMENTS (seg, current, PASS_PREFILL) {
        if (seg->outputs == OUTPUT_LAST)
            TRY(programs_expect_decode(&self->programs, seg->first + seg->n_rows + 1, error));
    }
    return GLOAM_OK;
}

gloam_status pass_start(worker *self, batch *current, pass_kind pass, gloam_error *error) {
    return pass == PASS_DECODE ? run_decode(self, current, write_decode(self, current), error)
                               : run_prefill(self, current, write_prefill(self, current), error);
}

bool pass_is_mixed(const batch *current) {
    return current->plan->mixes_passes && current->n_rows[PASS_DECODE] > 0 &&
           current->n_rows[PASS_PREFILL] > 0;
}

gloam_status pass_start_mixed(worker *self, batch *current, gloam_error *error) {
    program_shape both = write_decode(self, current);
    const program_shape prefill = write_prefill(self, current); /* Its tokens stay in host_io. */
    both.prefill = &prefill;
    return run_prefill(self, current, both, error);
}

gloam_status pass_start_rows(worker *self, pass_kind pass, const int32_t *rows, int32_t n_rows,
                             const void *embeddings, gloam_error *error) {
    return programs_run(&self->programs, write_rows(self, pass, rows, n_rows, embeddings), error);
}

gloam_status pass_store_mtp_rows(worker *self, const mtp_run *runs, size_t n_runs,
                                 const float *stream, gloam_error *error) {
    program_shape shape = {PROGRAM_MTP_ROWS, .stream = stream};
    for (size_t i = 0; i < n_runs; i++)
        shape.n_rows += runs[i].n_rows;
    const pass_io io = pass_io_at(self->host_io, shape.n_rows);
    for (int32_t row = 0; n_runs-- > 0; runs++) {
        const sequence *seq = runs->sequence;
        for (int32_t r = 0; r < runs->n_rows; r++, row++) {
            const int32_t position = seq->settled_length + r, next = seq->tokens[position + 1];
            io.tokens[row] = is_image_token(next) ? self->model->config.vision.placeholder : next;
            io.trunk.positions[row] = position;
            io.trunk.tables[row] = seq->slot * self->buffers.network.table_length;
            io.trunk.stream_sources[row] = seq->slot * STREAM_ROWS + r;
            shape.length = MAX(shape.length, position + 1);
        }
    }
    write_inputs(self, PASS_PREFILL, &io, io.trunk.how);
    return programs_run(&self->programs, shape, error);
}

/* ---- Results ---- */

const float *pass_stream(const worker *self, const batch *current, const segment *seg) {
    const ptrdiff_t width = self->model->config.width;
    if (seg->pass == PASS_DECODE && pass_is_mixed(current))
        return self->buffers.streams[PASS_PREFILL] +
               (seg->row - current->n_rows[PASS_DECODE]) * width;
    return self->buffers.streams[seg->pass] + seg->row * width;
}

/* Waits, and reads the confidences, the choices and the tokens of a decode program or a head. */
static gloam_status read_results(pass_io *io, worker *self, int32_t n_rows, gloam_error *error) {
    *io = pass_io_at(self->host_io, n_rows);
    return self->backend->read(self->backend, self->host_io, self->buffers.io[PASS_DECODE],
                               (char *)io->trunk.positions - (char *)self->host_io, error);
}

static void take_drafts(batch *current, const pass_io *io) {
    FOR_SEGMENTS (seg, current, PASS_DECODE) {
        for (int32_t i = 0; i < current->n_drafts; i++) {
            seg->drafts[i] = io->tokens[round_row(current, seg, i + 1)];
            seg->confidences[i] = io->confidences[round_row(current, seg, i)];
        }
    }
}

gloam_status pass_draft(worker *self, batch *current, gloam_error *error) {
    pass_io io;
    program_shape shape = write_decode(self, current);
    shape.kind = PROGRAM_DRAFTS;
    TRY(run_decode(self, current, shape, error));
    TRY(read_results(&io, self, current->n_rows[PASS_DECODE], error));
    take_drafts(current, &io);
    return GLOAM_OK;
}

/* Copies n_outputs results, from row `row` of the head, to the segment's outputs from `output`
 * on. */
static gloam_status deliver(worker *self, segment *seg, size_t output, int32_t n_outputs,
                            const pass_io *io, size_t row, gloam_error *error) {
    const size_t n_logits = self->model->config.n_vocabulary;
    for (int32_t i = 0; i < n_outputs; i++)
        seg->met_nan |= io->chosen[row + i] == TOKEN_NOT_FINITE;
    if (seg->chosen)
        memcpy(seg->chosen + output, io->chosen + row, n_outputs * sizeof *seg->chosen);
    if (!seg->logits)
        return GLOAM_OK;
    return self->backend->read(self->backend, seg->logits + output * n_logits,
                               self->buffers.activations.logits + row * n_logits,
                               n_outputs * n_logits * sizeof(float), error);
}

static gloam_status deliver_to_reader(worker *self, segment *seg, int32_t output, int32_t n_outputs,
                                      const pass_io *io, size_t row, gloam_error *error) {
    const int32_t position = seg->first + first_output(seg) + output;
    for (int32_t i = 0; i < n_outputs && !seg->met_nan; i++) {
        TRY(deliver(self, seg, 0, 1, io, row + i, error));
        if (!seg->met_nan)
            seg->reader.read(seg->reader.user, position + i, seg->logits);
    }
    return GLOAM_OK;
}

static gloam_status finish_decode(worker *self, batch *current, gloam_error *error) {
    pass_io io;
    TRY(read_results(&io, self, current->n_rows[PASS_DECODE], error));
    if (self->plan.n_stages == 1)
        take_drafts(current, &io);
    FOR_SEGMENTS (seg, current, PASS_DECODE) {
        while (seg->has_drafts && seg->n_accepted + 1 < seg->n_rows &&
               io.chosen[seg->row + seg->n_accepted] == token_of(seg, seg->n_accepted + 1))
            seg->n_accepted++;
        const int32_t first = first_output(seg), end = segment_n_kept(seg);
        if (first < end)
            TRY(deliver(self, seg, 0, end - first, &io, (size_t)seg->row + first, error));
    }
    return GLOAM_OK;
}

/* A batch's prefill outputs are numbered across its segments, and the head runs over a range of
 * them at a time. This is the part of such a range that belongs to one segment. */
typedef struct {
    int32_t output, n_outputs; /* Counted within the segment. */
    int32_t head_row;
} head_share;

static head_share share_of(const segment *seg, int32_t *before, int32_t first, int32_t end) {
    const int32_t own_first = *before, start = MAX(own_first, first);
    *before += seg->n_rows - first_output(seg);
    return (head_share){start - own_first, MIN(*before, end) - start, start - first};
}

/* Runs the head over the outputs from `first` to `end` - 1, which must fit a decode pass. */
static gloam_status run_head(worker *self, batch *current, int32_t first, int32_t end,
                             gloam_error *error) {
    const worker_buffers *buffers = &self->buffers;
    const size_t width = self->model->config.width;
    pass_io io = pass_io_at(self->host_io, end - first);
    int32_t before = 0;
    FOR_SEGMENTS (seg, current, PASS_PREFILL) {
        const head_share share = share_of(seg, &before, first, end);
        const int32_t index = first_output(seg) + share.output;
        for (int32_t i = 0; i < share.n_outputs; i++)
            set_row(&io.trunk, share.head_row + i, self, seg, seg->first + index + i, 1);
        if (share.n_outputs > 0)
            self->backend->copy(self->backend, buffers->head_rows + share.head_row * width,
                                pass_stream(self, current, seg) + index * width,
                                share.n_outputs * width * sizeof(float));
    }
    write_inputs(self, PASS_DECODE, &io, io.drafts.positions);
    TRY(programs_run(&self->programs, (program_shape){PROGRAM_HEAD, .n_rows = end - first}, error));
    TRY(read_results(&io, self, end - first, error));
    before = 0;
    FOR_SEGMENTS (seg, current, PASS_PREFILL) {
        const head_share share = share_of(seg, &before, first, end);
        if (seg->reader.read)
            TRY(deliver_to_reader(self, seg, share.output, share.n_outputs, &io, share.head_row,
                                  error));
        else if (share.n_outputs > 0)
            TRY(deliver(self, seg, share.output, share.n_outputs, &io, share.head_row, error));
    }
    return GLOAM_OK;
}

gloam_status pass_finish(worker *self, batch *current, gloam_error *error) {
    const gloam_status reported = self->failure;
    self->failure = GLOAM_OK;
    if (reported != GLOAM_OK)
        return FAIL(error, reported, "%s", self->failure_error.message);
    const int32_t n_at_once = self->plan.decode_rows;
    int32_t n_outputs = 0;
    FOR_SEGMENTS (seg, current, PASS_PREFILL) {
        n_outputs += seg->n_rows - first_output(seg);
    }
    if (current->n_rows[PASS_DECODE] > 0)
        TRY(finish_decode(self, current, error));
    else if (n_outputs == 0)
        TRY(self->backend->finish(self->backend, error));
    for (int32_t first = 0; first < n_outputs; first += n_at_once)
        TRY(run_head(self, current, first, MIN(first + n_at_once, n_outputs), error));
    return GLOAM_OK;
}
