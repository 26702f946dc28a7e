#include <inttypes.h>
#include <stdlib.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "check/model.h"
#include "cli/commands/commands.h"
#include "cli/commands/profile.h"
#include "cli/models/load.h"
#include "cli/terminal/output.h"
#include "engine/engine.h"

/* Prefill is one step of many tokens, and decode many steps of one, each perhaps with drafts. */
typedef struct {
    pass_kind pass;
    int32_t n_tokens, depth, n_sequences, n_drafts;
} test;

typedef struct {
    double tokens_per_s, deviation, roofline_share;
    split_counts split; /* Counted over the timed runs. */
} result;

typedef struct {
    const options *args;
    gloam_model *model;
    engine *engine;
    peak_rates peak;
    segment *segments; /* There is one for each sequence. */
    int32_t *tokens;   /* [sequences, the test's n_tokens] */
    int32_t *checked;  /* [sequences, MAX_DRAFTS] */
    uint64_t random;
    json_t *results;
    check_report checks; /* For --report. */
} bench;

static int32_t n_steps(const test *t) {
    return t->pass == PASS_DECODE ? t->n_tokens : 1;
}

static int32_t largest(const number_list *list) {
    int32_t found = 0;
    for (size_t i = 0; i < list->count; i++)
        found = MAX(found, list->items[i]);
    return found;
}

static int32_t random_token(bench *b) {
    const uint64_t n_candidates = (uint64_t)tokenizer_n_candidates(b->model->tokenizer);
    return (int32_t)(random_next(&b->random) % n_candidates);
}

/* The drafts are computed, but random tokens are checked in their place: those of a synthetic model
 * could all be the same, and so share their experts. */
static gloam_status run_round(bench *b, const test *t, gloam_error *error) {
    for (int32_t i = 0; i < t->n_sequences; i++) {
        int32_t *checked = b->checked + (ptrdiff_t)i * MAX_DRAFTS;
        for (int32_t d = 0; d < t->n_drafts; d++)
            checked[d] = random_token(b);
        b->segments[i].forced_drafts = checked;
    }
    return engine_draft(b->engine, b->segments, (size_t)t->n_sequences, t->n_drafts, true, error);
}

/* As in the server, a pipeline decodes in groups, and starts a group's next step as soon as it has
 * finished the last. The final step waits for all. */
static gloam_status run_step(bench *b, const test *t, bool is_last, gloam_error *error) {
    const int32_t n_stages = engine_n_stages(b->engine);
    if (t->pass == PASS_PREFILL || n_stages == 1)
        return engine_step(b->engine, b->segments, (size_t)t->n_sequences, error);
    const int32_t n_most =
        MIN(CEIL_DIV(t->n_sequences, n_stages), engine_plan_of(b->engine)->decode_rows);
    for (int32_t first = 0; first < t->n_sequences; first += n_most) {
        while (!engine_new_batch(b->engine) || sequence_is_started(b->segments[first].sequence))
            TRY(engine_finish(b->engine, engine_oldest_batch(b->engine), error));
        batch *group = engine_new_batch(b->engine);
        for (int32_t i = first; i < MIN(first + n_most, t->n_sequences); i++)
            batch_add(group, b->segments[i]);
        TRY(engine_start(b->engine, group, error));
    }
    while (is_last && engine_oldest_batch(b->engine))
        TRY(engine_finish(b->engine, engine_oldest_batch(b->engine), error));
    return GLOAM_OK;
}

/* Each step waits for its tokens, as a real generation must. */
static gloam_status time_run(double *seconds, bench *b, const test *t, const observer *timer,
                             gloam_error *error) {
    for (size_t i = 0; i < (size_t)t->n_sequences * (size_t)t->n_tokens; i++)
        b->tokens[i] = random_token(b);
    for (int32_t i = 0; i < t->n_sequences; i++) {
        sequence_truncate(b->segments[i].sequence, t->depth);
        b->segments[i].pass = t->pass;
        b->segments[i].n_tokens = t->n_tokens / n_steps(t);
        b->segments[i].tokens = b->tokens;
    }
    if (t->n_drafts > 0) /* A round needs the hidden state of a step before it. */
        TRY(engine_step(b->engine, b->segments, (size_t)t->n_sequences, error));
    engine_observe(b->engine, timer);
    const double start = clock_seconds();
    for (int32_t step = 0; step < n_steps(t); step++) {
        for (int32_t i = 0; i < t->n_sequences; i++)
            b->segments[i].tokens = b->tokens + (size_t)i * (size_t)t->n_tokens + step;
        TRY(t->n_drafts > 0 ? run_round(b, t, error)
                            : run_step(b, t, step + 1 == n_steps(t), error));
    }
    *seconds = clock_seconds() - start;
    return GLOAM_OK;
}

static gloam_status pass_cost(op_cost *cost, bench *b, pass_kind pass, int32_t n_rows,
                              int32_t length, gloam_error *error) {
    const op *ops;
    size_t n_ops;
    TRY(engine_describe(&ops, &n_ops, b->engine, pass, n_rows, length, error));
    *cost = cost_of_ops(ops, n_ops, length);
    return GLOAM_OK;
}

/* The roofline's time for a run. A step reads each byte once, however many passes it is cut into.
 */
static gloam_status least_seconds(double *seconds, bench *b, const test *t, gloam_error *error) {
    const bool decodes = t->pass == PASS_DECODE;
    const int32_t n_rows = decodes ? t->n_sequences : t->n_tokens;
    const engine_plan *plan = engine_plan_of(b->engine);
    const int32_t most_rows = decodes ? plan->decode_rows : plan->chunk_rows;
    op_cost step = {0};
    for (int32_t done = 0; done < n_rows; done += most_rows) {
        const int32_t rows = MIN(most_rows, n_rows - done);
        const int32_t length = t->depth + (decodes ? (t->n_tokens + 1) / 2 : done + rows);
        op_cost pass;
        TRY(pass_cost(&pass, b, t->pass, rows, length, error));
        step.bytes = MAX(step.bytes, pass.bytes);
        step.flops += pass.flops * (decodes ? 1 : t->n_sequences);
    }
    *seconds = cost_seconds(step, &b->peak) * n_steps(t);
    return GLOAM_OK;
}

static gloam_status measure(result *r, bench *b, const test *t, progress_bar *bar,
                            gloam_error *error) {
    const double n_tokens = (double)t->n_tokens * t->n_sequences;
    const int32_t n_runs = b->args->repetitions;
    double seconds, sum = 0, sum_of_squares = 0;
    for (int32_t i = 0; i < t->n_sequences; i++)
        TRY(sequence_fill(b->segments[i].sequence, t->depth, random_next(&b->random), error));
    TRY(time_run(&seconds, b, t, NULL, error)); /* This run warms up. */
    const split_counts before = engine_split_counts(b->engine);
    for (int32_t run = 0; run < n_runs; run++) {
        progress_show(bar, (size_t)run + 1, (size_t)n_runs + 1);
        TRY(time_run(&seconds, b, t, NULL, error));
        const double rate = n_tokens / seconds;
        sum += rate;
        sum_of_squares += rate * rate;
    }
    const split_counts after = engine_split_counts(b->engine);
    r->split = (split_counts){
        after.n_uses - before.n_uses, after.n_absent_uses - before.n_absent_uses,
        after.n_computed_uses - before.n_computed_uses, after.n_swaps - before.n_swaps};
    r->tokens_per_s = sum / n_runs;
    r->deviation = sqrt(fmax(0, sum_of_squares - sum * r->tokens_per_s) / MAX(1, n_runs - 1));
    TRY(least_seconds(&seconds, b, t, error));
    r->roofline_share = r->tokens_per_s * seconds / n_tokens;
    return GLOAM_OK;
}

static gloam_status take_profile(profile *p, bench *b, const test *t, gloam_error *error) {
    const observer timer = profile_observer(p);
    double seconds;
    const gloam_status status = time_run(&seconds, b, t, &timer, error);
    engine_observe(b->engine, NULL);
    return status;
}

static gloam_status print_result(bench *b, const test *t, const char *name, const result *r,
                                 const profile *p, gloam_error *error) {
    if (!b->args->json) {
        printf(b->args->report ? "| %s | %.2f | %.2f | %.1f %% |\n"
                               : "%-24s %12.2f %10.2f %8.1f%%\n",
               name, r->tokens_per_s, r->deviation, 100 * r->roofline_share);
        if (b->args->profile)
            profile_print(p, n_steps(t));
        return output_flush(error);
    }
    // clang-format off
    json_t *row = json_pack("{ss si si si si si sf sf sf so*}",
        "test", name,
        "n_prompt", t->pass == PASS_PREFILL ? t->n_tokens : 0,
        "n_gen", t->pass == PASS_DECODE ? t->n_tokens : 0,
        "depth", t->depth,
        "sequences", t->n_sequences,
        "drafts", t->n_drafts,
        "tokens_per_s", r->tokens_per_s,
        "deviation", r->deviation,
        "roofline_share", r->roofline_share,
        "profile", b->args->profile ? profile_json(p, n_steps(t)) : NULL);
    // clang-format on
    return json_array_append_new(b->results, row) == 0 ? GLOAM_OK : FAIL_MEMORY(error);
}

static void note_split(const char *name, const split_counts *counts) {
    const double percent = 100 / (double)counts->n_uses;
    fprintf(stderr,
            "%s: of the experts chosen, %.1f%% were resident, %.1f%% sent and %.1f%% left to the "
            "CPU; %" PRIu64 " swaps\n",
            name, percent * (double)(counts->n_uses - counts->n_absent_uses),
            percent * (double)(counts->n_absent_uses - counts->n_computed_uses),
            percent * (double)counts->n_computed_uses, counts->n_swaps);
}

static gloam_status run_test(bench *b, const test *t, gloam_error *error) {
    buffer name = {0};
    buffer_format(&name, "%s%d", t->pass == PASS_PREFILL ? "pp" : "tg", t->n_tokens);
    if (t->depth > 0)
        buffer_format(&name, " @%d", t->depth);
    if (t->n_sequences > 1)
        buffer_format(&name, " x%d", t->n_sequences);
    if (t->n_drafts > 0)
        buffer_format(&name, " +%d drafts", t->n_drafts);

    result r;
    profile p = {.peak = b->peak};
    progress_bar bar = progress_begin(buffer_text(&name));
    gloam_status status = measure(&r, b, t, &bar, error);
    if (status == GLOAM_OK && b->args->profile)
        status = take_profile(&p, b, t, error);
    progress_end(&bar);
    if (status == GLOAM_OK)
        status = print_result(b, t, buffer_text(&name), &r, &p, error);
    if (status == GLOAM_OK && r.split.n_uses > 0)
        note_split(buffer_text(&name), &r.split);
    profile_free(&p);
    buffer_free(&name);
    return status;
}

static gloam_status run_lengths(bench *b, test t, const number_list *lengths, gloam_error *error) {
    const number_list *counts = &b->args->sequence_counts;
    for (size_t i = 0; i < lengths->count; i++)
        for (size_t j = 0; j < counts->count && lengths->items[i] > 0; j++) {
            t.n_tokens = lengths->items[i];
            t.n_sequences = counts->items[j];
            if (t.n_drafts == 0 ||
                t.n_sequences * (t.n_drafts + 1) <= engine_plan_of(b->engine)->decode_rows)
                TRY(run_test(b, &t, error));
        }
    return GLOAM_OK;
}

/* The line is flushed, so that it survives a kernel that crashes or hangs. */
static void print_check(void *unused, const char *line) {
    (void)unused;
    puts(line);
    fflush(stdout);
}

/* Prints all that comes before the speeds. It names no path and no host. */
static gloam_status begin_report(bench *b, gloam_error *error) {
    const backend *device = engine_backend(b->engine);
    const engine_plan *plan = engine_plan_of(b->engine);
    printf("### gloam " GLOAM_VERSION " on %s\n\n- Back end: %s\n", device->device, device->name);
    if (device->driver[0])
        printf("- Driver: %s\n", device->driver);
    printf("- Free memory: %.1f GB\n", (double)plan->memory.limit / 1e9);
    printf("- Roofline: %.1f GB/s and %.1f GFLOP/s, as measured\n", b->peak.bytes_per_s / 1e9,
           b->peak.flops_per_s / 1e9);
    printf("- Model: %s, %.0f MB, with a cache of %s\n", b->model->name,
           (double)plan->mapped_bytes / 1e6, quant_format_of(plan->cache_type)->name);
    if (plan->n_resident_experts < plan->n_routed_experts)
        printf("- Experts on the card: %d of %d\n", plan->n_resident_experts,
               plan->n_routed_experts);
    for (size_t i = 0; i < b->args->kernels.count; i++)
        printf("- Forced kernel: %s\n", b->args->kernels.items[i]);
    puts("\n```text");
    b->checks.print = print_check;
    const gloam_status status = check_model(&b->checks, b->engine, b->model, error);
    printf("%zu passed, %zu failed, %zu skipped\n```\n\n", b->checks.n_passed, b->checks.n_failed,
           b->checks.n_skipped);
    return status;
}

/* One engine, just large enough for every test. */
static gloam_status prepare(bench *b, gloam_error *error) {
    const options *args = b->args;
    const int32_t longest = MAX(largest(&args->prompt_lengths), largest(&args->generation_lengths));
    if (longest == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "no test is left: -p and -n are both 0");
    engine_options settings = engine_options_of(args);
    settings.context = largest(&args->depths) + longest;
    /* The step before the rounds needs room, and so do any drafts that happen to be accepted. */
    if (settings.draft > 0)
        settings.context += 1 + largest(&args->generation_lengths) * settings.draft;
    settings.n_sequences = MAX(1, largest(&args->sequence_counts));
    if (args->report) {
        settings.context = MAX(settings.context, CHECK_MODEL_POSITIONS);
        settings.self_test = NULL; /* A faulty GPU gets a report too. */
    }
    TRY(load_model(&b->model, args->model, args->draft_model, &args->engine, error));
    if (settings.draft > 0 && !b->model->config.has_mtp)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "--draft needs an MTP block, and this file has none; name a GGUF that has one "
                    "with --draft-model");
    TRY(load_measured_engine(&b->engine, &b->peak, b->model, settings, error));
    const backend *device = engine_backend(b->engine);
    fprintf(stderr, "%s on %s (%s); measured peaks %.1f GB/s and %.1f GFLOP/s\n", b->model->name,
            device->name, device->device, b->peak.bytes_per_s / 1e9, b->peak.flops_per_s / 1e9);
    if (args->report)
        TRY(begin_report(b, error));

    const size_t n_sequences = (size_t)settings.n_sequences;
    b->segments = calloc(n_sequences, sizeof *b->segments);
    b->tokens = calloc(n_sequences * (size_t)longest, sizeof *b->tokens);
    b->checked = calloc(n_sequences * MAX_DRAFTS, sizeof *b->checked);
    if (!b->segments || !b->tokens || !b->checked)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < n_sequences; i++) {
        b->segments[i].outputs = OUTPUT_LAST;
        TRY(sequence_create(&b->segments[i].sequence, b->engine, error));
    }
    return GLOAM_OK;
}

static gloam_status run_tests(bench *b, gloam_error *error) {
    const options *args = b->args;
    TRY(prepare(b, error));
    if (args->report)
        puts("| Test | Tokens/s | Deviation | Share of the roofline |\n|---|--:|--:|--:|");
    else if (!args->json)
        printf("%-24s %12s %10s %9s\n", "test", "tokens/s", "deviation", "roofline");
    for (size_t i = 0; i < args->depths.count; i++) {
        const int32_t depth = args->depths.items[i];
        TRY(run_lengths(b, (test){PASS_PREFILL, .depth = depth}, &args->prompt_lengths, error));
        TRY(run_lengths(b, (test){PASS_DECODE, .depth = depth}, &args->generation_lengths, error));
        const test rounds = {PASS_DECODE, .depth = depth, .n_drafts = args->engine.draft};
        if (rounds.n_drafts > 0)
            TRY(run_lengths(b, rounds, &args->generation_lengths, error));
    }
    if (b->checks.n_failed)
        return FAIL(error, GLOAM_ERROR_NUMERIC, "%zu of the checks failed", b->checks.n_failed);
    return args->json ? output_json(json_incref(b->results), error) : GLOAM_OK;
}

gloam_status command_bench(const options *args, gloam_error *error) {
    bench b = {.args = args, .results = json_array()};
    const gloam_status status = run_tests(&b, error);
    json_decref(b.results);
    free(b.tokens);
    free(b.checked);
    free(b.segments);
    engine_close(b.engine);
    model_close(b.model);
    return status;
}
