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
    return json_of_any_bytes(tokenizer_text(r->job->steering.tokenizer, scored.token));
}

double finite_logprob(scored_token scored) {
    return fmax(scored.logprob, -9999);
}

static json_t *logprob_of(const response *r, scored_token scored, json_t *top) {
    const text_view text = tokenizer_text(r->job->steering.tokenizer, scored.token);
    json_t *bytes = json_array();
    for (size_t i = 0; i < text.length; i++)
        json_array_append_new(bytes, json_integer((uint8_t)text.bytes[i]));
    return json_pack("{so sf so so*}", "token", response_token_text(r, scored), "logprob",
                     finite_logprob(scored), "bytes", bytes, "top_logprobs", top);
}

json_t *response_logprob(const response *r, const token_scores *scores) {
    json_t *top = json_array();
    for (int32_t i = 0; i < r->job->n_top_logprobs; i++)
        json_array_append_new(top, logprob_of(r, scores->top[i], NULL));
    return logprob_of(r, scores->chosen, top);
}

const block *response_block(const response *r, size_t index) {
    return &r->job->transcript.blocks[index];
}

json_t *response_id(const response *r, const char *prefix) {
    return json_sprintf("%s%s", prefix, r->id);
}

json_t *response_block_id(const response *r, const char *prefix, size_t index) {
    return json_sprintf("%s%s%zu", prefix, r->id, index);
}

/* Whether the block is now closed. */
static bool update_block(response *r, size_t index) {
    const protocol *api = r->protocol;
    const block *next = response_block(r, index);
    if (!r->block_is_open && api->open)
        api->open(r, index);
    if (r->n_bytes_sent < next->text.length)
        api->grow(r, index, view_from(view_of_buffer(&next->text), r->n_bytes_sent));
    r->block_is_open = index + 1 == r->job->transcript.n_blocks && !r->job->is_done &&
                       (next->kind != BLOCK_CALL || next->is_void);
    r->n_bytes_sent = r->block_is_open ? next->text.length : 0;
    if (!r->block_is_open && api->close)
        api->close(r, index);
    return !r->block_is_open;
}

void response_update(response *r) {
    const job *work = r->job;
    if (!r->has_begun)
        r->protocol->begin(r);
    r->has_begun = true;
    while (r->n_blocks_closed < work->transcript.n_blocks && update_block(r, r->n_blocks_closed))
        r->n_blocks_closed++;
    if (work->is_done && work->status != GLOAM_OK)
        r->protocol->fail(r, failure_of(work->status, &work->error));
    else if (work->is_done)
        r->protocol->end(r);
    r->has_ended = work->is_done;
}
