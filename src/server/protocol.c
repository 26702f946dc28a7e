#include "server/protocol.h"

failure failure_of(gloam_status status, const gloam_error *error) {
    switch (status) {
    case GLOAM_ERROR_INPUT:
    case GLOAM_ERROR_UNSUPPORTED: return (failure){400, NULL, error->message};
    case GLOAM_ERROR_CONTEXT: return (failure){400, "context_length_exceeded", error->message};
    case GLOAM_ERROR_CANCELLED: return (failure){503, "server_is_overloaded", error->message};
    default: return (failure){500, "server_error", error->message};
    }
}

json_t *failure_message(failure why) {
    return json_of_any_bytes(view_of(why.message));
}

json_t *openai_refusal(failure why) {
    return json_pack("{s{so ss sn ss?}}", "error", "message", failure_message(why), "type",
                     why.http_status < 500 ? "invalid_request_error" : "server_error", "param",
                     "code", why.code);
}

void response_send(response *r, json_t *data) {
    const char *name = json_string_value(json_object_get(data, "type"));
    if (!data) {
        r->events.failed = true;
        return;
    }
    if (name)
        buffer_format(&r->events, "event: %s\n", name);
    buffer_append_text(&r->events, "data: ");
    python_json_write(&r->events, data);
    buffer_append_text(&r->events, "\n\n");
    json_decref(data);
    r->n_events++;
}

json_t *response_token_text(const response *r, scored_token scored) {
    return json_of_any_bytes(tokenizer_text(r->request->constraints.tokenizer, scored.token));
}

double finite_logprob(scored_token scored) {
    return fmax(scored.logprob, -9999);
}

static json_t *logprob_of(const response *r, scored_token scored, json_t *top) {
    const text_view text = tokenizer_text(r->request->constraints.tokenizer, scored.token);
    json_t *bytes = json_array();
    for (size_t i = 0; i < text.length; i++)
        json_array_append_new(bytes, json_integer((uint8_t)text.bytes[i]));
    return json_pack("{so sf so so*}", "token", response_token_text(r, scored), "logprob",
                     finite_logprob(scored), "bytes", bytes, "top_logprobs", top);
}

json_t *response_logprob(const response *r, const token_scores *scores) {
    json_t *top = json_array();
    for (int32_t i = 0; i < r->request->n_top_logprobs; i++)
        json_array_append_new(top, logprob_of(r, scores->top[i], NULL));
    return logprob_of(r, scores->chosen, top);
}

const block *response_block(const response *r, size_t index) {
    return &r->request->transcript.blocks[index];
}

json_t *response_id(const response *r, const char *prefix) {
    return json_sprintf("%s%s", prefix, r->id);
}

json_t *response_block_id(const response *r, const char *prefix, size_t index) {
    return r->choice_index == 0
               ? json_sprintf("%s%s%zu", prefix, r->id, index)
               : json_sprintf("%s%s%zu_%zu", prefix, r->id, index, r->choice_index);
}

token_usage response_usage(const response *r) {
    token_usage usage = r->earlier_usage;
    usage.n_generated += r->request->n_generated;
    if (r->choice_index % parameters_choices_per_prompt(r->body) == 0) {
        usage.n_prompt += r->request->n_prompt;
        usage.n_cached += r->request->n_cached;
    }
    return usage;
}

void response_next_choice(response *r, runtime_request *next) {
    r->earlier_usage = response_usage(r);
    r->choice_index++;
    r->request = next;
    r->n_calls_opened = r->n_scores_sent = 0;
    r->text_offset = 0;
    r->has_begun = r->has_echoed = false;
}

/* Whether the block is a call whose start was streamed, and which then turned out to be text. */
static bool is_garbled_call(const response *r, size_t index) {
    const block *call = response_block(r, index);
    return call->kind == BLOCK_CALL && call->is_void && index + 1 < r->request->transcript.n_blocks;
}

void response_update(response *r) {
    const protocol *api = r->protocol;
    if (!r->has_begun)
        api->begin(r);
    r->has_begun = true;
    for (request_event event; request_next_event(&event, r->request);) {
        /* Clients repair unfinished arguments and run the call, unless the stream fails. */
        if (event.kind == EVENT_CLOSE && !api->retracts_calls && is_garbled_call(r, event.block)) {
            api->fail(
                r, (failure){
                       500, "server_error",
                       "the model garbled a tool call after its start had been sent; try again"});
            r->has_ended = true;
            return;
        }
        if (event.kind == EVENT_OPEN && api->open)
            api->open(r, event.block);
        else if (event.kind == EVENT_TEXT)
            api->grow(r, event.block, event.text);
        else if (event.kind == EVENT_CLOSE && api->close)
            api->close(r, event.block);
        else if (event.kind == EVENT_END && r->request->status == GLOAM_OK)
            api->end(r);
        else if (event.kind == EVENT_END)
            api->fail(r, failure_of(r->request->status, &r->request->error));
    }
    r->has_ended =
        r->request->is_done && (response_is_last_choice(r) || r->request->status != GLOAM_OK);
}
