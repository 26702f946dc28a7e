#include "executor/programs.h"

#include <stdlib.h>

#include "executor/batch.h"

enum {
    SMALLEST_BUCKET = 512,
    /* Recording a step takes as long as running several. Larger steps and rounds of drafts hide
     * their launches, and their shapes come and go, so they are recorded once they have recurred.
     */
    MOST_ROWS_RECORDED_AT_ONCE = 4,
    RUNS_BEFORE_RECORDING = 8
};

/* ---- Building ---- */

/* Lengths in one bucket share a program. The indexer's top_k is a boundary, so that selecting
 * starts where it must. */
static int32_t length_bucket(const program_store *self, int32_t length) {
    const int32_t top_k = self->buffers->network.config->index_top_k;
    int32_t bucket = SMALLEST_BUCKET;
    while (bucket < length)
        bucket *= 2;
    bucket = MIN(bucket, ROUND_UP(self->plan->context, PAGE_ROWS));
    return length <= top_k ? MIN(bucket, top_k) : bucket;
}

static void take_rows(forward_pass *pass, const row_inputs *rows, int32_t first, int32_t n_rows) {
    pass->n_rows = n_rows;
    pass->places.positions = rows->positions + first;
    pass->places.tables = rows->tables + first;
}

static sample_op choice_for(const row_inputs *rows, int32_t first, int32_t *tokens) {
    return (sample_op){
        .how = rows->how + first, .positions = rows->predicted + first, .tokens = tokens};
}

static void append_head(forward_pass *pass, const pass_io *io, const float *x) {
    const model_config *config = pass->network->config;
    if (pass->network->layers.end == config->n_layers)
        forward_head(pass, (stream_rows){.x = x}, config->n_vocabulary,
                     choice_for(&io->trunk, 0, io->chosen));
}

static void append_drafts(forward_pass *pass, const pass_io *io, const float *kept_stream,
                          const program_shape *round) {
    const int32_t n = round->n_rows / (round->n_drafts + 1);
    const int32_t n_all = pass->network->config->n_vocabulary;
    const int32_t n_logits = round->short_head ? MIN(n_all, SHORT_HEAD_TOKENS) : n_all;
    const stream_rows drafted = {pass->buffers.draft_x, true};
    const draft_inputs from_trunk = {
        io->tokens, NULL, {kept_stream, false}, io->drafts.stream_sources};
    for (int32_t first = 0; first < round->n_drafts * n; first += n) {
        take_rows(pass, &io->drafts, first, n);
        if (first == 0)
            forward_draft(pass, from_trunk, DRAFT_FIRST);
        else
            forward_draft(pass, (draft_inputs){io->tokens + first, NULL, drafted, NULL},
                          DRAFT_LATER);
        int32_t *drafts = round->drafts_given ? io->ignored : io->tokens + first + n;
        sample_op draw = choice_for(&io->drafts, first, drafts);
        draw.probabilities = io->confidences + first;
        forward_head(pass, drafted, n_logits, draw);
    }
}

/* The MTP rows of accepted drafts must be made from the trunk's stream, not the block's own. */
static void append_checked_rows(forward_pass *pass, const pass_io *io, const program_shape *round) {
    const int32_t n = round->n_rows / (round->n_drafts + 1);
    take_rows(pass, &io->checked, 0, n * round->n_drafts);
    const draft_inputs checked = {io->tokens + n,
                                  io->checked.token_sources,
                                  {pass->buffers.x, false},
                                  io->checked.stream_sources};
    forward_draft(pass, checked, DRAFT_STORE);
}

static void append_mtp_rows(forward_pass *pass, const pass_io *io, const worker_buffers *buffers,
                            const program_shape *shape) {
    const draft_inputs given = {io->tokens, NULL, {shape->stream, false}, NULL};
    const draft_inputs kept = {
        io->tokens, NULL, {buffers->cache.stream, false}, io->trunk.stream_sources};
    forward_draft(pass, shape->stream ? given : kept, DRAFT_STORE);
}

/* Only the first stage of a pipeline embeds tokens. The others are sent hidden states. */
static void append_embedding(forward_pass *pass, const int32_t *tokens, const int32_t *sources) {
    if (pass->network->layers.first == 0)
        forward_embed(pass, tokens, sources);
}

/* This passes over the rows of images. */
static void append_prompt_embedding(const forward_pass *pass, const int32_t *tokens,
                                    const program_shape *shape) {
    forward_pass text = *pass;
    for (int32_t first = 0, end = 0; first < pass->n_rows; first = ++end) {
        while (end < pass->n_rows && !(shape->tokens && is_image_token(shape->tokens[end])))
            end++;
        text.n_rows = end - first;
        text.buffers.x = pass->buffers.x + (size_t)first * pass->network->config->width;
        if (text.n_rows > 0)
            append_embedding(&text, tokens + first, NULL);
    }
}

/* Points the pass at the inputs and the stream of that shape, and returns those inputs. */
static pass_io take_shape(forward_pass *pass, const worker_buffers *buffers,
                          const program_shape *shape) {
    const bool is_mtp = shape->kind == PROGRAM_MTP_ROWS;
    const pass_kind inputs = shape->kind == PROGRAM_PREFILL || is_mtp ? PASS_PREFILL : PASS_DECODE;
    const pass_io io = pass_io_at(buffers->io[inputs], shape->n_rows);
    pass->pass = is_mtp && !shape->stream ? PASS_DECODE : inputs;
    pass->n_rows = shape->n_rows;
    pass->places = (row_places){io.trunk.positions, io.trunk.tables, buffers->cache.page_tables,
                                shape->length};
    pass->segments = shape->segments;
    pass->n_segments = shape->n_segments;
    pass->buffers.x = buffers->streams[inputs];
    return io;
}

static void append_decode(forward_pass *pass, const pass_io *io, const program_store *self,
                          const program_shape *shape) {
    const bool is_round = shape->n_drafts > 0;
    if (is_round && self->plan->n_stages == 1)
        append_drafts(pass, io, self->buffers->cache.stream, shape);
    take_rows(pass, &io->trunk, 0, shape->n_rows);
    forward_pass prefill = *pass;
    if (shape->prefill) {
        append_prompt_embedding(
            &prefill, take_shape(&prefill, self->buffers, shape->prefill).tokens, shape->prefill);
        pass->buffers.x = prefill.buffers.x - (size_t)pass->n_rows * pass->network->config->width;
    }
    const bool gathers = is_round && shape->n_rows > shape->n_drafts + 1;
    append_embedding(pass, io->tokens, gathers ? io->trunk.token_sources : NULL);
    if (shape->prefill)
        forward_mixed_trunk(pass, &prefill);
    else
        forward_trunk(pass);
    if (shape->with_head || is_round)
        append_head(pass, io, pass->buffers.x);
    if (is_round)
        append_checked_rows(pass, io, shape);
}

static gloam_status append_program(program *list, const program_store *self,
                                   const program_shape *shape, gloam_error *error) {
    const worker_buffers *buffers = self->buffers;
    gloam_status status = GLOAM_OK;
    forward_pass pass = {.network = &buffers->network,
                         .buffers = buffers->activations,
                         .selector = &self->selector,
                         .program = list,
                         .status = &status,
                         .error = error};
    const pass_io io = take_shape(&pass, buffers, shape);
    switch (shape->kind) {
    case PROGRAM_DECODE: append_decode(&pass, &io, self, shape); break;
    case PROGRAM_DRAFTS: append_drafts(&pass, &io, buffers->cache.stream, shape); break;
    case PROGRAM_PREFILL:
        pass.n_unread_rows = shape->n_unread_rows;
        append_prompt_embedding(&pass, io.tokens, shape);
        forward_trunk(&pass);
        break;
    case PROGRAM_HEAD: append_head(&pass, &io, buffers->head_rows); break;
    case PROGRAM_VISION: forward_vision(&pass, &buffers->vision, shape->vision); break;
    case PROGRAM_MTP_ROWS: append_mtp_rows(&pass, &io, buffers, shape); break;
    }
    return status;
}

static gloam_status build(program *list, program_store *self, const program_shape *shape,
                          gloam_error *error) {
    program_clear(list, self->backend);
    return append_program(list, self, shape, error);
}

gloam_status programs_describe(const op **ops, size_t *n_ops, program_store *self, pass_kind pass,
                               int32_t n_rows, int32_t length, gloam_error *error) {
    const program_shape trunk = {pass == PASS_DECODE ? PROGRAM_DECODE : PROGRAM_PREFILL, n_rows,
                                 length, .with_head = true};
    const program_shape head = {PROGRAM_HEAD, .n_rows = 1};
    TRY(build(&self->transient, self, &trunk, error));
    if (pass == PASS_PREFILL)
        TRY(append_program(&self->transient, self, &head, error));
    *ops = self->transient.ops;
    *n_ops = self->transient.n_ops;
    return GLOAM_OK;
}

/* ---- Scratch memory ---- */

static gloam_status raise_to_scratch(size_t *bytes, program_store *self, int32_t length,
                                     gloam_error *error) {
    const engine_plan *plan = self->plan;
    const int32_t n_chunk = MIN(plan->chunk_rows, length), n_round = plan->decode_rows / 2 * 2;
    const int32_t bucket = length_bucket(self, length);
    const float *x = self->buffers->streams[PASS_PREFILL];
    const program_shape prefill = {PROGRAM_PREFILL, n_chunk, .length = length};
    const program_shape shapes[] = {
        {PROGRAM_DECODE, plan->decode_rows, bucket, .with_head = true},
        {PROGRAM_DECODE, plan->decode_rows, bucket, .prefill = &prefill},
        prefill,
        /* The others need the MTP block. */
        {PROGRAM_DECODE, n_round, bucket, .n_drafts = 1},
        {PROGRAM_DRAFTS, n_round, bucket, .n_drafts = 1},
        {PROGRAM_MTP_ROWS, plan->decode_rows, .length = length},
        {PROGRAM_MTP_ROWS, n_chunk, length, .stream = x}};
    for (size_t i = 0; i < (plan->mtp ? COUNT_OF(shapes) : 3); i++) {
        if (shapes[i].prefill && !plan->mixes_passes)
            continue;
        TRY(build(&self->transient, self, &shapes[i], error));
        const size_t needed = program_scratch_bytes(&self->transient, self->backend);
        *bytes = MAX(*bytes, needed);
    }
    return GLOAM_OK;
}

gloam_status programs_scratch_bytes(size_t *bytes, program_store *self, gloam_error *error) {
    const int32_t context = self->plan->context, top_k = self->buffers->network.config->index_top_k;
    *bytes = 0;
    const int32_t n_patches = plan_most_patches(self->plan, self->buffers->network.config);
    for (vision_stage stage = 0; self->plan->vision_chunk_rows && stage <= VISION_MERGER; stage++) {
        const program_shape step = {PROGRAM_VISION, .vision = {stage, n_patches, 0}};
        TRY(build(&self->transient, self, &step, error));
        *bytes = MAX(*bytes, program_scratch_bytes(&self->transient, self->backend));
    }
    if (top_k > 0 && top_k < context) /* Dense attention is longest at this length. */
        TRY(raise_to_scratch(bytes, self, top_k, error));
    return raise_to_scratch(bytes, self, context, error);
}

gloam_status programs_reserve(program_store *self, size_t bytes, gloam_error *error) {
    if (bytes <= self->reserved_bytes)
        return GLOAM_OK;
    TRY(self->backend->finish(self->backend, error));
    /* Recordings hold the address of the scratch memory, which may now move. */
    for (size_t i = 0; i < MAX_KEPT_PROGRAMS; i++)
        if (self->kept[i].program.recording)
            self->backend->forget(self->backend, &self->kept[i].program);
    TRY(self->backend->reserve(self->backend, bytes, error));
    self->reserved_bytes = bytes;
    return GLOAM_OK;
}

/* ---- Keeping and running ---- */

/* The load reserved scratch memory for the largest passes, but a smaller prefill may choose a
 * kernel that needs more. */
static gloam_status build_to_run(program *list, program_store *self, const program_shape *shape,
                                 gloam_error *error) {
    TRY(build(list, self, shape, error));
    return programs_reserve(self, program_scratch_bytes(list, self->backend), error);
}

static bool same_shape(const program_shape *a, const program_shape *b) {
    return a->kind == b->kind && a->n_rows == b->n_rows && a->length == b->length &&
           a->n_drafts == b->n_drafts && a->with_head == b->with_head &&
           a->short_head == b->short_head && a->drafts_given == b->drafts_given;
}

/* Finds or builds the cached program for a shape. A new one replaces the least recently used. */
static gloam_status find_kept(struct kept_program **found, program_store *self, program_shape shape,
                              gloam_error *error) {
    struct kept_program *entry = self->kept, *oldest = entry;
    shape.length = length_bucket(self, shape.length);
    for (; entry < self->kept + MAX_KEPT_PROGRAMS && !same_shape(&entry->shape, &shape); entry++)
        if (entry->last_use < oldest->last_use)
            oldest = entry;
    if (entry == self->kept + MAX_KEPT_PROGRAMS) {
        entry = oldest;
        entry->shape = (program_shape){0};
        TRY(build_to_run(&entry->program, self, &shape, error));
        entry->shape = shape;
        entry->n_uses = 0;
        entry->program.replayed = shape.n_rows <= MOST_ROWS_RECORDED_AT_ONCE && shape.n_drafts == 0;
    }
    /* A round that is not recorded yet would be timed unfairly against a plain step that is. */
    const bool awaits_recording = self->backend->prepare && !entry->program.replayed;
    self->n_prepared += entry->n_uses++ == 0 || (awaits_recording && shape.n_drafts > 0);
    entry->last_use = ++self->n_uses;
    *found = entry;
    return GLOAM_OK;
}

static gloam_status run_observed(program_store *self, const program *list, double mean_length,
                                 gloam_error *error) {
    const observer *watcher = &self->observer;
    double *seconds = watcher->timed ? calloc(list->n_ops, sizeof *seconds) : NULL;
    if (watcher->timed && !seconds)
        return FAIL_MEMORY(error);
    const size_t n_at_once = watcher->before || watcher->after ? 1 : list->n_ops;
    for (size_t i = 0; i < list->n_ops; i += n_at_once) {
        program part = {.ops = &list->ops[i], .n_ops = n_at_once};
        if (watcher->before)
            watcher->before(watcher->user, self->backend, part.ops);
        self->backend->run(self->backend, &part, seconds ? seconds + i : NULL);
        if (watcher->after)
            watcher->after(watcher->user, self->backend, part.ops);
    }
    for (size_t i = 0; i < list->n_ops && seconds; i++)
        watcher->timed(watcher->user, &list->ops[i], seconds[i],
                       cost_of_op(&list->ops[i], mean_length));
    free(seconds);
    return GLOAM_OK;
}

/* Whether a program can be recorded while the back end is at work on others. */
static bool records_meanwhile(const program_store *self) {
    return self->backend->prepare && self->plan->n_resident_experts == self->plan->n_routed_experts;
}

gloam_status programs_run(program_store *self, program_shape shape, gloam_error *error) {
    struct kept_program *kept = NULL;
    if ((shape.kind == PROGRAM_DECODE && !shape.prefill) || shape.kind == PROGRAM_DRAFTS)
        TRY(find_kept(&kept, self, shape, error));
    else
        TRY(build_to_run(&self->transient, self, &shape, error));
    program *list = kept ? &kept->program : &self->transient;
    if (self->observer.before || self->observer.after || self->observer.timed)
        return run_observed(self, list, shape.mean_length, error);
    self->backend->run(self->backend, list, NULL);
    if (kept && !list->replayed && kept->n_uses >= RUNS_BEFORE_RECORDING) {
        list->replayed = true;
        self->n_prepared++;
        if (records_meanwhile(self))
            self->backend->prepare(self->backend, list);
    }
    return GLOAM_OK;
}

gloam_status programs_expect_decode(program_store *self, int32_t length, gloam_error *error) {
    if (!records_meanwhile(self) || length > self->plan->context)
        return GLOAM_OK;
    struct kept_program *kept;
    TRY(find_kept(&kept, self, (program_shape){PROGRAM_DECODE, 1, length, .with_head = true},
                  error));
    self->backend->prepare(self->backend, &kept->program);
    return GLOAM_OK;
}

void programs_free(program_store *self) {
    for (size_t i = 0; i < MAX_KEPT_PROGRAMS; i++)
        program_free(&self->kept[i].program, self->backend);
    program_free(&self->transient, self->backend);
}
