/* The requests of include/gloam.h, and how they mix with its sequences. */
#include <stdio.h>
#include <string.h>

#include "support/goldens.h"
#include "support/test.h"

enum { N_SEQUENCES = 3, CONTEXT = 256 };

typedef struct {
    gloam_model *model;
    gloam_engine *engine;
    golden_case hello;
} setting;

typedef struct {
    gloam_request *request;
    char text[512], reasoning[512];
    gloam_event end;
    int32_t tokens[CONTEXT];
} answer;

static int set_up(void **state) {
    static setting shared;
    const gloam_engine_options options = {sizeof options, "cpu", .n_threads = 1, .context = CONTEXT,
                                          .n_sequences = N_SEQUENCES};
    gloam_error error;
    assert_ok(gloam_model_open(&shared.model, TINY_FLASH, NULL, &error), &error);
    assert_ok(gloam_engine_open(&shared.engine, shared.model, &options, &error), &error);
    goldens golden = goldens_open(TINY_FLASH);
    shared.hello = golden_case_named(&golden, "hello");
    goldens_close(&golden);
    *state = &shared;
    return 0;
}

static int tear_down(void **state) {
    setting *shared = *state;
    gloam_engine_close(shared->engine);
    gloam_model_close(shared->model);
    return 0;
}

static void greet(answer *to, const setting *shared, gloam_request_options options) {
    gloam_error error;
    *to = (answer){0};
    options.size = sizeof options;
    options.user = to;
    assert_ok(gloam_request_submit(&to->request, shared->engine, shared->hello.tokens,
                                   shared->hello.n_prompt, &options, &error),
              &error);
}

/* False once there are no more. */
static bool take_event(const setting *shared) {
    const gloam_event *event;
    gloam_error error;
    assert_ok(gloam_engine_next_event(&event, shared->engine, &error), &error);
    if (!event)
        return false;
    answer *to = event->user;
    assert_ptr_equal(event->request, to->request);
    assert_int_equal(strlen(event->text), event->length);
    char *text = event->kind == GLOAM_EVENT_REASONING ? to->reasoning : to->text;
    snprintf(text + strlen(text), sizeof to->text - strlen(text), "%s", event->text);
    if (event->kind == GLOAM_EVENT_END) {
        to->end = *event;
        memcpy(to->tokens, event->tokens, event->n_tokens * sizeof *to->tokens);
        gloam_request_close(to->request);
    }
    return true;
}

static void take_all_events(const setting *shared) {
    while (take_event(shared))
        continue;
}

static void assert_golden(const answer *given, const golden_case *hello) {
    assert_int_equal(given->end.finish, GLOAM_FINISH_STOP);
    assert_int_equal(given->end.n_tokens, hello->n_answer);
    assert_memory_equal(given->tokens, hello->tokens + hello->n_prompt,
                        hello->n_answer * sizeof(int32_t));
}

static void each_request_of_a_batch_obeys_its_own_options(void **state) {
    const setting *shared = *state;
    answer plain, cut, stopped, typed, spelled;
    greet(&plain, shared, (gloam_request_options){0});
    greet(&cut, shared, (gloam_request_options){.max_tokens = 3});
    greet(&stopped, shared,
          (gloam_request_options){.stop_strings = (const char *[]){"lo!"}, .n_stop_strings = 1});
    greet(&typed, shared, (gloam_request_options){.json_schema = "{\"const\": [1]}"});
    greet(&spelled, shared, (gloam_request_options){.grammar = "root ::= \"Good day\""});
    take_all_events(shared);
    assert_golden(&plain, &shared->hello);
    assert_non_null(strstr(plain.reasoning, "The user greets me."));
    assert_memory_equal(plain.text, "Hello!", 6);
    assert_int_equal(cut.end.finish, GLOAM_FINISH_LENGTH);
    assert_int_equal(cut.end.n_tokens, 3);
    assert_int_equal(stopped.end.finish, GLOAM_FINISH_STOP_STRING);
    assert_string_equal(stopped.text, "Hel");
    assert_string_equal(typed.text, "[1]");
    assert_string_equal(spelled.text, "Good day");
    assert_string_equal(spelled.reasoning, plain.reasoning);
}

static void only_the_same_salt_reuses_a_prompt(void **state) {
    const setting *shared = *state;
    const char *const salts[] = {"ann", "bob", "ann"};
    for (int i = 0; i < 3; i++) {
        answer given;
        greet(&given, shared, (gloam_request_options){.cache_salt = salts[i], .max_tokens = 1});
        take_all_events(shared);
        assert_int_equal(given.end.n_cached, i < 2 ? 0 : shared->hello.n_prompt - 1);
    }
}

static void a_request_that_fails_or_is_closed_leaves_the_others_alone(void **state) {
    const setting *shared = *state;
    answer all[N_SEQUENCES + 2], wrong = {0};
    for (int i = 0; i < N_SEQUENCES + 2; i++)
        greet(&all[i], shared, (gloam_request_options){0});
    const gloam_request_options options = {sizeof options, .user = &wrong};
    assert_int_equal(
        gloam_request_submit(&wrong.request, shared->engine, &(int32_t){-5}, 1, &options, NULL),
        GLOAM_OK);
    assert_true(take_event(shared));
    assert_int_equal(gloam_engine_describe(shared->engine)->n_running, N_SEQUENCES);
    gloam_request_close(all[0].request);
    gloam_request_close(all[N_SEQUENCES + 1].request);
    take_all_events(shared);
    for (int i = 1; i <= N_SEQUENCES; i++)
        assert_golden(&all[i], &shared->hello);
    assert_int_equal(wrong.end.status, GLOAM_ERROR_INPUT);
    assert_non_null(strstr(wrong.text, "outside the vocabulary"));
}

static void a_request_that_cannot_start_ends_even_if_nothing_else_runs(void **state) {
    const setting *shared = *state;
    answer wrong = {0};
    const gloam_request_options options = {sizeof options, .user = &wrong};
    assert_int_equal(gloam_request_submit(&wrong.request, shared->engine, &(int32_t){1 << 20}, 1,
                                          &options, NULL),
                     GLOAM_OK);
    take_all_events(shared);
    assert_int_equal(wrong.end.finish, GLOAM_FINISH_ERROR);
}

static void sequences_advance_only_when_asked_and_keep_their_place(void **state) {
    const setting *shared = *state;
    const golden_case *hello = &shared->hello;
    gloam_sequence *open[N_SEQUENCES], *one_more;
    gloam_error error;
    const uint64_t n_before = gloam_engine_describe(shared->engine)->n_tokens_generated;
    for (int i = 0; i < N_SEQUENCES; i++) {
        assert_ok(gloam_sequence_open(&open[i], shared->engine, &error), &error);
        assert_ok(gloam_sequence_start(open[i], hello->tokens, hello->n_prompt, NULL, &error),
                  &error);
    }
    assert_int_equal(gloam_engine_describe(shared->engine)->n_tokens_generated - n_before,
                     N_SEQUENCES);
    assert_fails_with(gloam_sequence_open(&one_more, shared->engine, &error), &error,
                      "3 sequences");

    answer waiting;
    const gloam_event *event;
    greet(&waiting, shared, (gloam_request_options){0});
    assert_fails_with(gloam_engine_next_event(&event, shared->engine, &error), &error,
                      "open sequences");
    gloam_sequence_close(open[0]);
    take_all_events(shared);
    assert_golden(&waiting, hello);
    for (int32_t t = 0, token; t < hello->n_answer - 1; t++)
        for (int i = 1; i < N_SEQUENCES; i++) {
            assert_ok(gloam_sequence_next(&token, open[i], &error), &error);
            assert_int_equal(token, hello->tokens[hello->n_prompt + t]);
        }

    const uint64_t n_computed = gloam_engine_describe(shared->engine)->n_prompt_tokens_computed;
    assert_ok(gloam_sequence_start(open[1], hello->tokens, hello->n_prompt + 9, NULL, &error),
              &error);
    assert_int_equal(gloam_engine_describe(shared->engine)->n_prompt_tokens_computed,
                     n_computed + 1);
    for (int i = 1; i < N_SEQUENCES; i++)
        gloam_sequence_close(open[i]);
}

static void bad_options_are_named(void **state) {
    const setting *shared = *state;
    const struct {
        gloam_request_options options;
        const char *cause;
    } cases[] = {{{.max_tokens = -2}, "max_tokens"},
                 {{.stop_strings = (const char *[]){""}, .n_stop_strings = 1}, "stop strings"},
                 {{.json_schema = "{"}, "the schema"},
                 {{.json_schema = "{}", .grammar = "root ::= \"a\""}, "not both"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        gloam_request_options options = cases[i].options;
        gloam_request *request;
        gloam_error error;
        options.size = sizeof options;
        assert_fails_with(gloam_request_submit(&request, shared->engine, shared->hello.tokens, 2,
                                               &options, &error),
                          &error, cases[i].cause);
        assert_null(request);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_request_of_a_batch_obeys_its_own_options),
        cmocka_unit_test(only_the_same_salt_reuses_a_prompt),
        cmocka_unit_test(a_request_that_fails_or_is_closed_leaves_the_others_alone),
        cmocka_unit_test(a_request_that_cannot_start_ends_even_if_nothing_else_runs),
        cmocka_unit_test(sequences_advance_only_when_asked_and_keep_their_place),
        cmocka_unit_test(bad_options_are_named),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
