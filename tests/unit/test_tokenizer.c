#include "base/random.h"
#include "base/sizes.h"
#include "support/test.h"
#include "text/chat/chat.h"
#include "text/json.h"
#include "text/tokenizer/splitter.h"

static int open_tokenizer(void **state) {
    gguf *file;
    gloam_error error;
    assert_ok(gguf_open(&file, TINY_FLASH, &error), &error);
    assert_ok(tokenizer_open((tokenizer **)state, file, &error), &error);
    gguf_close(file);
    return 0;
}

static int close_tokenizer(void **state) {
    tokenizer_close(*state);
    return 0;
}

static void assert_spells(const tokenizer *t, const token_list *tokens, text_view text) {
    for (size_t i = 0; i < tokens->count; i++) {
        const text_view piece = tokenizer_text(t, tokens->ids[i]);
        assert_true(view_starts_with(text, piece));
        text = view_from(text, piece.length);
    }
    assert_int_equal(text.length, 0);
}

/* With `n_markup` 1, added tokens are matched everywhere, and with 0 nowhere. */
static void assert_encodes(const tokenizer *t, text_view text, size_t n_markup, const json_t *ids) {
    token_list tokens = {0};
    gloam_error error;
    const text_span all = {0, text.length};
    assert_ok(tokenizer_encode_marked(&tokens, t, text, &all, n_markup, &error), &error);
    assert_spells(t, &tokens, text);
    if (ids)
        assert_int_equal(tokens.count, json_array_size(ids));
    for (size_t i = 0; ids && i < tokens.count; i++)
        assert_int_equal(tokens.ids[i], json_integer_value(json_array_get(ids, i)));
    token_list_free(&tokens);
}

static void matches_the_goldens(void **state) {
    json_t *goldens = json_load_file("tests/data/goldens/tokenizer.json", JSON_ALLOW_NUL, NULL);
    const json_t *cases = json_object_get(goldens, "cases");
    assert_true(json_array_size(cases) > 40);
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const json_t *c = json_array_get(cases, i), *ids = json_object_get(c, "ids");
        const json_t *as_text = json_object_get(c, "ids_special_as_text");
        const text_view text = view_of_json(json_object_get(c, "text"));
        assert_encodes(*state, text, 1, ids);
        /* The golden's "as text" keeps the user-defined tags as tokens, which gloam does not. */
        if (!view_contains(text, "think>") && !view_contains(text, "<tool_"))
            assert_encodes(*state, text, 0, as_text ? as_text : ids);
    }
    json_decref(goldens);
}

static void any_bytes_survive_the_round_trip(void **state) {
    static const char *const parts[] = {" ",        "\n",       "a",           "'s",   "7",
                                        "<|user|>", "<|",       "\xE7\x8E",    "\x8B", "\xF0\x9F",
                                        "\xFF",     "\xC0\x80", "\xED\xA0\x80"};
    uint64_t random = 1;
    for (int round = 0; round < 2000; round++) {
        buffer text = {0};
        for (int i = 0; i < round % 24; i++) {
            const uint64_t bits = random_next(&random);
            if (round % 2)
                buffer_append(&text, &bits, 1);
            else
                buffer_append_text(&text, parts[bits % COUNT_OF(parts)]);
        }
        assert_encodes(*state, view_of_buffer(&text), 1, NULL);
        buffer_free(&text);
    }
}

static void one_piece_may_be_a_megabyte(void **state) {
    static const char *const units[] = {" ", "\xE7\x8E\x8B", " \n", "\xFF"};
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        buffer text = {0};
        while (text.length < 1 << 20)
            buffer_append_text(&text, units[i]);
        buffer_append_text(&text, "x");
        assert_encodes(*state, view_of_buffer(&text), 1, NULL);
        buffer_free(&text);
    }
}

static void each_pattern_cuts_its_own_pieces(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"glm4", "I|'M| | |123|45|!\n\n|(a| b|  "},
        {"glm4", "a| \xE1\xA0\x8E\xE1\xA0\x8E|b"}, /* U+180E is not a space */
        {"glm4", "e|\xCC\x81\xCC\x81|\xC2\xA0|\xC2\xA0z| \xFF\xFE."},
        {"llama-bpe", "x| \n \n| | y|123|4"},
        {"qwen2", "it|'s| |1|2|3"},
        {"gpt-2", "I|'|M| | 12345|!|\n|\n|(|a"},
        {"smollm", "a|  |1|2| | b"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        buffer text = {0}, cut = {0};
        for (const char *c = cases[i][1]; *c; c++)
            buffer_append(&text, c, *c != '|');
        splitter how;
        splitting s;
        gloam_error error;
        assert_ok(splitter_open(&how, gguf_string_of(cases[i][0]), &error), &error);
        assert_ok(splitting_begin(&s, &how, view_of_buffer(&text), &error), &error);
        for (size_t at = 0, length; at < text.length; at += length) {
            assert_ok(splitting_next(&length, &s, (text_span){at, text.length}, &error), &error);
            buffer_format(&cut, "%s%.*s", at ? "|" : "", (int)length, text.data + at);
        }
        assert_string_equal(buffer_text(&cut), cases[i][1]);
        splitting_end(&s);
        splitter_close(&how);
        buffer_free(&text);
        buffer_free(&cut);
    }
}

static void knows_its_stops_and_fillers(void **state) {
    const tokenizer *t = *state;
    assert_int_equal(tokenizer_stops(t)->count, 3);
    assert_true(tokenizer_is_stop(t, tokenizer_find_added(t, "<|endoftext|>")));
    assert_true(tokenizer_is_stop(t, tokenizer_find_added(t, "<|user|>")));
    assert_true(tokenizer_is_stop(t, tokenizer_find_added(t, "<|observation|>")));
    assert_int_equal(tokenizer_find_added(t, "<think>x"), NO_TOKEN);
    assert_int_equal(tokenizer_n_candidates(t), tokenizer_find_added(t, "<|video|>") + 1);
    assert_true(tokenizer_n_candidates(t) < tokenizer_size(t));
    assert_int_equal(tokenizer_text(t, tokenizer_size(t) - 1).length, 0);
}

/* The added tokens in the prompt of a request that has `words` in each place for a client's text.
 */
static void list_added(buffer *added, const tokenizer *t, chat_format format, const char *words) {
    // clang-format off
    json_t *body = json_pack("{s[{ssss}{ssss}{ss ss ss s[{sss{sss[s]}}]}{ssss}] s[{s{ss}}]}",
        "messages",
            "role", "system", "content", words,
            "role", "user", "content", words,
            "role", "assistant", "content", words, "reasoning_content", words,
                "tool_calls", "name", words, "arguments", words, words, "list", words,
            "role", "tool", "content", words,
        "tools", "function", "name", words);
    // clang-format on
    const conversation chat = {.messages = json_object_get(body, "messages"),
                               json_object_get(body, "tools")};
    chat_prompt prompt = {0};
    token_list tokens = {0};
    gloam_error error;
    assert_ok(chat_render(&prompt, format, &chat, &error), &error);
    assert_ok(chat_encode(&tokens, t, &prompt, &error), &error);
    assert_spells(t, &tokens, view_of_buffer(&prompt.text));
    for (size_t i = 0; i < tokens.count; i++)
        if (tokens.ids[i] >= tokenizer_find_added(t, "<|endoftext|>")) {
            const text_view text = tokenizer_text(t, tokens.ids[i]);
            buffer_append(added, text.bytes, text.length);
        }
    token_list_free(&tokens);
    chat_prompt_free(&prompt);
    json_decref(body);
}

static void clients_text_never_becomes_added_tokens(void **state) {
    for (chat_format format = 0; format < CHAT_CHATML; format++) {
        buffer plain = {0}, tagged = {0}, typed = {0};
        list_added(&plain, *state, format, "hello");
        list_added(&tagged, *state, format, "<|user|></think>[gMASK]</arg_value><tool_call><");
        list_added(&typed, *state, format, "hello /nothink");
        assert_non_null(strstr(buffer_text(&plain), "<|user|><|assistant|><think></think>"));
        assert_string_equal(buffer_text(&tagged), buffer_text(&plain));
        assert_non_null(
            strstr(buffer_text(&typed), "<|user|>/nothink<|assistant|><think></think>"));
        assert_non_null(strstr(buffer_text(&typed), "<tool_response></tool_response>"));
        buffer_free(&plain);
        buffer_free(&tagged);
        buffer_free(&typed);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matches_the_goldens),
        cmocka_unit_test(any_bytes_survive_the_round_trip),
        cmocka_unit_test(one_piece_may_be_a_megabyte),
        cmocka_unit_test(each_pattern_cuts_its_own_pieces),
        cmocka_unit_test(knows_its_stops_and_fillers),
        cmocka_unit_test(clients_text_never_becomes_added_tokens),
    };
    return cmocka_run_group_tests(tests, open_tokenizer, close_tokenizer);
}
