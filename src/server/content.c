#include "server/content.h"

#include "base/sizes.h"
#include "server/data_url.h"
#include "text/file.h"
#include "text/utf8.h"
#include "vision/bitmap.h"

/* How OpenAI's ciphertexts start. Other providers' clients put plain text in the same members. */
#define FERNET_START "gAAAA"

static void add_text(translation *t, text_view text) {
    buffer_append(&t->parts.text, text.bytes, text.length);
}

static gloam_status add_string(buffer *out, const json_t *part, const char *key,
                               gloam_error *error) {
    const json_t *text = json_object_get(part, key);
    if (!json_is_string(text))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s must be a string", key);
    buffer_append(out, json_string_value(text), json_string_length(text));
    return GLOAM_OK;
}

static gloam_status read_text(translation *t, json_t *part, gloam_error *error) {
    return add_string(&t->parts.text, part, "text", error);
}

static gloam_status read_refusal(translation *t, json_t *part, gloam_error *error) {
    return add_string(&t->parts.text, part, "refusal", error);
}

static gloam_status read_thinking(translation *t, json_t *part, gloam_error *error) {
    return add_string(&t->parts.reasoning, part, "thinking", error);
}

void content_read_reasoning(translation *t, const json_t *parts) {
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const text_view text = view_of_json(json_object_get(json_array_get(parts, i), "text"));
        buffer_append(&t->parts.reasoning, text.bytes, text.length);
    }
}

static gloam_status read_reference(translation *t, json_t *part, gloam_error *error) {
    const char *key = member_of(part, "tool_name") ? "tool_name" : "name";
    return translation_add_reference(t, member_of(part, key), error);
}

/* The words are those of the models' own templates. */
static gloam_status remind_of_media(translation *t, json_t *part, gloam_error *error) {
    (void)error;
    const text_view type = view_of_json(json_object_get(part, "type"));
    buffer_format(&t->parts.text,
                  "<reminder>You are unable to process this %s because you don't have "
                  "multi-modal input ability. Try different methods.</reminder>",
                  view_contains(type, "video") ? "video" : "audio");
    return GLOAM_OK;
}

/* A format without a decoder is refused here, where a tool's result can still do without it. */
static gloam_status add_image(translation *t, const json_t *part, json_t *source,
                              gloam_error *error) {
    enum { MARK_DIGITS = 32 };
    const text_view data = view_of_json(source);
    /* Base64 can be cut after a multiple of four digits. */
    const size_t n_header = view_starts_with(data, view_of("data:")) ? view_find(data, ",") + 1 : 0;
    buffer start = {0};
    data_url_decode(&start, &(text_view){0},
                    (text_view){data.bytes, MIN(data.length, n_header + MARK_DIGITS)});
    const gloam_status status =
        bitmap_refuse_other_formats((const uint8_t *)start.data, start.length, error);
    buffer_free(&start);
    TRY(status);
    return translation_add_image(t, member_of(part, "type"), source, error);
}

/* Each API keeps the data under a name of its own, and MCP tools under another. It is checked once
 * the model is known. */
static gloam_status read_image(translation *t, json_t *part, gloam_error *error) {
    static const char *const keys[] = {"image_url", "source", "image", "data", "url"};
    json_t *source = part;
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (member_of(source, keys[i]))
            source = member_of(source, keys[i]);
    return add_image(t, part, source, error);
}

gloam_status content_read_encrypted(translation *t, json_t *holder, gloam_error *error) {
    (void)error;
    const text_view text = view_of_json(json_object_get(holder, "encrypted_content"));
    if (!view_starts_with(text, view_of(FERNET_START))) {
        add_text(t, text);
        return GLOAM_OK;
    }
    left_out_add(&t->left_out, "", view_of("encrypted_content"));
    add_text(t, view_of("<reminder>Some text was left out here, because another provider "
                        "encrypted it.</reminder>"));
    return GLOAM_OK;
}

static void add_heading(translation *t, const char *label, const json_t *value) {
    if (json_string_length(value) == 0)
        return;
    buffer_format(&t->parts.text, "%s: ", label);
    add_text(t, view_of_json(value));
    add_text(t, view_of("\n"));
}

static void open_document(translation *t, const json_t *part) {
    add_text(t, view_of("<document>\n"));
    add_heading(t, "Name", json_object_get(part, "filename"));
    add_heading(t, "Title", json_object_get(part, "title"));
    add_heading(t, "Source", json_object_get(part, "source"));
    add_heading(t, "Context", json_object_get(part, "context"));
    if (json_is_true(json_object_get(json_object_get(part, "citations"), "enabled")))
        left_out_add(&t->left_out, "", view_of("citations"));
}

static void close_document(translation *t) {
    const bool ends_line = view_ends_with(view_of_buffer(&t->parts.text), view_of("\n"));
    add_text(t, view_of(ends_line ? "</document>\n" : "\n</document>\n"));
}

/* Reads a document whose content is a list of parts, such as a search result. */
static gloam_status read_passages(translation *t, const json_t *part, json_t *content,
                                  gloam_error *error) {
    open_document(t, part);
    if (!json_is_array(content))
        TRY(content_read(t, content, error));
    for (size_t i = 0; i < json_array_size(content); i++) {
        add_text(t, view_of(i > 0 ? "\n" : ""));
        TRY(content_read_part(t, json_array_get(content, i), error));
    }
    close_document(t);
    return GLOAM_OK;
}

static gloam_status read_search_result(translation *t, json_t *part, gloam_error *error) {
    return read_passages(t, part, member_of(part, "content"), error);
}

/* `data` is base64, or a data URL. `media_type` is what the client says that it holds. */
static gloam_status decode_text(buffer *bytes, text_view data, text_view media_type,
                                gloam_error *error) {
    const bool is_decoded = data_url_decode(bytes, &media_type, data);
    TRY(buffer_status(bytes, error));
    const text_view text = view_of_buffer(bytes);
    if (view_contains(media_type, "application/pdf") || view_starts_with(text, view_of("%PDF-")))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "it is a PDF, and only text can be read");
    if (!is_decoded)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "its data is not base64");
    if (text_check_utf8(text, "it", NULL) != GLOAM_OK || memchr(text.bytes, 0, text.length))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "it is not text in UTF-8");
    return GLOAM_OK;
}

static gloam_status read_encoded(translation *t, const json_t *part, const json_t *data,
                                 text_view media_type, gloam_error *error) {
    if (!json_is_string(data))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "it is given by an id or a URL, and only text in the request can be read");
    buffer bytes = {0};
    const gloam_status status = decode_text(&bytes, view_of_json(data), media_type, error);
    if (status == GLOAM_OK) {
        const text_view text = view_of_buffer(&bytes), mark = view_of(UTF8_BYTE_ORDER_MARK);
        open_document(t, part);
        for (text_view rest = view_from(text, view_starts_with(text, mark) ? mark.length : 0);
             rest.length > 0;) {
            const size_t line = view_find(rest, "\r\n");
            add_text(t, (text_view){rest.bytes, line});
            rest = view_from(rest, line + (line < rest.length));
        }
        close_document(t);
    }
    buffer_free(&bytes);
    return status;
}

static gloam_status name_in_error(gloam_status status, const json_t *part, gloam_error *error) {
    if (status == GLOAM_ERROR_UNSUPPORTED)
        error_prefix(error, "this %s is not supported",
                     json_string_value(json_object_get(part, "type")));
    return status;
}

/* Reads a document in the form of Anthropic's API. */
static gloam_status read_document(translation *t, json_t *part, gloam_error *error) {
    const json_t *source = json_object_get(part, "source");
    json_t *data = member_of(source, "data");
    if (member_is(source, "type", "text"))
        return read_passages(t, part, data, error);
    if (member_is(source, "type", "content"))
        return read_passages(t, part, member_of(source, "content"), error);
    const text_view media_type = view_of_json(json_object_get(source, "media_type"));
    return name_in_error(read_encoded(t, part, data, media_type, error), part, error);
}

/* OpenAI's, whose members are within "file" in a chat completion. */
static gloam_status read_file(translation *t, json_t *part, gloam_error *error) {
    const json_t *file = member_of(part, "file") ? member_of(part, "file") : part;
    json_t *data = member_of(file, "file_data"), *url = member_of(file, "file_url");
    if (!data && view_starts_with(view_of_json(url), view_of("data:")))
        data = url;
    const text_view start = view_of_json(data);
    if (view_starts_with(start, view_of("data:image/")) &&
        !view_starts_with(start, view_of("data:image/svg")))
        return add_image(t, part, data, error);
    return name_in_error(read_encoded(t, file, data, view_of(""), error), part, error);
}

const type_rule content_parts[] = {
    {HONOURED, "text input_text output_text", read_text},
    {HONOURED, "refusal", read_refusal},
    {HONOURED, "thinking", read_thinking},
    {HONOURED, "document", read_document},
    {HONOURED, "search_result", read_search_result},
    {HONOURED, "file input_file", read_file},
    {HONOURED, "tool_reference", read_reference},
    {HONOURED, "encrypted_content", content_read_encrypted},
    {HONOURED, "image* input_image", read_image},
    {LEFT_OUT, "video* input_video audio* input_audio", remind_of_media},
    {LEFT_OUT, .names = "redacted_thinking"},
    {0}};

gloam_status content_read_part(translation *t, json_t *part, gloam_error *error) {
    if (json_is_string(part)) {
        add_text(t, view_of_json(part));
        return GLOAM_OK;
    }
    /* Some clients pass on what a tool returned as it is, and not as a text of JSON. */
    if (t->parts.is_tool_result && !member_of(part, "type") && !member_of(part, "text")) {
        python_json_write(&t->parts.text, part);
        return GLOAM_OK;
    }
    gloam_error why;
    const gloam_status status =
        translate_by_type(t, content_parts, "content part", "text", part, &why);
    if (status == GLOAM_OK)
        return GLOAM_OK;
    if (status == GLOAM_ERROR_MEMORY || !t->parts.is_tool_result)
        return FAIL(error, status, "%s", why.message);
    /* An agent sends a result again with every turn, so a refusal would end its conversation. */
    json_t *reason = json_of_any_bytes(view_of(why.message));
    buffer_format(&t->parts.text, "<reminder>Part of this result was left out: %s.</reminder>",
                  view_of_json(reason).bytes);
    json_decref(reason);
    left_out_add(&t->left_out, "tool_result.", view_of_json(json_object_get(part, "type")));
    return GLOAM_OK;
}

gloam_status content_read(translation *t, json_t *content, gloam_error *error) {
    if (json_is_string(content))
        return content_read_part(t, content, error);
    if (content && !json_is_array(content))
        return FAIL(error, GLOAM_ERROR_INPUT, "content must be a string or a list of parts");
    return translate_each(t, "content", content, content_read_part, error);
}

gloam_status content_read_result(translation *t, json_t *call_id, json_t *content,
                                 gloam_error *error) {
    const message_parts outer = t->parts;
    t->parts = (message_parts){.is_tool_result = true};
    gloam_status status = json_is_object(content) ? content_read_part(t, content, error)
                                                  : content_read(t, content, error);
    if (status == GLOAM_OK)
        status = translation_end_message(t, "tool", call_id, error);
    message_parts_free(&t->parts);
    t->parts = outer;
    return status;
}
