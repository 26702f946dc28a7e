/* The APIs. Each says how its request reads as a chat completion's, and how a job's blocks are
 * written, whole or as server-sent events. */
#ifndef GLOAM_SERVER_PROTOCOL_H
#define GLOAM_SERVER_PROTOCOL_H

#include "server/order.h"
#include "text/json.h"

typedef struct protocol protocol;

typedef struct {
    unsigned http_status;
    const char *code; /* OpenAI's, or NULL */
    const char *message;
} failure;

failure failure_of(gloam_status, const gloam_error *);

/* The message as a string, even if cutting it to size has split a character. */
json_t *failure_message(failure);

/* A job's answer on its way to the client. Its job is done or locked while it is used. */
typedef struct {
    const protocol *protocol;
    const job *job;
    json_t *request; /* as translated */
    json_t *model;   /* the name to report */
    char id[25];
    int64_t created;

    buffer events;
    size_t n_events, n_blocks_closed, n_calls_opened, n_bytes_sent, n_scores_sent;
    bool has_begun, block_is_open, has_ended;
} response;

/* A json_t that these return is the caller's, and NULL stands for a lack of memory. `open` and
 * `close` may be NULL. */
struct protocol {
    const char *name;
    /* Fills an empty object. NULL: the body is used as it is. */
    gloam_status (*translate)(json_t *chat, json_t *body, gloam_error *);
    gloam_status (*read)(job *, json_t *request, const order_defaults *, gloam_error *);
    json_t *(*refusal)(failure);
    json_t *(*whole)(response *);

    bool streams_overflow; /* a prompt that is too long fails within the stream */
    void (*begin)(response *);
    void (*open)(response *, size_t block);
    void (*grow)(response *, size_t block, text_view added);
    void (*close)(response *, size_t block);
    void (*keep_alive)(response *);
    void (*end)(response *);
    void (*fail)(response *, failure);
};

extern const protocol chat_protocol, completion_protocol, messages_protocol, responses_protocol;

/* Parses a body, and gives it the form of a chat completion's. */
gloam_status protocol_translate(json_t **request, const protocol *, text_view text, gloam_error *);

/* For translating: each passes over what is absent. `keys` ends with NULL, and `format` holds its
 * "type" beside its "schema". */
gloam_status copy_member(json_t *chat, const char *key, json_t *value, gloam_error *);
gloam_status copy_members(json_t *chat, const json_t *body, const char *const *keys, gloam_error *);
gloam_status copy_format(json_t *chat, json_t *format, gloam_error *);

/* A tool as a chat completion declares it. Takes over nothing; the last two may be NULL. */
json_t *function_tool(json_t *name, json_t *description, json_t *parameters);

json_t *openai_refusal(failure);

/* Appends the events for what the job has gained. */
void response_update(response *);

/* Takes over the data. The event is named after its "type", if it has one. */
void response_send(response *, json_t *data);

const block *response_block(const response *, size_t index);

/* The response's id after a prefix, and that of one of its blocks. */
json_t *response_id(const response *, const char *prefix);
json_t *response_block_id(const response *, const char *prefix, size_t index);

#endif
