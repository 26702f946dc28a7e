/* tokenizer.json and its companions, as GGUF's keys. */
#include <stdlib.h>

#include "base/sizes.h"
#include "convert/family.h"
#include "text/json.h"

enum { TOKEN_NORMAL = 1, TOKEN_CONTROL = 3, TOKEN_USER_DEFINED = 4, TOKEN_UNUSED = 5 };

typedef struct {
    text_view text; /* no bytes: no token has this id */
    int32_t type;
} token_entry;

#define SPLIT_PATTERN(number)                                                                      \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" number                           \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* GGUF's name for the way that text is split, or NULL. */
static const char *splitter_name(const json_t *tokenizer, bool is_glm) {
    const json_t *steps =
        json_object_get(json_object_get(tokenizer, "pre_tokenizer"), "pretokenizers");
    const json_t *split = json_array_get(steps, 0), *bytes = json_array_get(steps, 1);
    const json_t *pattern = json_object_get(split, "pattern");
    if (json_array_size(steps) != 2 || !member_is(bytes, "type", "ByteLevel") ||
        json_is_true(json_object_get(bytes, "add_prefix_space")))
        return NULL;
    if (!json_is_false(json_object_get(bytes, "use_regex")))
        return json_is_true(json_object_get(split, "individual_digits")) ? "smollm" : NULL;
    if (member_is(pattern, "Regex", SPLIT_PATTERN("\\p{N}{1,3}")))
        return is_glm ? "glm4" : "llama-bpe";
    return member_is(pattern, "Regex", SPLIT_PATTERN("\\p{N}")) ? "qwen2" : NULL;
}

static gloam_status place_token(token_entry *tokens, size_t n_tokens, const json_t *id,
                                token_entry token, gloam_error *error) {
    if (!json_is_integer(id) || (size_t)json_integer_value(id) >= n_tokens)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "tokenizer.json: the id of the token \"%.100s\" is not below vocab_size, %zu",
                    token.text.bytes, n_tokens);
    tokens[json_integer_value(id)] = token;
    return GLOAM_OK;
}

static gloam_status read_tokens(token_entry *tokens, size_t n_tokens, const json_t *tokenizer,
                                gloam_error *error) {
    json_t *vocabulary = json_object_get(json_object_get(tokenizer, "model"), "vocab"), *entry;
    const char *spelt;
    if (json_object_size(vocabulary) == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "tokenizer.json has no vocabulary");
    json_object_foreach(vocabulary, spelt, entry) {
        TRY(place_token(tokens, n_tokens, entry, (token_entry){view_of(spelt), TOKEN_NORMAL},
                        error));
    }
    const json_t *added = json_object_get(tokenizer, "added_tokens");
    for (size_t i = 0; i < json_array_size(added); i++) {
        entry = json_array_get(added, i);
        const text_view text = view_of_json(json_object_get(entry, "content"));
        const bool is_control =
            json_is_true(json_object_get(entry, "special")) ||
            (view_starts_with(text, view_of("<|")) && view_ends_with(text, view_of("|>")));
        TRY(place_token(tokens, n_tokens, json_object_get(entry, "id"),
                        (token_entry){text, is_control ? TOKEN_CONTROL : TOKEN_USER_DEFINED},
                        error));
    }
    return GLOAM_OK;
}

static void add_tokens(metadata *keys, const token_entry *tokens, size_t n_tokens) {
    buffer texts = {0}, types = {0};
    for (size_t id = 0; id < n_tokens; id++) {
        char filler[32];
        snprintf(filler, sizeof filler, "[PAD%zu]", id);
        const token_entry token =
            tokens[id].text.bytes ? tokens[id] : (token_entry){view_of(filler), TOKEN_UNUSED};
        metadata_spell(&texts, token.text);
        buffer_append(&types, &token.type, sizeof token.type);
    }
    metadata_add_array(keys, "tokenizer.ggml.tokens", GGUF_STRING, n_tokens, &texts);
    metadata_add_array(keys, "tokenizer.ggml.token_type", GGUF_I32, n_tokens, &types);
}

/* A merge is "left right", or in newer files a pair. */
static void add_merges(metadata *keys, const json_t *merges) {
    buffer texts = {0}, joined = {0};
    for (size_t i = 0; i < json_array_size(merges); i++) {
        const json_t *merge = json_array_get(merges, i);
        buffer_truncate(&joined, 0);
        buffer_format(&joined, "%s %s", view_of_json(json_array_get(merge, 0)).bytes,
                      view_of_json(json_array_get(merge, 1)).bytes);
        metadata_spell(&texts,
                       json_is_string(merge) ? view_of_json(merge) : view_of_buffer(&joined));
    }
    keys->failed |= joined.failed;
    buffer_free(&joined);
    metadata_add_array(keys, "tokenizer.ggml.merges", GGUF_STRING, json_array_size(merges), &texts);
}

/* The id of a token that has a role, such as "eos", or `n_tokens`. */
static size_t find_role(const checkpoint *files, const char *role, const char *known_text,
                        const token_entry *tokens, size_t n_tokens) {
    char name[32];
    snprintf(name, sizeof name, "%s_token", role);
    const json_t *named = json_object_get(files->tokenizer_config, name);
    named = json_is_object(named) ? json_object_get(named, "content") : named;
    const text_view text =
        !json_is_string(named) && known_text ? view_of(known_text) : view_of_json(named);
    for (size_t id = 0; text.length > 0 && id < n_tokens; id++)
        if (tokens[id].text.bytes && view_equals(tokens[id].text, text))
            return id;
    snprintf(name, sizeof name, "%s_token_id", role);
    const json_t *id = json_object_get(files->config, name);
    id = json_is_array(id) ? json_array_get(id, 0) : id;
    return json_is_integer(id) ? MIN((size_t)json_integer_value(id), n_tokens) : n_tokens;
}

static void add_roles(model_source *source, const token_entry *tokens, size_t n_tokens,
                      bool is_glm) {
    static const struct {
        const char *role, *key, *glm_text;
    } roles[] = {
        {"bos", "tokenizer.ggml.bos_token_id", "[gMASK]"},
        {"eos", "tokenizer.ggml.eos_token_id", "<|endoftext|>"},
        {"eot", "tokenizer.ggml.eot_token_id", "<|user|>"},
        {"eom", "tokenizer.ggml.eom_token_id", "<|observation|>"},
        {"unk", "tokenizer.ggml.unknown_token_id", "<|endoftext|>"},
        {"pad", "tokenizer.ggml.padding_token_id", NULL},
    };
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        const size_t id = find_role(source->checkpoint, roles[i].role,
                                    is_glm ? roles[i].glm_text : NULL, tokens, n_tokens);
        if (id < n_tokens)
            metadata_add_count(&source->keys, roles[i].key, (uint32_t)id);
    }
}

static bool starts_with_special(const json_t *processor) {
    const json_t *steps = json_object_get(processor, "processors");
    for (size_t i = 0; i < json_array_size(steps); i++)
        if (starts_with_special(json_array_get(steps, i)))
            return true;
    return json_object_get(json_array_get(json_object_get(processor, "single"), 0), "SpecialToken");
}

static void add_prompt_keys(model_source *source, bool is_glm) {
    const checkpoint *files = source->checkpoint;
    if (!is_glm)
        metadata_add_number(
            &source->keys, "tokenizer.ggml.add_bos_token", GGUF_BOOL,
            &(bool){starts_with_special(json_object_get(files->tokenizer, "post_processor"))});
    const text_view chat_template =
        files->chat_template.length > 0
            ? view_of_buffer(&files->chat_template)
            : view_of_json(json_object_get(files->tokenizer_config, "chat_template"));
    if (chat_template.length > 0)
        metadata_add_text(&source->keys, "tokenizer.chat_template", chat_template);
}

gloam_status family_read_tokenizer(model_source *source, const model_shapes *shapes,
                                   gloam_error *error) {
    const json_t *tokenizer = source->checkpoint->tokenizer;
    const json_t *model = json_object_get(tokenizer, "model");
    const bool is_glm = shapes->family->traits & IS_GLM;
    const char *splitter = splitter_name(tokenizer, is_glm);
    if (!member_is(model, "type", "BPE") || !splitter)
        return FAIL(
            error, GLOAM_ERROR_UNSUPPORTED,
            "tokenizer.json is not byte-level BPE with the pre_tokenizer of GLM-4, Llama 3, "
            "Qwen2 or SmolLM");
    token_entry *tokens = calloc(shapes->n_vocabulary, sizeof *tokens);
    if (!tokens)
        return FAIL_MEMORY(error);
    const gloam_status status = read_tokens(tokens, shapes->n_vocabulary, tokenizer, error);
    if (status == GLOAM_OK) {
        metadata_add_text(&source->keys, "tokenizer.ggml.model", view_of("gpt2"));
        metadata_add_text(&source->keys, "tokenizer.ggml.pre", view_of(splitter));
        add_tokens(&source->keys, tokens, shapes->n_vocabulary);
        add_merges(&source->keys, json_object_get(model, "merges"));
        add_roles(source, tokens, shapes->n_vocabulary, is_glm);
        add_prompt_keys(source, is_glm);
    }
    free(tokens);
    return status;
}
