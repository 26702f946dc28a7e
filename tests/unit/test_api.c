/* include/gloam.h, as a program outside the project would use it. */
#include <math.h>
#include <string.h>

#include "support/goldens.h"
#include "support/test.h"

typedef struct {
    gloam_model *model;
    gloam_engine *engine;
    gloam_sequence *sequence;
    golden_case hello, hello_without_thinking;
} setting;

enum { CONTEXT = 64 };

static int set_up(void **state) {
    static setting shared;
    const gloam_engine_options options = {sizeof options, .n_threads = 1, .context = CONTEXT};
    gloam_error error;
    assert_ok(gloam_model_open(&shared.model, TINY_FLASH, NULL, &error), &error);
    assert_ok(gloam_engine_open(&shared.engine, shared.model, &options, &error), &error);
    assert_ok(gloam_sequence_open(&shared.sequence, shared.engine, &error), &error);
    goldens golden = goldens_open(TINY_FLASH);
    shared.hello = golden_case_named(&golden, "hello");
    shared.hello_without_thinking = golden_case_named(&golden, "hello-no-thinking");
    goldens_close(&golden);
    *state = &shared;
    return 0;
}

static int tear_down(void **state) {
    setting *shared = *state;
    gloam_sequence_close(shared->sequence);
    gloam_engine_close(shared->engine);
    gloam_model_close(shared->model);
    return 0;
}

static void assert_greeting(setting *shared, const gloam_chat_options *options,
                            const golden_case *expected) {
    gloam_tokens prompt = {0};
    gloam_error error;
    const gloam_message hello = {"user", "Hello!"};
    assert_ok(gloam_chat_prompt(&prompt, shared->model, &hello, 1, options, &error), &error);
    assert_int_equal(prompt.count, expected->n_prompt);
    assert_ok(gloam_sequence_start(shared->sequence, prompt.ids, prompt.count, NULL, &error),
              &error);
    gloam_tokens_free(&prompt);
    /* The golden answer's last token is its stop. */
    for (int32_t i = 0, token; i <= expected->n_answer; i++) {
        assert_ok(gloam_sequence_next(&token, shared->sequence, &error), &error);
        assert_int_equal(token, i < expected->n_answer - 1
                                    ? expected->tokens[expected->n_prompt + i]
                                    : GLOAM_END);
    }
}

static void a_chat_is_answered_token_by_token(void **state) {
    setting *shared = *state;
    const gloam_chat_options direct = {sizeof direct, .no_thinking = true};
    assert_greeting(shared, NULL, &shared->hello);
    assert_greeting(shared, &direct, &shared->hello_without_thinking);
}

static void special_tokens_are_parsed_only_on_request(void **state) {
    const setting *shared = *state;
    gloam_tokens tokens = {0};
    gloam_error error;
    assert_ok(gloam_tokenize(&tokens, shared->model, "<|user|>", 8, true, &error), &error);
    assert_int_equal(tokens.count, 1);
    size_t length;
    assert_memory_equal(gloam_token_text(&length, shared->model, tokens.ids[0]), "<|user|>", 8);
    assert_int_equal(length, 8);
    assert_ok(gloam_tokenize(&tokens, shared->model, "<|user|>", 8, false, &error), &error);
    assert_true(tokens.count > 3);
    gloam_tokens_free(&tokens);
    gloam_token_text(&length, shared->model, GLOAM_END);
    assert_int_equal(length, 0);
}

static void a_full_context_is_reported(void **state) {
    const setting *shared = *state;
    const gloam_sampling_options warm = {sizeof warm, .temperature = 0.5F};
    gloam_tokens prompt = {0};
    gloam_error error;
    while (prompt.count <= CONTEXT)
        assert_ok(gloam_tokenize(&prompt, shared->model, " and the king", 13, false, &error),
                  &error);
    int32_t token;
    assert_fails_with(gloam_sequence_start(shared->sequence, prompt.ids, CONTEXT + 1, NULL, &error),
                      &error, "prompt is too long: 65 tokens > 64 maximum");
    assert_fails_with(gloam_sequence_next(&token, shared->sequence, &error), &error, "no answer");
    assert_ok(gloam_sequence_start(shared->sequence, prompt.ids, CONTEXT - 2, &warm, &error),
              &error);
    gloam_tokens_free(&prompt);
    for (int i = 0; i < 2; i++)
        assert_ok(gloam_sequence_next(&token, shared->sequence, &error), &error);
    assert_int_equal(gloam_sequence_next(&token, shared->sequence, NULL), GLOAM_ERROR_CONTEXT);
}

static void bad_arguments_are_named(void **state) {
    const setting *shared = *state;
    gloam_tokens tokens = {0};
    gloam_error error;
    const gloam_message wrong[] = {{"robot", "Hi"}, {"user", "\xFF"}};
    assert_fails_with(gloam_chat_prompt(&tokens, shared->model, wrong, 1, NULL, &error), &error,
                      "robot");
    assert_fails_with(gloam_chat_prompt(&tokens, shared->model, wrong + 1, 1, NULL, &error), &error,
                      "UTF-8");
    const gloam_sampling_options odd = {sizeof odd, .top_p = NAN};
    assert_fails_with(gloam_sequence_start(shared->sequence, shared->hello.tokens, 1, &odd, &error),
                      &error, "top_p");
    assert_fails_with(gloam_sequence_start(shared->sequence, NULL, 0, NULL, &error), &error,
                      "empty");
}

static void options_of_other_versions_are_understood(void **state) {
    (void)state;
    struct {
        gloam_model_options known;
        int64_t added;
    } newer = {.known.size = sizeof newer};
    const gloam_model_options older = {sizeof(size_t),
                                       .draft_path = "a field that it did not have"};
    const gloam_model_options *usable[] = {&older, &newer.known}, unsized = {0};
    gloam_model *model;
    gloam_error error;
    for (int i = 0; i < 2; i++) {
        assert_ok(gloam_model_open(&model, TINY_FLASH, usable[i], &error), &error);
        gloam_model_close(model);
    }
    newer.added = 1;
    assert_fails_with(gloam_model_open(&model, TINY_FLASH, &newer.known, &error), &error,
                      gloam_version());
    assert_fails_with(gloam_model_open(&model, TINY_FLASH, &unsized, &error), &error, "sizeof");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_chat_is_answered_token_by_token),
        cmocka_unit_test(special_tokens_are_parsed_only_on_request),
        cmocka_unit_test(a_full_context_is_reported),
        cmocka_unit_test(bad_arguments_are_named),
        cmocka_unit_test(options_of_other_versions_are_understood),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
