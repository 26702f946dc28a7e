#include "check/watch.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/pool.h"
#include "base/sizes.h"
#include "check/cases.h"
#include "check/judge.h"
#include "check/trial.h"

enum { MAX_WAITING = 128, MAX_WAITING_BYTES = 1 << 29, MAX_LABELS = 64 };

static const double REFERENCE_FLOPS = 3e8; /* an operation; a real model has hundreds a pass */

/* An operation as it was before and after it ran. */
typedef struct {
    mirror start, actual;
    verdict found;
    gloam_status status;
} witness;

typedef struct {
    op first;
    size_t n_compared, n_near_ties;
    double worst_error;
    int32_t worst_layer;
} label_tally;

/* The reference is far slower than the engine, so operations wait to be judged many at a time. */
typedef struct {
    check_report *report;
    engine *engine;
    thread_pool *pool;
    witness waiting[MAX_WAITING];
    size_t n_waiting, waiting_bytes;
    label_tally labels[MAX_LABELS];
    size_t n_labels;
    gloam_status status; /* the first failure; callbacks cannot return one */
    gloam_error *error;
} watcher;

/* Copies all of an operation's memory to the host, and names the host's weights. */
static gloam_status fetch(mirror *host, const watcher *w, backend *device, const op *o) {
    mirror view;
    TRY(mirror_view(&view, device, o, w->error));
    TRY(mirror_clone(host, NULL, &view, BUFFER_ANY, w->error));
    matrix *matrices[MAX_MATRICES];
    const size_t count = op_matrices(matrices, &host->op);
    for (size_t i = 0; i < count; i++)
        *matrices[i] = engine_host_matrix(w->engine, matrices[i]);
    return GLOAM_OK;
}

static void record(watcher *w, const op *o, const verdict *found) {
    char shape[CASE_NAME_BYTES], name[2 * CASE_NAME_BYTES];
    op_describe(shape, o);
    snprintf(name, sizeof name, "layer %d, %s: %s", o->layer, o->label, shape);
    report_result(w->report, o->variant, name, found->fault);

    label_tally *tally = w->labels;
    while (tally < w->labels + w->n_labels &&
           (tally->first.pass != o->pass || tally->first.variant != o->variant ||
            strcmp(tally->first.label, o->label) != 0))
        tally++;
    if (tally == w->labels + MAX_LABELS)
        return;
    if (tally == w->labels + w->n_labels)
        w->labels[w->n_labels++] = (label_tally){.first = *o, .worst_layer = o->layer};
    tally->n_compared++;
    tally->n_near_ties += found->n_near_ties;
    tally->worst_layer = found->worst_error > tally->worst_error ? o->layer : tally->worst_layer;
    tally->worst_error = MAX(tally->worst_error, found->worst_error);
}

static void judge_witness(void *context, size_t index, int thread) {
    (void)thread;
    witness *seen = &((watcher *)context)->waiting[index];
    mirror expected = {0};
    comparison c = {&seen->start, &expected, &seen->actual, 1,
                    judge_tolerance(seen->start.op.kind)};
    seen->status = trial_reference(&expected, &c.row_stride, &seen->start, REFERENCE_FLOPS, NULL);
    if (seen->status == GLOAM_OK)
        seen->status = judge_results(&seen->found, &c, NULL);
    mirror_close(&expected);
}

static void judge_waiting(watcher *w) {
    if (w->status == GLOAM_OK)
        pool_for(w->pool, w->n_waiting, judge_witness, w);
    for (witness *seen = w->waiting; seen < w->waiting + w->n_waiting; seen++) {
        if (w->status == GLOAM_OK && seen->status != GLOAM_OK)
            w->status = FAIL_MEMORY(w->error);
        if (w->status == GLOAM_OK)
            record(w, &seen->start.op, &seen->found);
        mirror_close(&seen->actual);
        mirror_close(&seen->start);
    }
    w->n_waiting = w->waiting_bytes = 0;
}

static void note_start(void *user, backend *device, const op *o) {
    watcher *w = user;
    if (w->status == GLOAM_OK)
        w->status = fetch(&w->waiting[w->n_waiting++].start, w, device, o);
}

static void note_result(void *user, backend *device, const op *o) {
    watcher *w = user;
    if (w->status != GLOAM_OK)
        return;
    witness *seen = &w->waiting[w->n_waiting - 1];
    const mirror view = {.op = *o, .reach = seen->start.reach, .home = device};
    w->status = mirror_open(&seen->actual, NULL, &seen->start, BUFFER_WRITTEN, w->error);
    if (w->status == GLOAM_OK)
        w->status = mirror_copy(&seen->actual, &view, BUFFER_WRITTEN, w->error);
    const buffer_list buffers = mirror_buffers(&view, BUFFER_ANY);
    for (size_t i = 0; i < buffers.count; i++)
        w->waiting_bytes += buffer_bytes(&buffers.at[i]);
    if (w->n_waiting == MAX_WAITING || w->waiting_bytes > MAX_WAITING_BYTES)
        judge_waiting(w);
}

typedef struct {
    mirror actual, masked;
    atomic_bool out_of_memory;
} masked_pass;

static void mask_row(void *context, size_t row, int thread) {
    (void)thread;
    masked_pass *pass = context;
    if (!attend_masked(&pass->masked.op.attend, (int32_t)row))
        pass->out_of_memory = true;
}

static gloam_status replace_by_masked(masked_pass *pass, watcher *w, backend *device, const op *o) {
    const unsigned output = BUFFER_WRITTEN | BUFFER_FLOATS;
    TRY(fetch(&pass->actual, w, device, o));
    TRY(mirror_open(&pass->masked, NULL, &pass->actual, output, w->error));
    pool_for(w->pool, o->n_rows, mask_row, pass);
    if (pass->out_of_memory)
        return FAIL_MEMORY(w->error);
    const comparison c = {&pass->actual, &pass->masked, &pass->actual, 1,
                          judge_tolerance(OP_ATTEND)};
    verdict found = {0};
    judge_outputs(&found, &c);
    record(w, o, &found);
    mirror view = {.op = *o, .reach = pass->actual.reach, .home = device};
    return mirror_copy(&view, &pass->masked, output, w->error);
}

static void mask_attention(void *user, backend *device, const op *o) {
    watcher *w = user;
    if (w->status != GLOAM_OK || o->kind != OP_ATTEND || !o->attend.queries ||
        !o->attend.selected.positions)
        return;
    masked_pass pass = {0};
    w->status = replace_by_masked(&pass, w, device, o);
    mirror_close(&pass.masked);
    mirror_close(&pass.actual);
}

static void summarize(const watcher *w, watch_mode mode) {
    for (const label_tally *tally = w->labels; tally < w->labels + w->n_labels; tally++) {
        char where[32] = "";
        if (tally->worst_layer >= 0 && tally->worst_error > 0)
            snprintf(where, sizeof where, " in layer %d", tally->worst_layer);
        report_line(w->report, "%-7s %-22s %-14s %4zu compared, %zu near ties, worst error %.1e%s",
                    mode == WATCH_MASKED ? "masked" : pass_kind_name(tally->first.pass),
                    tally->first.label, tally->first.variant->name, tally->n_compared,
                    tally->n_near_ties, tally->worst_error, where);
    }
}

gloam_status watch_steps(check_report *report, engine *e, watch_mode mode, const span *spans,
                         size_t n_spans, gloam_error *error) {
    watcher *w = calloc(1, sizeof *w);
    if (!w)
        return FAIL_MEMORY(error);
    w->report = report;
    w->engine = e;
    w->error = error;
    gloam_status status = pool_open(&w->pool, 0, error);
    const observer reference = {.before = note_start, .after = note_result, .user = w};
    const observer masked = {.after = mask_attention, .user = w};
    engine_observe(e, mode == WATCH_MASKED ? &masked : &reference);
    for (size_t i = 0; i < n_spans && status == GLOAM_OK && w->status == GLOAM_OK; i++)
        status = engine_step(e, &spans[i], 1, error);
    engine_observe(e, NULL);
    /* After a step that failed on a NaN too: the comparisons show where it came from. */
    judge_waiting(w);
    summarize(w, mode);
    status = w->status == GLOAM_OK ? status : w->status;
    pool_close(w->pool);
    free(w);
    return status;
}
