/* An input is any bytes. Under each pre-tokenizer, its tokens spell it again, or its NFC where the
 * tokenizer normalizes. */
#include "base/sizes.h"
#include "fuzz/support.h"
#include "text/tokenizer/normalizer.h"
#include "text/utf8.h"

static const char *const splitters[] = {"glm4", "qwen2", "smollm", "gpt-2"};

static tokenizer *open_with(const char *splitter) {
    gguf *file;
    tokenizer *opened;
    REQUIRE_OK(gguf_open(&file, "toy.gguf", NULL));
    gguf_value *name = (gguf_value *)gguf_find(file, "tokenizer.ggml.pre");
    name->data = splitter;
    name->bytes = strlen(splitter);
    REQUIRE_OK(tokenizer_open(&opened, file, NULL));
    gguf_close(file);
    return opened;
}

/* No added token starts outside the markup, and decoding token by token changes nothing. */
static void check(const tokenizer *words, text_view text, text_span markup) {
    token_list tokens = {0};
    REQUIRE_OK(tokenizer_encode_marked(&tokens, words, text, &markup, 1, NULL));
    buffer decoded = {0};
    utf8_stream decoder = {0};
    size_t at = 0;
    for (size_t i = 0; i < tokens.count; i++) {
        const text_view piece = tokenizer_text(words, tokens.ids[i]);
        REQUIRE(piece.length > 0 && view_starts_with(view_from(text, at), piece));
        REQUIRE(!tokenizer_is_stop(words, tokens.ids[i]) ||
                (at >= markup.start && at + piece.length <= markup.end));
        utf8_stream_add(&decoded, &decoder, piece);
        at += piece.length;
    }
    utf8_stream_finish(&decoded, &decoder);
    json_t *whole = json_of_any_bytes(text);
    REQUIRE(at == text.length && whole);
    REQUIRE(view_equals(view_of_buffer(&decoded), view_of_json(whole)));
    REQUIRE(view_equals(view_of_json(whole), text) == utf8_is_valid(text));
    json_decref(whole);
    buffer_free(&decoded);
    token_list_free(&tokens);
}

/* A text has the same tokens as its NFC, which is then checked in its place. */
static void check_normalized(const tokenizer *words, text_view text) {
    buffer nfc = {0};
    token_list given = {0}, normal = {0};
    REQUIRE_OK(normalizer_append_nfc(&nfc, text, NULL));
    REQUIRE_OK(tokenizer_encode_marked(&given, words, text, NULL, 0, NULL));
    REQUIRE_OK(tokenizer_encode_marked(&normal, words, view_of_buffer(&nfc), NULL, 0, NULL));
    REQUIRE(given.count == normal.count);
    for (size_t i = 0; i < given.count; i++)
        REQUIRE(given.ids[i] == normal.ids[i]);
    check(words, view_of_buffer(&nfc), (text_span){nfc.length / 4, nfc.length});
    token_list_free(&given);
    token_list_free(&normal);
    buffer_free(&nfc);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static tokenizer *opened[COUNT_OF(splitters)];
    const text_view text = {(const char *)data, size};
    for (size_t i = 0; i < COUNT_OF(splitters); i++) {
        opened[i] = opened[i] ? opened[i] : open_with(splitters[i]);
        if (strcmp(splitters[i], "qwen2") == 0)
            check_normalized(opened[i], text);
        else
            check(opened[i], text, (text_span){size * i / 4, size});
    }
    return 0;
}
