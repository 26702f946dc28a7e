/* GLM-5.3-Flash, on a tiny random model that is converted from its Hugging Face folder. */
#include <stdlib.h>
#include <string.h>

#include "check/model.h"
#include "convert/convert.h"
#include "support/rig.h"
#include "support/scratch.h"

/* The text ends on an unfinished pool, far past the indexer's top-k of 32. */
enum { N_ROWS = 203, N_PROMPT = 41, N_ANSWER = 14 };

static const size_t ROW_BYTES = TINY_VOCABULARY * sizeof(float);
static scratch_name model_path;

static int convert_model(void **state) {
    conversion plan;
    gloam_error error;
    assert_int_equal(scratch_create(state), 0);
    model_path = scratch_path("tiny-next.gguf");
    const convert_options options = {.name = "tiny-next", .n_threads = 1};
    assert_ok(convert_plan(&plan, "tests/data/tiny-next", &options, &error), &error);
    assert_ok(convert_write(&plan, model_path.text, (progress){0}, &error), &error);
    convert_close(&plan);
    return 0;
}

static void logits_are_those_of_transformers(void **state) {
    rig *self = rig_of(state);
    for (pass_kind pass = is_gpu(self->backend) ? PASS_PREFILL : PASS_DECODE; pass <= PASS_PREFILL;
         pass++) {
        rig_start_in_f32(self, (engine_options){.context = 256, .chunk_rows = 45});
        float *logits = rig_logits(self, self->sequence, self->text, N_ROWS, pass);
        const float worst = rig_golden_error(self, logits);
        free(logits);
        print_message("largest difference of a logit: %g\n", worst);
        assert_true(worst < 1e-3);
    }
}

/* Rounding flips choices of experts and pools, so only clear steps are compared, each from the
 * golden tokens before it. Emulators take only the short prompts. */
static void clear_greedy_tokens_are_the_goldens(void **state) {
    rig *self = rig_of(state);
    const size_t n_cases = is_gpu(self->backend) ? 5 : golden_case_count(&self->golden);
    int32_t n_clear = 0, n_right = 0;
    for (size_t c = is_gpu(self->backend) ? 3 : 0; c < n_cases; c++) {
        /* Every other prompt leaves some of a card's experts to the CPU. */
        const bool splits = strcmp(self->backend, "cuda") == 0 && c % 2 == 1;
        rig_start(self, (engine_options){.context = 704, .n_absent_experts = splits ? 6 : 0});
        const golden_case example = golden_case_at(&self->golden, c);
        const int32_t start = example.n_prompt - 1;
        int32_t chosen[MAX_CASE_TOKENS];
        const segment answer = {self->sequence,   example.tokens + start,
                                example.n_answer, PASS_DECODE,
                                OUTPUT_ALL,       .chosen = chosen};
        gloam_error error;
        rig_prefill(self, self->sequence, example.tokens, start);
        assert_ok(engine_step(self->engine, &answer, 1, &error), &error);
        for (int32_t i = 0; i < example.n_answer; i++) {
            n_clear += example.margins[i] > 0.5F;
            n_right += example.margins[i] > 0.5F && chosen[i] == answer.tokens[i + 1];
        }
    }
    print_message("%d of %d clear steps are right\n", n_right, n_clear);
    assert_true(n_clear > 20);
    assert_int_equal(n_right, n_clear);
}

/* Rounds are given the right drafts, a wrong last one or a wrong first one, in turn. */
static void rejected_drafts_leave_no_trace(void **state) {
    enum { N_DRAFTS = 3 };
    rig *self = rig_of(state);
    int32_t expected[N_ANSWER + N_DRAFTS + 1];
    rig_start(self, (engine_options){.context = 128});
    rig_generate(expected, self,
                 (rig_request){self->text, N_PROMPT, .max_tokens = COUNT_OF(expected)});
    rig_close_runtime(self);
    rig_prefill(self, self->sequence, self->text, N_PROMPT);
    float *straight = rig_logits(self, self->sequence, expected, COUNT_OF(expected), PASS_DECODE);

    rig_start(self, (engine_options){.context = 128, .draft = N_DRAFTS});
    rig_prefill(self, self->sequence, self->text, N_PROMPT);
    float *logits = calloc(N_DRAFTS + 1, ROW_BYTES);
    for (int32_t done = 0, turn = 0; done < N_ANSWER; turn++) {
        int32_t given[N_DRAFTS + 1];
        const int32_t n_right = N_DRAFTS - turn % (N_DRAFTS + 1);
        memcpy(given, expected + done + 1, sizeof given);
        given[n_right] ^= 1;
        segment round = {self->sequence,   expected + done,       1, PASS_DECODE, OUTPUT_ALL,
                         .logits = logits, .forced_drafts = given};
        gloam_error error;
        assert_ok(engine_draft(self->engine, &round, 1, N_DRAFTS, false, &error), &error);
        assert_int_equal(round.n_accepted, n_right);
        assert_memory_equal(logits, straight + (size_t)done * TINY_VOCABULARY,
                            (n_right + 1) * ROW_BYTES);
        done += n_right + 1;
    }
    free(logits);
    free(straight);
}

static void first_drafts_are_the_goldens(void **state) {
    rig *self = rig_of(state);
    const int32_t *expected = golden_tensor(&self->golden, "mtp.top1");
    const float *margins = golden_tensor(&self->golden, "mtp.top1_margin");
    rig_start(self, (engine_options){.context = 128, .draft = 2});
    rig_prefill(self, self->sequence, self->text, 30);
    for (int32_t p = 30; p < 70; p = sequence_length(self->sequence)) {
        segment round = {self->sequence, self->text + p, 1, PASS_DECODE, .outputs = OUTPUT_ALL};
        gloam_error error;
        assert_ok(engine_draft(self->engine, &round, 1, 2, false, &error), &error);
        assert_true(round.drafts[0] == expected[p - 1] || margins[p - 1] < 0.01F);
        assert_int_equal(sequence_truncate(self->sequence, p + 1), p + 1);
    }
}

/* The first page with its checkpoint at `length`, after the slot has held the text at `other`, and
 * after n_rejected tokens of that text have been taken back. */
static buffer save_page(rig *self, int32_t length, const int32_t *other, int32_t n_rejected) {
    const int32_t last[] = {self->text[length - 1], other[0], other[1], other[2]};
    rig_start(self, (engine_options){.context = 64, .draft = 3});
    rig_prefill(self, self->sequence, other, 9);
    free(rig_logits(self, self->sequence, other + 9, 4, PASS_DECODE));
    sequence_truncate(self->sequence, 0);
    rig_prefill(self, self->sequence, self->text, length - 1);
    free(rig_logits(self, self->sequence, last, 1 + n_rejected,
                    n_rejected ? PASS_DECODE : PASS_PREFILL));
    assert_int_equal(sequence_truncate(self->sequence, length), length);
    assert_ok(engine_settle(self->engine, self->sequence, other[0], NULL), NULL);
    sequence_checkpoint(self->sequence);
    page_cache *cache = engine_cache(self->engine);
    const int32_t page = sequence_hold_page(self->sequence, 0);
    buffer saved = {0};
    void *rows = buffer_extend(&saved, cache_page_bytes(cache, length));
    assert_ok(cache_read_page(rows, cache, page, length, READ_HIDING_NEXT_TOKEN, NULL), NULL);
    void *states = buffer_extend(&saved, cache_checkpoint_bytes(cache));
    assert_ok(cache_read_checkpoint(states, cache, page, READ_HIDING_NEXT_TOKEN, NULL), NULL);
    cache_release_page(cache, page);
    return saved;
}

static void a_saved_checkpoint_holds_nothing_of_other_tokens(void **state) {
    enum { N_AFTER = 5 };
    static const int32_t cases[][2] = {{2, 0}, {38, 0}, {39, 2}, {40, 3}};
    rig *self = rig_of(state);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const int32_t length = cases[i][0];
        buffer one = save_page(self, length, self->text + 100, cases[i][1]);
        buffer other = save_page(self, length, self->text + 150, cases[i][1]);
        assert_int_equal(one.length, other.length);
        assert_true(memcmp(one.data, other.data, one.length) == 0);

        float *stayed = rig_logits(self, self->sequence, self->text + length, N_AFTER, PASS_DECODE);
        sequence_truncate(self->sequence, 0);
        page_cache *cache = engine_cache(self->engine);
        const int32_t page = cache_write_page(cache, one.data, one.length, length);
        sequence_put_page(self->sequence, 0, page, self->text, length);
        cache_release_page(cache, page);
        assert_int_equal(sequence_truncate(self->sequence, length), length);
        float *restored =
            rig_logits(self, self->sequence, self->text + length, N_AFTER, PASS_DECODE);
        assert_memory_equal(stayed, restored, N_AFTER * ROW_BYTES);
        free(stayed);
        free(restored);
        buffer_free(&one);
        buffer_free(&other);
    }
}

static void a_batch_gives_each_sequence_its_own_logits(void **state) {
    enum { N_SEQUENCES = 3, N_STEP = 3 };
    static const int32_t starts[N_SEQUENCES] = {2, 37, 14};
    rig *self = rig_of(state);
    float *alone[N_SEQUENCES];
    segment prompts[N_SEQUENCES], steps[N_SEQUENCES];
    rig_start(self, (engine_options){.context = 64, .n_sequences = N_SEQUENCES});
    for (size_t i = 0; i < N_SEQUENCES; i++) {
        sequence *seq = i ? rig_new_sequence(self) : self->sequence;
        const int32_t *tokens = self->text + 50 * i;
        rig_prefill(self, seq, tokens, starts[i]);
        alone[i] = rig_logits(self, seq, tokens + starts[i], N_STEP, PASS_DECODE);
        sequence_truncate(seq, 0);
        prompts[i] = (segment){seq, tokens, starts[i], .pass = PASS_PREFILL};
        steps[i] = (segment){seq,         tokens + starts[i], N_STEP,
                             PASS_DECODE, OUTPUT_ALL,         .logits = calloc(N_STEP, ROW_BYTES)};
    }
    gloam_error error;
    const segment mixed[] = {steps[0], prompts[1], prompts[2]};
    assert_ok(engine_step(self->engine, prompts, 1, &error), &error);
    assert_ok(engine_step(self->engine, mixed, COUNT_OF(mixed), &error), &error);
    assert_ok(engine_step(self->engine, steps + 1, N_SEQUENCES - 1, &error), &error);
    for (size_t i = 0; i < N_SEQUENCES; i++) {
        assert_true(
            largest_difference(steps[i].logits, alone[i], (size_t)N_STEP * TINY_VOCABULARY) < 1e-3);
        free(steps[i].logits);
        free(alone[i]);
    }
}

static void print_failure(void *context, const char *line) {
    (void)context;
    if (strncmp(line, "FAIL", strlen("FAIL")) == 0)
        print_message("%s\n", line);
}

static void the_model_passes_its_checks(void **state) {
    rig *self = rig_of(state);
    check_report report = {.print = print_failure};
    gloam_error error;
    rig_start(self, (engine_options){.context = 64, .n_sequences = 2});
    assert_ok(check_model(&report, self->engine, self->model, &error), &error);
    assert_ok(check_depth(&report, self->engine, self->model, 45, 6, &error), &error);
    assert_true(report.n_passed > 100);
    assert_int_equal(report.n_failed, 0);
}

/* The sizes are GLM-5.3-Flash's. */
static void states_and_checkpoints_keep_to_their_budget(void **state) {
    rig *self = rig_of(state);
    model_config config = self->model->config;
    config.n_layers = 45;
    config.n_linear_heads = 64;
    config.linear_dims = config.index_dims = 128;
    for (int32_t layer = 0; layer < config.n_layers; layer++)
        config.layers[layer] = self->model->config.layers[layer % 4 == 3 ? 2 : 0];
    config.layers[45] = config.layers[3];
    assert_int_equal(model_state_bytes(&config, 0) >> 20, 145);

    engine_plan plan = {0};
    rig_start(self, (engine_options){.context = 64});
    const engine_options options = {.n_sequences = SEQUENCES_AUTO, .draft = DRAFT_AUTO};
    assert_ok(plan_begin(&plan, &config, engine_backend(self->engine), &options, NULL), NULL);
    assert_int_equal(model_state_bytes(&config, plan.max_drafts + 1) >> 20, 196);
    assert_int_equal(plan.n_sequences, 20);
    assert_int_equal(plan.n_checkpoints, 20);
}

static void a_back_end_refuses_what_it_lacks(void **state) {
    static const struct {
        unsigned feature;
        const char *words;
    } cases[] = {{FEATURE_CLAMP, "cannot clamp"},
                 {FEATURE_POOLS, "cannot pool"},
                 {FEATURE_NO_ROPE, "needs RoPE"}};
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.context = 64});
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const op *ops;
        size_t n_ops;
        gloam_error error;
        engine_backend(self->engine)->features = ALL_FEATURES & ~cases[i].feature;
        assert_int_equal(engine_describe(&ops, &n_ops, self->engine, PASS_DECODE, 1, 1, &error),
                         GLOAM_ERROR_UNSUPPORTED);
        assert_non_null(strstr(error.message, cases[i].words));
    }
}

#define WITH(test, backend_name)                                                                   \
    {                                                                                              \
#test " on " backend_name, test, rig_set_up, rig_tear_down, &(rig) {                       \
            .backend = (backend_name), .path = model_path.text                                     \
        }                                                                                          \
    }

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH(logits_are_those_of_transformers, "ref"),
        WITH(logits_are_those_of_transformers, "cpu"),
        WITH(logits_are_those_of_transformers, "metal"),
        WITH(logits_are_those_of_transformers, "vulkan"),
        WITH(clear_greedy_tokens_are_the_goldens, "metal"),
        WITH(clear_greedy_tokens_are_the_goldens, "vulkan"),
        WITH(rejected_drafts_leave_no_trace, "metal"),
        WITH(rejected_drafts_leave_no_trace, "vulkan"),
        WITH(clear_greedy_tokens_are_the_goldens, "cuda"),
        WITH(rejected_drafts_leave_no_trace, "cuda"),
        WITH(clear_greedy_tokens_are_the_goldens, "cpu"),
        WITH(rejected_drafts_leave_no_trace, "ref"),
        WITH(rejected_drafts_leave_no_trace, "cpu"),
        WITH(first_drafts_are_the_goldens, "ref"),
        WITH(a_saved_checkpoint_holds_nothing_of_other_tokens, "cpu"),
        WITH(a_batch_gives_each_sequence_its_own_logits, "ref"),
        WITH(a_batch_gives_each_sequence_its_own_logits, "cpu"),
        WITH(the_model_passes_its_checks, "cpu"),
        WITH(states_and_checkpoints_keep_to_their_budget, "ref"),
        WITH(a_back_end_refuses_what_it_lacks, "ref"),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    assert_int_equal(convert_model(NULL), 0);
    const int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    return n_failed + scratch_remove(NULL);
}
