/* OpenAI's /v1/responses, without stored responses. The model sees every tool as a function. */
#include "server/protocol.h"

/* In the translated request: by a function's name, the "name", "namespace" and "type" that the
 * client knows it by. */
#define ORIGINALS "original_tools"

enum { MAX_NAMESPACE_BYTES = 256 }; /* each of its tools repeats it */

static json_t *flat_name(const json_t *space, const json_t *name) {
    const text_view prefix = view_of_json(space);
    const bool needs_joint = prefix.length > 0 && !view_ends_with(prefix, view_of("__"));
    return json_sprintf("%s%s%s", prefix.bytes, needs_joint ? "__" : "", view_of_json(name).bytes);
}

static gloam_status translate_tool(json_t *chat, const json_t *tool, json_t *space,
                                   gloam_error *error) {
    const bool is_custom = member_is(tool, "type", "custom");
    if (!is_custom && !member_is(tool, "type", "function"))
        return GLOAM_OK; /* OpenAI's servers run the others */
    json_t *own_name = json_object_get(tool, "name");
    if (!json_is_string(own_name))
        return FAIL(error, GLOAM_ERROR_INPUT, "a tool has no name");
    json_t *name = flat_name(space, own_name);
    json_t *parameters = is_custom ? json_pack("{ss s{s{ss}} s[s]}", "type", "object", "properties",
                                               "input", "type", "string", "required", "input")
                                   : json_incref(member_of(tool, "parameters"));
    gloam_status status =
        append_item(json_object_get(chat, "tools"),
                    function_tool(name, member_of(tool, "description"), parameters), error);
    if (status == GLOAM_OK)
        status = set_member(json_object_get(chat, ORIGINALS), json_string_value(name),
                            json_pack("{sO sO* sO}", "name", own_name, "namespace", space, "type",
                                      json_object_get(tool, "type")),
                            error);
    json_decref(parameters);
    json_decref(name);
    return status;
}

static gloam_status translate_tools(json_t *chat, const json_t *given, gloam_error *error) {
    if (given && !json_is_array(given))
        return FAIL(error, GLOAM_ERROR_INPUT, "tools must be a list");
    TRY(set_member(chat, "tools", json_array(), error));
    TRY(set_member(chat, ORIGINALS, json_object(), error));
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *tool = json_array_get(given, i), *members = json_object_get(tool, "tools");
        json_t *space = json_object_get(tool, "name");
        if (json_array_size(members) > 0 && json_string_length(space) > MAX_NAMESPACE_BYTES)
            return FAIL(error, GLOAM_ERROR_INPUT, "the name of tools[%zu] is longer than %d bytes",
                        i, MAX_NAMESPACE_BYTES);
        TRY(translate_tool(chat, tool, NULL, error));
        for (size_t j = 0; j < json_array_size(members); j++)
            TRY(translate_tool(chat, json_array_get(members, j), space, error));
    }
    return GLOAM_OK;
}

/* Adjacent items of the assistant's make one message. */
typedef struct {
    json_t *messages, *open;
    buffer reasoning;
} history;

static gloam_status close_turn(history *h, gloam_error *error) {
    TRY(buffer_status(&h->reasoning, error));
    if (h->open)
        TRY(set_member(h->open, "reasoning_content", json_of_view(view_of_buffer(&h->reasoning)),
                       error));
    buffer_truncate(&h->reasoning, 0);
    h->open = NULL;
    return GLOAM_OK;
}

static void add_reasoning(history *h, const json_t *item) {
    const json_t *parts = json_object_get(item, "content");
    if (json_array_size(parts) == 0)
        parts = json_object_get(item, "summary");
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const text_view text = view_of_json(json_object_get(json_array_get(parts, i), "text"));
        buffer_append(&h->reasoning, text.bytes, text.length);
    }
}

static json_t *call_of(json_t *item) {
    json_t *arguments = member_is(item, "type", "custom_tool_call")
                            ? json_pack("{sO*}", "input", json_object_get(item, "input"))
                            : json_incref(json_object_get(item, "arguments"));
    return json_pack("{sO* s{so so*}}", "id", json_object_get(item, "call_id"), "function", "name",
                     flat_name(json_object_get(item, "namespace"), json_object_get(item, "name")),
                     "arguments", arguments);
}

static gloam_status add_to_turn(history *h, json_t *item, bool is_call, gloam_error *error) {
    if (!h->open) {
        h->open = json_pack("{ss s[] s[]}", "role", "assistant", "content", "tool_calls");
        TRY(append_item(h->messages, h->open, error));
    }
    json_t *content = member_of(item, "content"), *parts = json_object_get(h->open, "content");
    if (is_call)
        return append_item(json_object_get(h->open, "tool_calls"), call_of(item), error);
    if (member_is(item, "type", "reasoning"))
        add_reasoning(h, item);
    else if (content &&
             (json_is_array(content) ? json_array_extend : json_array_append)(parts, content) != 0)
        return FAIL_MEMORY(error);
    return GLOAM_OK;
}

static gloam_status translate_item(history *h, json_t *item, gloam_error *error) {
    const bool is_call =
        member_is(item, "type", "function_call") || member_is(item, "type", "custom_tool_call");
    if (is_call || member_is(item, "type", "reasoning") || member_is(item, "role", "assistant"))
        return add_to_turn(h, item, is_call, error);
    const bool is_result =
        view_ends_with(view_of_json(json_object_get(item, "type")), view_of("_call_output"));
    if (member_is(item, "type", "item_reference"))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "items are not stored: send them whole, with store set to false");
    if (!is_result && member_of(item, "type") && !member_is(item, "type", "message"))
        return GLOAM_OK;
    TRY(close_turn(h, error));
    if (!is_result)
        return append_item(h->messages, json_incref(item), error);
    return append_item(h->messages,
                       json_pack("{ss sO* sO*}", "role", "tool", "tool_call_id",
                                 json_object_get(item, "call_id"), "content",
                                 json_object_get(item, "output")),
                       error);
}

static gloam_status translate_input(json_t *messages, json_t *input, gloam_error *error) {
    if (json_is_string(input))
        return append_item(messages, json_pack("{ss sO}", "role", "user", "content", input), error);
    if (json_array_size(input) == 0)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "input must be a string, or a list of one item or more");
    history h = {.messages = messages};
    gloam_status status = GLOAM_OK;
    for (size_t i = 0; i < json_array_size(input) && status == GLOAM_OK; i++)
        status = translate_item(&h, json_array_get(input, i), error);
    if (status == GLOAM_OK)
        status = close_turn(&h, error);
    buffer_free(&h.reasoning);
    return status;
}

static gloam_status translate(json_t *chat, json_t *body, gloam_error *error) {
    static const char *const same[] = {"model",
                                       "stream",
                                       "temperature",
                                       "top_p",
                                       "seed",
                                       "tool_choice",
                                       "parallel_tool_calls",
                                       "thinking",
                                       "thinking_budget",
                                       "chat_template_kwargs",
                                       NULL};
    if (member_of(body, "previous_response_id") || member_of(body, "conversation"))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "responses are not stored: send the whole conversation as input");
    json_t *messages = json_array(), *instructions = member_of(body, "instructions");
    TRY(set_member(chat, "messages", messages, error));
    if (json_string_length(instructions) > 0)
        TRY(append_item(messages, json_pack("{ss sO}", "role", "system", "content", instructions),
                        error));
    TRY(translate_input(messages, json_object_get(body, "input"), error));
    TRY(translate_tools(chat, member_of(body, "tools"), error));
    TRY(copy_format(chat, member_of(member_of(body, "text"), "format"), error));
    TRY(copy_member(chat, "reasoning_effort", member_of(member_of(body, "reasoning"), "effort"),
                    error));
    TRY(copy_member(chat, "max_tokens", member_of(body, "max_output_tokens"), error));
    return copy_members(chat, body, same, error);
}

static const json_t *original_of(const response *r, const block *call) {
    return json_object_get(json_object_get(r->request, ORIGINALS), buffer_text(&call->name));
}

static json_t *item_id(const response *r, size_t index) {
    static const char *const prefixes[] = {
        [BLOCK_REASONING] = "rs_", [BLOCK_TEXT] = "msg_", [BLOCK_CALL] = "fc_"};
    return response_block_id(r, prefixes[response_block(r, index)->kind], index);
}

static json_t *call_item(const response *r, size_t index, bool is_whole) {
    const block *call = response_block(r, index);
    json_t *item = json_pack("{so so}", "call_id", response_block_id(r, "call_", index), "name",
                             json_of_view(view_of_buffer(&call->name)));
    json_object_update(item, (json_t *)original_of(r, call));
    if (!member_is(item, "type", "custom")) {
        json_object_update_new(
            item, json_pack("{ss so}", "type", "function_call", "arguments",
                            json_of_view(is_whole ? view_of_buffer(&call->text) : view_of(""))));
        return item;
    }
    json_t *arguments = is_whole ? block_arguments(call) : NULL;
    json_object_update_new(
        item, json_pack("{ss so}", "type", "custom_tool_call", "input",
                        json_of_view(view_of_json(json_object_get(arguments, "input")))));
    json_decref(arguments);
    return item;
}

static json_t *part_of(block_kind kind, text_view text) {
    if (kind == BLOCK_REASONING)
        return json_pack("{ss so}", "type", "reasoning_text", "text", json_of_view(text));
    return json_pack("{ss so s[]}", "type", "output_text", "text", json_of_view(text),
                     "annotations");
}

static json_t *item_of(const response *r, size_t index, bool is_whole) {
    const block *part = response_block(r, index);
    json_t *item;
    if (part->kind == BLOCK_CALL)
        item = call_item(r, index, is_whole);
    else if (part->kind == BLOCK_TEXT)
        item = json_pack("{ss ss s[]}", "type", "message", "role", "assistant", "content");
    else
        item = json_pack("{ss s[] s[]}", "type", "reasoning", "summary", "content");
    if (is_whole && part->kind != BLOCK_CALL)
        json_array_append_new(json_object_get(item, "content"),
                              part_of(part->kind, view_of_buffer(&part->text)));
    json_object_update_new(item, json_pack("{so ss}", "id", item_id(r, index), "status",
                                           is_whole ? "completed" : "in_progress"));
    return item;
}

static json_t *response_of(const response *r, const char *status) {
    return json_pack("{so ss sI sO ss s[] sn sn sb sb ss s[]}", "id", response_id(r, "resp_"),
                     "object", "response", "created_at", (json_int_t)r->created, "model", r->model,
                     "status", status, "output", "error", "incomplete_details", "store", false,
                     "parallel_tool_calls", !r->job->transcript.one_call, "tool_choice", "auto",
                     "tools");
}

static json_t *whole(response *r) {
    const job *work = r->job;
    const bool is_cut = work->finish == FINISH_LENGTH;
    json_t *result = response_of(r, is_cut ? "incomplete" : "completed");
    for (size_t i = 0; i < work->transcript.n_blocks; i++)
        if (!response_block(r, i)->is_void)
            json_array_append_new(json_object_get(result, "output"), item_of(r, i, true));
    if (is_cut)
        json_object_set_new(result, "incomplete_details",
                            json_pack("{ss}", "reason", "max_output_tokens"));
    json_object_set_new(result, "usage",
                        json_pack("{si s{si} si s{si} si}", "input_tokens", work->n_prompt,
                                  "input_tokens_details", "cached_tokens", work->n_cached,
                                  "output_tokens", work->n_generated, "output_tokens_details",
                                  "reasoning_tokens", work->n_generated - work->steering.n_answered,
                                  "total_tokens", work->n_prompt + work->n_generated));
    return result;
}

/* Takes over `members`. */
static void send_event(response *r, const char *type, json_t *members) {
    json_t *event = json_pack("{ss si}", "type", type, "sequence_number", (int)r->n_events);
    r->events.failed |= json_object_update_new(event, members) != 0;
    response_send(r, event);
}

static void send_state(response *r, const char *type, json_t *state) {
    send_event(r, type, json_pack("{so}", "response", state));
}

static void send_item(response *r, const char *type, size_t index, bool is_whole) {
    send_event(
        r, type,
        json_pack("{si so}", "output_index", (int)index, "item", item_of(r, index, is_whole)));
}

static void send_piece(response *r, const char *type, size_t index, const char *key,
                       json_t *piece) {
    json_t *members = json_pack("{so si so}", "item_id", item_id(r, index), "output_index",
                                (int)index, key, piece);
    if (response_block(r, index)->kind != BLOCK_CALL)
        json_object_set_new(members, "content_index", json_integer(0));
    if (view_starts_with(view_of(type), view_of("response.output_text")))
        json_object_set_new(members, "logprobs", json_array());
    send_event(r, type, members);
}

/* Codex's idle timer counts events, and not comments. */
static void keep_alive(response *r) {
    send_state(r, "response.in_progress", response_of(r, "in_progress"));
}

static void begin(response *r) {
    send_state(r, "response.created", response_of(r, "in_progress"));
    keep_alive(r);
}

static void open_item(response *r, size_t index) {
    const block_kind kind = response_block(r, index)->kind;
    send_item(r, "response.output_item.added", index, false);
    if (kind != BLOCK_CALL)
        send_piece(r, "response.content_part.added", index, "part", part_of(kind, view_of("")));
}

/* A custom tool's input is a member of the arguments, so it comes only with its item. */
static bool has_pieces(const response *r, const block *part) {
    return part->kind != BLOCK_CALL || !member_is(original_of(r, part), "type", "custom");
}

static const struct {
    const char *delta, *done, *key;
} piece_events[] = {
    [BLOCK_REASONING] = {"response.reasoning_text.delta", "response.reasoning_text.done", "text"},
    [BLOCK_TEXT] = {"response.output_text.delta", "response.output_text.done", "text"},
    [BLOCK_CALL] = {"response.function_call_arguments.delta",
                    "response.function_call_arguments.done", "arguments"}};

static void grow_item(response *r, size_t index, text_view added) {
    const block *part = response_block(r, index);
    if (has_pieces(r, part))
        send_piece(r, piece_events[part->kind].delta, index, "delta", json_of_view(added));
}

/* Codex runs a call once its item is done, so one that was cut off never is. */
static void close_item(response *r, size_t index) {
    const block *part = response_block(r, index);
    const text_view text = view_of_buffer(&part->text);
    if (part->kind == BLOCK_CALL && part->is_void)
        return;
    if (has_pieces(r, part))
        send_piece(r, piece_events[part->kind].done, index, piece_events[part->kind].key,
                   json_of_view(text));
    if (part->kind != BLOCK_CALL)
        send_piece(r, "response.content_part.done", index, "part", part_of(part->kind, text));
    send_item(r, "response.output_item.done", index, true);
}

static void end(response *r) {
    send_state(r, r->job->finish == FINISH_LENGTH ? "response.incomplete" : "response.completed",
               whole(r));
}

static void fail_stream(response *r, failure why) {
    json_t *state = response_of(r, "failed");
    json_object_set_new(state, "error",
                        json_pack("{ss so}", "code", why.code ? why.code : "invalid_prompt",
                                  "message", failure_message(why)));
    send_state(r, "response.failed", state);
}

const protocol responses_protocol = {.name = "responses",
                                     .translate = translate,
                                     .read = order_read_chat,
                                     .refusal = openai_refusal,
                                     .whole = whole,
                                     .streams_overflow = true,
                                     .begin = begin,
                                     .open = open_item,
                                     .grow = grow_item,
                                     .close = close_item,
                                     .keep_alive = keep_alive,
                                     .end = end,
                                     .fail = fail_stream};
