/* Drafts: the MTP block against the goldens, and text that no drafting changes. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "ops/formulas.h"
#include "quant/synthetic.h"
#include "support/rig.h"

enum { N_DEPTHS = 3, N_ANSWER = 48 };

static const sampling GREEDY = {0};
static const sampling WARM = {.seed = 7, .temperature = 0.8F, .top_p = 0.95F};

typedef struct {
    float logits[N_DEPTHS][2][TINY_VOCABULARY]; /* by depth and sequence */
    int32_t n_depths;
} draft_logits;

static void catch_draft_logits(void *user, backend *device, const op *operation) {
    draft_logits *caught = user;
    gloam_error error;
    if (operation->kind == OP_SAMPLE && operation->layer >= 0)
        assert_ok(device->read(device, caught->logits[caught->n_depths++], operation->sample.logits,
                               sizeof(float) * TINY_VOCABULARY * operation->n_rows, &error),
                  &error);
}

static float highest_probability(const float *logits, const rig *self) {
    float probabilities[TINY_VOCABULARY];
    const int32_t n = tokenizer_n_candidates(self->model->tokenizer);
    memcpy(probabilities, logits, sizeof probabilities);
    softmax_apply(probabilities, n);
    return probabilities[sampling_choose(logits, n, &GREEDY, 0)];
}

/* A round of the right drafts for each sequence, all of which hold a start of the goldens' text. */
static void draft_the_text(draft_logits *caught, rig *self, sequence *const *seqs, size_t n) {
    segment segments[2];
    for (size_t i = 0; i < n; i++) {
        const int32_t *next = self->text + sequence_length(seqs[i]);
        segments[i] = (segment){seqs[i], next, 1, .forced_drafts = next + 1};
    }
    gloam_error error;
    caught->n_depths = 0;
    engine_observe(self->engine, &(observer){.after = catch_draft_logits, .user = caught});
    assert_ok(engine_draft(self->engine, segments, n, N_DEPTHS, false, &error), &error);
    engine_observe(self->engine, NULL);
    assert_int_equal(caught->n_depths, N_DEPTHS);
    for (size_t i = 0; i < n; i++)
        for (size_t depth = 0; depth < N_DEPTHS; depth++)
            assert_float_equal(segments[i].confidences[depth],
                               highest_probability(caught->logits[depth][i], self), 1e-3);
}

/* Reaches `length` by all the ways that fill slots: a prefill, plain steps, and rounds. */
static void grow_to(rig *self, sequence *const *seqs, int32_t length) {
    static draft_logits ignored;
    sequence *seq = seqs[0];
    const int32_t held = sequence_length(seq);
    if (length - held > 50)
        rig_prefill(self, seq, self->text + held, length - held - 50);
    while (sequence_length(seq) < length) {
        const int32_t at = sequence_length(seq);
        if (at > 0 && length - at > N_DEPTHS && length - at < 14) {
            sequence_truncate(seqs[1], 0);
            rig_prefill(self, seqs[1], self->text, 2);
            draft_the_text(&ignored, self, seqs, 2);
        } else {
            free(rig_logits(self, seq, self->text + at, 1, PASS_DECODE));
        }
    }
}

/* The goldens' drafts went through the block's own copy of the output matrix, where a file has one.
 * It is quantised more coarsely than the trunk's, which gloam uses. */
static void use_the_blocks_head(gloam_model *model) {
    const gguf_tensor *head = gguf_find_tensor(model->file, "blk.4.nextn.shared_head_head.weight");
    matrix *output = &model->weights.output;
    if (head)
        *output =
            (matrix){head->data, head->type, output->n_in, output->n_out, 1, head->bytes, false};
}

static void draft_logits_are_the_goldens(void **state) {
    static draft_logits caught;
    rig *self = rig_of(state);
    use_the_blocks_head(self->model);
    rig_start(self, (engine_options){.draft = N_DEPTHS, .n_sequences = 3, .chunk_rows = 40});
    sequence *growing[] = {self->sequence, rig_new_sequence(self)};
    sequence *drafting[] = {growing[1], rig_new_sequence(self)};
    const int32_t *slots = golden_tensor(&self->golden, "mtp.slots");
    const float *expected = golden_tensor(&self->golden, "mtp.logits");
    const size_t n_slots = golden_length(&self->golden, "mtp.slots");
    float worst = 0;
    const bool exact = strcmp(self->backend, "ref") == 0;
    /* The last slot is far, and ref is slow; the one before it is already past top_k. */
    for (size_t i = 0; i < n_slots - exact; i++) {
        grow_to(self, growing, slots[i] + 1);
        /* The sequence that is judged goes second, after one that stands elsewhere. */
        sequence_truncate(drafting[0], 0);
        rig_prefill(self, drafting[0], self->text, 2);
        for (int32_t at = rig_share(drafting[1], self->sequence, slots[i]); at <= slots[i]; at++)
            free(rig_logits(self, drafting[1], self->text + at, 1, PASS_DECODE));
        draft_the_text(&caught, self, drafting, 2);
        for (size_t depth = 0; depth < N_DEPTHS; depth++)
            worst =
                fmaxf(worst, largest_difference(caught.logits[depth][1],
                                                expected + (depth * n_slots + i) * TINY_VOCABULARY,
                                                TINY_VOCABULARY));
    }
    print_message("largest difference of a draft's logit: %g\n", worst);
    assert_true(worst < (exact ? 1e-3 : 0.5));
}

/* One round of drafts along a golden text. */
typedef struct {
    int32_t start, n_accepted;
    bool has_near_tie; /* Rounding alone could change n_accepted. */
} draft_round;

typedef struct {
    draft_round at[160];
    int32_t count;
} round_list;

/* How far the best logit is above the second. */
static float lead_of(const float *logits) {
    int32_t best[2];
    select_top(best, logits, TINY_VOCABULARY, 2);
    return fabsf(logits[best[0]] - logits[best[1]]);
}

static draft_round run_round(rig *self, const golden_case *example, int32_t n_drafts) {
    static const float near_tie = 0.25F; /* what rounding can move a difference of two logits by */
    static draft_logits caught;
    const int32_t end = example->n_prompt + example->n_answer - 1;
    draft_round round = {.start = sequence_length(self->sequence)};
    segment seg = {self->sequence, example->tokens + round.start, .n_tokens = 1};
    gloam_error error;
    caught.n_depths = 0;
    if (strcmp(self->backend, "ref") == 0)
        engine_observe(self->engine, &(observer){.after = catch_draft_logits, .user = &caught});
    assert_ok(engine_draft(self->engine, &seg, 1, n_drafts, true, &error), &error);
    engine_observe(self->engine, NULL);
    round.n_accepted = common_prefix(self->sequence, example->tokens, end) - round.start - 1;
    for (int32_t depth = 0; depth < MIN(round.n_accepted + 1, caught.n_depths); depth++)
        round.has_near_tie |=
            lead_of(caught.logits[depth][0]) < near_tie ||
            example->margins[round.start + 1 + depth - example->n_prompt] < near_tie;
    return round;
}

/* Drafts along the golden text. With a guide, each round starts where the guide's did: otherwise
 * one flipped tie would shift all the rounds after it. */
static round_list run_rounds(rig *self, const char *name, int32_t n_drafts,
                             const round_list *guide) {
    const golden_case example = golden_case_named(&self->golden, name);
    round_list rounds = {0};
    sequence_truncate(self->sequence, 0);
    rig_prefill(self, self->sequence, example.tokens, example.n_prompt);
    while (sequence_length(self->sequence) < example.n_prompt + example.n_answer - 1) {
        assert_true(rounds.count < (int32_t)COUNT_OF(rounds.at));
        const draft_round own = rounds.at[rounds.count] = run_round(self, &example, n_drafts);
        const int32_t n_accepted = (guide ? guide : &rounds)->at[rounds.count++].n_accepted;
        const int32_t next = own.start + 1 + n_accepted;
        if (n_accepted == own.n_accepted && sequence_length(self->sequence) == next)
            continue;
        const int32_t kept = own.start + MIN(n_accepted, own.n_accepted);
        sequence_truncate(self->sequence, kept);
        free(rig_logits(self, self->sequence, example.tokens + kept, next - kept, PASS_DECODE));
    }
    return rounds;
}

static const char *const DRAFTED_TEXTS[] = {"hello", "weather-no-tool", "alice"};

/* The rounds of `ref` for each text, which are computed once for each model. */
static const round_list *reference_rounds(const rig *self, int32_t n_drafts) {
    static round_list known[2][N_DEPTHS][COUNT_OF(DRAFTED_TEXTS)];
    round_list *rounds = known[strcmp(self->path, TINY_DSA) == 0][n_drafts - 1];
    if (rounds->count)
        return rounds;
    rig ref = {"ref", self->path, .model = self->model, .golden = self->golden};
    rig_start(&ref, (engine_options){.draft = n_drafts});
    for (size_t c = 0; c < COUNT_OF(DRAFTED_TEXTS); c++)
        rounds[c] = run_rounds(&ref, DRAFTED_TEXTS[c], n_drafts, NULL);
    rig_stop(&ref);
    return rounds;
}

/* The goldens hold only totals, which a few near ties between drafts move by several percent. So
 * `ref` is held to the totals, and a tuned path to each round of `ref` that has no near tie. */
static void acceptance_is_the_goldens(void **state) {
    rig *self = rig_of(state);
    for (int32_t n_drafts = 1; n_drafts <= N_DEPTHS; n_drafts++) {
        const round_list *expected = reference_rounds(self, n_drafts);
        rig_start(self, (engine_options){.draft = n_drafts});
        double n_rounds = 0, n_accepted = 0, n_golden_rounds = 0, n_golden_accepted = 0;
        int32_t n_clear = 0, n_same = 0;
        for (size_t c = 0; c < COUNT_OF(DRAFTED_TEXTS); c++) {
            const json_t *facts = golden_case_named(&self->golden, DRAFTED_TEXTS[c]).facts;
            const json_t *golden = json_array_get(json_object_get(facts, "mtp"), n_drafts - 1);
            n_golden_rounds += json_number_value(json_object_get(golden, "rounds"));
            n_golden_accepted += json_number_value(json_object_get(golden, "accepted"));
            const round_list found = run_rounds(self, DRAFTED_TEXTS[c], n_drafts, &expected[c]);
            for (int32_t i = 0; i < found.count; i++) {
                const draft_round *round = &expected[c].at[i];
                n_rounds++;
                n_accepted += round->n_accepted;
                n_clear += !round->has_near_tie;
                n_same += !round->has_near_tie && found.at[i].n_accepted == round->n_accepted;
            }
        }
        const double share = n_accepted / n_rounds / n_drafts;
        const double golden_share = n_golden_accepted / n_golden_rounds / n_drafts;
        print_message("%d a round: %.3f accepted, against %.3f; %d of %d clear rounds agree\n",
                      n_drafts, share, golden_share, n_same, n_clear);
        assert_float_equal(share, golden_share, 0.04);
        /* A near tie in a router or an indexer can still change a round now and then. */
        assert_true(n_clear > n_rounds / 2 && n_same >= 0.97 * n_clear);
    }
}

static void the_text_is_the_same_with_any_drafting(void **state) {
    static const int32_t drafts[] = {0, 1, 3, MAX_DRAFTS, DRAFT_AUTO};
    rig *self = rig_of(state);
    const golden_case castle = golden_case_named(&self->golden, "castle");
    int32_t expected[2][64], answer[64];
    for (size_t i = 0; i < COUNT_OF(drafts); i++)
        for (int sampled = 0; sampled < 2; sampled++) {
            const rig_request request = {castle.tokens, castle.n_prompt, sampled ? WARM : GREEDY,
                                         .max_tokens = 64};
            rig_start(self, (engine_options){.draft = drafts[i]});
            const runtime_request *run =
                rig_generate(i ? answer : expected[sampled], self, request);
            assert_int_equal(run->finish, FINISH_LENGTH);
            assert_int_equal(run->n_generated, 64);
            assert_memory_equal(i ? answer : expected[sampled], expected[sampled], sizeof answer);
            assert_true(drafts[i] <= 0 || run->n_accepted > 16);
        }
    assert_memory_not_equal(expected[0], expected[1], sizeof answer);
}

static void several_sequences_get_what_each_gets_alone(void **state) {
    enum { N_SEQUENCES = 4, N_TOKENS = 24 };
    static const int32_t drafts[] = {2, DRAFT_AUTO};
    rig *self = rig_of(state);
    rig_request requests[N_SEQUENCES];
    int32_t alone[N_SEQUENCES][N_TOKENS];
    rig_start(self, (engine_options){0});
    /* The prompts are too short to be cut into chunks, which on some GPUs could flip a near tie. */
    for (int32_t i = 0; i < N_SEQUENCES; i++) {
        requests[i] = (rig_request){self->text + (ptrdiff_t)50 * i, 3 + 9 * i,
                                    i % 2 ? WARM : GREEDY, .max_tokens = N_TOKENS};
        rig_close_runtime(self);
        rig_generate(alone[i], self, requests[i]);
    }
    for (size_t d = 0; d < COUNT_OF(drafts); d++) {
        rig_start(self, (engine_options){.n_sequences = N_SEQUENCES, .draft = drafts[d]});
        for (int32_t i = 0; i < N_SEQUENCES; i++)
            rig_submit(self, requests[i]);
        rig_run(self);
        for (int32_t i = 0; i < N_SEQUENCES; i++) {
            assert_int_equal(self->requests[i]->n_generated, N_TOKENS);
            assert_memory_equal(answer_of(self->requests[i]), alone[i], sizeof alone[i]);
            assert_true(drafts[d] == DRAFT_AUTO || self->requests[i]->n_accepted > N_TOKENS / 4);
        }
    }
}

static void assert_stops(rig *self, const golden_case *example, rig_request request,
                         finish_reason reason, int32_t n_tokens) {
    int32_t answer[N_ANSWER];
    const runtime_request *run = rig_generate(answer, self, request);
    assert_int_equal(run->finish, reason);
    assert_int_equal(run->n_generated, n_tokens);
    assert_memory_equal(answer, example->tokens + example->n_prompt, n_tokens * sizeof *answer);
    assert_int_equal(sequence_length(self->sequence), example->n_prompt + MAX(n_tokens - 1, 0));
}

/* Every draft of the greeting is right, so each kind of stop falls at every place in a round. */
static void stops_fall_inside_accepted_runs(void **state) {
    rig *self = rig_of(state);
    const golden_case hello = golden_case_named(&self->golden, "hello");
    for (int32_t n = 1; n <= 6; n++) {
        rig_start(self, (engine_options){.draft = 3, .context = hello.n_prompt + n});
        rig_request request = request_for(&hello);
        assert_stops(self, &hello, request, FINISH_CONTEXT, n);
        rig_start(self, (engine_options){.draft = 3});
        request.max_tokens = n - 1;
        assert_stops(self, &hello, request, FINISH_LENGTH, n - 1);
        request.max_tokens = -1;
        request.obeys_stop_tokens = true;
        tokenizer_stops(self->model->tokenizer)->ids[0] = hello.tokens[hello.n_prompt + n - 1];
        assert_stops(self, &hello, request, FINISH_STOP, n);
    }
}

static void drafting_goes_on_after_a_reused_prefix(void **state) {
    rig *self = rig_of(state);
    const golden_case hello = golden_case_named(&self->golden, "hello");
    int32_t answer[N_ANSWER];
    rig_start(self, (engine_options){.draft = 3});
    rig_generate(answer, self, request_for(&hello));
    const rig_request longer = {hello.tokens, hello.n_prompt + 10, .max_tokens = 21};
    const runtime_request *run = rig_generate(answer, self, longer);
    assert_int_equal(run->n_cached, longer.n_prompt - 1);
    assert_memory_equal(answer, hello.tokens + longer.n_prompt, 21 * sizeof *answer);
    assert_in_range(run->n_rounds, 5, 6);
}

static void a_useless_block_changes_nothing(void **state) {
    rig *self = rig_of(state);
    const golden_case hello = golden_case_named(&self->golden, "hello");
    matrix *projection = &self->model->weights.mtp.projection;
    void *noise = malloc(quant_row_bytes(projection->type, projection->n_in) * projection->n_out);
    quant_fill_random(noise, projection->type, (size_t)projection->n_in * projection->n_out, 1,
                      &(uint64_t){1});
    projection->data = noise;
    rig_start(self, (engine_options){.draft = DRAFT_AUTO});
    int32_t answer[N_ANSWER];
    const runtime_request *run = rig_generate(answer, self, request_for(&hello));
    assert_memory_equal(answer, hello.tokens + hello.n_prompt, hello.n_answer * sizeof *answer);
    assert_true(run->drafts.mtp.n_failures > 0 && run->drafts.mtp.n_right == 0);
    free(noise);
}

static void a_copy_is_drafted_without_a_block(void **state) {
    rig *self = rig_of(state);
    const golden_case repeat = golden_case_named(&self->golden, "repeat");
    self->model->config.has_mtp = false;
    rig_start(self, (engine_options){.draft = DRAFT_AUTO});
    int32_t answer[MAX_CASE_TOKENS];
    const runtime_request *run = rig_generate(answer, self, request_for(&repeat));
    assert_memory_equal(answer, repeat.tokens + repeat.n_prompt, repeat.n_answer * sizeof *answer);
    assert_true(run->n_accepted > 0);
}

/* The second token comes from a round. Its frequencies must be the model's probabilities, given a
 * first token that is forced. */
static void sampled_tokens_follow_the_models_distribution(void **state) {
    enum { N_DRAWS = 640, N_AT_ONCE = 16, N_PROMPT = 6 };
    rig *self = rig_of(state);
    rig_start(self, (engine_options){.draft = 1, .n_sequences = N_AT_ONCE + 1, .context = 64});
    const golden_case castle = golden_case_named(&self->golden, "castle");
    float *logits = rig_logits(self, self->sequence, castle.tokens, N_PROMPT + 1, PASS_DECODE);
    segment segments[N_AT_ONCE], last_of_prompt[N_AT_ONCE];
    int32_t chosen[N_AT_ONCE][2];
    for (int32_t i = 0; i < N_AT_ONCE; i++) {
        sequence *seq = rig_new_sequence(self);
        segments[i] = (segment){seq, castle.tokens + N_PROMPT, 1, .chosen = chosen[i]};
        last_of_prompt[i] = (segment){seq, castle.tokens + N_PROMPT - 1, 1, .pass = PASS_DECODE};
        free(rig_logits(self, seq, castle.tokens, N_PROMPT, PASS_DECODE));
    }
    int32_t counts[TINY_VOCABULARY] = {0}, n_accepted = 0;
    for (int32_t draw = 0; draw < N_DRAWS; draw += N_AT_ONCE) {
        for (int32_t i = 0; i < N_AT_ONCE; i++) {
            sequence_truncate(segments[i].sequence, N_PROMPT - 1);
            segments[i].how = (sampling){.seed = draw + i, .temperature = 1, .top_p = 1};
        }
        gloam_error error;
        assert_ok(engine_step(self->engine, last_of_prompt, N_AT_ONCE, &error), &error);
        assert_ok(engine_draft(self->engine, segments, N_AT_ONCE, 1, true, &error), &error);
        for (int32_t i = 0; i < N_AT_ONCE; i++) {
            counts[segments[i].chosen[0]]++;
            n_accepted += segments[i].n_accepted;
        }
    }
    const float *last = logits + (size_t)N_PROMPT * TINY_VOCABULARY;
    double total = 0, chi_square = 0, expected = 0, seen = 0;
    int32_t n_bins = 0;
    for (int32_t t = 0; t < TINY_VOCABULARY; t++)
        total += expf(last[t]);
    for (int32_t t = 0; t < TINY_VOCABULARY; t++) { /* bins of ten expected draws or more */
        expected += N_DRAWS * expf(last[t]) / total;
        seen += counts[t];
        if (expected >= 10) {
            chi_square += (seen - expected) * (seen - expected) / expected;
            n_bins++;
            expected = seen = 0;
        }
    }
    free(logits);
    print_message("chi-square %.1f over %d bins; %d drafts accepted\n", chi_square, n_bins,
                  n_accepted);
    assert_true(n_bins >= 8 && chi_square < n_bins + 4 * sqrt(2.0 * n_bins));
    assert_in_range(n_accepted, N_DRAWS / 3, N_DRAWS - 1);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ON_ALL(draft_logits_are_the_goldens),
        ON_TUNED(acceptance_is_the_goldens),
#ifndef __SANITIZE_ADDRESS__ /* There these take a minute, and shorter tests run those kernels. */
        ON_SLOWER_CPUS(draft_logits_are_the_goldens, TINY_DSA),
        ON_SLOWER_CPUS(acceptance_is_the_goldens, TINY_FLASH),
        ON_SLOWER_CPUS(the_text_is_the_same_with_any_drafting, TINY_DSA),
#endif
        ON_TUNED(the_text_is_the_same_with_any_drafting),
        ON_TUNED(several_sequences_get_what_each_gets_alone),
        ON_TUNED(stops_fall_inside_accepted_runs),
        ON_TUNED(drafting_goes_on_after_a_reused_prefix),
        ON(a_useless_block_changes_nothing, "cpu", TINY_FLASH),
        ON(a_copy_is_drafted_without_a_block, "cpu", TINY_FLASH),
        ON(sampled_tokens_follow_the_models_distribution, "cpu", TINY_FLASH),
        ON(sampled_tokens_follow_the_models_distribution, "cuda", TINY_FLASH),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
