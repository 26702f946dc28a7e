#include "text/tokenizer/tokenizer.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/splitter.h"
#include "text/tokenizer/vocabulary.h"

/* A GLM ends its turn by starting the next one. Files often declare only some of these. */
static const char *const stop_texts[] = {"<|endoftext|>", "<|user|>", "<|observation|>",
                                         "<|im_end|>"};
static const char *const stop_keys[] = {
    "tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"};

struct tokenizer {
    vocabulary vocabulary;
    splitter splitter;
    bool applies_nfc;
    int32_t bos; /* The token that starts a raw text, or NO_TOKEN if the model wants none. */
    bool starts_added[256]; /* Says whether some added token starts with the byte. */
    token_list stops;
    _Atomic(token_trie *) trie; /* NULL until a grammar needs it. */
};

static gloam_status add_stop(tokenizer *t, int32_t id, gloam_error *error) {
    if (id == NO_TOKEN || tokenizer_is_stop(t, id))
        return GLOAM_OK;
    return token_list_append(&t->stops, &id, 1, error);
}

/* llama.cpp's files name no normalizer, but the pre-tokenizer's name tells which they had. */
static gloam_status read_normalizer(tokenizer *t, const gguf *file, gguf_string pre_tokenizer,
                                    gloam_error *error) {
    gguf_string name = gguf_string_of(gguf_string_is(pre_tokenizer, "qwen2") ? "NFC" : "none");
    TRY(gguf_get_string(&name, file, "tokenizer.ggml.normalizer", error));
    t->applies_nfc = gguf_string_is(name, "NFC");
    if (!t->applies_nfc && !gguf_string_is(name, "none"))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "the tokenizer's normalizer \"%.*s\" is not supported; gloam applies only NFC",
                    GGUF_PRINTED(name));
    return GLOAM_OK;
}

/* Early files of Llama 3 lack the flag, which llama.cpp then takes from the pre-tokenizer. */
static gloam_status read_bos(tokenizer *t, const gguf *file, gguf_string pre_tokenizer,
                             gloam_error *error) {
    int64_t adds_bos =
        view_starts_with((text_view){pre_tokenizer.data, pre_tokenizer.length}, view_of("llama"));
    int64_t bos = NO_TOKEN;
    TRY(gguf_get_integer(&adds_bos, file, "tokenizer.ggml.add_bos_token", 0, 1, error));
    if (adds_bos)
        TRY(gguf_get_integer(&bos, file, "tokenizer.ggml.bos_token_id", 0, t->vocabulary.size - 1,
                             error));
    t->bos = (int32_t)bos;
    return GLOAM_OK;
}

static gloam_status read_tokenizer(tokenizer *t, const gguf *file, gloam_error *error) {
    gguf_string algorithm = gguf_string_of("none"), pre_tokenizer = gguf_string_of("none");
    TRY(gguf_get_string(&algorithm, file, "tokenizer.ggml.model", error));
    TRY(gguf_get_string(&pre_tokenizer, file, "tokenizer.ggml.pre", error));
    if (!gguf_string_is(algorithm, "gpt2"))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "the tokenizer \"%.*s\" is not supported: tokenizer.ggml.model must be gpt2",
                    GGUF_PRINTED(algorithm));
    TRY(splitter_open(&t->splitter, pre_tokenizer, error));
    TRY(read_normalizer(t, file, pre_tokenizer, error));
    TRY(vocabulary_read(&t->vocabulary, file, error));
    TRY(read_bos(t, file, pre_tokenizer, error));

    const token_list *added = &t->vocabulary.added;
    for (size_t i = 0; i < added->count; i++)
        t->starts_added[(uint8_t)tokenizer_text(t, added->ids[i]).bytes[0]] = true;
    for (size_t i = 0; i < COUNT_OF(stop_keys); i++) {
        int64_t declared = NO_TOKEN;
        TRY(gguf_get_integer(&declared, file, stop_keys[i], 0, t->vocabulary.size - 1, error));
        TRY(add_stop(t, (int32_t)declared, error));
    }
    for (size_t i = 0; i < COUNT_OF(stop_texts); i++)
        TRY(add_stop(t, tokenizer_find_added(t, stop_texts[i]), error));
    return GLOAM_OK;
}

gloam_status tokenizer_open(tokenizer **opened, const gguf *file, gloam_error *error) {
    *opened = calloc(1, sizeof **opened);
    if (!*opened)
        return FAIL_MEMORY(error);
    const gloam_status status = read_tokenizer(*opened, file, error);
    if (status != GLOAM_OK) {
        tokenizer_close(*opened);
        *opened = NULL;
    }
    return status;
}

void tokenizer_close(tokenizer *t) {
    if (!t)
        return;
    vocabulary_free(&t->vocabulary);
    splitter_close(&t->splitter);
    token_list_free(&t->stops);
    token_trie_free(t->trie);
    free(t);
}

int32_t tokenizer_size(const tokenizer *t) {
    return t->vocabulary.size;
}

int32_t tokenizer_n_candidates(const tokenizer *t) {
    return t->vocabulary.n_candidates;
}

const token_list *tokenizer_stops(const tokenizer *t) {
    return &t->stops;
}

bool tokenizer_is_stop(const tokenizer *t, int32_t id) {
    for (size_t i = 0; i < t->stops.count; i++)
        if (t->stops.ids[i] == id)
            return true;
    return false;
}

text_view tokenizer_text(const tokenizer *t, int32_t id) {
    assert(id >= 0);
    return id < t->vocabulary.size ? vocabulary_text(&t->vocabulary, id) : view_of("");
}

static token_trie *build_trie(const vocabulary *v) {
    text_view *texts = calloc((size_t)v->size, sizeof *texts);
    if (!texts)
        return NULL;
    for (int32_t id = 0; id < v->size; id++)
        texts[id] = vocabulary_text(v, id);
    for (size_t i = 0; i < v->added.count; i++)
        texts[v->added.ids[i]].length = 0;
    token_trie *trie = token_trie_build(texts, v->size);
    free(texts);
    return trie;
}

/* Threads that come at once each build it, and the first to finish wins. */
const token_trie *tokenizer_trie(const tokenizer *t) {
    if (!t->trie) {
        token_trie *built = build_trie(&t->vocabulary), *none = NULL;
        if (!atomic_compare_exchange_strong(&((tokenizer *)t)->trie, &none, built))
            token_trie_free(built);
    }
    return t->trie;
}

/* The longest added token that the text starts with, or NO_TOKEN. */
static int32_t added_token_at(const tokenizer *t, text_view text) {
    const token_list *added = &t->vocabulary.added;
    int32_t longest = NO_TOKEN;
    size_t longest_length = 0;
    for (size_t i = 0; i < added->count; i++) {
        const text_view candidate = tokenizer_text(t, added->ids[i]);
        if (candidate.length > longest_length && view_starts_with(text, candidate)) {
            longest = added->ids[i];
            longest_length = candidate.length;
        }
    }
    return longest;
}

int32_t tokenizer_find_added(const tokenizer *t, const char *text) {
    const int32_t id = added_token_at(t, view_of(text));
    return id != NO_TOKEN && tokenizer_text(t, id).length == strlen(text) ? id : NO_TOKEN;
}

typedef struct {
    token_list *tokens;
    const tokenizer *tokenizer;
    text_view text;
    size_t done;       /* The bytes of the text that have been encoded. */
    buffer normalized; /* Room for one stretch. */
} encoding;

static gloam_status encode_piece(token_list *tokens, const tokenizer *t, text_view piece,
                                 gloam_error *error) {
    const vocabulary *v = &t->vocabulary;
    const int32_t whole = t->splitter.ignore_merges ? vocabulary_find_normal(v, piece) : NO_TOKEN;
    if (whole != NO_TOKEN)
        return token_list_append(tokens, &whole, 1, error);
    const size_t first = tokens->count;
    for (size_t i = 0; i < piece.length; i++) {
        const int32_t id = v->of_byte[(uint8_t)piece.bytes[i]];
        /* A byte without a token is left out, as the model's own tokenizer does. */
        if (id != NO_TOKEN)
            TRY(token_list_append(tokens, &id, 1, error));
    }
    size_t count = tokens->count - first;
    if (count == 0)
        return GLOAM_OK;
    TRY(merge_tokens(tokens->ids + first, &count, &v->merges, error));
    tokens->count = first + count;
    return GLOAM_OK;
}

/* Encodes what lies before `end` as ordinary text. As in Hugging Face's tokenizers, it is
 * normalized after the added tokens have been cut out. */
static gloam_status encode_stretch(encoding *e, size_t end, gloam_error *error) {
    text_view stretch = {e->text.bytes + e->done, end - e->done};
    e->done = end;
    if (stretch.length == 0)
        return GLOAM_OK;
    if (e->tokenizer->applies_nfc) {
        buffer_truncate(&e->normalized, 0);
        TRY(normalizer_append_nfc(&e->normalized, stretch, error));
        stretch = view_of_buffer(&e->normalized);
    }
    splitting pieces;
    gloam_status status = splitting_begin(&pieces, &e->tokenizer->splitter, stretch, error);
    for (size_t at = 0; status == GLOAM_OK && at < stretch.length;) {
        text_view piece = view_from(stretch, at);
        status = splitting_next(&piece.length, &pieces, (text_span){at, stretch.length}, error);
        if (status == GLOAM_OK)
            status = encode_piece(e->tokens, e->tokenizer, piece, error);
        at += piece.length;
    }
    splitting_end(&pieces);
    return status;
}

/* Encodes up to the last added token in the span. */
static gloam_status encode_markup(encoding *e, text_span span, gloam_error *error) {
    for (size_t at = span.start; at < span.end; at = MAX(at + 1, e->done)) {
        const text_view rest = {e->text.bytes + at, span.end - at};
        if (!e->tokenizer->starts_added[(uint8_t)rest.bytes[0]])
            continue;
        const int32_t id = added_token_at(e->tokenizer, rest);
        if (id == NO_TOKEN)
            continue;
        TRY(encode_stretch(e, at, error));
        TRY(token_list_append(e->tokens, &id, 1, error));
        e->done += tokenizer_text(e->tokenizer, id).length;
    }
    return GLOAM_OK;
}

gloam_status tokenizer_encode_marked(token_list *tokens, const tokenizer *t, text_view text,
                                     const text_span *markup, size_t n_markup, gloam_error *error) {
    if (text.length > MAX_TEXT_BYTES)
        return FAIL(error, GLOAM_ERROR_INPUT, "the text has %zu bytes, and the limit is %d",
                    text.length, MAX_TEXT_BYTES);
    encoding e = {.tokens = tokens, .tokenizer = t, .text = text};
    gloam_status status = GLOAM_OK;
    for (size_t i = 0; i < n_markup && status == GLOAM_OK; i++)
        status = encode_markup(&e, markup[i], error);
    if (status == GLOAM_OK)
        status = encode_stretch(&e, text.length, error);
    buffer_free(&e.normalized);
    return status;
}

gloam_status tokenizer_encode(token_list *tokens, const tokenizer *t, text_view text,
                              gloam_error *error) {
    return tokenizer_encode_marked(tokens, t, text, &(text_span){0, text.length}, 1, error);
}

gloam_status tokenizer_add_bos(token_list *tokens, const tokenizer *t, gloam_error *error) {
    if (t->bos == NO_TOKEN || tokens->count == 0 || tokens->ids[0] == t->bos)
        return GLOAM_OK;
    TRY(token_list_append(tokens, &t->bos, 1, error));
    memmove(tokens->ids + 1, tokens->ids, (tokens->count - 1) * sizeof *tokens->ids);
    tokens->ids[0] = t->bos;
    return GLOAM_OK;
}

gloam_status tokenizer_encode_windows(token_list *tokens, const tokenizer *t, text_view text,
                                      size_t window, gloam_error *error) {
    TRY(tokenizer_encode(tokens, t, text, error));
    TRY(tokenizer_add_bos(tokens, t, error));
    for (size_t first = window; t->bos != NO_TOKEN && first < tokens->count; first += window)
        tokens->ids[first] = t->bos;
    return GLOAM_OK;
}
