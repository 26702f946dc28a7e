#include "check/judge.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/formulas.h"
#include "base/sizes.h"

/* Rounding activations to int8 costs 0.4 to 0.9 % in each matrix product, and rounding to F16 far
 * less. One wrong index in a row of 2048 costs 3 %. */
double judge_tolerance(op_kind kind) {
    static const double tolerances[OP_KIND_COUNT] = {
        [OP_EMBED] = 1e-6,   [OP_NORMALIZE] = 1e-5, [OP_PROJECT] = 0.015, [OP_ATTEND] = 0.02,
        [OP_GROUPED] = 0.01, [OP_ROUTE] = 1e-4,     [OP_EXPERTS] = 0.03,  [OP_SAMPLE] = 1e-4};
    return tolerances[kind];
}

/* Room for a few values that fall on the other side of a rounding step. */
static double cache_tolerance(tensor_type type) {
    switch (type) {
    case TYPE_F32: return 1e-4;
    case TYPE_F16: return 1e-3;
    case TYPE_BF16:
    case TYPE_Q8_0: return 6e-3;
    default: return 0.06;
    }
}

void verdict_fail(verdict *v, const char *format, ...) {
    if (v->fault[0])
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(v->fault, sizeof v->fault, format, arguments);
    va_end(arguments);
}

typedef struct {
    const float *expected, *actual;
    const float *before; /* what the result was added to, or NULL */
    size_t n;
} row_pair;

static double difference(const row_pair *row, size_t i) {
    if (!isfinite(row->expected[i]) || !isfinite(row->actual[i]))
        return isfinite(row->expected[i]) == isfinite(row->actual[i]) ? 0 : INFINITY;
    return fabs((double)row->actual[i] - row->expected[i]);
}

/* A sum is judged by what was added, so that a large residual hides nothing. */
static double row_size(const row_pair *row) {
    const double lost_in_sum = 1e-4;
    double squares = 0;
    for (size_t i = 0; i < row->n; i++) {
        const double before = row->before ? row->before[i] : 0;
        const double size = fabs(row->expected[i] - before) + lost_in_sum * fabs(before);
        squares += isfinite(size) ? size * size : 0;
    }
    return sqrt(squares);
}

static double relative_error(const row_pair *row) {
    double squares = 0;
    for (size_t i = 0; i < row->n; i++)
        squares += difference(row, i) * difference(row, i);
    return squares == 0 ? 0 : sqrt(squares) / row_size(row);
}

/* The rows of one buffer, summed up for the report. */
typedef struct {
    double tolerance, worst_error;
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

static void tally_row(row_tally *tally, const row_pair *row, int32_t index) {
    const double error = relative_error(row);
    tally->n_rows++;
    if (error > tally->tolerance) {
        tally->first_wrong = tally->n_wrong++ ? tally->first_wrong : index;
        tally->last_wrong = index;
        if (error > tally->worst_error)
            describe_row(tally, row, index);
    }
    tally->worst_error = MAX(tally->worst_error, error);
}

static void report_rows(verdict *v, const row_tally *tally, const char *name) {
    if (tally->n_wrong)
        verdict_fail(v, "%s: error %.3g exceeds %.3g in %d of %d compared rows (%d to %d); %s",
                     name, tally->worst_error, tally->tolerance, tally->n_wrong, tally->n_rows,
                     tally->first_wrong, tally->last_wrong, tally->worst);
}

static void judge_floats(verdict *v, const comparison *c, const op_buffer *buffer) {
    const op *start = &c->start->op;
    row_tally tally = {.tolerance = c->tolerance};
    for (int32_t r = 0; r < start->n_rows; r++) {
        const row_pair row = {
            buffer_row(&c->expected->op, buffer, r), buffer_row(&c->actual->op, buffer, r),
            buffer->properties & BUFFER_READ ? buffer_row(start, buffer, r) : NULL,
            buffer->row_bytes / sizeof(float)};
        if (row_is_sampled(start, c->row_stride, r))
            tally_row(&tally, &row, r);
        else
            for (size_t i = 0; i < row.n; i++)
                if (!isfinite(row.actual[i]))
                    verdict_fail(v, "%s: row %d [%zu] is not finite", buffer->name, r, i);
        const size_t gap = r + 1 < start->n_rows ? buffer->stride_bytes - buffer->row_bytes : 0;
        const char *was = (const char *)buffer_row(start, buffer, r) + buffer->row_bytes;
        if (memcmp((const char *)(row.actual + row.n), was, gap) != 0)
            verdict_fail(v, "%s: the gap after row %d was written", buffer->name, r);
    }
    if (tally.n_wrong) /* it says more than a lone NaN does */
        v->fault[0] = '\0';
    report_rows(v, &tally, buffer->name);
    v->worst_error = MAX(v->worst_error, tally.worst_error);
}

void judge_outputs(verdict *v, const comparison *c) {
    const buffer_list outputs = mirror_buffers(c->start, BUFFER_WRITTEN | BUFFER_FLOATS);
    for (size_t i = 0; i < outputs.count && !v->fault[0]; i++)
        judge_floats(v, c, &outputs.at[i]);
}

static gloam_status judge_cache(verdict *v, const comparison *c, gloam_error *error) {
    const cache_rows *start = op_cache(&c->start->op), *expected = op_cache(&c->expected->op),
                     *actual = op_cache(&c->actual->op);
    const row_places *places = op_places(&c->start->op);
    const size_t width = start->width, row_bytes = start->row_bytes;
    float *values = malloc(2 * width * sizeof *values);
    if (!values)
        return FAIL_MEMORY(error);
    const quant_format *format = quant_format_of(start->type);
    row_tally tally = {.tolerance = cache_tolerance(start->type)};
    for (int32_t r = 0; r < c->start->op.n_rows; r++) {
        format->decode(values, cache_row(expected, places, r, places->positions[r]), width);
        format->decode(values + width, cache_row(actual, places, r, places->positions[r]), width);
        tally_row(&tally, &(row_pair){values, values + width, NULL, width}, r);
    }
    free(values);
    report_rows(v, &tally, "stored row");
    for (size_t r = 0; r < c->start->reach.n_cache_rows; r++) {
        const char *was = (const char *)start->data + r * row_bytes;
        if (memcmp((const char *)actual->data + r * row_bytes, was, row_bytes) != 0 &&
            memcmp((const char *)expected->data + r * row_bytes, was, row_bytes) == 0)
            verdict_fail(v, "cache row %zu was written, though no row stands there", r);
    }
    return GLOAM_OK;
}

static void judge_tokens(verdict *v, const comparison *c) {
    const sample_op *expected = &c->expected->op.sample, *actual = &c->actual->op.sample;
    for (int32_t r = 0; r < c->start->op.n_rows; r++) {
        const sampling *how = &expected->how[r];
        if (row_is_sampled(&c->start->op, c->row_stride, r) &&
            actual->tokens[r] != expected->tokens[r])
            verdict_fail(v,
                         "row %d chose %d, not %d (temperature %g, top_k %d, top_p %g, min_p %g)",
                         r, actual->tokens[r], expected->tokens[r], how->temperature, how->top_k,
                         how->top_p, how->min_p);
    }
}

gloam_status judge_results(verdict *v, const comparison *c, gloam_error *error) {
    *v = (verdict){0};
    const op *o = &c->start->op;
    if (op_cache(o))
        TRY(judge_cache(v, c, error));
    if (v->fault[0])
        return GLOAM_OK;
    if (o->kind == OP_INDEX)
        return o->index.queries ? judge_selections(v, c, error) : GLOAM_OK;
    if (o->kind == OP_ROUTE)
        return judge_routes(v, c, error);
    if (o->kind == OP_SAMPLE)
        judge_tokens(v, c);
    judge_outputs(v, c);
    return GLOAM_OK;
}

/* What follows a selection's last position means nothing. */
static size_t meaningful_bytes(const op *o, const op_buffer *buffer, size_t row) {
    if (buffer->field != offsetof(op, index.selected.positions) || o->kind != OP_INDEX)
        return buffer->row_bytes;
    return MIN((size_t)o->index.selected.counts[row] * sizeof(int32_t), buffer->row_bytes);
}

verdict judge_bits(const mirror *expected, const mirror *actual) {
    verdict v = {0};
    const buffer_list outputs = mirror_buffers(expected, BUFFER_WRITTEN);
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
                verdict_fail(&v, "%s differs in row %zu (by %.3g)", b->name, r, error);
        }
    }
    return v;
}
