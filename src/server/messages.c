/* The replies of Anthropic's /v1/messages. */
#include "server/protocol.h"

static json_t *refusal(failure why) {
    const char *type = why.http_status < 500 ? "invalid_request_error" : "api_error";
    switch (why.http_status) {
    case 401: type = "authentication_error"; break;
    case 403: type = "permission_error"; break;
    case 404: type = "not_found_error"; break;
    case 413: type = "request_too_large"; break;
    case 503: type = "overloaded_error"; break;
    default: break;
    }
    return json_pack("{ss s{ss so}}", "type", "error", "error", "type", type, "message",
                     failure_message(why));
}

static json_t *content_of(const response *r, size_t index, bool is_whole) {
    const block *part = response_block(r, index);
    if (part->kind == BLOCK_CALL)
        return json_pack("{ss so so so}", "type", "tool_use", "id",
                         response_block_id(r, "toolu_", index), "name",
                         json_of_view(view_of_buffer(&part->name)), "input",
                         is_whole ? block_arguments(part) : json_object());
    json_t *text = json_of_view(is_whole ? view_of_buffer(&part->text) : view_of(""));
    if (part->kind == BLOCK_TEXT)
        return json_pack("{ss so}", "type", "text", "text", text);
    return json_pack("{ss so ss}", "type", "thinking", "thinking", text, "signature",
                     is_whole ? r->id : "");
}

static json_t *usage_of(const runtime_request *request) {
    return json_pack("{si si si si}", "input_tokens", request->n_prompt - request->n_cached,
                     "cache_creation_input_tokens", 0, "cache_read_input_tokens", request->n_cached,
                     "output_tokens", request->n_generated);
}

static json_t *stop_of(const runtime_request *request) {
    static const char *const names[] = {[FINISH_STOP] = "end_turn",
                                        [FINISH_STOP_STRING] = "stop_sequence",
                                        [FINISH_LENGTH] = "max_tokens",
                                        [FINISH_CONTEXT] = "model_context_window_exceeded",
                                        [FINISH_CALLS] = "tool_use"};
    return json_pack("{ss sO?}", "stop_reason", names[request->finish], "stop_sequence",
                     request->transcript.stop);
}

static json_t *message_of(const response *r, json_t *content) {
    return json_pack("{so ss ss sO so sn sn so}", "id", response_id(r, "msg_"), "type", "message",
                     "role", "assistant", "model", r->model, "content", content, "stop_reason",
                     "stop_sequence", "usage", usage_of(r->request));
}

static json_t *whole(response *r) {
    json_t *content = json_array();
    for (size_t i = 0; i < r->request->transcript.n_blocks; i++)
        if (!response_block(r, i)->is_void)
            json_array_append_new(content, content_of(r, i, true));
    json_t *message = message_of(r, content);
    json_object_update_new(message, stop_of(r->request));
    return message;
}

static void begin(response *r) {
    response_send(
        r, json_pack("{ss so}", "type", "message_start", "message", message_of(r, json_array())));
}

static void open_block(response *r, size_t index) {
    response_send(r, json_pack("{ss si so}", "type", "content_block_start", "index", (int)index,
                               "content_block", content_of(r, index, false)));
}

static void send_delta(response *r, size_t index, const char *type, const char *key,
                       text_view text) {
    response_send(r, json_pack("{ss si s{ss so}}", "type", "content_block_delta", "index",
                               (int)index, "delta", "type", type, key, json_of_view(text)));
}

static void grow_block(response *r, size_t index, text_view added) {
    switch (response_block(r, index)->kind) {
    case BLOCK_REASONING: send_delta(r, index, "thinking_delta", "thinking", added); break;
    case BLOCK_TEXT: send_delta(r, index, "text_delta", "text", added); break;
    case BLOCK_CALL: send_delta(r, index, "input_json_delta", "partial_json", added); break;
    }
}

/* Clients send back only thinking that is signed. The signature is never checked. */
static void close_block(response *r, size_t index) {
    if (response_block(r, index)->kind == BLOCK_REASONING)
        send_delta(r, index, "signature_delta", "signature", view_of(r->id));
    response_send(r, json_pack("{ss si}", "type", "content_block_stop", "index", (int)index));
}

static void keep_alive(response *r) {
    response_send(r, json_pack("{ss}", "type", "ping"));
}

static void end(response *r) {
    response_send(r, json_pack("{ss so so}", "type", "message_delta", "delta", stop_of(r->request),
                               "usage", usage_of(r->request)));
    response_send(r, json_pack("{ss}", "type", "message_stop"));
}

static void fail_stream(response *r, failure why) {
    response_send(r, refusal(why));
}

const protocol messages_protocol = {.name = "messages",
                                    .rules = &messages_rules,
                                    .read = parameters_read_chat,
                                    .refusal = refusal,
                                    .whole = whole,
                                    .begin = begin,
                                    .open = open_block,
                                    .grow = grow_block,
                                    .close = close_block,
                                    .keep_alive = keep_alive,
                                    .end = end,
                                    .fail = fail_stream};
