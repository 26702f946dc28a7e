#include "base/sizes.h"
#include "support/rewrite.h"
#include "support/test.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/tokenizer.h"

static gloam_error error;

static void assert_nfc(text_view text, text_view expected) {
    buffer normalized = {0};
    assert_ok(normalizer_append_nfc(&normalized, text, &error), &error);
    assert_true(view_equals(view_of_buffer(&normalized), expected));
    buffer_free(&normalized);
}

/* The valid cases are as Python's unicodedata.normalize gives them. */
static void text_is_composed_and_its_marks_are_ordered(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", ""},
        {"cafe\u0301 au lait", "caf\u00E9 au lait"},
        {"\u212B\uF900\u0958", "\u00C5\u8C48\u0915\u093C"},
        {"s\u0307\u0323 \u1E61\u0323", "\u1E69 \u1E69"},
        {"\u0301\u0300\u0323x", "\u0323\u0301\u0300x"},
        {"\u1100\u1161\u11A8\uAC00\u11A7", "\uAC01\uAC00\u11A7"},
        {"\uFB01\uFF21", "\uFB01\uFF21"},
        {"e\xFF\u0301 e\u0301\xCC", "e\xFF\u0301 \u00E9\xCC"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_nfc(view_of(cases[i][0]), view_of(cases[i][1]));
}

static void a_megabyte_of_marks_is_sorted(void **state) {
    (void)state;
    enum { N_PAIRS = 1 << 18 };
    buffer mixed = {0}, sorted = {0};
    for (int i = 0; i < 2 * N_PAIRS; i++) {
        buffer_append_text(&mixed, i % 2 ? "\u0323" : "\u0301");
        buffer_append_text(&sorted, i < N_PAIRS ? "\u0323" : "\u0301");
    }
    assert_nfc(view_of_buffer(&mixed), view_of_buffer(&sorted));
    buffer_free(&mixed);
    buffer_free(&sorted);
}

static void assert_tokens_spell(const char *pre_tokenizer, const char *normalizer,
                                const char *expected) {
    rewrite *edit = rewrite_open(TINY_FLASH);
    rewrite_text(edit, "tokenizer.ggml.pre", pre_tokenizer);
    if (normalizer)
        rewrite_text(edit, "tokenizer.ggml.normalizer", normalizer);
    gguf *file;
    tokenizer *t;
    assert_ok(gguf_open(&file, rewrite_save(edit, "model.gguf").text, &error), &error);
    assert_ok(tokenizer_open(&t, file, &error), &error);
    token_list tokens = {0};
    assert_ok(tokenizer_encode(&tokens, t, view_of("e\u0301<|user|>\u0338>\u0338"), &error),
              &error);
    buffer spelt = {0};
    for (size_t i = 0; i < tokens.count; i++) {
        const text_view piece = tokenizer_text(t, tokens.ids[i]);
        buffer_append(&spelt, piece.bytes, piece.length);
    }
    assert_string_equal(buffer_text(&spelt), expected);
    buffer_free(&spelt);
    token_list_free(&tokens);
    tokenizer_close(t);
    gguf_close(file);
    rewrite_close(edit);
}

static void a_tokenizer_applies_the_normalizer_that_its_file_names_or_implies(void **state) {
    (void)state;
    /* The end of an added token composes with nothing. */
    const char *composed = "\u00E9<|user|>\u0338\u226F", *kept = "e\u0301<|user|>\u0338>\u0338";
    assert_tokens_spell("qwen2", NULL, composed);
    assert_tokens_spell("qwen2", "none", kept);
    assert_tokens_spell("glm4", NULL, kept);
    assert_tokens_spell("glm4", "NFC", composed);
}

static void another_normalizer_is_refused_by_name(void **state) {
    (void)state;
    rewrite *edit = rewrite_open(TINY_FLASH);
    rewrite_text(edit, "tokenizer.ggml.normalizer", "NFKC");
    assert_edit_is_refused(edit, "normalizer \"NFKC\"");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_is_composed_and_its_marks_are_ordered),
        cmocka_unit_test(a_megabyte_of_marks_is_sorted),
        scratch_test(a_tokenizer_applies_the_normalizer_that_its_file_names_or_implies),
        scratch_test(another_normalizer_is_refused_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
