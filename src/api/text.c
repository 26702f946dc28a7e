/* The public functions that need only a model. */
#include "api/image.h"
#include "api/options.h"
#include "model/model.h"
#include "model/vision.h"
#include "model/vision_search.h"
#include "text/json.h"

const char *gloam_version(void) {
    return GLOAM_VERSION;
}

gloam_status gloam_model_open(gloam_model **model, const char *path,
                              const gloam_model_options *options, gloam_error *error) {
    gloam_model_options wanted;
    *model = NULL;
    TRY(options_read(&wanted, sizeof wanted, options, error));
    if (wanted.mmproj_path && wanted.no_mmproj)
        return FAIL(error, GLOAM_ERROR_INPUT, "give mmproj_path or no_mmproj, not both");
    TRY(model_open(model, path, wanted.draft_path, error));
    if (!wanted.mmproj_path && !wanted.no_mmproj)
        vision_search(*model, path);
    const gloam_status status =
        wanted.mmproj_path ? vision_attach(*model, wanted.mmproj_path, error) : GLOAM_OK;
    if (status != GLOAM_OK) {
        model_close(*model);
        *model = NULL;
    }
    return status;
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

static gloam_status add_image(image_list *images, json_t *messages, const gloam_chat_image *added,
                              gloam_error *error) {
    json_t *message = json_array_get(messages, added->message);
    const json_t *earlier = json_object_get(message, "images");
    const json_t *last = json_array_get(earlier, json_array_size(earlier) - 1);
    const text_view text = view_of_json(json_object_get(message, "content"));
    if (!added->image || !message || member_is(message, "role", "assistant"))
        return FAIL(error, GLOAM_ERROR_INPUT, "an image must be in a system or user message");
    if (added->offset > text.length || (text.bytes[added->offset] & 0xC0) == 0x80 ||
        added->offset < (size_t)json_integer_value(json_object_get(last, "offset")))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "a message's images must be in order, and lie between its characters");
    TRY(message_add_image(message, added->offset, images->count, error));
    return image_list_add(images, added->image->inner, error);
}

gloam_status gloam_chat_prompt(gloam_tokens *tokens, const gloam_model *model,
                               const gloam_message *messages, size_t n_messages,
                               const gloam_chat_options *options, gloam_error *error) {
    gloam_chat_options wanted;
    TRY(options_read(&wanted, sizeof wanted, options, error));
    image_list images = {0};
    conversation chat = {.messages = json_array(),
                         .images = &images,
                         .thinking = wanted.no_thinking ? CHOICE_OFF : CHOICE_DEFAULT};
    chat_prompt prompt = {0};
    gloam_status status = GLOAM_OK;
    for (size_t i = 0; i < n_messages && status == GLOAM_OK; i++)
        status = add_message(chat.messages, &messages[i], error);
    for (size_t i = 0; i < wanted.n_images && status == GLOAM_OK; i++)
        status = add_image(&images, chat.messages, &wanted.images[i], error);
    if (status == GLOAM_OK)
        status = chat_render(&prompt, model->chat_format, &chat, error);
    if (status == GLOAM_OK)
        status = chat_encode(tokens, model->tokenizer, &prompt, error);
    chat_prompt_free(&prompt);
    conversation_free(&chat);
    image_list_free(&images);
    return status;
}
