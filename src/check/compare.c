#include "check/compare.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "check/choices.h"
#include "ops/formulas.h"

/* A row may be this many times as far from the reference as a sample of the rounding was. One
 * sample can be small by chance, so more are taken before a row fails, unless it is far off. */
enum { SPREAD_FACTOR = 2, MAX_SAMPLES = 8 };
static const double FAR_OFF = 0.25;

typedef struct {
    const float *expected, *actual;
    const float *before; /* What the result was added to, or NULL. */
    size_t n;
} row_pair;

static double difference(const row_pair *row, size_t i) {
    if (!isfinite(row->expected[i]) || !isfinite(row->actual[i]))
        return isfinite(row->expected[i]) == isfinite(row->actual[i]) ? 0 : INFINITY;
    return fabs((double)row->actual[i] - row->expected[i]);
}

static double length_of(const float *values, const float *less, size_t n) {
    double squares = 0;
    for (size_t i = 0; i < n; i++) {
        const double value = values[i] - (less ? (double)less[i] : 0);
        squares += isfinite(value) ? value * value : 0;
    }
    return sqrt(squares);
}

/* The error of an accumulated result is relative to what was added, so that a large residual hides
 * nothing. The addition also loses a few F32 roundings of the residual, for which this allows 2^-20
 * of it at TOLERANCE_OF_F16. */
static double row_size(const row_pair *row) {
    const double residual = row->before ? length_of(row->before, NULL, row->n) : 0;
    return length_of(row->expected, row->before, row->n) + 0x1p-10 * residual;
}

static double relative_error(const row_pair *row) {
    double squares = 0;
    for (size_t i = 0; i < row->n; i++)
        squares += difference(row, i) * difference(row, i);
    return squares == 0 ? 0 : sqrt(squares) / row_size(row);
}

/* The rows of one buffer, summed up for the report. */
typedef struct {
    double worst_error;            /* Over all rows. */
    double wrong_error, tolerance; /* Those of the worst row that is wrong. */
    int32_t n_rows, n_wrong, first_wrong, last_wrong;
    char worst[256];
} row_tally;

static void describe_row(row_tally *tally, const row_pair *row, int32_t index) {
    const double notable = 3 * tally->tolerance * row_size(row) / sqrt((double)row->n);
    size_t worst = 0, first = 0, last = 0, n_notable = 0;
    for (size_t i = 0; i < row->n; i++) {
        worst = difference(row, i) > difference(row, worst) ? i : worst;
        if (difference(row, i) <= notable)
            continue;
        first = n_notable++ ? first : i;
        last = i;
    }
    snprintf(
        tally->worst, sizeof tally->worst,
        "in row %d, %zu of %zu values are far off, from [%zu] to [%zu]; [%zu] is %.6g, not %.6g",
        index, n_notable, row->n, first, last, worst, row->actual[worst], row->expected[worst]);
}

static void tally_row(row_tally *tally, const row_pair *row, int32_t index, double tolerance) {
    const double error = relative_error(row);
    tally->n_rows++;
    tally->worst_error = MAX(tally->worst_error, error);
    if (error <= tolerance)
        return;
    tally->first_wrong = tally->n_wrong++ ? tally->first_wrong : index;
    tally->last_wrong = index;
    if (error <= tally->wrong_error)
        return;
    tally->wrong_error = error;
    tally->tolerance = tolerance;
    describe_row(tally, row, index);
}

static void report_rows(outcome *v, const row_tally *tally, const char *name) {
    if (tally->n_wrong)
        outcome_fail(v, "%s: error %.3g exceeds %.3g in %d of %d compared rows (%d to %d); %s",
                     name, tally->wrong_error, tally->tolerance, tally->n_wrong, tally->n_rows,
                     tally->first_wrong, tally->last_wrong, tally->worst);
}

static row_pair pair_of(const comparison *c, const op_buffer *buffer, int32_t r) {
    return (row_pair){
        buffer_row(&c->expected->op, buffer, r), buffer_row(&c->actual->op, buffer, r),
        buffer->properties & BUFFER_READ ? buffer_row(&c->start->op, buffer, r) : NULL,
        buffer->row_bytes / sizeof(float)};
}

static row_tally tally_floats(const comparison *c, const op_buffer *buffer, size_t output) {
    const op *start = &c->start->op;
    row_tally tally = {0};
    for (int32_t r = 0; r < start->n_rows; r++) {
        const row_pair row = pair_of(c, buffer, r);
        const double spread = c->rounding ? c->rounding->spreads[output * start->n_rows + r] : 0;
        if (row_is_sampled(start, c->row_stride, r))
            tally_row(&tally, &row, r,
                      c->tolerance + (spread > 0 ? SPREAD_FACTOR * spread / row_size(&row) : 0));
    }
    return tally;
}

/* Rows that were not compared must be finite, and the gaps between rows untouched. */
static void compare_the_rest(outcome *v, const comparison *c, const op_buffer *buffer) {
    const op *start = &c->start->op;
    for (int32_t r = 0; r < start->n_rows; r++) {
        const row_pair row = pair_of(c, buffer, r);
        for (size_t i = 0; !row_is_sampled(start, c->row_stride, r) && i < row.n; i++)
            if (!isfinite(row.actual[i]))
                outcome_fail(v, "%s: row %d [%zu] is not finite", buffer->name, r, i);
        const size_t gap = r + 1 < start->n_rows ? buffer->stride_bytes - buffer->row_bytes : 0;
        const char *was = (const char *)buffer_row(start, buffer, r) + buffer->row_bytes;
        if (memcmp((const char *)(row.actual + row.n), was, gap) != 0)
            outcome_fail(v, "%s: the gap after row %d was written", buffer->name, r);
    }
}

static bool needs_sample(const expectation *rounding, const row_tally *tally) {
    return rounding && tally->n_wrong && isfinite(tally->wrong_error) &&
           rounding->n_samples < (tally->wrong_error < FAR_OFF ? MAX_SAMPLES : 1);
}

gloam_status compare_outputs(outcome *v, const comparison *c, gloam_error *error) {
    const buffer_list outputs = op_data_buffers(c->start, BUFFER_WRITTEN | BUFFER_FLOATS);
    for (size_t i = 0; i < outputs.count && !v->fault[0]; i++) {
        row_tally tally = tally_floats(c, &outputs.at[i], i);
        while (needs_sample(c->rounding, &tally)) {
            TRY(expectation_sample(c->rounding, error));
            tally = tally_floats(c, &outputs.at[i], i);
        }
        report_rows(v, &tally, outputs.at[i].name);
        compare_the_rest(v, c, &outputs.at[i]);
        v->worst_error = MAX(v->worst_error, tally.worst_error);
    }
    return GLOAM_OK;
}

/* The widest step between two codes of a cache type, as a share of the largest value. */
static double encoding_step(tensor_type type) {
    switch (type) {
    case TYPE_F32: return 0;
    case TYPE_F16: return 0x1p-10;
    case TYPE_BF16: return 0x1p-7;
    case TYPE_Q8_0: return 1.0 / 127;
    case TYPE_Q5_0:
    case TYPE_Q5_1: return 2.0 / 31;
    case TYPE_IQ4_NL: return 24.0 / 127;
    default: return 2.0 / 15;
    }
}

/* Two F32 results differ by a share `eps` of a value before they are encoded. That takes a value
 * across a step with the probability eps / step, and so adds eps * step to its mean squared
 * error. A tie for a block's largest value can also encode that block afresh, at step^2 / 6 a
 * value. */
static double stored_tolerance(const row_pair *row, tensor_type type) {
    double largest = 0;
    for (size_t i = 0; i < row->n; i++)
        largest = fmax(largest, fabsf(row->expected[i]));
    const double eps = TOLERANCE_OF_F32, n = (double)row->n;
    const double step =
        largest > 0 && isfinite(largest) ? encoding_step(type) * largest / row_size(row) : 0;
    return eps + sqrt(SPREAD_FACTOR * SPREAD_FACTOR * eps * sqrt(n) * step + 8 * step * step);
}

static gloam_status compare_cache(outcome *v, const comparison *c, gloam_error *error) {
    const cache_rows *start = op_cache(&c->start->op), *expected = op_cache(&c->expected->op),
                     *actual = op_cache(&c->actual->op);
    const row_places *places = op_places(&c->start->op);
    const size_t width = start->width, row_bytes = start->row_bytes;
    float *values = malloc(2 * width * sizeof *values);
    if (!values)
        return FAIL_MEMORY(error);
    const quant_format *format = quant_format_of(start->type);
    row_tally tally = {0};
    for (int32_t r = 0; r < c->start->op.n_rows; r++) {
        if (!cache_stores_at(start, places->positions[r]))
            continue;
        format->decode(values, cache_row(expected, places, r, places->positions[r]), width);
        format->decode(values + width, cache_row(actual, places, r, places->positions[r]), width);
        const row_pair row = {values, values + width, NULL, width};
        tally_row(&tally, &row, r, stored_tolerance(&row, start->type));
    }
    free(values);
    report_rows(v, &tally, "stored row");
    for (size_t r = 0; r < c->start->extent.n_cache_rows; r++) {
        const char *was = (const char *)start->data + r * row_bytes;
        if (memcmp((const char *)actual->data + r * row_bytes, was, row_bytes) != 0 &&
            memcmp((const char *)expected->data + r * row_bytes, was, row_bytes) == 0)
            outcome_fail(v, "cache row %zu was written, though no row stands there", r);
    }
    return GLOAM_OK;
}

static void compare_states(outcome *v, const comparison *c) {
    const buffer_list states = op_data_buffers(c->start, BUFFER_STATE);
    for (const op_buffer *b = states.at; b < states.at + states.count; b++) {
        row_tally tally = {0};
        for (size_t s = 0; s < b->n_rows; s++) {
            const row_pair row = {buffer_row(&c->expected->op, b, s),
                                  buffer_row(&c->actual->op, b, s), NULL,
                                  b->row_bytes / sizeof(float)};
            tally_row(&tally, &row, (int32_t)s, c->tolerance);
        }
        report_rows(v, &tally, b->name);
    }
}

/* Integer outputs other than routes and selections must be equal. */
static void compare_integers(outcome *v, const comparison *c) {
    const buffer_list outputs = op_data_buffers(c->start, ROWS_OUT);
    for (const op_buffer *b = outputs.at; b < outputs.at + outputs.count; b++)
        for (int32_t r = 0; !(b->properties & BUFFER_FLOATS) && r < c->start->op.n_rows; r++) {
            const int32_t *expected = buffer_row(&c->expected->op, b, r);
            const int32_t *actual = buffer_row(&c->actual->op, b, r);
            for (size_t i = 0; i < b->row_bytes / sizeof *actual; i++)
                if (row_is_sampled(&c->start->op, c->row_stride, r) && actual[i] != expected[i])
                    outcome_fail(v, "%s: row %d has %d, not %d", b->name, r, actual[i],
                                 expected[i]);
        }
}

gloam_status compare_results(outcome *v, const comparison *c, gloam_error *error) {
    *v = (outcome){0};
    const op_layout layout = op_layout_of(&c->start->op, c->start->extent);
    if (layout.cache)
        TRY(compare_cache(v, c, error));
    compare_states(v, c);
    if (v->fault[0])
        return GLOAM_OK;
    if (layout.chooses)
        return (layout.routes ? compare_routes : compare_selections)(v, c, error);
    compare_integers(v, c);
    return compare_outputs(v, c, error);
}

static comparison comparison_with(expectation *e, const op_data *actual) {
    return (comparison){e->start,
                        &e->result,
                        actual,
                        e->row_stride,
                        op_definition_of(actual->op.kind)->tolerance,
                        .rounding = e};
}

/* A cache value that rounds to the neighbouring code changes every row that attends to it. So if
 * the stored rows are within tolerance but differ from the reference's, the reference runs again on
 * the kernel's own cache. */
static gloam_status compare_on_own_cache(outcome *v, const expectation *e, const op_data *actual,
                                         gloam_error *error) {
    op_data start = {.op = e->start->op, .extent = e->start->extent};
    ((cache_rows *)op_cache(&start.op))->data = op_cache(&actual->op)->data;
    expectation own;
    const simulation rounding = {.int8 = e->rounding.int8, .keeps_cache = true};
    gloam_status status = expectation_open(&own, &start, rounding, e->row_stride, error);
    const comparison c = comparison_with(&own, actual);
    if (status == GLOAM_OK)
        status = compare_results(v, &c, error);
    expectation_close(&own);
    return status;
}

gloam_status compare_with_reference(outcome *v, expectation *e, const op_data *actual,
                                    gloam_error *error) {
    const comparison c = comparison_with(e, actual);
    TRY(compare_results(v, &c, error));
    const cache_rows *cache = op_cache(&actual->op);
    if (!v->fault[0] || !cache ||
        memcmp(cache->data, op_cache(&e->result.op)->data,
               e->start->extent.n_cache_rows * cache->row_bytes) == 0)
        return GLOAM_OK;
    outcome stored = {0};
    TRY(compare_cache(&stored, &c, error));
    return stored.fault[0] ? GLOAM_OK : compare_on_own_cache(v, e, actual, error);
}

/* The entries after a selection's last position are undefined. */
static size_t meaningful_bytes(const op *o, const op_buffer *buffer, size_t row) {
    if (buffer->field != offsetof(op, index.selected.positions) || o->kind != OP_INDEX)
        return buffer->row_bytes;
    return MIN((size_t)o->index.selected.counts[row] * sizeof(int32_t), buffer->row_bytes);
}

outcome compare_bits(const op_data *expected, const op_data *actual) {
    outcome v = {0};
    const buffer_list outputs = op_data_buffers(expected, BUFFER_WRITTEN);
    for (const op_buffer *b = outputs.at; b < outputs.at + outputs.count; b++) {
        for (size_t r = 0; r < b->n_rows && !v.fault[0]; r++) {
            const char *wanted = buffer_row(&expected->op, b, r);
            const char *got = buffer_row(&actual->op, b, r);
            const size_t bytes = meaningful_bytes(&expected->op, b, r);
            if (memcmp(wanted, got, bytes) == 0)
                continue;
            const row_pair row = {(const float *)wanted, (const float *)got, NULL,
                                  bytes / sizeof(float)};
            const double error = b->properties & BUFFER_FLOATS ? relative_error(&row) : 1;
            /* NaNs need not be the same NaN. */
            if (error != 0)
                outcome_fail(&v, "%s differs in row %zu (by %.3g)", b->name, r, error);
        }
    }
    return v;
}
