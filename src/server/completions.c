/* The replies of OpenAI's /v1/chat/completions and /v1/completions. */
#include "server/protocol.h"

/* A request with the older `functions` gets its one call as `function_call`. */
static bool has_functions(const response *r) {
    return json_object_get(r->body, "functions") != NULL;
}

static const char *finish_of(const response *r) {
    static const char *const names[] = {[FINISH_STOP] = "stop",
                                        [FINISH_STOP_STRING] = "stop",
                                        [FINISH_LENGTH] = "length",
                                        [FINISH_CONTEXT] = "length",
                                        [FINISH_CALLS] = "tool_calls"};
    return r->request->finish == FINISH_CALLS && has_functions(r) ? "function_call"
                                                                  : names[r->request->finish];
}

static json_t *usage_of(const response *r) {
    const token_usage used = response_usage(r);
    return json_pack("{si si si s{si}}", "prompt_tokens", used.n_prompt, "completion_tokens",
                     used.n_generated, "total_tokens", used.n_prompt + used.n_generated,
                     "prompt_tokens_details", "cached_tokens", used.n_cached);
}

/* The names are llama.cpp's. NULL unless the request asks for timings. */
static json_t *timings_of(const response *r) {
    const runtime_request *request = r->request;
    if (!json_is_true(json_object_get(r->body, "timings_per_token")))
        return NULL;
    const double seconds = request->last_token_at - request->first_token_at;
    return json_pack("{si si si sf si si}", "cache_n", request->n_cached, "prompt_n",
                     request->n_prompt - request->n_cached, "predicted_n", request->n_generated,
                     "predicted_per_second",
                     seconds > 0 ? round(10 * (request->n_generated - 1) / seconds) / 10 : 0,
                     "draft_n", request->n_proposed, "draft_n_accepted", request->n_accepted);
}

/* The next scores that have not been sent, or NULL. */
static const token_scores *next_scores(response *r) {
    if (r->n_scores_sent == r->request->scores.length / sizeof(token_scores))
        return NULL;
    return (const token_scores *)(const void *)r->request->scores.data + r->n_scores_sent++;
}

static json_t *chat_logprobs(response *r) {
    json_t *content = json_array();
    for (const token_scores *scores; (scores = next_scores(r));)
        json_array_append_new(content, response_logprob(r, scores));
    return json_pack("{so}", "content", content);
}

static int64_t n_characters(text_view text) {
    int64_t n = 0;
    for (size_t i = 0; i < text.length; i++)
        n += ((uint8_t)text.bytes[i] & 0xC0) != 0x80;
    return n;
}

static text_view token_text(const response *r, int32_t token) {
    return tokenizer_text(r->request->constraints.tokenizer, token);
}

/* Of tokens that have the same text, the likeliest counts. */
static json_t *top_by_text(const response *r, const token_scores *scores) {
    json_t *top = json_object();
    for (int32_t i = 0; i < r->request->n_top_logprobs; i++) {
        json_t *text = response_token_text(r, scores->top[i]);
        if (!json_object_get(top, json_string_value(text)))
            json_object_set_new(top, json_string_value(text),
                                json_real(finite_logprob(scores->top[i])));
        json_decref(text);
    }
    return top;
}

static json_t *text_logprobs(response *r) {
    json_t *tokens = json_array(), *logprobs = json_array(), *tops = json_array(),
           *offsets = json_array();
    for (const token_scores *scores; (scores = next_scores(r));) {
        const bool is_first = r->request->scores_prompt && r->n_scores_sent == 1;
        json_array_append_new(tokens, response_token_text(r, scores->chosen));
        json_array_append_new(logprobs,
                              is_first ? json_null() : json_real(finite_logprob(scores->chosen)));
        json_array_append_new(tops, is_first ? json_null() : top_by_text(r, scores));
        json_array_append_new(offsets, json_integer(r->text_offset > 0 ? r->text_offset : 0));
        r->text_offset += n_characters(token_text(r, scores->chosen.token));
    }
    return json_pack("{so so so so}", "tokens", tokens, "token_logprobs", logprobs, "top_logprobs",
                     tops, "text_offset", offsets);
}

static bool is_chat(const response *r) {
    return r->protocol == &chat_protocol;
}

static json_t *choices_of(response *r, const char *key, json_t *content, const char *finish) {
    const bool has_scores = r->n_scores_sent < r->request->scores.length / sizeof(token_scores);
    json_t *logprobs = !has_scores ? json_null() : is_chat(r) ? chat_logprobs(r) : text_logprobs(r);
    return json_pack("[{si so so ss?}]", "index", (int)r->choice_index, key, content, "logprobs",
                     logprobs, "finish_reason", finish);
}

static json_t *envelope(const response *r, json_t *choices, json_t *usage) {
    const char *kind = !is_chat(r)               ? "text_completion"
                       : r->request->is_streamed ? "chat.completion.chunk"
                                                 : "chat.completion";
    return json_pack("{so ss sI sO so so* so*}", "id",
                     response_id(r, is_chat(r) ? "chatcmpl-" : "cmpl-"), "object", kind, "created",
                     (json_int_t)r->created, "model", r->model, "choices", choices, "usage", usage,
                     "timings", timings_of(r));
}

/* Adds the present choice to those before it, and takes over its content. */
static json_t *whole_with(response *r, const char *key, json_t *content) {
    json_t *added = choices_of(r, key, content, finish_of(r));
    if (!r->choices)
        r->choices = json_array();
    const bool failed = json_array_extend(r->choices, added) != 0;
    json_decref(added);
    return failed ? NULL : envelope(r, json_incref(r->choices), usage_of(r));
}

static json_t *call_of(const response *r, size_t index, text_view arguments) {
    return json_pack("{so ss s{so so}}", "id", response_block_id(r, "call_", index), "type",
                     "function", "function", "name",
                     json_of_view(view_of_buffer(&response_block(r, index)->name)), "arguments",
                     json_of_view(arguments));
}

static json_t *whole_chat(response *r) {
    const transcript *text = &r->request->transcript;
    json_t *calls = text->n_calls > 0 ? json_array() : NULL;
    for (size_t i = 0; i < text->n_blocks; i++)
        if (text->blocks[i].kind == BLOCK_CALL && !text->blocks[i].is_void)
            json_array_append_new(calls, call_of(r, i, view_of_buffer(&text->blocks[i].text)));
    json_t *message = json_pack("{ss so so so*}", "role", "assistant", "content",
                                transcript_join(text, BLOCK_TEXT), "reasoning_content",
                                transcript_join(text, BLOCK_REASONING), "tool_calls", calls);
    if (calls && has_functions(r)) {
        json_object_set(message, "function_call",
                        json_object_get(json_array_get(calls, 0), "function"));
        json_object_del(message, "tool_calls");
    }
    return whole_with(r, "message", message);
}

/* With `echo`, a choice's first text gets the prompt before it. Takes over the text. */
static json_t *with_echo(response *r, json_t *text) {
    if (r->has_echoed || !text || !json_is_true(json_object_get(r->body, "echo")))
        return text;
    r->has_echoed = true;
    buffer all = {0};
    for (int32_t i = 0; i < r->request->n_prompt; i++) {
        const text_view piece = token_text(r, r->request->tokens.ids[i]);
        buffer_append(&all, piece.bytes, piece.length);
    }
    /* A text comes back as it was given, so a start token that was added takes no room in it. */
    const text_view given = view_of_json(parameters_prompt_of(r->body, r->choice_index));
    if (given.length > 0) {
        r->text_offset = n_characters(given) - n_characters(view_of_buffer(&all));
        buffer_truncate(&all, 0);
        buffer_append(&all, given.bytes, given.length);
    }
    buffer_append(&all, json_string_value(text), json_string_length(text));
    json_decref(text);
    json_t *echoed = all.failed ? NULL : json_of_any_bytes(view_of_buffer(&all));
    buffer_free(&all);
    return echoed;
}

static json_t *whole_text(response *r) {
    return whole_with(r, "text",
                      with_echo(r, transcript_join(&r->request->transcript, BLOCK_TEXT)));
}

static void send_chunk(response *r, json_t *content, const char *finish) {
    content = with_echo(r, content);
    response_send(r,
                  envelope(r, choices_of(r, is_chat(r) ? "delta" : "text", content, finish), NULL));
}

/* No blank line follows, since openai-go takes a block without data for empty JSON, and fails. */
static void keep_alive(response *r) {
    buffer_append_text(&r->events, ": keep-alive\n");
}

static void begin_chat(response *r) {
    send_chunk(r, json_pack("{ss ss}", "role", "assistant", "content", ""), NULL);
}

static void send_call(response *r, json_t *call) {
    if (has_functions(r)) {
        send_chunk(r, json_pack("{sO}", "function_call", json_object_get(call, "function")), NULL);
        json_decref(call);
        return;
    }
    json_object_set_new(call, "index", json_integer((json_int_t)r->n_calls_opened - 1));
    send_chunk(r, json_pack("{s[o]}", "tool_calls", call), NULL);
}

static void open_chat(response *r, size_t index) {
    if (response_block(r, index)->kind != BLOCK_CALL)
        return;
    r->n_calls_opened++;
    send_call(r, call_of(r, index, view_of("")));
}

static void grow_chat(response *r, size_t index, text_view added) {
    const block_kind kind = response_block(r, index)->kind;
    if (kind == BLOCK_CALL)
        send_call(r, json_pack("{s{so}}", "function", "arguments", json_of_view(added)));
    else
        send_chunk(r,
                   json_pack("{so}", kind == BLOCK_TEXT ? "content" : "reasoning_content",
                             json_of_view(added)),
                   NULL);
}

static void grow_text(response *r, size_t index, text_view added) {
    (void)index;
    send_chunk(r, json_of_view(added), NULL);
}

static void end(response *r) {
    send_chunk(r, is_chat(r) ? json_object() : json_string(""), finish_of(r));
    if (!response_is_last_choice(r))
        return;
    if (json_is_true(json_object_get(r->body, "stream_options.include_usage")))
        response_send(r, envelope(r, json_array(), usage_of(r)));
    buffer_append_text(&r->events, "data: [DONE]\n\n");
}

static void fail_stream(response *r, failure why) {
    response_send(r, openai_refusal(why));
}

const protocol chat_protocol = {.name = "chat",
                                .rules = &chat_rules,
                                .read = parameters_read_chat,
                                .refusal = openai_refusal,
                                .whole = whole_chat,
                                .begin = begin_chat,
                                .open = open_chat,
                                .grow = grow_chat,
                                .keep_alive = keep_alive,
                                .end = end,
                                .fail = fail_stream};

const protocol completion_protocol = {.name = "completions",
                                      .rules = &completion_rules,
                                      .read = parameters_read_completion,
                                      .refusal = openai_refusal,
                                      .whole = whole_text,
                                      .begin = keep_alive,
                                      .grow = grow_text,
                                      .keep_alive = keep_alive,
                                      .end = end,
                                      .fail = fail_stream};
