#include "check/model.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/sizes.h"
#include "check/watch.h"

enum { N_DECODE_STEPS = 3 };

/* Two tokens are nearly tied if their logits are this close. One changed expert or key can move a
 * logit by tenths. */
static const float TOKEN_NEAR_TIE = 0.5F;

static void random_tokens(int32_t *tokens, int32_t n, const gloam_model *model) {
    for (int32_t i = 0; i < n; i++)
        tokens[i] = (int32_t)(random_at(1, i) % (uint64_t)model->config.n_vocabulary);
}

static segment one_output(sequence *s, const int32_t *tokens, int32_t n_tokens, pass_kind pass,
                          int32_t *chosen) {
    return (segment){.sequence = s,
                     .tokens = tokens,
                     .n_tokens = n_tokens,
                     .pass = pass,
                     .outputs = OUTPUT_LAST,
                     .chosen = chosen};
}

gloam_status check_model(check_report *report, engine *e, const gloam_model *model,
                         gloam_error *error) {
    const int32_t n_positions = MIN(CHECK_MODEL_POSITIONS, engine_plan_of(e)->context);
    const int32_t n_prompt = MAX(n_positions - N_DECODE_STEPS, 1);
    int32_t tokens[CHECK_MODEL_POSITIONS], chosen;
    random_tokens(tokens, n_positions, model);
    sequence *s;
    TRY(sequence_create(&s, e, error));
    segment segments[1 + N_DECODE_STEPS] = {one_output(s, tokens, n_prompt, PASS_PREFILL, &chosen)};
    size_t n_segments = 1;
    for (int32_t p = n_prompt; p < n_positions; p++)
        segments[n_segments++] = one_output(s, &tokens[p], 1, PASS_DECODE, &chosen);
    const gloam_status status =
        watch_steps(report, e, WATCH_REFERENCE, segments, n_segments, error);
    sequence_free(s);
    return status;
}

/* In `first` and `second`, element 0 is the token at `depth`, and greedy choices follow it. */
typedef struct {
    check_report *report;
    engine *engine;
    sequence *sequence;
    int32_t depth, n_tokens, n_vocabulary;
    int32_t *prompt, *first, *second;
    segment *segments;
    float *logits; /* [n_tokens, n_vocabulary], for a sparse model */
} replay;

static gloam_status decode_greedily(int32_t *tokens, const replay *r, gloam_error *error) {
    sequence_truncate(r->sequence, r->depth);
    tokens[0] = r->prompt[r->depth];
    for (int32_t i = 0; i < r->n_tokens; i++) {
        const segment step = one_output(r->sequence, &tokens[i], 1, PASS_DECODE, &tokens[i + 1]);
        TRY(engine_step(r->engine, &step, 1, error));
    }
    return GLOAM_OK;
}

static int32_t count_equal(const replay *r) {
    int32_t n_equal = 0;
    for (int32_t i = 1; i <= r->n_tokens; i++)
        n_equal += r->first[i] == r->second[i];
    return n_equal;
}

static const char *count_check(check_report *report, bool passed) {
    ++*(passed ? &report->n_passed : &report->n_failed);
    return passed ? "" : "FAIL ";
}

/* The masked run is fed the first run's tokens, so that every choice is compared, even after a near
 * tie. */
static gloam_status check_masked(const replay *r, gloam_error *error) {
    const int32_t n_rows = engine_plan_of(r->engine)->decode_rows;
    size_t n_segments = 0;
    for (int32_t i = 0; i < r->n_tokens; i += n_rows)
        r->segments[n_segments++] = (segment){.sequence = r->sequence,
                                              .tokens = &r->first[i],
                                              .n_tokens = MIN(n_rows, r->n_tokens - i),
                                              .pass = PASS_DECODE,
                                              .outputs = OUTPUT_ALL,
                                              .chosen = &r->second[i + 1],
                                              .logits = r->logits + (size_t)i * r->n_vocabulary};
    sequence_truncate(r->sequence, r->depth);
    TRY(watch_steps(r->report, r->engine, WATCH_MASKED, r->segments, n_segments, error));
    float widest = 0;
    for (int32_t i = 0; i < r->n_tokens; i++) {
        const float *logits = r->logits + (size_t)i * r->n_vocabulary;
        widest = fmaxf(widest, logits[r->second[i + 1]] - logits[r->first[i + 1]]);
    }
    report_line(r->report,
                "%sdepth %d: %d of %d tokens equal under masked attention; the rest are within "
                "%.3f of the best logit",
                count_check(r->report, widest <= TOKEN_NEAR_TIE), r->depth, count_equal(r),
                r->n_tokens, widest);
    return GLOAM_OK;
}

static gloam_status run_replay(const replay *r, gloam_error *error) {
    const segment prefill = {
        .sequence = r->sequence, .tokens = r->prompt, .n_tokens = r->depth, .pass = PASS_PREFILL};
    if (r->depth)
        TRY(engine_step(r->engine, &prefill, 1, error));
    sequence_checkpoint(r->sequence); /* Each run below goes back to here. */
    report_line(r->report, "depth %d: one decode step against the reference", r->depth);
    const segment step = one_output(r->sequence, &r->prompt[r->depth], 1, PASS_DECODE, r->first);
    TRY(watch_steps(r->report, r->engine, WATCH_REFERENCE, &step, 1, error));
    TRY(decode_greedily(r->first, r, error));
    TRY(decode_greedily(r->second, r, error));
    report_line(r->report, "%sdepth %d: %d of %d greedy tokens equal in two runs",
                count_check(r->report, count_equal(r) == r->n_tokens), r->depth, count_equal(r),
                r->n_tokens);
    return r->logits ? check_masked(r, error) : GLOAM_OK;
}

gloam_status check_depth(check_report *report, engine *e, const gloam_model *model, int32_t depth,
                         int32_t n_tokens, gloam_error *error) {
    const size_t n_vocabulary = model->config.n_vocabulary;
    const bool sparse = model->config.index_top_k > 0;
    replay r = {.report = report,
                .engine = e,
                .depth = depth,
                .n_tokens = n_tokens,
                .n_vocabulary = model->config.n_vocabulary,
                .prompt = calloc((size_t)depth + 1, sizeof *r.prompt),
                .first = calloc((size_t)n_tokens + 1, sizeof *r.first),
                .second = calloc((size_t)n_tokens + 1, sizeof *r.second),
                .segments =
                    calloc(CEIL_DIV(n_tokens, engine_plan_of(e)->decode_rows), sizeof *r.segments),
                .logits = sparse ? calloc(n_tokens * n_vocabulary, sizeof *r.logits) : NULL};
    gloam_status status = r.prompt && r.first && r.second && r.segments && (r.logits || !sparse)
                              ? sequence_create(&r.sequence, e, error)
                              : FAIL_MEMORY(error);
    if (status == GLOAM_OK) {
        random_tokens(r.prompt, depth + 1, model);
        status = run_replay(&r, error);
    }
    sequence_free(r.sequence);
    free(r.logits);
    free(r.segments);
    free(r.second);
    free(r.first);
    free(r.prompt);
    return status;
}
