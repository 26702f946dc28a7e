#include "convert/checkpoint_tokenizer.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "convert/checkpoint.h"
#include "text/json.h"
#include "text/utf8.h"

enum { TOKEN_NORMAL = 1, TOKEN_CONTROL = 3, TOKEN_USER_DEFINED = 4, TOKEN_UNUSED = 5 };

typedef struct {
    text_view text; /* It has no bytes if no token has this id. */
    int32_t type;
} token_entry;

#define SPLIT_PATTERN(number)                                                                      \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" number                           \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* The steps of one stage of a tokenizer: none, one, or a Sequence's list. */
typedef struct {
    const json_t *single, *list;
    size_t next;
} step_list;

static step_list steps_of(const json_t *json, const char *stage, const char *list) {
    const json_t *step = member_of(json, stage);
    return member_is(step, "type", "Sequence") ? (step_list){.list = member_of(step, list)}
                                               : (step_list){.single = step};
}

static const json_t *peek_step(const step_list *steps) {
    return steps->single && steps->next == 0 ? steps->single
                                             : json_array_get(steps->list, steps->next);
}

/* NULL unless the next step has this type. */
static const json_t *take_step(step_list *steps, const char *type) {
    const json_t *step = peek_step(steps);
    if (!member_is(step, "type", type))
        return NULL;
    steps->next++;
    return step;
}

static gloam_status refuse_step(const char *stage, const json_t *step, gloam_error *error) {
    return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                "tokenizer.json: the %s \"%.100s\" is not supported; the tokenizer is not "
                "byte-level BPE as in GLM-4, Llama 3, Qwen2, SmolLM or GPT-2",
                stage, step ? view_of_json(member_of(step, "type")).bytes : "null");
}

static gloam_status refuse_setting(const char *name, gloam_error *error) {
    return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "tokenizer.json: the value of %s is not supported",
                name);
}

static gloam_status read_normalizer(metadata *keys, const json_t *json, gloam_error *error) {
    step_list steps = steps_of(json, "normalizer", "normalizers");
    const char *form = take_step(&steps, "NFC") ? "NFC" : "none";
    metadata_add_text(keys, "tokenizer.ggml.normalizer", view_of(form));
    return peek_step(&steps) ? refuse_step("normalizer", peek_step(&steps), error) : GLOAM_OK;
}

/* GGUF's name for the way that text is split. The name also implies BPE's ignore_merges. */
static gloam_status read_splitter(const char **name, const json_t *json, bool glm_tokens,
                                  gloam_error *error) {
    step_list steps = steps_of(json, "pre_tokenizer", "pretokenizers");
    const json_t *split = take_step(&steps, "Split");
    const json_t *digits = split ? NULL : take_step(&steps, "Digits");
    const json_t *bytes = take_step(&steps, "ByteLevel"), *pattern = member_of(split, "pattern");
    if (!bytes || peek_step(&steps))
        return refuse_step("pre_tokenizer", peek_step(&steps), error);
    if (json_is_true(member_of(bytes, "add_prefix_space")))
        return refuse_setting("ByteLevel's add_prefix_space", error);
    if (json_is_false(member_of(bytes, "use_regex")) != (split != NULL))
        return refuse_setting("ByteLevel's use_regex", error);
    if (digits && !json_is_true(member_of(digits, "individual_digits")))
        return refuse_setting("Digits' individual_digits", error);
    if (json_is_true(member_of(split, "invert")) ||
        (member_of(split, "behavior") && !member_is(split, "behavior", "Isolated")))
        return refuse_setting("Split's behavior or invert", error);
    const bool groups_digits = member_is(pattern, "Regex", SPLIT_PATTERN("\\p{N}{1,3}"));
    if (split && !groups_digits && !member_is(pattern, "Regex", SPLIT_PATTERN("\\p{N}")))
        return refuse_setting("Split's pattern", error);
    const json_t *ignore_merges = member_of(member_of(json, "model"), "ignore_merges");
    if (ignore_merges && json_is_true(ignore_merges) != groups_digits)
        return refuse_setting("ignore_merges", error);
    *name = groups_digits ? (glm_tokens ? "glm4" : "llama-bpe")
            : split       ? "qwen2"
            : digits      ? "smollm"
                          : "gpt-2";
    return GLOAM_OK;
}

static gloam_status check_model_and_decoder(const json_t *json, gloam_error *error) {
    const json_t *model = member_of(json, "model");
    if (!member_is(model, "type", "BPE"))
        return refuse_step("model", model, error);
    static const char *const unset[] = {"dropout", "continuing_subword_prefix",
                                        "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(unset); i++) {
        const json_t *value = member_of(model, unset[i]);
        if (json_number_value(value) != 0 || json_string_length(value) > 0)
            return refuse_setting(unset[i], error);
    }
    /* These two say what becomes of a byte that has no token. gloam leaves it out. */
    size_t n_bytes = 0;
    const char *spelt;
    json_t *id;
    json_object_foreach(member_of(model, "vocab"), spelt, id) {
        n_bytes += *spelt && utf8_read(spelt, strlen(spelt)).length == strlen(spelt);
    }
    if (n_bytes < 256 &&
        (member_of(model, "unk_token") || json_is_true(member_of(model, "byte_fallback"))))
        return refuse_setting("unk_token or byte_fallback", error);

    step_list steps = steps_of(json, "decoder", "decoders");
    take_step(&steps, "ByteLevel");
    return peek_step(&steps) ? refuse_step("decoder", peek_step(&steps), error) : GLOAM_OK;
}

static gloam_status place_token(token_entry *tokens, size_t n_tokens, json_int_t id,
                                token_entry token, gloam_error *error) {
    if (id < 0 || (size_t)id >= n_tokens)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "tokenizer.json: the id of the token \"%.100s\" is not below vocab_size, %zu",
                    token.text.bytes, n_tokens);
    tokens[id] = token;
    return GLOAM_OK;
}

static json_int_t id_of(const json_t *id) {
    return json_is_integer(id) ? json_integer_value(id) : -1;
}

static gloam_status place_added(token_entry *tokens, size_t n_tokens, json_int_t id,
                                const json_t *entry, gloam_error *error) {
    const text_view text = view_of_json(member_of(entry, "content"));
    static const char *const unset[] = {"lstrip", "rstrip", "single_word"};
    for (size_t i = 0; i < COUNT_OF(unset); i++)
        if (json_is_true(member_of(entry, unset[i])))
            return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                        "tokenizer.json: the added token \"%.100s\" has %s, which is not supported",
                        text.bytes, unset[i]);
    const bool is_control =
        json_is_true(member_of(entry, "special")) ||
        (view_starts_with(text, view_of("<|")) && view_ends_with(text, view_of("|>")));
    return place_token(tokens, n_tokens, id,
                       (token_entry){text, is_control ? TOKEN_CONTROL : TOKEN_USER_DEFINED}, error);
}

static gloam_status read_tokens(token_entry *tokens, size_t n_tokens, const checkpoint *files,
                                gloam_error *error) {
    json_t *vocabulary = member_of(member_of(files->tokenizer, "model"), "vocab"), *entry;
    const char *key;
    if (json_object_size(vocabulary) == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "tokenizer.json has no vocabulary");
    json_object_foreach(vocabulary, key, entry) {
        TRY(place_token(tokens, n_tokens, id_of(entry), (token_entry){view_of(key), TOKEN_NORMAL},
                        error));
    }
    /* transformers also adds the tokens that only tokenizer_config.json lists. */
    json_object_foreach(member_of(files->tokenizer_config, "added_tokens_decoder"), key, entry) {
        TRY(place_added(tokens, n_tokens, strtoll(key, NULL, 10), entry, error));
    }
    const json_t *added = member_of(files->tokenizer, "added_tokens");
    for (size_t i = 0; i < json_array_size(added); i++) {
        entry = json_array_get(added, i);
        TRY(place_added(tokens, n_tokens, id_of(member_of(entry, "id")), entry, error));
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

enum { BOS, EOS, EOT, EOM, UNK, PAD, N_ROLES };

static const struct {
    const char *name, *key, *glm_text;
} roles[N_ROLES] = {
    [BOS] = {"bos", "tokenizer.ggml.bos_token_id", "[gMASK]"},
    [EOS] = {"eos", "tokenizer.ggml.eos_token_id", "<|endoftext|>"},
    [EOT] = {"eot", "tokenizer.ggml.eot_token_id", "<|user|>"},
    [EOM] = {"eom", "tokenizer.ggml.eom_token_id", "<|observation|>"},
    [UNK] = {"unk", "tokenizer.ggml.unknown_token_id", "<|endoftext|>"},
    [PAD] = {"pad", "tokenizer.ggml.padding_token_id", NULL},
};

/* Each id that ends generation needs one of GGUF's three roles that do. A role is free if it has
 * no token, or the same one as the eos role. */
static gloam_status place_stops(size_t ids[N_ROLES], size_t n_tokens, const json_t *stops,
                                gloam_error *error) {
    for (size_t i = 0; i < (json_is_array(stops) ? json_array_size(stops) : 1); i++) {
        const size_t id = id_of(json_is_array(stops) ? json_array_get(stops, i) : stops);
        if (id >= n_tokens || id == ids[EOS] || id == ids[EOT] || id == ids[EOM])
            continue;
        size_t role = EOS;
        while (role <= EOM && ids[role] < n_tokens && (role == EOS || ids[role] != ids[EOS]))
            role++;
        if (role > EOM)
            return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                        "eos_token_id makes more than three tokens end a turn, and GGUF cannot "
                        "say so");
        ids[role] = id;
    }
    return GLOAM_OK;
}

/* GGUF can say that each text starts with the bos token, and nothing else. */
static gloam_status read_post_processor(bool *adds_bos, const json_t *json, const token_entry *bos,
                                        gloam_error *error) {
    step_list steps = steps_of(json, "post_processor", "processors");
    take_step(&steps, "ByteLevel");
    const json_t *pieces = member_of(take_step(&steps, "TemplateProcessing"), "single");
    take_step(&steps, "ByteLevel");
    if (peek_step(&steps))
        return refuse_step("post_processor", peek_step(&steps), error);
    const json_t *first = member_of(member_of(json_array_get(pieces, 0), "SpecialToken"), "id");
    *adds_bos = first && bos && bos->text.bytes && view_equals(view_of_json(first), bos->text);
    if (json_array_size(pieces) > 1U + *adds_bos)
        return refuse_setting("TemplateProcessing's single", error);
    return GLOAM_OK;
}

static gloam_status add_roles(model_source *source, const token_entry *tokens, size_t n_tokens,
                              bool glm_tokens, gloam_error *error) {
    const checkpoint *files = source->checkpoint;
    size_t ids[N_ROLES];
    for (size_t i = 0; i < N_ROLES; i++)
        ids[i] = find_role(files, roles[i].name, glm_tokens ? roles[i].glm_text : NULL, tokens,
                           n_tokens);
    const json_t *stops = member_of(files->generation_config, "eos_token_id");
    stops = stops ? stops : member_of(member_of(files->config, "text_config"), "eos_token_id");
    TRY(place_stops(ids, n_tokens, stops ? stops : member_of(files->config, "eos_token_id"),
                    error));
    for (size_t i = 0; i < N_ROLES; i++)
        if (ids[i] < n_tokens)
            metadata_add_count(&source->keys, roles[i].key, (uint32_t)ids[i]);

    bool adds_bos;
    TRY(read_post_processor(&adds_bos, files->tokenizer,
                            ids[BOS] < n_tokens ? &tokens[ids[BOS]] : NULL, error));
    if (adds_bos || !glm_tokens)
        metadata_add_number(&source->keys, "tokenizer.ggml.add_bos_token", GGUF_BOOL, &adds_bos);
    return GLOAM_OK;
}

/* tokenizer_config.json has one template, or a list of named ones. */
static void add_chat_template(metadata *keys, const checkpoint *files) {
    const json_t *stated = member_of(files->tokenizer_config, "chat_template");
    text_view text = view_of_json(stated);
    for (size_t i = 0; i < json_array_size(stated); i++)
        if (member_is(json_array_get(stated, i), "name", "default"))
            text = view_of_json(member_of(json_array_get(stated, i), "template"));
    if (files->chat_template.length > 0)
        text = view_of_buffer(&files->chat_template);
    if (text.length > 0)
        metadata_add_text(keys, "tokenizer.chat_template", text);
}

gloam_status checkpoint_read_tokenizer(model_source *source, const model_config *config,
                                       gloam_error *error) {
    const checkpoint *files = source->checkpoint;
    const bool glm_tokens = config->family->glm_tokens;
    const size_t n_tokens = config->n_vocabulary;
    const char *splitter = "";
    TRY(check_model_and_decoder(files->tokenizer, error));
    TRY(read_splitter(&splitter, files->tokenizer, glm_tokens, error));
    TRY(read_normalizer(&source->keys, files->tokenizer, error));
    metadata_add_text(&source->keys, "tokenizer.ggml.model", view_of("gpt2"));
    metadata_add_text(&source->keys, "tokenizer.ggml.pre", view_of(splitter));
    add_chat_template(&source->keys, files);

    token_entry *tokens = calloc(n_tokens, sizeof *tokens);
    if (!tokens)
        return FAIL_MEMORY(error);
    gloam_status status = read_tokens(tokens, n_tokens, files, error);
    if (status == GLOAM_OK) {
        add_tokens(&source->keys, tokens, n_tokens);
        add_merges(&source->keys, member_of(member_of(files->tokenizer, "model"), "merges"));
        status = add_roles(source, tokens, n_tokens, glm_tokens, error);
    }
    free(tokens);
    return status;
}
