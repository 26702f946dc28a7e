#include <stdlib.h>

#include "base/sizes.h"
#include "engine/state.h"

enum { SMALLEST_BUCKET = 512 };

/* Lengths in one bucket share a program. The indexer's top_k is a boundary, so that selecting
 * starts where it must. */
static int32_t length_bucket(const engine *self, int32_t length) {
    const int32_t top_k = self->model->config.index_top_k;
    int32_t bucket = SMALLEST_BUCKET;
    while (bucket < length)
        bucket *= 2;
    bucket = MIN(bucket, self->pages_per_sequence * PAGE_ROWS);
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

static void append_head(forward_pass *pass, const engine *self, const float *x) {
    if (self->network.layers.end == self->model->config.n_layers)
        forward_head(pass, (stream_rows){.x = x}, self->model->config.n_vocabulary,
                     choice_for(&self->io->trunk, 0, self->io->chosen));
}

/* A later stage of a pipeline is given its stream. */
static void append_trunk(forward_pass *pass, const int32_t *tokens, const int32_t *sources) {
    if (pass->network->layers.first == 0)
        forward_embed(pass, tokens, sources);
    forward_trunk(pass);
}

static void append_decode(forward_pass *pass, const engine *self, int32_t n_rows, bool gathers) {
    take_rows(pass, &self->io->trunk, 0, n_rows);
    append_trunk(pass, self->io->tokens, gathers ? self->io->trunk.token_sources : NULL);
}

static void append_drafts(forward_pass *pass, const engine *self, const job *round) {
    step_io *io = self->io;
    const activations *buffers = &self->network.buffers;
    const int32_t n = round->n_rows, n_drafts = round->n_drafts;
    const int32_t n_all = self->model->config.n_vocabulary;
    const int32_t n_logits = round->short_head ? MIN(n_all, SHORT_HEAD_TOKENS) : n_all;
    const stream_rows drafted = {buffers->draft_x, true};
    const draft_inputs from_trunk = {
        io->tokens, NULL, {self->kept, false}, io->drafts.stream_sources};
    for (int32_t first = 0; first < n_drafts * n; first += n) {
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

static void append_round(forward_pass *pass, const engine *self, const job *round) {
    step_io *io = self->io;
    const activations *buffers = &self->network.buffers;
    const int32_t n = round->n_rows, n_drafts = round->n_drafts;
    if (!self->ring)
        append_drafts(pass, self, round);
    append_decode(pass, self, n * (n_drafts + 1), n > 1);
    append_head(pass, self, buffers->x);

    /* The slots of accepted drafts must be made from the trunk's stream, not the block's own. */
    take_rows(pass, &io->slots, 0, n * n_drafts);
    const draft_inputs checked = {
        io->tokens + n, io->slots.token_sources, {buffers->x, false}, io->slots.stream_sources};
    forward_draft(pass, checked, DRAFT_STORE);
}

static gloam_status append_job(program *list, const engine *self, const job *work,
                               gloam_error *error) {
    const int32_t *chunk_tokens = self->chunk_inputs,
                  *chunk_positions = chunk_tokens + work->n_rows;
    const bool prefill = work->kind == JOB_CHUNK || work->n_rows > MAX_DECODE_ROWS;
    forward_pass pass = {.network = &self->network,
                         .selector = &self->selector,
                         .program = list,
                         .pass = prefill ? PASS_PREFILL : PASS_DECODE,
                         .n_rows = work->n_rows,
                         .places = {chunk_positions, chunk_positions + work->n_rows,
                                    self->page_tables, work->length},
                         .error = error};
    switch (work->kind) {
    case JOB_DECODE:
        append_decode(&pass, self, work->n_rows, false);
        if (work->with_head)
            append_head(&pass, self, self->network.buffers.x);
        break;
    case JOB_ROUND: append_round(&pass, self, work); break;
    case JOB_DRAFTS: append_drafts(&pass, self, work); break;
    case JOB_CHUNK: append_trunk(&pass, chunk_tokens, NULL); break;
    case JOB_HEAD: append_head(&pass, self, work->stream); break;
    case JOB_SLOTS:
        forward_draft(&pass, (draft_inputs){chunk_tokens, NULL, {work->stream, false}, NULL},
                      DRAFT_STORE);
        break;
    }
    return pass.status;
}

static gloam_status build(program *list, engine *self, const job *work, gloam_error *error) {
    program_clear(list, self->backend);
    return append_job(list, self, work, error);
}

gloam_status passes_reserve(engine *self, size_t bytes, gloam_error *error) {
    program_store *store = &self->programs;
    if (bytes <= store->reserved_bytes)
        return GLOAM_OK;
    TRY(self->backend->finish(self->backend, error));
    /* Recordings hold the address of the scratch memory, which may now move. */
    for (size_t i = 0; i < MAX_KEPT_PROGRAMS; i++)
        if (store->kept[i].program.recording)
            self->backend->forget(self->backend, &store->kept[i].program);
    TRY(self->backend->reserve(self->backend, bytes, error));
    store->reserved_bytes = bytes;
    return GLOAM_OK;
}

/* The load reserved for the largest passes, but a smaller prefill may choose a hungrier variant. */
static gloam_status build_to_run(program *list, engine *self, const job *work, gloam_error *error) {
    TRY(build(list, self, work, error));
    return passes_reserve(self, program_scratch_bytes(list, self->backend), error);
}

static bool same_job(const job *a, const job *b) {
    return a->kind == b->kind && a->n_rows == b->n_rows && a->length == b->length &&
           a->n_drafts == b->n_drafts && a->with_head == b->with_head &&
           a->short_head == b->short_head && a->drafts_given == b->drafts_given;
}

/* The program for a job that repeats; the one that has waited longest makes room for it. */
static gloam_status find_kept(program **found, engine *self, const job *work, gloam_error *error) {
    program_store *store = &self->programs;
    struct kept_program *entry = store->kept, *oldest = entry;
    for (; entry < store->kept + MAX_KEPT_PROGRAMS && !same_job(&entry->job, work); entry++)
        if (entry->last_use < oldest->last_use)
            oldest = entry;
    if (entry == store->kept + MAX_KEPT_PROGRAMS) {
        entry = oldest;
        entry->job = (job){0};
        TRY(build_to_run(&entry->program, self, work, error));
        entry->job = *work;
        entry->program.replayed = true;
        store->n_built++;
    }
    entry->last_use = ++store->n_uses;
    *found = &entry->program;
    return GLOAM_OK;
}

static gloam_status run_observed(engine *self, const program *list, double mean_length,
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

gloam_status passes_run(engine *self, job work, double mean_length, gloam_error *error) {
    program *list = &self->programs.transient;
    if (work.kind == JOB_DECODE || work.kind == JOB_ROUND || work.kind == JOB_DRAFTS) {
        work.length = length_bucket(self, work.length);
        TRY(find_kept(&list, self, &work, error));
    } else {
        TRY(build_to_run(list, self, &work, error));
    }
    if (self->observer.before || self->observer.after || self->observer.timed)
        return run_observed(self, list, mean_length, error);
    self->backend->run(self->backend, list, NULL);
    return GLOAM_OK;
}

gloam_status passes_expect_decode(engine *self, int32_t length, gloam_error *error) {
    if (!self->backend->prepare || self->split.layers || length > self->plan.context)
        return GLOAM_OK;
    const job work = {
        .kind = JOB_DECODE, .n_rows = 1, .length = length_bucket(self, length), .with_head = true};
    program *list;
    TRY(find_kept(&list, self, &work, error));
    self->backend->prepare(self->backend, list);
    return GLOAM_OK;
}

static gloam_status raise_to_scratch(size_t *bytes, engine *self, int32_t length,
                                     gloam_error *error) {
    const int32_t n_chunk = MIN(self->plan.chunk_rows, length),
                  bucket = length_bucket(self, length);
    const float *x = self->network.buffers.x;
    const job jobs[] = {
        {.kind = JOB_DECODE, .n_rows = MAX_DECODE_ROWS, .length = bucket, .with_head = true},
        {.kind = JOB_CHUNK, .n_rows = n_chunk, .length = length},
        {.kind = JOB_ROUND, .n_rows = MAX_DECODE_ROWS / 2, .length = bucket, .n_drafts = 1},
        {.kind = JOB_DRAFTS, .n_rows = MAX_DECODE_ROWS / 2, .length = bucket, .n_drafts = 1},
        {.kind = JOB_SLOTS, .n_rows = MAX_DECODE_ROWS, .length = length, .stream = x},
        {.kind = JOB_SLOTS, .n_rows = n_chunk, .length = length, .stream = x}};
    program *list = &self->programs.transient;
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        if (!self->plan.mtp && jobs[i].kind != JOB_DECODE && jobs[i].kind != JOB_CHUNK)
            continue;
        TRY(build(list, self, &jobs[i], error));
        const size_t needed = program_scratch_bytes(list, self->backend);
        *bytes = MAX(*bytes, needed);
    }
    return GLOAM_OK;
}

gloam_status passes_scratch_bytes(size_t *bytes, engine *self, gloam_error *error) {
    const int32_t context = self->plan.context, top_k = self->model->config.index_top_k;
    *bytes = 0;
    if (top_k > 0 && top_k < context) /* the longest dense attention */
        TRY(raise_to_scratch(bytes, self, top_k, error));
    return raise_to_scratch(bytes, self, context, error);
}

void passes_free(engine *self) {
    for (size_t i = 0; i < MAX_KEPT_PROGRAMS; i++)
        program_free(&self->programs.kept[i].program, self->backend);
    program_free(&self->programs.transient, self->backend);
}

gloam_status engine_describe(const op **ops, size_t *n_ops, engine *self, pass_kind pass,
                             int32_t n_rows, int32_t length, gloam_error *error) {
    const job decode = {.kind = JOB_DECODE, .n_rows = n_rows, .length = length, .with_head = true};
    const job chunk = {.kind = JOB_CHUNK, .n_rows = n_rows, .length = length};
    const job head = {.kind = JOB_HEAD, .n_rows = 1, .stream = self->network.buffers.x};
    program *list = &self->programs.transient;
    TRY(build(list, self, pass == PASS_DECODE ? &decode : &chunk, error));
    if (pass == PASS_PREFILL)
        TRY(append_job(list, self, &head, error));
    *ops = list->ops;
    *n_ops = list->n_ops;
    return GLOAM_OK;
}
