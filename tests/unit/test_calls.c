/* A reply is read as the model meant it, or as text, but never as another call. */
#include "base/random.h"
#include "base/sizes.h"
#include "model/model.h"
#include "support/test.h"
#include "text/chat/transcript.h"
#include "text/json.h"

/* The tables write ' for ", and these signs for the tags. */
static buffer expand(const char *text) {
    static const char signs[] = "^$()~=`;";
    buffer out = {0};
    for (; *text; text++) {
        const char *sign = strchr(signs, *text);
        if (sign)
            buffer_append_text(&out, tag_spelling(FIRST_TAG + (int)(sign - signs)));
        else
            buffer_append(&out, *text == '\'' ? "\"" : text, 1);
    }
    return out;
}

static json_t *tool_with(const char *parameters) {
    buffer text = {0};
    for (; *parameters; parameters++)
        buffer_append(&text, *parameters == '\'' ? "\"" : parameters, 1);
    json_t *tools = json_pack("[{ss so} {ss}]", "name", "f", "parameters",
                              json_loads(text.data, 0, NULL), "name", "g");
    assert_non_null(tools);
    buffer_free(&text);
    return tools;
}

#define PARAMETERS                                                                                 \
    "{'properties': {'a': {'type': 'string'}, 'b': {'type': 'integer'}, 'c': {'type': 'string'}}}"

/* The blocks that count, each followed by |. A call's name stands before its arguments. */
static buffer describe(const transcript *t) {
    buffer out = {0};
    for (const block *b = t->blocks; b < t->blocks + t->n_blocks; b++)
        if (!b->is_void)
            buffer_format(&out, "%s%s%s|", b->kind == BLOCK_REASONING ? "#" : "",
                          buffer_text(&b->name), buffer_text(&b->text));
    return out;
}

static transcript read_text(const json_t *tools, chat_format format, text_view output,
                            uint64_t seed) {
    transcript t = {.tools = tools};
    transcript_start(&t, NULL, format, view_of("<think>"));
    while (output.length > 0) {
        const size_t wanted = seed ? 1 + random_next(&seed) % 9 : output.length;
        const size_t n = MIN(wanted, output.length);
        assert_ok(transcript_add(&t, (text_view){output.bytes, n}, NULL), NULL);
        output = view_from(output, n);
    }
    assert_ok(transcript_finish(&t, true, NULL), NULL);
    return t;
}

/* Without `expected`, all that follows the reasoning is text. */
static void check(const char *parameters, chat_format format, const char *output,
                  const char *expected) {
    json_t *tools = tool_with(parameters);
    buffer text = expand(output), wanted = expand(expected ? expected : output + 1);
    buffer_append_text(&wanted, "|");
    for (uint64_t seed = 0; seed < 4; seed++) {
        transcript t = read_text(tools, format, view_of_buffer(&text), seed);
        buffer found = describe(&t);
        assert_string_equal(buffer_text(&found), buffer_text(&wanted));
        buffer_free(&found);
        transcript_free(&t);
    }
    buffer_free(&text);
    buffer_free(&wanted);
    json_decref(tools);
}

static void a_garbled_call_is_repaired_or_is_text(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"$(f~a=`1~b=`2;)", "f{'a': '1', 'b': 2}"},
        {"$(f\n~a=\n`1\n~b=\n`2;\n)", "f{'a': '1', 'b': 2}"},
        {"$(f~a=1;~b=`2;)", "f{'a': '1', 'b': 2}"},
        {"$(f~a`1;b=`2;)", "f{'a': '1', 'b': 2}"},
        {"$(f~b=``2;)", "f{'b': 2}"},
        {"$((f~~a==`1;~b=`2;;))", "f{'a': '1', 'b': 2}"},
        {"$(f~a=`1)(g)", "f{'a': '1'}|g{}"},
        {"$(f~a=`1;(g)", "f{'a': '1'}|g{}"},
        {"$(f~b=`1~x=`2;)", "f{'b': 1, 'x': 2}"},
        {"$(f~a=`1;~a=`1;)", "f{'a': '1'}"},
        {"$(f~a=`1;~a=`2;)", NULL},
        {"$(f~a=)", NULL},
        {"$(f~a=~b=`2;)", NULL},
        {"$(f~a=junk`1;)", NULL},
        {"$(f~=`1;)", NULL},
        {"$(f~<b>a=`1;)", NULL},
        {"$(f~a=`1=)", NULL},
        {"$(f~a=`1;, ~b=`2;)", NULL},
        {"$(f~a=`1;`2;)", NULL},
        {"$(f~a=`1~b=2;)", NULL},
        {"$(f~a=``1;)", NULL},
        {"$(f {'a': 1})", NULL},
        {"$(f a~b=`1;)", NULL},
        {"$(fa=`1 (g) 2;)", NULL},
        {"$(f~a=`see (g)", NULL},
        {"$(f~a=`1; and (g~x=`2;)", NULL},
        {"$(f~a=)(g)", "(f~a=)|g{}"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check(PARAMETERS, CHAT_GLM_4_7, cases[i][0], cases[i][1]);
}

static void a_value_may_quote_tags(void **state) {
    (void)state;
    static const char *const values[] = {
        "use ~b=`2; there", "(f~c=`x;~b=`2;)", "x ` y", "x ; y ) z", "~zz=`2", "`1;", "~", "^ $"};
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        buffer output = {0}, expected = {0};
        buffer_format(&output, "$(f~a=`%s;~b=`3;)", values[i]);
        buffer_format(&expected, "f{'a': '%s', 'b': 3}", values[i]);
        check(PARAMETERS, CHAT_GLM_4_7, output.data, expected.data);
        buffer_free(&output);
        buffer_free(&expected);
    }
}

static void a_call_in_the_reasoning_counts_if_it_ends_the_turn(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"Look.(g)$", "#Look.|g{}"},
        {"Look.(g)\n$\n \n", "#Look.|g{}"},
        {"Look.(g)", "#Look.|g{}"},
        {"Look.(g)(f~b=`1;)$", "#Look.|g{}|f{'b': 1}"},
        {"Not (f) but (g)$", "#Not (f) but |g{}"},
        {"Look.(g)$No.", "#Look.(g)|No."},
        {"Look.(g)$(f)", "#Look.(g)|f{}"},
        {"Look.(g) No.", "Look.(g) No."},
        {"Look.(g) No.$", "#Look.(g) No."},
        {"Look.(f~a=)$", "#Look.(f~a=)"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check(PARAMETERS, CHAT_GLM_4_7, cases[i][0], cases[i][1]);
}

#define TEXT_A "{'properties': {'a': {'type': 'string'}, 'k': {'const': 's'}}}"
#define NUMBER_A "{'properties': {'a': {'type': 'number'}, 'k': {'enum': ['n']}}}"

static void types_come_from_the_whole_schema(void **state) {
    (void)state;
    static const char *const as_text[] = {
        "{'oneOf': [" TEXT_A ", {'properties': {'z': {}}, 'additionalProperties': true}]}",
        "{'anyOf': [{'allOf': [" TEXT_A "]}]}",
        "{'allOf': [" TEXT_A ", {'properties': {'a': {'type': ['string', 'integer']}}}]}",
        "{'$ref': '#/$defs/a~1b/anyOf/0', '$defs': {'a/b': {'anyOf': [" TEXT_A "]}}}",
        "{'properties': {'a': {'type': ['string', 'integer'], 'enum': ['1']}}}",
        "{'allOf': [{'additionalProperties': {'type': 'string'}}]}",
        "{'patternProperties': {'^b': {'type': 'integer'}, '^\\\\w$': {'type': 'string'}}}",
        "{'unevaluatedProperties': {'type': 'string'}}",
        "{'dependentSchemas': {'a': " TEXT_A "}}",
        "{'type': 'OBJECT', 'properties': {'a': {'type': 'STRING'}}}",
        "{'properties': {'a': {'enum': ['1', 2]}}}",
        "{'properties': {'a': {'anyOf': [{'const': 2}, {'const': '1'}]}}}",
        "{'if': {}, 'then': " TEXT_A "}"};
    for (size_t i = 0; i < COUNT_OF(as_text); i++)
        check(as_text[i], CHAT_GLM_4_7, "$(f~a=`1;)", "f{'a': '1'}");
    check("{'patternProperties': {'a': {'type': 'integer'}}, 'additionalProperties': {'type': "
          "'string'}}",
          CHAT_GLM_4_7, "$(f~a=`1;~b=`2;)", "f{'a': 1, 'b': '2'}");
    check("{'properties': {'a': {'enum': ['1', 2]}}}", CHAT_GLM_4_7, "$(f~a=`2;)", "f{'a': 2}");
    static const char either[] = "{'oneOf': [" TEXT_A ", " NUMBER_A "]}";
    check(either, CHAT_GLM_4_7, "$(f~k=`s;~a=`1;)", "f{'k': 's', 'a': '1'}");
    check(either, CHAT_GLM_4_7, "$(f~a=`1;~k=`s;)", "f{'a': '1', 'k': 's'}");
    check(either, CHAT_GLM_4_7, "$(f~a=`1;~k=`n;)", "f{'a': 1, 'k': 'n'}");
}

static void qwen3_writes_calls_as_json(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"$\n\nSo.\n(\n{'name': 'f', 'arguments': {'a': '} )\\'', 'b': 2}}\n)\n(\n{'name': 'g'}\n)",
         "So.|f{'a': '} )\\'', 'b': 2}|g{}"},
        {"$({'arguments': '{\\'b\\': 1}', 'name': 'f'}", "f{'b': 1}"},
        {"$({'name': 'f', 'b': 1})", NULL},
        {"$({'name': 'f', 'arguments': {'b': 1})", NULL},
        {"$({'name': 'f', 'arguments': {}}, 'b': 1})", NULL},
        {"$The ( tag.", NULL},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check(PARAMETERS, CHAT_QWEN3, cases[i][0], cases[i][1]);
}

/* One to three calls in the tables' signs. */
static buffer random_calls(uint64_t *random) {
    static const char *const values[] = {"1", "", "two words", " x\n", "[1, 2]", "b"};
    const char *line = random_next(random) % 2 ? "\n" : "";
    buffer out = {0};
    buffer_append_text(&out, "$");
    for (uint64_t n_calls = 1 + random_next(random) % 3; n_calls > 0; n_calls--) {
        buffer_format(&out, "%s(%s%s", line, random_next(random) % 4 ? "f" : "g", line);
        const uint64_t first = random_next(random) % 3;
        for (uint64_t i = random_next(random) % 4; i > 0; i--)
            buffer_format(&out, "~%c=%s`%s;%s", (int)('a' + (first + i) % 3), line,
                          values[random_next(random) % COUNT_OF(values)], line);
        buffer_append_text(&out, ")");
    }
    return out;
}

static bool has_call(const transcript *t, const block *call) {
    for (const block *b = t->blocks; b < t->blocks + t->n_blocks; b++)
        if (view_equals(view_of_buffer(&b->name), view_of_buffer(&call->name)) &&
            view_equals(view_of_buffer(&b->text), view_of_buffer(&call->text)))
            return true;
    return false;
}

/* Returns whether all the calls that were meant were found. */
static bool check_damaged(const json_t *tools, const transcript *meant, const char *damaged,
                          uint64_t seed) {
    buffer text = expand(damaged);
    transcript whole = read_text(tools, CHAT_GLM_4_7, view_of_buffer(&text), 0),
               cut = read_text(tools, CHAT_GLM_4_7, view_of_buffer(&text), seed);
    assert_int_equal(whole.n_blocks, cut.n_blocks);
    bool has_text = false;
    for (size_t i = 0; i < whole.n_blocks; i++) {
        const block *b = &whole.blocks[i];
        assert_string_equal(buffer_text(&b->text), buffer_text(&cut.blocks[i].text));
        if (b->kind == BLOCK_CALL && !b->is_void && !has_call(meant, b))
            fail_msg("%s gives %s%s", damaged, b->name.data, b->text.data);
        has_text |= b->kind == BLOCK_TEXT;
    }
    const bool has_all = whole.n_calls == meant->n_calls;
    assert_true(has_all || has_text);
    transcript_free(&whole);
    transcript_free(&cut);
    buffer_free(&text);
    return has_all;
}

static void a_missing_or_doubled_tag_never_gives_a_wrong_call(void **state) {
    (void)state;
    json_t *tools = tool_with(PARAMETERS);
    uint64_t random = 7;
    size_t n_damaged = 0, n_repaired = 0;
    for (int trial = 0; trial < 300; trial++) {
        buffer sound = random_calls(&random), text = expand(sound.data);
        transcript meant = read_text(tools, CHAT_GLM_4_7, view_of_buffer(&text), 0);
        assert_int_equal(meant.n_calls, meant.n_blocks);
        for (int at = 1; at < (int)sound.length; at++)
            for (int n = 0; n <= 2 && strchr("()~=`;", sound.data[at]); n += 2) {
                buffer damaged = {0};
                buffer_format(&damaged, "%.*s%s", at + n / 2, sound.data, sound.data + at + !n);
                n_repaired += check_damaged(tools, &meant, damaged.data, random_next(&random));
                n_damaged++;
                buffer_free(&damaged);
            }
        transcript_free(&meant);
        buffer_free(&sound);
        buffer_free(&text);
    }
    assert_true(n_repaired > n_damaged * 2 / 3);
    json_decref(tools);
}

static void only_a_tags_own_token_is_the_tag(void **state) {
    (void)state;
    gloam_model *model;
    assert_ok(gloam_model_open(&model, TINY_FLASH, NULL, NULL), NULL);
    /* Every other piece is encoded as ordinary text. */
    static const char *const pieces[] = {"", "a $ b", "$", "(g)", "(f~a=`", "x;~b=`2;)", ";)"};
    token_list tokens = {0};
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        buffer text = expand(pieces[i]);
        assert_ok(tokenizer_encode_marked(&tokens, model->tokenizer, view_of_buffer(&text),
                                          &(text_span){0, text.length}, 1 - i % 2, NULL),
                  NULL);
        buffer_free(&text);
    }
    json_t *tools = tool_with(PARAMETERS);
    transcript t = {.tools = tools};
    transcript_start(&t, model->tokenizer, CHAT_GLM_4_7, view_of("<think>"));
    for (size_t i = 0; i < tokens.count; i++)
        assert_ok(transcript_add_token(&t, tokens.ids[i], NULL), NULL);
    assert_ok(transcript_finish(&t, true, NULL), NULL);
    buffer found = describe(&t), expected = expand("#a $ b|(g)|f{'a': 'x;~b=`2;)'}|");
    assert_string_equal(found.data, expected.data);
    buffer_free(&found);
    buffer_free(&expected);
    transcript_free(&t);
    json_decref(tools);
    token_list_free(&tokens);
    gloam_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_garbled_call_is_repaired_or_is_text),
        cmocka_unit_test(a_value_may_quote_tags),
        cmocka_unit_test(a_call_in_the_reasoning_counts_if_it_ends_the_turn),
        cmocka_unit_test(types_come_from_the_whole_schema),
        cmocka_unit_test(qwen3_writes_calls_as_json),
        cmocka_unit_test(a_missing_or_doubled_tag_never_gives_a_wrong_call),
        cmocka_unit_test(only_a_tags_own_token_is_the_tag),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
