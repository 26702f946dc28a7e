/* The APIs. Each has its rules for requests, and a way to write a request's output, whole or as
 * server-sent events. */
#ifndef GLOAM_SERVER_PROTOCOL_H
#define GLOAM_SERVER_PROTOCOL_H

#include "server/fields.h"
#include "server/parameters.h"

typedef struct protocol protocol;

typedef struct {
    unsigned http_status;
    const char *code; /* OpenAI's code for it, or NULL. */
    const char *message;
} failure;

failure failure_of(gloam_status, const gloam_error *);

/* The message as a string, even if cutting it to size has split a character. */
json_t *failure_message(failure);

typedef struct {
    int32_t n_prompt, n_cached, n_generated;
} token_usage;

/* A response on its way to the client. Its request must be done or locked while it is used. */
typedef struct {
    const protocol *protocol;
    json_t *body;  /* As translated. */
    json_t *model; /* The name to report. */
    char id[25];
    int64_t created;
    buffer events; /* Those of a stream that have not been sent. */
    size_t n_events;
    bool has_ended;

    /* Only OpenAI's two kinds of completion can have more than one choice. */
    size_t n_choices, choice_index;
    json_t *choices;           /* Those that `whole` has written so far. */
    token_usage earlier_usage; /* These count the choices before the present one. */

    /* The present choice. */
    runtime_request *request;
    size_t n_calls_opened, n_scores_sent;
    int64_t text_offset; /* In characters, of the next token to be scored. */
    bool has_begun, has_echoed;
} response;

/* A json_t that these return is the caller's, and NULL stands for a lack of memory. `open` and
 * `close` may be NULL. */
struct protocol {
    const char *name;
    const request_rules *rules;
    gloam_status (*read)(runtime_request *, json_t *body, size_t choice_index,
                         const parameter_defaults *, prompt_encoder *, gloam_error *);
    json_t *(*refusal)(failure);
    json_t *(*whole)(response *); /* Called for each choice; gives the response so far. */

    bool streams_overflow; /* A prompt that is too long fails within the stream. */
    bool retracts_calls;   /* It can say that a call which it has begun is incomplete. */
    void (*begin)(response *);
    void (*open)(response *, size_t block);
    void (*grow)(response *, size_t block, text_view added);
    void (*close)(response *, size_t block);
    void (*keep_alive)(response *);
    void (*end)(response *);
    void (*fail)(response *, failure);
};

extern const protocol chat_protocol, completion_protocol, messages_protocol, responses_protocol;

json_t *openai_refusal(failure);

static inline bool response_is_last_choice(const response *r) {
    return r->choice_index + 1 >= r->n_choices;
}

void response_next_choice(response *, runtime_request *next);

/* Counts the choices up to the present one. A prompt with several choices counts once. */
token_usage response_usage(const response *);

/* Appends the events for what the request has gained. */
void response_update(response *);

/* Takes over the data. The event is named after its "type", if it has one. */
void response_send(response *, json_t *data);

/* A token's text, its log-probability and its likeliest rivals, as chat completions and
 * Responses give them. */
json_t *response_logprob(const response *, const token_scores *);
json_t *response_token_text(const response *, scored_token);
double finite_logprob(scored_token); /* JSON has no infinity. */

const block *response_block(const response *, size_t index);

/* The response's id after a prefix, and that of one of its blocks. */
json_t *response_id(const response *, const char *prefix);
json_t *response_block_id(const response *, const char *prefix, size_t index);

#endif
