#include "base/sizes.h"
#include "support/test.h"
#include "text/chat/reply.h"

#define BAD "\xEF\xBF\xBD"

static const struct {
    reply_part start;
    bool turn_ended;
    const char *output, *reasoning, *answer;
} cases[] = {
    {REPLY_REASONING, true, "So.</think>Yes.", "So.", "Yes."},
    {REPLY_REASONING, true, "a < b </thin</think>\n\n  x</think>\n", "a < b </thin",
     "  x</think>\n"},
    {REPLY_REASONING, true, "</think>", "", ""},
    {REPLY_REASONING, false, "cut off </th", "cut off </th", ""},
    {REPLY_REASONING, true, "never closed", "never closed", "never closed"},
    {REPLY_OPENING, true, "\n<think>\nSo.</think>\nYes.", "So.", "Yes."},
    {REPLY_OPENING, true, "\nYes, <think>.", "", "Yes, <think>."},
    {REPLY_OPENING, false, "<thi", "", "<thi"},
    {REPLY_ANSWER, true, "\n<think>raw</think>", "", "\n<think>raw</think>"},
    {REPLY_ANSWER, true, "\xC3\xA9\xE7\x8E\x8B\xF0\x9F\x98\x80", "",
     "\xC3\xA9\xE7\x8E\x8B\xF0\x9F\x98\x80"},
    /* As Python's errors="replace" has it. */
    {REPLY_ANSWER, true, "\xE7\x8Ex\x80\xC0\xAF\xF0\x9F\xC3\xA9", "",
     BAD "x" BAD BAD BAD BAD "\xC3\xA9"},
    {REPLY_ANSWER, true, "\xED\xA0\x80\xF4\x90\xE0\x80z\xF0\x9F\x98", "",
     BAD BAD BAD BAD BAD BAD BAD "z" BAD},
};

static void splits_alike_however_the_output_is_cut(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const text_view output = view_of(cases[i].output);
        for (size_t step = 1; step <= output.length; step++) {
            reply r;
            reply_start(&r, NULL, cases[i].start);
            gloam_error error;
            for (size_t at = 0; at < output.length; at += step) {
                const text_view piece = {output.bytes + at, MIN(step, output.length - at)};
                assert_ok(reply_add(&r, piece, &error), &error);
                assert_true(utf8_is_valid(view_of_buffer(&r.answer)));
            }
            assert_ok(reply_finish(&r, cases[i].turn_ended, &error), &error);
            assert_string_equal(buffer_text(&r.reasoning), cases[i].reasoning);
            assert_string_equal(buffer_text(&r.answer), cases[i].answer);
            reply_free(&r);
        }
    }
}

static void holds_back_only_what_may_be_a_tag(void **state) {
    (void)state;
    reply r;
    reply_start(&r, NULL, REPLY_REASONING);
    gloam_error error;
    assert_ok(reply_add(&r, view_of("1 < 2</"), &error), &error);
    assert_string_equal(buffer_text(&r.reasoning), "1 < 2");
    assert_ok(reply_add(&r, view_of("b"), &error), &error);
    assert_string_equal(buffer_text(&r.reasoning), "1 < 2</b");
    reply_free(&r);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(splits_alike_however_the_output_is_cut),
        cmocka_unit_test(holds_back_only_what_may_be_a_tag),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
