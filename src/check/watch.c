#include "check/watch.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/pool.h"
#include "base/sizes.h"
#include "check/cases.h"
#include "check/choices.h"
#include "check/compare.h"

enum { MAX_WAITING = 128, MAX_WAITING_BYTES = 1 << 29, MAX_LABELS = 64 };

static const double REFERENCE_FLOPS = 3e8; /* For one operation, of which a pass has hundreds. */

/* An operation as it was before and after it ran. */
typedef struct {
    op_data start, actual;
    simulation rounding;
    outcome found;
    gloam_status status;
} observed_op;

typedef struct {
    op first;
    size_t n_compared, n_near_ties;
    double worst_error;
    int32_t worst_layer;
} label_tally;

/* The reference is far slower than the engine, so operations wait to be compared many at a time. */
typedef struct {
    check_report *report;
    engine *engine;
    thread_pool *pool;
    observed_op waiting[MAX_WAITING];
    size_t n_waiting, waiting_bytes;
    label_tally labels[MAX_LABELS];
    size_t n_labels;
    buffer choices; /* Those of the sparse pass, one operation after another. */
    size_t next_choice;
    bool diverged;       /* An attention output was wrong, so later choices may well differ. */
    gloam_status status; /* The first failure, since callbacks cannot return one. */
    gloam_error *error;
} watcher;

/* Copies all of an operation's memory to the host, and names the host's weights. */
static gloam_status fetch(op_data *host, const watcher *w, backend *device, const op *o) {
    op_data view;
    TRY(op_data_view(&view, device, o, w->error));
    TRY(op_data_clone(host, NULL, &view, BUFFER_ANY, w->error));
    matrix *matrices[MAX_MATRICES];
    const size_t count = op_matrices(matrices, &host->op);
    for (size_t i = 0; i < count; i++)
        *matrices[i] = engine_host_matrix(w->engine, matrices[i]);
    return GLOAM_OK;
}

static void record(watcher *w, const op *o, const outcome *found) {
    char shape[OP_TEXT_BYTES], name[2 * OP_TEXT_BYTES];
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

static gloam_status compare_operation(observed_op *seen) {
    expectation expected;
    gloam_status status = expectation_open(&expected, &seen->start, seen->rounding,
                                           row_stride_for(&seen->start.op, REFERENCE_FLOPS), NULL);
    if (status == GLOAM_OK)
        status = compare_with_reference(&seen->found, &expected, &seen->actual, NULL);
    expectation_close(&expected);
    return status;
}

static void compare_observed(void *context, size_t index, int thread) {
    (void)thread;
    observed_op *seen = &((watcher *)context)->waiting[index];
    seen->status = compare_operation(seen);
}

static void compare_waiting(watcher *w) {
    if (w->status == GLOAM_OK)
        pool_for(w->pool, w->n_waiting, compare_observed, w);
    for (observed_op *seen = w->waiting; seen < w->waiting + w->n_waiting; seen++) {
        if (w->status == GLOAM_OK && seen->status != GLOAM_OK)
            w->status = FAIL_MEMORY(w->error);
        if (w->status == GLOAM_OK)
            record(w, &seen->start.op, &seen->found);
        op_data_close(&seen->actual);
        op_data_close(&seen->start);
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
    observed_op *seen = &w->waiting[w->n_waiting - 1];
    seen->rounding = rounding_of(device, o);
    const op_data view = {.op = *o, .extent = seen->start.extent, .home = device};
    w->status = op_data_open(&seen->actual, NULL, &seen->start, BUFFER_WRITTEN, w->error);
    if (w->status == GLOAM_OK)
        w->status = op_data_copy(&seen->actual, &view, BUFFER_WRITTEN, w->error);
    const buffer_list buffers = op_data_buffers(&view, BUFFER_ANY);
    for (size_t i = 0; i < buffers.count; i++)
        w->waiting_bytes += buffer_bytes(&buffers.at[i]);
    if (w->n_waiting == MAX_WAITING || w->waiting_bytes > MAX_WAITING_BYTES)
        compare_waiting(w);
}

/* Masked attention is slow at depth, so the rounding is measured only for an error above this. */
static const double USUAL_ROUNDING = 0.02;

typedef struct {
    op_data actual, masked;
    expectation expected;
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
    TRY(op_data_open(&pass->masked, NULL, &pass->actual, output, w->error));
    pool_for(w->pool, o->n_rows, mask_row, pass);
    if (pass->out_of_memory)
        return FAIL_MEMORY(w->error);
    comparison c = {&pass->actual, &pass->masked, &pass->actual, 1, .tolerance = USUAL_ROUNDING};
    outcome found = {0};
    TRY(compare_outputs(&found, &c, w->error));
    if (found.fault[0]) {
        TRY(expectation_open(&pass->expected, &pass->actual, rounding_of(device, o), 1, w->error));
        c.tolerance = TOLERANCE_OF_F16;
        c.rounding = &pass->expected;
        found = (outcome){0};
        TRY(compare_outputs(&found, &c, w->error));
    }
    w->diverged |= found.fault[0] != 0;
    record(w, o, &found);
    op_data view = {.op = *o, .extent = pass->actual.extent, .home = device};
    return op_data_copy(&view, &pass->masked, output, w->error);
}

static void mask_attention(watcher *w, backend *device, const op *o) {
    if (w->status != GLOAM_OK || o->kind != OP_ATTEND || !o->attend.queries ||
        !o->attend.selected.positions)
        return;
    masked_pass pass = {0};
    w->status = replace_by_masked(&pass, w, device, o);
    expectation_close(&pass.expected);
    op_data_close(&pass.masked);
    op_data_close(&pass.actual);
}

/* One flipped near tie in a router or an indexer moves the logits far more than rounding does. So
 * the masked pass follows the sparse pass's choices, once each is shown to be a near tie. */
/* An error of 2 % in a logit of 2 moves its sigmoid this much. */
static const double ROUTE_SLACK = 0.01;

/* Lists the buffers that hold an operation's routes or selection, if it makes any. */
static buffer_list choices_of(const op *o) {
    return op_layout_of(o, (op_extent){0}).chooses ? op_data_buffers(&(op_data){.op = *o}, ROWS_OUT)
                                                   : (buffer_list){0};
}

static gloam_status keep_array(watcher *w, backend *device, const void *address, size_t bytes) {
    void *host = malloc(bytes);
    gloam_status status =
        host ? device->read(device, host, address, bytes, w->error) : FAIL_MEMORY(w->error);
    if (status == GLOAM_OK)
        buffer_append(&w->choices, host, bytes);
    free(host);
    return w->choices.failed ? FAIL_MEMORY(w->error) : status;
}

static void keep_choices(void *user, backend *device, const op *o) {
    watcher *w = user;
    const buffer_list choices = choices_of(o);
    for (const op_buffer *b = choices.at; w->status == GLOAM_OK && b < choices.at + choices.count;
         b++)
        w->status = keep_array(w, device, buffer_row(o, b, 0), buffer_bytes(b));
}

static gloam_status follow_choices(op_data *own, op_data *kept, watcher *w, backend *device,
                                   const op *o) {
    const buffer_list choices = choices_of(o);
    if (!choices.count)
        return GLOAM_OK;
    TRY(fetch(own, w, device, o));
    TRY(fetch(kept, w, device, o));
    for (const op_buffer *b = choices.at; b < choices.at + choices.count; b++) {
        const char *chosen = w->choices.data + w->next_choice;
        memcpy(buffer_row(&kept->op, b, 0), chosen, buffer_bytes(b));
        device->write(device, buffer_row(o, b, 0), chosen, buffer_bytes(b));
        w->next_choice += buffer_bytes(b);
    }
    const comparison c = {own,         own, kept, 1, INFINITY /* Weights are not a choice. */,
                          ROUTE_SLACK, NULL};
    outcome found = {0};
    TRY((o->kind == OP_ROUTE ? compare_routes : compare_selections)(&found, &c, w->error));
    record(w, o, &found);
    return GLOAM_OK;
}

static void mask_and_follow(void *user, backend *device, const op *o) {
    watcher *w = user;
    mask_attention(w, device, o);
    op_data own = {0}, kept = {0};
    if (w->status == GLOAM_OK && !w->diverged)
        w->status = follow_choices(&own, &kept, w, device, o);
    op_data_close(&kept);
    op_data_close(&own);
}

static gloam_status run_segments(watcher *w, const observer *watching, const segment *segments,
                                 size_t n_segments) {
    gloam_status status = GLOAM_OK;
    engine_observe(w->engine, watching);
    for (size_t i = 0; i < n_segments && status == GLOAM_OK && w->status == GLOAM_OK; i++)
        status = engine_step(w->engine, &segments[i], 1, w->error);
    engine_observe(w->engine, NULL);
    return status;
}

static gloam_status run_masked(watcher *w, const segment *segments, size_t n_segments) {
    const int32_t start = sequence_length(segments->sequence);
    TRY(run_segments(w, &(observer){.after = keep_choices, .user = w}, segments, n_segments));
    sequence_truncate(segments->sequence, start);
    return run_segments(w, &(observer){.after = mask_and_follow, .user = w}, segments, n_segments);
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

gloam_status watch_steps(check_report *report, engine *e, watch_mode mode, const segment *segments,
                         size_t n_segments, gloam_error *error) {
    watcher *w = calloc(1, sizeof *w);
    if (!w)
        return FAIL_MEMORY(error);
    w->report = report;
    w->engine = e;
    w->error = error;
    gloam_status status = pool_open(&w->pool, 0, error);
    const observer reference = {.before = note_start, .after = note_result, .user = w};
    if (status == GLOAM_OK)
        status = mode == WATCH_MASKED ? run_masked(w, segments, n_segments)
                                      : run_segments(w, &reference, segments, n_segments);
    /* This runs after a step that failed on a NaN too, since it shows where the NaN came from. */
    compare_waiting(w);
    summarize(w, mode);
    status = w->status == GLOAM_OK ? status : w->status;
    pool_close(w->pool);
    buffer_free(&w->choices);
    free(w);
    return status;
}
