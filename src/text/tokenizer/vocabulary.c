#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>

#include "base/random.h"
#include "text/utf8.h"

enum { TOKEN_CONTROL = 3, TOKEN_USER_DEFINED = 4, TOKEN_UNUSED = 5 };

text_view vocabulary_text(const vocabulary *v, int32_t id) {
    return (text_view){buffer_text(&v->bytes) + v->starts[id], v->starts[id + 1] - v->starts[id]};
}

/* The slot that holds the token with these bytes, or the free one that would. */
static int32_t *slot_of(const vocabulary *v, text_view text) {
    uint64_t hash = 0;
    for (size_t i = 0; i < text.length; i++)
        hash = random_at(hash, (uint8_t)text.bytes[i]);
    for (;; hash++) {
        int32_t *slot = &v->normal[hash & v->normal_mask];
        if (*slot == NO_TOKEN || view_equals(vocabulary_text(v, *slot), text))
            return slot;
    }
}

int32_t vocabulary_find_normal(const vocabulary *v, text_view text) {
    return *slot_of(v, text);
}

/* GPT-2 spells printable bytes as themselves, and the others, in order, from U+0100 on. */
static int byte_spelt_as(uint32_t c) {
    if ((c >= 33 && c <= 126) || (c >= 161 && c <= 255 && c != 173))
        return (int)c;
    if (c >= 0x100 && c <= 0x120)
        return (int)c - 0x100;
    if (c >= 0x121 && c <= 0x142)
        return (int)c - 0x121 + 127;
    return c == 0x143 ? 173 : -1;
}

/* False if the text is not in GPT-2's spelling. */
static bool append_unspelt(buffer *bytes, text_view spelt) {
    while (spelt.length > 0) {
        const utf8_character next = utf8_read(spelt.bytes, spelt.length);
        const int byte = byte_spelt_as(next.code_point);
        if (byte < 0)
            return false;
        buffer_append(bytes, &(uint8_t){(uint8_t)byte}, 1);
        spelt = view_from(spelt, next.length);
    }
    return true;
}

static gloam_status find_strings(const gguf_value **strings, const gguf *file, const char *key,
                                 gloam_error *error) {
    *strings = gguf_find(file, key);
    if (!*strings || !(*strings)->is_array || (*strings)->type != GGUF_STRING ||
        (*strings)->count > INT32_MAX / 2)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is missing, or is not a list of strings", key);
    return GLOAM_OK;
}

static gloam_status allocate_tables(vocabulary *v, size_t n_tokens, gloam_error *error) {
    size_t n_slots = 2;
    while (n_slots <= 2 * n_tokens)
        n_slots *= 2;
    v->size = (int32_t)n_tokens;
    v->starts = calloc(n_tokens + 1, sizeof *v->starts);
    v->normal = malloc(n_slots * sizeof *v->normal);
    v->normal_mask = n_slots - 1;
    if (!v->starts || !v->normal)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < n_slots; i++)
        v->normal[i] = NO_TOKEN;
    return GLOAM_OK;
}

static gloam_status add_token(vocabulary *v, int32_t id, gguf_string text, int64_t type,
                              gloam_error *error) {
    const bool is_added = type == TOKEN_CONTROL || type == TOKEN_USER_DEFINED;
    const bool is_normal = !is_added && type != TOKEN_UNUSED;
    if (is_added)
        buffer_append(&v->bytes, text.data, text.length);
    if (is_normal && !append_unspelt(&v->bytes, (text_view){text.data, text.length}))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "token %d of tokenizer.ggml.tokens is not in the byte-level alphabet", id);
    v->starts[id + 1] = v->bytes.length;
    if (type != TOKEN_UNUSED)
        v->n_candidates = id + 1;
    if (is_added && !utf8_is_valid((text_view){text.data, text.length}))
        return FAIL(error, GLOAM_ERROR_INPUT, "token %d of tokenizer.ggml.tokens is not UTF-8", id);
    if (is_added && text.length > 0)
        TRY(token_list_append(&v->added, &id, 1, error));
    if (is_normal)
        *slot_of(v, vocabulary_text(v, id)) = id;
    return buffer_status(&v->bytes, error);
}

static gloam_status read_tokens(vocabulary *v, const gguf *file, gloam_error *error) {
    const gguf_value *tokens, *types = gguf_find(file, "tokenizer.ggml.token_type");
    TRY(find_strings(&tokens, file, "tokenizer.ggml.tokens", error));
    TRY(allocate_tables(v, tokens->count, error));
    const void *cursor = tokens->data;
    for (int32_t id = 0; id < v->size; id++) {
        int64_t type;
        if (!types || types->count != tokens->count || !gguf_integer_at(&type, types, (size_t)id))
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "tokenizer.ggml.token_type must hold an integer for each of the %d tokens",
                        v->size);
        TRY(add_token(v, id, gguf_next_string(&cursor), type, error));
    }
    for (int byte = 0; byte < 256; byte++) {
        v->of_byte[byte] = vocabulary_find_normal(v, (text_view){&(char){(char)byte}, 1});
        if (v->of_byte[byte] == NO_TOKEN && byte >= ' ' && byte <= '~')
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "tokenizer.ggml.tokens has no token for the byte %d", byte);
    }
    return GLOAM_OK;
}

/* Reads "left right". False unless both, and the two joined, are tokens. */
static bool parse_merge(merge *parsed, const vocabulary *v, text_view spelt, buffer *scratch) {
    const size_t space = view_find(spelt, " ");
    buffer_truncate(scratch, 0);
    if (space == spelt.length || !append_unspelt(scratch, (text_view){spelt.bytes, space}))
        return false;
    const size_t left_length = scratch->length;
    if (!append_unspelt(scratch, view_from(spelt, space + 1)))
        return false;
    const text_view joined = view_of_buffer(scratch);
    parsed->left = vocabulary_find_normal(v, (text_view){joined.bytes, left_length});
    parsed->right = vocabulary_find_normal(v, view_from(joined, left_length));
    parsed->joined = vocabulary_find_normal(v, joined);
    return parsed->left != NO_TOKEN && parsed->right != NO_TOKEN && parsed->joined != NO_TOKEN;
}

static gloam_status read_merges(vocabulary *v, const gguf *file, buffer *scratch,
                                gloam_error *error) {
    const gguf_value *merges;
    TRY(find_strings(&merges, file, "tokenizer.ggml.merges", error));
    TRY(merge_table_create(&v->merges, merges->count, error));
    const void *cursor = merges->data;
    for (uint32_t rank = 1; rank <= merges->count; rank++) {
        const gguf_string spelt = gguf_next_string(&cursor);
        merge parsed = {.rank = rank};
        const bool is_sound =
            parse_merge(&parsed, v, (text_view){spelt.data, spelt.length}, scratch);
        TRY(buffer_status(scratch, error));
        if (!is_sound)
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "entry %u of tokenizer.ggml.merges does not join two tokens into a third",
                        rank - 1);
        merge_table_add(&v->merges, parsed);
    }
    return GLOAM_OK;
}

gloam_status vocabulary_read(vocabulary *v, const gguf *file, gloam_error *error) {
    TRY(read_tokens(v, file, error));
    buffer scratch = {0};
    const gloam_status status = read_merges(v, file, &scratch, error);
    buffer_free(&scratch);
    return status;
}

void vocabulary_free(vocabulary *v) {
    buffer_free(&v->bytes);
    free(v->starts);
    free(v->normal);
    merge_table_free(&v->merges);
    token_list_free(&v->added);
}
