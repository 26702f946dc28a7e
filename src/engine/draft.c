/* The MTP block's slots, and rounds of drafts.
 *
 * Slot t needs the trunk's stream at t and the token at t + 1. A sequence keeps the stream of its
 * last positions, and their slots are filled together when a round needs them or the room runs out,
 * so a step without drafts pays for little more than a copy. */
#include <assert.h>
#include <string.h>

#include "base/sizes.h"
#include "engine/state.h"

bool sequence_can_draft(const sequence *text) {
    return text->engine->plan.mtp && text->n_slots < text->length;
}

/* Fills the next n_slots slots from the rows of `x`. */
static gloam_status fill_slots(sequence *text, const float *x, int32_t n_slots,
                               gloam_error *error) {
    if (n_slots == 0)
        return GLOAM_OK;
    const int32_t end = text->n_slots + n_slots;
    sequence_own_pages(text, text->n_slots, end);
    chunk_inputs_write(text, text->n_slots, n_slots, 1);
    const job work = {.kind = JOB_SLOTS, .n_rows = n_slots, .length = end, .stream = x};
    TRY(passes_run(text->engine, work, 0, error));
    text->n_slots = end;
    return GLOAM_OK;
}

gloam_status sequence_settle(sequence *text, int32_t next, gloam_error *error) {
    text->tokens[text->length] = next;
    return fill_slots(text, sequence_kept(text), text->length - sequence_settled_length(text),
                      error);
}

/* Copies the stream of the last n_rows positions to its place among the kept rows. */
static void keep_rows(const sequence *text, const float *x, int32_t n_rows) {
    backend *device = text->engine->backend;
    const size_t width = text->engine->model->config.width;
    device->copy(device, sequence_kept(text) + (text->length - n_rows - text->n_slots) * width, x,
                 n_rows * width * sizeof *x);
}

gloam_status draft_keep(sequence *text, const float *x, int32_t n_rows, gloam_error *error) {
    if (text->length - text->n_slots > KEPT_ROWS)
        TRY(fill_slots(text, sequence_kept(text), text->length - n_rows - text->n_slots, error));
    if (n_rows > KEPT_ROWS) {
        TRY(fill_slots(text, x, n_rows - 1, error));
        x += (size_t)(n_rows - 1) * text->engine->model->config.width;
        n_rows = 1;
    }
    keep_rows(text, x, n_rows);
    return GLOAM_OK;
}

/* Leaves only the last position's slot unfilled, since a round starts with that one. */
static gloam_status catch_up(sequence *text, gloam_error *error) {
    const int32_t n_behind = text->length - 1 - text->n_slots;
    const float *kept = sequence_kept(text);
    TRY(fill_slots(text, kept, n_behind, error));
    if (n_behind > 0)
        keep_rows(text, kept + (size_t)n_behind * text->engine->model->config.width, 1);
    return GLOAM_OK;
}

/* Draft rows go step by step, and the rows that check them sequence by sequence. */
static void set_round_inputs(step_io *io, const draft_span *part, int32_t place, const job *round) {
    const sequence *text = part->sequence;
    const int32_t n = round->n_rows, n_drafts = round->n_drafts;
    const int32_t first_check = place * (n_drafts + 1);
    io->tokens[place] = part->token;
    io->drafts.stream_sources[place] = text->first_kept;
    for (int32_t i = 0; i <= n_drafts; i++) {
        row_inputs_set(&io->trunk, first_check + i, text, text->length + i, 1, &part->how);
        io->trunk.token_sources[first_check + i] = i * n + place;
    }
    for (int32_t i = 0; i < n_drafts; i++) {
        const int32_t draft = i * n + place, slot = place * n_drafts + i;
        row_inputs_set(&io->drafts, draft, text, text->length - 1 + i, 2, &part->how);
        row_inputs_set(&io->slots, slot, text, text->length + i, 2, &part->how);
        io->slots.token_sources[slot] = draft;
        io->slots.stream_sources[slot] = first_check + i;
        if (part->given)
            io->tokens[draft + n] = part->given[i];
    }
}

static void accept(draft_span *part, int32_t place, const job *round, const step_io *io) {
    sequence *text = part->sequence;
    const engine *self = text->engine;
    const int32_t first_check = place * (round->n_drafts + 1);
    const int32_t *chosen = io->chosen + first_check;
    int32_t n = 0;
    while (n < round->n_drafts && chosen[n] == io->tokens[(n + 1) * round->n_rows + place])
        n++;
    text->met_nan = false;
    chosen_check(text, chosen, n + 1);
    if (text->met_nan)
        return;
    part->n_accepted = n;
    memcpy(part->chosen, chosen, (n + 1) * sizeof *chosen);
    for (int32_t i = 0; i < round->n_drafts; i++)
        part->confidences[i] = io->confidences[i * round->n_rows + place];

    text->tokens[text->length] = part->token;
    memcpy(text->tokens + text->length + 1, chosen, n * sizeof *chosen);
    text->length += n + 1;
    text->n_drafted = 0;
    text->n_slots = text->length - 1;
    keep_rows(text, self->network.buffers.x + (size_t)(first_check + n) * self->model->config.width,
              1);
}

static gloam_status check_part(const engine *self, const draft_span *part, int32_t n_drafts,
                               gloam_error *error) {
    assert(part->sequence->engine == self && sequence_can_draft(part->sequence));
    TRY(engine_check_tokens(self, part->sequence->length + n_drafts, &part->token, 1, error));
    return engine_check_tokens(self, 0, part->given, n_drafts, error);
}

typedef struct {
    job job;
    step_io io;
    double mean_length;
} draft_round;

static gloam_status prepare_round(draft_round *round, engine *self, const draft_span *spans,
                                  size_t n_spans, int32_t n_drafts, bool short_head,
                                  gloam_error *error) {
    assert(n_spans > 0 && n_drafts > 0 && n_drafts <= MAX_DRAFTS &&
           n_spans * (n_drafts + 1) <= MAX_DECODE_ROWS);
    for (size_t i = 0; i < n_spans; i++)
        TRY(check_part(self, &spans[i], n_drafts, error));
    *round = (draft_round){.job = {.kind = JOB_ROUND,
                                   .n_rows = (int32_t)n_spans,
                                   .n_drafts = n_drafts,
                                   .short_head = short_head,
                                   .drafts_given = spans[0].given != NULL}};
    for (int32_t place = 0; place < round->job.n_rows; place++) {
        sequence *text = spans[place].sequence;
        const int32_t end = text->length + n_drafts + 1;
        TRY(catch_up(text, error));
        sequence_own_pages(text, text->length - 1, end);
        set_round_inputs(&round->io, &spans[place], place, &round->job);
        round->job.length = MAX(round->job.length, end);
        round->mean_length += (double)end / round->job.n_rows;
    }
    return GLOAM_OK;
}

static gloam_status run_job(draft_round *round, engine *self, job_kind kind, gloam_error *error) {
    backend *device = self->backend;
    job work = round->job;
    work.kind = kind;
    device->write(device, self->io, &round->io, offsetof(step_io, ignored));
    TRY(passes_run(self, work, round->mean_length, error));
    return device->read(device, &round->io, self->io, offsetof(step_io, trunk), error);
}

/* Earlier stages check the drafts, so they are made apart, and kept until the round is over. */
static gloam_status draft_apart(draft_round *round, engine *self, const draft_span *spans,
                                gloam_error *error) {
    const int32_t n = round->job.n_rows, n_drafts = round->job.n_drafts;
    step_io *io = &round->io;
    bool are_kept = true;
    for (const draft_span *part = spans; part < spans + n; part++)
        are_kept = are_kept && !part->given && part->sequence->n_drafted == n_drafts &&
                   part->sequence->tokens[part->sequence->length] == part->token;
    if (!are_kept)
        TRY(run_job(round, self, JOB_DRAFTS, error));
    for (int32_t place = 0; place < n; place++) {
        sequence *text = spans[place].sequence;
        text->tokens[text->length] = spans[place].token;
        text->n_drafted = n_drafts;
        for (int32_t i = 0; i < n_drafts; i++) {
            int32_t *token = &io->tokens[(i + 1) * n + place];
            float *confidence = &io->confidences[i * n + place];
            *token = text->drafted[i] = are_kept ? text->drafted[i] : *token;
            *confidence = text->confidences[i] = are_kept ? text->confidences[i] : *confidence;
        }
    }
    return GLOAM_OK;
}

/* To earlier stages, the check is a plain decode pass. `go` begins or finishes it. */
static gloam_status send_check(draft_round *round, engine *self, const draft_span *spans,
                               pipeline_action *go, gloam_error *error) {
    if (!self->ring)
        return GLOAM_OK;
    TRY(draft_apart(round, self, spans, error));
    const job check = {JOB_DECODE, round->job.n_rows * (round->job.n_drafts + 1),
                       .length = round->job.length};
    step_io rows = round->io;
    for (int32_t r = 0; r < check.n_rows; r++)
        rows.tokens[r] = round->io.tokens[rows.trunk.token_sources[r]];
    return go(self, &check, trunk_inputs_of(&rows), error);
}

gloam_status engine_begin_draft(engine *self, const draft_span *spans, size_t n_spans,
                                int32_t n_drafts, bool short_head, gloam_error *error) {
    draft_round round;
    TRY(prepare_round(&round, self, spans, n_spans, n_drafts, short_head, error));
    return send_check(&round, self, spans, pipeline_begin, error);
}

gloam_status engine_draft(engine *self, draft_span *spans, size_t n_spans, int32_t n_drafts,
                          bool short_head, gloam_error *error) {
    draft_round round;
    TRY(prepare_round(&round, self, spans, n_spans, n_drafts, short_head, error));
    TRY(model_check_files(self->model, error));
    TRY(send_check(&round, self, spans, pipeline_finish, error));
    TRY(run_job(&round, self, JOB_ROUND, error));
    TRY(model_check_files(self->model, error));
    for (int32_t place = 0; place < round.job.n_rows; place++)
        accept(&spans[place], place, &round.job, &round.io);
    for (size_t i = 0; i < n_spans; i++)
        TRY(sequence_status(spans[i].sequence, error));
    return GLOAM_OK;
}
