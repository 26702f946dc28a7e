/* The conformance suite: every variant of a back end on every case of the catalogue. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/selector.h"
#include "base/buffer.h"
#include "base/pool.h"
#include "base/random.h"
#include "base/sizes.h"
#include "check/cases.h"
#include "check/check.h"
#include "check/compare.h"

enum { MAX_PENDING = 8, MAX_REASONS = 4 };

static const double REFERENCE_FLOPS = 1.5e9; /* For one case. It keeps the suite short. */
/* A fused and an unfused kernel multiply the same numbers, and differ only in where they round. */
static const double UNFUSED_TOLERANCE = 3e-3;

typedef struct {
    size_t n_passed, n_failed, n_near_ties;
    double worst_error;
    struct {
        char text[160];
        size_t n_cases;
    } reasons[MAX_REASONS];
} variant_tally;

/* A case with the reference's results. */
typedef struct {
    const check_case *spec;
    char name[OP_TEXT_BYTES];
    case_data data;
    expectation expected;
    gloam_status status;
    gloam_error error;
} solved_case;

typedef struct {
    backend *device;
    const check_filter *filter;
    check_report *report;
    variant_tally *tallies; /* [n_variants] */
    op_data *results;       /* [n_variants], for the current case. */
    solved_case pending[MAX_PENDING];
    size_t n_pending;
} suite;

/* The seed comes from the name, so that a case's contents stay the same when others are added. */
static void solve(void *context, size_t index, int thread) {
    (void)thread;
    suite *s = context;
    solved_case *c = &s->pending[index];
    const op *o = &c->data.start.op;
    c->status = case_fill(&c->data, c->spec, random_hash(0, c->name), &c->error);
    if (c->status == GLOAM_OK)
        c->status = expectation_open(&c->expected, &c->data.start, rounding_of(s->device, o),
                                     row_stride_for(o, REFERENCE_FLOPS), &c->error);
    /* Products in 8 bits nearly always need a sample, and here the threads share that work. */
    if (c->status == GLOAM_OK && c->expected.rounding.int8 && c->data.weights[0])
        c->status = expectation_sample(&c->expected, &c->error);
}

/* Runs `placed` from the state `start`, and opens `result` on the host. */
static gloam_status run_from(op_data *result, op_data *placed, const op_data *start,
                             const variant *v, bool replayed, gloam_error *error) {
    TRY(op_data_copy(placed, start, BUFFER_WRITTEN, error));
    TRY(op_data_run(placed, v, replayed, error));
    TRY(op_data_open(result, NULL, start, BUFFER_WRITTEN, error));
    return op_data_copy(result, placed, BUFFER_WRITTEN, error);
}

/* Checks that a second run has the same bits. In decode, that run is recorded and has another
 * max_length. */
static gloam_status check_repeat(outcome *found, const solved_case *c, const op_data *placed,
                                 const op_data *result, const variant *v, gloam_error *error) {
    op_data longer = *placed, again = {0};
    const bool decode = placed->op.pass == PASS_DECODE;
    row_places *places = decode ? op_places(&longer.op) : NULL;
    if (places)
        places->max_length = c->data.longest;
    const gloam_status status = run_from(&again, &longer, &c->data.start, v, decode, error);
    const outcome bits = status == GLOAM_OK ? compare_bits(result, &again) : (outcome){0};
    if (bits.fault[0])
        outcome_fail(found, "run again%s, %s", places ? " with a larger max_length" : "",
                     bits.fault);
    op_data_close(&again);
    return status;
}

/* The cache and the states stay as the batch left them, since a row sees the rows before it. */
static gloam_status run_alone(op_data *result, op_data *alone, const op_data *placed,
                              const op_data *row, const variant *v, gloam_error *error) {
    op_data like = *placed;
    like.op.n_rows = 1;
    if (op_places(&like.op))
        op_places(&like.op)->max_length = op_places(&row->op)->max_length;
    TRY(op_data_open(alone, placed->home, &like, BUFFER_PER_ROW, error));
    TRY(op_data_copy(alone, row, BUFFER_PER_ROW, error));
    TRY(op_data_run(alone, v, false, error));
    TRY(op_data_open(result, NULL, row, BUFFER_WRITTEN, error));
    return op_data_copy(result, alone, BUFFER_WRITTEN, error);
}

static gloam_status check_alone(outcome *found, const solved_case *c, const op_data *placed,
                                const op_data *result, int32_t r, const variant *v,
                                gloam_error *error) {
    const op_data row = op_data_row(&c->data.start, r);
    op_data in_batch = op_data_row(result, r);
    in_batch.extent.n_states = 0; /* A state depends on where its last segment began. */
    op_data alone = {0}, again = {0};
    const gloam_status status = run_alone(&again, &alone, placed, &row, v, error);
    const outcome bits = status == GLOAM_OK ? compare_bits(&in_batch, &again) : (outcome){0};
    if (bits.fault[0])
        outcome_fail(found, "row %d run alone: %s", r, bits.fault);
    op_data_close(&again);
    op_data_close(&alone);
    return status;
}

static gloam_status check_variant(outcome *found, suite *s, solved_case *c, op_data *placed,
                                  size_t index, gloam_error *error) {
    const variant *v = &s->device->variants[index];
    const op *o = &placed->op;
    op_data *result = &s->results[index];
    TRY(run_from(result, placed, &c->data.start, v, false, error));
    TRY(compare_with_reference(found, &c->expected, result, error));
    const bool decode = o->pass == PASS_DECODE;
    if (!found->fault[0] && (decode || !s->filter->small))
        TRY(check_repeat(found, c, placed, result, v, error));
    const int32_t first = s->filter->small ? o->n_rows - 1 : 0;
    for (int32_t r = first; decode && o->n_rows > 1 && r < o->n_rows && !found->fault[0]; r++)
        TRY(check_alone(found, c, placed, result, r, v, error));
    return GLOAM_OK;
}

static void record(suite *s, const solved_case *c, size_t index, const outcome *found) {
    variant_tally *tally = &s->tallies[index];
    report_result(s->report, &s->device->variants[index], c->name, found->fault);
    if (found->fault[0]) {
        tally->n_failed++;
        return;
    }
    tally->n_passed++;
    tally->n_near_ties += found->n_near_ties;
    tally->worst_error = MAX(tally->worst_error, found->worst_error);
}

static void record_skip(suite *s, size_t index, const char *reason) {
    variant_tally *tally = &s->tallies[index];
    size_t i = 0;
    while (i < MAX_REASONS - 1 && tally->reasons[i].n_cases &&
           strncmp(tally->reasons[i].text, reason, sizeof tally->reasons[i].text - 1) != 0)
        i++;
    const bool mixed = tally->reasons[i].n_cases && i == MAX_REASONS - 1 &&
                       strcmp(tally->reasons[i].text, reason) != 0;
    snprintf(tally->reasons[i].text, sizeof tally->reasons[i].text, "%s",
             mixed ? "other reasons" : reason);
    tally->reasons[i].n_cases++;
    s->report->n_skipped++;
}

static bool is_unfused_form(const char *name, const char *of) {
    const size_t length = strlen(of);
    return (strcmp(of, "fused") == 0 && strcmp(name, "unfused") == 0) ||
           (strncmp(name, of, length) == 0 && strcmp(name + length, "-unfused") == 0);
}

/* Compares a variant's result with that of its fused or unfused twin, if that has one by now. */
static gloam_status check_twin(outcome *found, const suite *s, const solved_case *c, size_t index,
                               gloam_error *error) {
    const variant *variants = s->device->variants;
    for (size_t i = 0; i < index; i++) {
        if (!s->results[i].op.n_rows || !(is_unfused_form(variants[i].name, variants[index].name) ||
                                          is_unfused_form(variants[index].name, variants[i].name)))
            continue;
        const comparison twins = {&c->data.start, &s->results[i], &s->results[index], 1,
                                  .tolerance = UNFUSED_TOLERANCE};
        outcome between;
        TRY(compare_results(&between, &twins, error));
        if (between.fault[0])
            outcome_fail(found, "against %s, %s", variants[i].name, between.fault);
    }
    return GLOAM_OK;
}

static gloam_status try_variant(suite *s, solved_case *c, op_data *placed, size_t index,
                                gloam_error *error) {
    const variant *v = &s->device->variants[index];
    if (s->report->verbose)
        report_line(s->report, "run  [%s] %s", v->name, c->name);
    outcome found = {0};
    gloam_status status = check_variant(&found, s, c, placed, index, error);
    if (status == GLOAM_OK)
        status = check_twin(&found, s, c, index, error);
    if (status != GLOAM_OK)
        outcome_fail(&found, "%s", error ? error->message : "the run failed");
    record(s, c, index, &found);
    if (found.fault[0])
        op_data_close(&s->results[index]);
    /* Only a device that stays broken ends the suite. */
    return status == GLOAM_OK ? GLOAM_OK : s->device->finish(s->device, error);
}

static const char *reason_to_skip(const suite *s, const variant *v, const op *o) {
    return o->pass == PASS_DECODE && o->n_rows > s->device->decode_rows
               ? "more rows than a decode pass can have"
               : variant_unsupported(v, s->device, o);
}

static gloam_status try_variants(suite *s, solved_case *c, op_data *placed, gloam_error *error) {
    for (size_t i = 0; i < s->device->n_variants; i++) {
        const variant *v = &s->device->variants[i];
        const op *o = &c->data.start.op;
        if (!filter_passes_variant(s->filter, v, o))
            continue;
        const char *reason = reason_to_skip(s, v, o);
        if (reason) {
            record_skip(s, i, reason);
            continue;
        }
        if (!placed->home) {
            TRY(op_data_clone(placed, s->device, &c->data.start, BUFFER_ANY, error));
            TRY(op_data_upload(placed, error));
        }
        TRY(try_variant(s, c, placed, i, error));
    }
    return GLOAM_OK;
}

static gloam_status run_case(suite *s, solved_case *c, gloam_error *error) {
    op_data placed = {0};
    const gloam_status status = c->status == GLOAM_OK
                                    ? try_variants(s, c, &placed, error)
                                    : FAIL(error, c->status, "%s", c->error.message);
    if (status != GLOAM_OK)
        error_prefix(error, "%s", c->name);
    op_data_close(&placed);
    for (size_t i = 0; i < s->device->n_variants; i++)
        op_data_close(&s->results[i]);
    return status;
}

/* The reference works on the pending cases in parallel; the back end then takes them in order. */
static gloam_status run_pending(suite *s, thread_pool *pool, gloam_error *error) {
    pool_for(pool, s->n_pending, solve, s);
    gloam_status status = GLOAM_OK;
    for (size_t i = 0; i < s->n_pending; i++) {
        if (status == GLOAM_OK)
            status = run_case(s, &s->pending[i], error);
        expectation_close(&s->pending[i].expected);
        case_free(&s->pending[i].data);
    }
    s->n_pending = 0;
    return status;
}

static bool wanted(const suite *s, const solved_case *c) {
    const op *shape = &c->spec->shape;
    if ((s->filter->small && c->spec->traits & TRAIT_LARGE) ||
        !filter_passes_case(s->filter, shape->kind, c->name))
        return false;
    for (size_t i = 0; i < s->device->n_variants; i++)
        if (filter_passes_variant(s->filter, &s->device->variants[i], shape))
            return true;
    return false;
}

/* Lists the operations that a case will run, without their data. */
static void list_runs(buffer *ops, const suite *s, const check_case *spec) {
    for (size_t i = 0; i < s->device->n_variants; i++) {
        op o = spec->shape;
        o.variant = &s->device->variants[i];
        if (op_places(&o))
            op_places(&o)->max_length = spec->depth + o.n_rows;
        if (!filter_passes_variant(s->filter, o.variant, &o) || reason_to_skip(s, o.variant, &o))
            continue;
        buffer_append(ops, &o, sizeof o);
        o.n_rows = 1;
        if (o.pass == PASS_DECODE)
            buffer_append(ops, &o, sizeof o);
    }
}

/* A back end that compiles its kernels at run time can then compile all of them in parallel. The
 * program is not replayed, so it is not recorded, and its pointers are not followed. */
static void prepare_cases(const suite *s, const case_list *cases) {
    buffer ops = {0};
    for (size_t i = 0; i < cases->count; i++) {
        solved_case c = {.spec = &cases->at[i]};
        case_describe(c.name, c.spec);
        if (wanted(s, &c))
            list_runs(&ops, s, c.spec);
    }
    program all = {(op *)(void *)ops.data, .n_ops = ops.length / sizeof(op)};
    if (all.n_ops > 0)
        s->device->prepare(s->device, &all);
    buffer_free(&ops);
}

static gloam_status run_cases(suite *s, const case_list *cases, thread_pool *pool,
                              gloam_error *error) {
    if (s->device->prepare)
        prepare_cases(s, cases);
    size_t n_wanted = 0;
    for (size_t i = 0; i < cases->count; i++) {
        solved_case *c = &s->pending[s->n_pending];
        *c = (solved_case){.spec = &cases->at[i]};
        case_describe(c->name, c->spec);
        if (!wanted(s, c))
            continue;
        n_wanted++;
        if (++s->n_pending == MAX_PENDING)
            TRY(run_pending(s, pool, error));
    }
    if (!n_wanted)
        return FAIL(error, GLOAM_ERROR_INPUT, "no case and variant of %s match the filter",
                    s->device->name);
    return run_pending(s, pool, error);
}

static void summarize(const suite *s) {
    for (size_t i = 0; i < s->device->n_variants; i++) {
        const variant *v = &s->device->variants[i];
        const variant_tally *tally = &s->tallies[i];
        if (!tally->n_passed && !tally->n_failed && !tally->reasons[0].n_cases)
            continue;
        report_line(s->report,
                    "%-9s %-20s %4zu passed %4zu failed   worst error %.1e, %zu near ties",
                    op_kind_name(v->kind), v->name, tally->n_passed, tally->n_failed,
                    tally->worst_error, tally->n_near_ties);
        for (size_t r = 0; r < MAX_REASONS && tally->reasons[r].n_cases; r++)
            report_line(s->report, "%30s %4zu skipped: %s", "", tally->reasons[r].n_cases,
                        tally->reasons[r].text);
    }
}

gloam_status check_cases(check_report *report, backend *device, const check_filter *filter,
                         const case_list *cases, gloam_error *error) {
    suite s = {.device = device,
               .filter = filter,
               .report = report,
               .tallies = calloc(device->n_variants, sizeof *s.tallies),
               .results = calloc(device->n_variants, sizeof *s.results)};
    thread_pool *pool = NULL;
    gloam_status status = s.tallies && s.results ? pool_open(&pool, 0, error) : FAIL_MEMORY(error);
    if (status == GLOAM_OK) {
        status = run_cases(&s, cases, pool, error);
        summarize(&s);
    }
    pool_close(pool);
    free(s.results);
    free(s.tallies);
    return status;
}

gloam_status check_kernels(check_report *report, backend *device, const check_filter *filter,
                           gloam_error *error) {
    case_list cases = {0};
    gloam_status status = case_catalogue(&cases, error);
    if (status == GLOAM_OK)
        status = check_cases(report, device, filter, &cases, error);
    free(cases.at);
    return status;
}
