/* The replies of OpenAI's /v1/responses. */
#include "base/sizes.h"
#include "server/protocol.h"

static bool was_cut(const response *r) {
    return r->request->finish == FINISH_LENGTH || r->request->finish == FINISH_CONTEXT;
}

/* The "name", "namespace" and "type" that the client knows a call's tool by. */
static json_t *declaration_of(const response *r, const block *call) {
    return member_of(json_object_get(r->body, "declared_tools"), buffer_text(&call->name));
}

static bool is_compaction(const response *r, const block *part) {
    return part->kind == BLOCK_TEXT && json_object_get(r->body, "is_compaction");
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
    json_object_update(item, declaration_of(r, call));
    json_t *arguments = is_whole && !call->is_void ? block_arguments(call) : json_object(),
           *members;
    if (member_is(item, "type", "custom"))
        members = json_pack("{ss so}", "type", "custom_tool_call", "input",
                            json_of_view(view_of_json(json_object_get(arguments, "input"))));
    else if (member_is(item, "type", "tool_search"))
        members = json_pack("{ss ss sO}", "type", "tool_search_call", "execution", "client",
                            "arguments", arguments);
    else
        members = json_pack("{ss so}", "type", "function_call", "arguments",
                            json_of_view(is_whole ? view_of_buffer(&call->text) : view_of("")));
    json_object_update_new(item, members);
    json_decref(arguments);
    return item;
}

/* The index of a tag's first score from `start` on, or the number of scores. */
static size_t find_tag(const response *r, size_t start, const char *text) {
    const token_scores *scores = (const token_scores *)(const void *)r->request->scores.data;
    const size_t n_scores = r->request->scores.length / sizeof *scores;
    const int32_t token =
        n_scores > 0 ? tokenizer_find_added(r->request->constraints.tokenizer, text) : NO_TOKEN;
    while (start < n_scores && scores[start].chosen.token != token)
        start++;
    return start;
}

/* The log-probabilities of a text block's tokens, among those from `first` on. They are the tokens
 * that follow the reasoning and as many calls as the block follows, up to the next call. */
static json_t *logprobs_of(const response *r, size_t index, size_t first) {
    const token_scores *scores = (const token_scores *)(const void *)r->request->scores.data;
    const size_t n_scores = r->request->scores.length / sizeof *scores;
    size_t start = 0;
    for (size_t i = 0; i < index && n_scores > 0; i++)
        if (response_block(r, i)->kind == BLOCK_CALL)
            start = MIN(find_tag(r, start, "</tool_call>") + 1, n_scores);
    const size_t reasoning_end = find_tag(r, 0, "</think>");
    start = MAX(start, reasoning_end < n_scores ? reasoning_end + 1 : 0);
    const size_t end = find_tag(r, start, "<tool_call>");
    json_t *logprobs = json_array();
    for (size_t i = MAX(start, first); i < end; i++)
        json_array_append_new(logprobs, response_logprob(r, &scores[i]));
    return logprobs;
}

static json_t *part_of(const response *r, size_t index, bool is_whole) {
    const block *part = response_block(r, index);
    json_t *text = json_of_view(is_whole ? view_of_buffer(&part->text) : view_of(""));
    if (part->kind == BLOCK_REASONING)
        return json_pack("{ss so}", "type", "reasoning_text", "text", text);
    return json_pack("{ss so s[] so}", "type", "output_text", "text", text, "annotations",
                     "logprobs", is_whole ? logprobs_of(r, index, 0) : json_array());
}

static json_t *item_of(const response *r, size_t index, bool is_whole) {
    const block *part = response_block(r, index);
    json_t *item;
    if (part->kind == BLOCK_CALL)
        item = call_item(r, index, is_whole);
    else if (is_compaction(r, part))
        item = json_pack("{ss so}", "type", "compaction", "encrypted_content",
                         json_of_view(is_whole ? view_of_buffer(&part->text) : view_of("")));
    else if (part->kind == BLOCK_TEXT)
        item = json_pack("{ss ss s[]}", "type", "message", "role", "assistant", "content");
    else
        item = json_pack("{ss s[] s[]}", "type", "reasoning", "summary", "content");
    if (is_whole && json_object_get(item, "content"))
        json_array_append_new(json_object_get(item, "content"), part_of(r, index, true));
    const bool is_garbled = part->kind == BLOCK_CALL && part->is_void;
    const char *status = !is_whole ? "in_progress" : is_garbled ? "incomplete" : "completed";
    json_object_update_new(item, json_pack("{so ss}", "id", item_id(r, index), "status", status));
    return item;
}

static json_t *response_of(const response *r, const char *status) {
    return json_pack("{so ss sI sO ss s[] sn sn sb sb ss s[]}", "id", response_id(r, "resp_"),
                     "object", "response", "created_at", (json_int_t)r->created, "model", r->model,
                     "status", status, "output", "error", "incomplete_details", "store", false,
                     "parallel_tool_calls", !r->request->transcript.one_call, "tool_choice", "auto",
                     "tools");
}

static json_t *whole(response *r) {
    const runtime_request *request = r->request;
    const bool is_cut = was_cut(r);
    json_t *result = response_of(r, is_cut ? "incomplete" : "completed");
    for (size_t i = 0; i < request->transcript.n_blocks; i++)
        if (!response_block(r, i)->is_void)
            json_array_append_new(json_object_get(result, "output"), item_of(r, i, true));
    if (is_cut)
        json_object_set_new(result, "incomplete_details",
                            json_pack("{ss}", "reason", "max_output_tokens"));
    json_object_set_new(result, "usage",
                        json_pack("{si s{si si} si s{si} si}", "input_tokens", request->n_prompt,
                                  "input_tokens_details", "cached_tokens", request->n_cached,
                                  "cache_write_tokens", 0, "output_tokens", request->n_generated,
                                  "output_tokens_details", "reasoning_tokens",
                                  request->n_generated - request->constraints.n_answered,
                                  "total_tokens", request->n_prompt + request->n_generated));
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
    if (strcmp(type, "response.output_text.delta") == 0) {
        json_object_set_new(members, "logprobs", logprobs_of(r, index, r->n_scores_sent));
        r->n_scores_sent = r->request->scores.length / sizeof(token_scores);
    } else if (strcmp(type, "response.output_text.done") == 0) {
        json_object_set_new(members, "logprobs", logprobs_of(r, index, 0));
    }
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

/* Whether the item is streamed in pieces. A custom tool's input cannot be, since it must first be
 * taken out of the call's arguments. */
static bool has_pieces(const response *r, const block *part) {
    if (part->kind != BLOCK_CALL)
        return !is_compaction(r, part);
    const json_t *tool = declaration_of(r, part);
    return !member_is(tool, "type", "custom") && !member_is(tool, "type", "tool_search");
}

static bool has_content(const response *r, const block *part) {
    return part->kind != BLOCK_CALL && has_pieces(r, part);
}

static void open_item(response *r, size_t index) {
    send_item(r, "response.output_item.added", index, false);
    if (has_content(r, response_block(r, index)))
        send_piece(r, "response.content_part.added", index, "part", part_of(r, index, false));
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

/* Codex runs a call once its item is done, so one that was cut off never is. But the SDKs fail if a
 * response completes with an item open, so a garbled call is done, with unterminated arguments. */
static void close_item(response *r, size_t index) {
    const block *part = response_block(r, index);
    const text_view text = view_of_buffer(&part->text);
    if (part->kind == BLOCK_CALL && part->is_void && (was_cut(r) || r->request->status != GLOAM_OK))
        return;
    if (has_pieces(r, part))
        send_piece(r, piece_events[part->kind].done, index, piece_events[part->kind].key,
                   json_of_view(text));
    if (has_content(r, part))
        send_piece(r, "response.content_part.done", index, "part", part_of(r, index, true));
    send_item(r, "response.output_item.done", index, true);
}

static void end(response *r) {
    send_state(r, was_cut(r) ? "response.incomplete" : "response.completed", whole(r));
}

/* The SDKs know only some codes. Codex needs one more, context_length_exceeded, to compact. */
static void fail_stream(response *r, failure why) {
    const char *code = why.http_status >= 500 ? "server_error"
                       : why.code             ? why.code
                                              : "invalid_prompt";
    json_t *state = response_of(r, "failed");
    json_object_set_new(state, "error",
                        json_pack("{ss so}", "code", code, "message", failure_message(why)));
    send_state(r, "response.failed", state);
}

const protocol responses_protocol = {.name = "responses",
                                     .rules = &responses_rules,
                                     .read = parameters_read_chat,
                                     .refusal = openai_refusal,
                                     .whole = whole,
                                     .streams_overflow = true,
                                     .retracts_calls = true,
                                     .begin = begin,
                                     .open = open_item,
                                     .grow = grow_item,
                                     .close = close_item,
                                     .keep_alive = keep_alive,
                                     .end = end,
                                     .fail = fail_stream};
