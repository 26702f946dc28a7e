#include "base/random.h"
#include "base/sizes.h"
#include "support/test.h"
#include "text/chat/transcript.h"
#include "text/json.h"

/* In pieces of `piece` bytes; of random sizes if that is 0. No piece may leave half a character. */
static void feed(transcript *t, text_view output, size_t piece, uint64_t seed, bool turn_ended) {
    while (output.length > 0) {
        const size_t wanted = piece ? piece : 1 + random_next(&seed) % 24;
        const size_t n = MIN(wanted, output.length);
        assert_ok(transcript_add(t, (text_view){output.bytes, n}, NULL), NULL);
        assert_true(t->n_blocks == 0 ||
                    utf8_is_valid(view_of_buffer(&t->blocks[t->n_blocks - 1].text)));
        output = view_from(output, n);
    }
    assert_ok(transcript_finish(t, turn_ended, NULL), NULL);
}

static void assert_same_json(json_t *found, json_t *expected) {
    buffer texts[2] = {{0}, {0}};
    python_json_write(&texts[0], found);
    python_json_write(&texts[1], expected);
    assert_string_equal(buffer_text(&texts[0]), buffer_text(&texts[1]));
    buffer_free(&texts[0]);
    buffer_free(&texts[1]);
    json_decref(found);
}

static void check_case(const json_t *given, size_t piece, uint64_t seed) {
    const json_t *expected = json_object_get(given, "expected");
    transcript t = {.tools = json_object_get(given, "tools")};
    transcript_start(&t, NULL, CHAT_GLM_4_7,
                     view_of_json(json_object_get(given, "prompt_ends_with")));
    feed(&t, view_of_json(json_object_get(given, "output")), piece, seed,
         !member_is(given, "stopped_by", "max_tokens"));
    assert_same_json(transcript_join(&t, BLOCK_REASONING), json_object_get(expected, "reasoning"));
    assert_same_json(transcript_join(&t, BLOCK_TEXT), json_object_get(expected, "content"));
    json_t *calls = json_array();
    for (const block *call = t.blocks; call < t.blocks + t.n_blocks; call++) {
        if (call->kind == BLOCK_CALL && call->is_void)
            assert_null(json_loads(buffer_text(&call->text), 0, NULL));
        else if (call->kind == BLOCK_CALL)
            json_array_append_new(calls, json_pack("{ssso}", "name", buffer_text(&call->name),
                                                   "arguments", block_arguments(call)));
    }
    assert_same_json(calls, json_object_get(expected, "tool_calls"));
    transcript_free(&t);
}

static void recorded_outputs_read_alike_however_they_are_cut(void **state) {
    (void)state;
    json_t *file = json_load_file("tests/data/tool-parse.json", 0, NULL);
    const json_t *cases = json_object_get(file, "cases");
    assert_true(json_array_size(cases) > 20);
    for (size_t i = 0; i < json_array_size(cases); i++)
        for (size_t piece = 1; piece <= 40; piece++) {
            check_case(json_array_get(cases, i), piece < 40 ? piece : SIZE_MAX, 0);
            check_case(json_array_get(cases, i), 0, piece);
        }
    json_decref(file);
}

static const char tools_text[] =
    "[{\"function\": {\"name\": \"f\", \"parameters\": {\"$defs\": {\"n\": {\"type\": "
    "\"integer\"}},"
    "\"properties\": {\"s\": {\"type\": \"string\"}, \"b\": {\"type\": \"boolean\"}, \"r\": "
    "{\"$ref\": \"#/$defs/n\"},"
    "\"u\": {\"type\": [\"string\", \"null\"]}, \"e\": {\"enum\": [\"1\", \"2\"]}, \"loop\": "
    "{\"$ref\": \"#/properties/loop\"}}}}}]";

/* Every block, void ones in brackets. */
static void describe(buffer *out, text_view output, size_t piece, bool turn_ended) {
    json_t *tools = json_loads(tools_text, 0, NULL), *stops = json_pack("[ss]", "END", "\n\nQ");
    transcript t = {.tools = tools, .stops = stops};
    transcript_start(&t, NULL, CHAT_GLM_4_7, view_of("<think>"));
    feed(&t, output, piece, output.length, turn_ended);
    for (size_t i = 0; i < t.n_blocks; i++)
        buffer_format(out, t.blocks[i].is_void ? "[%s%s]|" : "%s%s|",
                      buffer_text(&t.blocks[i].name), buffer_text(&t.blocks[i].text));
    transcript_free(&t);
    json_decref(tools);
    json_decref(stops);
}

#define TIMES_4(text) text text text text
#define LONG TIMES_4(TIMES_4(TIMES_4("long "))) /* A call with this value is streamed. */

#define CALL(key, value)                                                                           \
    "</think><tool_call>f<arg_key>" key "</arg_key><arg_value>" value "</arg_value></tool_call>"

static void awkward_outputs(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {CALL("s", "a</arg_value>b<tool_call>END"), "f{\"s\": \"a</arg_value>b<tool_call>END\"}|"},
        {CALL("b", " True\n"), "f{\"b\": true}|"},
        {CALL("r", "123456789012345678901234567890"), "f{\"r\": 123456789012345678901234567890}|"},
        {CALL("r", "1.5"), "f{\"r\": \"1.5\"}|"},
        {CALL("loop", "[99999999999999999999, 099999999999999999999]"),
         "f{\"loop\": \"[99999999999999999999, 099999999999999999999]\"}|"},
        {CALL("loop", "[99999999999999999999, {99999999999999999999 :1}]"),
         "f{\"loop\": \"[99999999999999999999, {99999999999999999999 :1}]\"}|"},
        {CALL("loop", "1, 2"), "f{\"loop\": \"1, 2\"}|"},
        {CALL("u", "null"), "f{\"u\": null}|"},
        {CALL("u", "12"), "f{\"u\": \"12\"}|"},
        {CALL("e", "1"), "f{\"e\": \"1\"}|"},
        {CALL("loop", "[1]"), "f{\"loop\": [1]}|"},
        {"END</think>one ENtwo ENDthree", "END|one ENtwo |"},
        {"</think>a\n\n<tool_call>f</tool_call>\nb\n\nQ", "a|f{}|b|"},
        {"</think>The <tool_call> tag <b>opens</b>.", "The <tool_call> tag <b>opens</b>.|"},
        {"</think><tool_call>f<arg_key>s</arg_key><arg_value>x</arg_value>", "f{\"s\": \"x\"}|"},
        {CALL("r", "1</arg_value><arg_key>b"), "<tool_call>f<arg_key>r</arg_key><arg_value>1</"
                                               "arg_value><arg_key>b</arg_value></tool_call>|"},
        {"</think><tool_call>f<arg_key>s</arg_key><arg_value>x",
         "<tool_call>f<arg_key>s</arg_key><arg_value>x|"},
        {"</think><tool_call>f<arg_key>s</arg_key><arg_value>" LONG,
         "[f{\"s\": \"" LONG "]|<tool_call>f<arg_key>s</arg_key><arg_value>" LONG "|"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        buffer found = {0};
        describe(&found, view_of(cases[i][0]), 1, true);
        assert_string_equal(buffer_text(&found), cases[i][1]);
        buffer_free(&found);
    }
}

static void a_whole_call_always_reads_back(void **state) {
    (void)state;
    static const char with_nul[] = CALL("s\0x", "1");
    buffer found = {0}, nested = {0};
    describe(&found, (text_view){with_nul, sizeof with_nul - 1}, 1, true);
    assert_string_equal(buffer_text(&found), "<tool_call>f<arg_key>s|"); /* text, up to its NUL */

    buffer_append_text(&nested, "</think><tool_call>f<arg_key>x</arg_key><arg_value>");
    for (int i = 0; i < 2 * JSON_PARSER_MAX_DEPTH; i++)
        buffer_append_text(&nested, i < JSON_PARSER_MAX_DEPTH ? "[" : "]");
    buffer_append_text(&nested, "</arg_value></tool_call>");
    buffer_truncate(&found, 0);
    describe(&found, view_of_buffer(&nested), SIZE_MAX, true);
    assert_true(view_starts_with(view_of_buffer(&found), view_of("f{\"x\": \"[[")));
    buffer_free(&found);
    buffer_free(&nested);
}

static void any_jumble_of_tags_reads_alike_however_it_is_cut(void **state) {
    (void)state;
    static const char *const fragments[] = {"</think>",
                                            "<tool_call>",
                                            "<tool_call>f",
                                            "</tool_call>",
                                            "<arg_key>s</arg_key>",
                                            "<arg_key>",
                                            "<arg_value>",
                                            "</arg_value>",
                                            "<tool_call>f<arg_key>s</arg_key><arg_value>",
                                            "\n",
                                            " ",
                                            "1",
                                            "<",
                                            "EN",
                                            "D",
                                            "Q",
                                            "\xE7\x8E\x8B",
                                            "\xE7",
                                            "\""};
    uint64_t random = 1;
    for (int trial = 0; trial < 4000; trial++) {
        buffer output = {0}, whole = {0}, cut = {0};
        for (uint64_t n = random_next(&random) % 16; n > 0; n--)
            buffer_append_text(&output, fragments[random_next(&random) % COUNT_OF(fragments)]);
        describe(&whole, view_of_buffer(&output), SIZE_MAX, trial % 2);
        describe(&cut, view_of_buffer(&output), trial % 3, trial % 2);
        assert_string_equal(buffer_text(&whole), buffer_text(&cut));
        buffer_free(&output);
        buffer_free(&whole);
        buffer_free(&cut);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(recorded_outputs_read_alike_however_they_are_cut),
        cmocka_unit_test(awkward_outputs),
        cmocka_unit_test(a_whole_call_always_reads_back),
        cmocka_unit_test(any_jumble_of_tags_reads_alike_however_it_is_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
