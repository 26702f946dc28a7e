/* From a request's body to a job. Every chat protocol is first translated to the body of a chat
 * completion. */
#ifndef GLOAM_SERVER_ORDER_H
#define GLOAM_SERVER_ORDER_H

#include "server/job.h"
#include "text/chat.h"

/* The model's text, and what a request gets that does not say otherwise. */
typedef struct {
    const tokenizer *tokenizer;
    chat_format format;
    sampling how;
    bool has_seed; /* else each request gets a random one */
    reasoning_effort effort;
    choice clear_thinking;
    int32_t reasoning_budget; /* negative: none */
} order_defaults;

/* These fill a new job, which points into the body. */
gloam_status order_read_chat(job *, json_t *body, const order_defaults *, gloam_error *);
gloam_status order_read_completion(job *, json_t *body, const order_defaults *, gloam_error *);

#endif
