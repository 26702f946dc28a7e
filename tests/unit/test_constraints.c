/* A scripted model shows how constraints change what it would have written. */
#include <stdlib.h>

#include "model/model.h"
#include "runtime/constraints.h"
#include "support/test.h"
#include "text/json.h"

enum { MAX_STEPS = 100 };

/* The model wants each token of the script in turn, until it gets it, and else the lowest id.
 * Logits are given only when they are asked for. Returns all that was written. */
static buffer run_script(constraints *rules, transcript *text, const char *script) {
    const tokenizer *words = rules->tokenizer;
    token_list wanted = {0}, prompt = {0};
    assert_ok(tokenizer_encode(&wanted, words, view_of(script), NULL), NULL);
    transcript_start(text, words, CHAT_GLM_4_7, view_of("<think>"));
    assert_ok(constraints_start(rules, text, &prompt, NULL), NULL);
    float *logits = malloc((size_t)tokenizer_size(words) * sizeof *logits);
    for (int32_t step = 0, n_got = 0;; step++) {
        assert_true(step < MAX_STEPS);
        int32_t token = wanted.ids[n_got];
        for (int32_t i = 0; i < tokenizer_size(words); i++)
            logits[i] = i == token ? 1 : 0;
        assert_ok(constraints_choose(&token, rules, text,
                                     constraints_need_logits(rules, text) ? logits : NULL, step,
                                     NULL),
                  NULL);
        if (tokenizer_is_stop(words, token))
            break;
        n_got += token == wanted.ids[n_got];
        assert_ok(transcript_add_token(text, token, NULL), NULL);
    }
    assert_ok(transcript_finish(text, true, NULL), NULL);
    buffer written = {0};
    buffer_append_text(&written, buffer_text(&text->reply.text));
    free(logits);
    token_list_free(&wanted);
    return written;
}

#define ARGUMENT(key, value) "<arg_key>" key "</arg_key><arg_value>" value "</arg_value>"
#define CALL(arguments) "<tool_call>f" arguments "</tool_call>"

static void check_strict(const char *script, const char *expected, size_t n_calls) {
    gloam_model *model;
    assert_ok(model_open(&model, TINY_FLASH, NULL, NULL), NULL);
    json_t *tools =
        json_pack("[{ss sb s{s{s{si} s{ss}} s[s]}}]", "name", "f", "strict", true, "parameters",
                  "properties", "a", "const", 7, "b", "type", "string", "required", "a");
    constraints rules = {.tokenizer = model->tokenizer, .reasoning_budget = -1};
    transcript text = {.tools = tools};
    buffer written = run_script(&rules, &text, script);
    assert_true(view_starts_with(view_of_buffer(&written), view_of(expected)));
    assert_int_equal(text.n_calls, n_calls);
    buffer_free(&written);
    transcript_free(&text);
    constraints_free(&rules);
    json_decref(tools);
    gloam_model_close(model);
}

static void sound_calls_and_the_text_around_them_are_left_alone(void **state) {
    (void)state;
#define SOUND                                                                                      \
    "Hm.</think>So." CALL(ARGUMENT("b", "x y") ARGUMENT("a", "7")) "And." CALL(ARGUMENT("a", "7"))
    check_strict(SOUND "<|user|>", SOUND, 2);
}

static void a_strict_call_cannot_lack_an_argument(void **state) {
    (void)state;
    check_strict("</think>" CALL("") "<|user|>", "</think>" CALL(ARGUMENT("a", "7")), 1);
}

static void a_turn_cannot_end_inside_a_strict_call(void **state) {
    (void)state;
    check_strict(
        "</think><tool_call>f" ARGUMENT("a", "7") "<arg_key>b</arg_key><arg_value>x<|user|>",
        "</think>" CALL(ARGUMENT("a", "7") ARGUMENT("b", "x")), 1);
}

static void a_call_in_the_reasoning_does_not_escape_its_schema(void **state) {
    (void)state;
    check_strict(CALL(ARGUMENT("a", "8")) "<|user|>", CALL(ARGUMENT("a", "8")) "</think>", 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sound_calls_and_the_text_around_them_are_left_alone),
        cmocka_unit_test(a_strict_call_cannot_lack_an_argument),
        cmocka_unit_test(a_turn_cannot_end_inside_a_strict_call),
        cmocka_unit_test(a_call_in_the_reasoning_does_not_escape_its_schema),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
