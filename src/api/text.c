/* The public functions that need only a model. */
#include "api/options.h"
#include "model/model.h"

const char *gloam_version(void) {
    return GLOAM_VERSION;
}

gloam_status gloam_model_open(gloam_model **model, const char *path,
                              const gloam_model_options *options, gloam_error *error) {
    gloam_model_options wanted;
    *model = NULL;
    TRY(options_read(&wanted, sizeof wanted, options, error));
    return model_open(model, path, wanted.draft_path, error);
}

void gloam_model_close(gloam_model *model) {
    model_close(model);
}

void gloam_tokens_free(gloam_tokens *tokens) {
    if (tokens)
        token_list_free(tokens);
}

gloam_status gloam_tokenize(gloam_tokens *tokens, const gloam_model *model, const char *text,
                            size_t length, bool parse_special, gloam_error *error) {
    const text_view view = {length ? text : "", length};
    return parse_special ? tokenizer_encode(tokens, model->tokenizer, view, error)
                         : tokenizer_encode_marked(tokens, model->tokenizer, view, NULL, 0, error);
}

gloam_status gloam_text_prompt(gloam_tokens *tokens, const gloam_model *model, const char *text,
                               size_t length, gloam_error *error) {
    TRY(gloam_tokenize(tokens, model, text, length, true, error));
    return tokenizer_add_bos(tokens, model->tokenizer, error);
}

const char *gloam_token_text(size_t *length, const gloam_model *model, int32_t token) {
    const bool exists = token >= 0 && token < tokenizer_size(model->tokenizer);
    const text_view text = exists ? tokenizer_text(model->tokenizer, token) : view_of("");
    *length = text.length;
    return text.bytes;
}

static gloam_status add_message(json_t *list, const gloam_message *message, gloam_error *error) {
    const char *role = message->role ? message->role : "";
    if (strcmp(role, "system") != 0 && strcmp(role, "user") != 0 && strcmp(role, "assistant") != 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "the role \"%s\" is not system, user or assistant",
                    role);
    json_t *entry = json_pack("{ss ss}", "role", role, "content", message->content);
    if (!entry)
        return FAIL(error, GLOAM_ERROR_INPUT, "a %s message's content is not UTF-8 text", role);
    return json_array_append_new(list, entry) == 0 ? GLOAM_OK : FAIL_MEMORY(error);
}

gloam_status gloam_chat_prompt(gloam_tokens *tokens, const gloam_model *model,
                               const gloam_message *messages, size_t n_messages,
                               const gloam_chat_options *options, gloam_error *error) {
    gloam_chat_options wanted;
    TRY(options_read(&wanted, sizeof wanted, options, error));
    conversation chat = {.messages = json_array(),
                         .thinking = wanted.no_thinking ? CHOICE_OFF : CHOICE_DEFAULT};
    chat_prompt prompt = {0};
    gloam_status status = GLOAM_OK;
    for (size_t i = 0; i < n_messages && status == GLOAM_OK; i++)
        status = add_message(chat.messages, &messages[i], error);
    if (status == GLOAM_OK)
        status = chat_render(&prompt, model->chat_format, &chat, error);
    if (status == GLOAM_OK)
        status = chat_encode(tokens, model->tokenizer, &prompt, error);
    chat_prompt_free(&prompt);
    conversation_free(&chat);
    return status;
}
