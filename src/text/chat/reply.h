/* The model's output as it arrives, as valid UTF-8, with its reasoning apart from its answer. */
#ifndef GLOAM_TEXT_CHAT_REPLY_H
#define GLOAM_TEXT_CHAT_REPLY_H

#include "text/tokenizer/tags.h"
#include "text/utf8.h"

typedef enum {
    REPLY_OPENING,   /* It may start with <think>. */
    REPLY_REASONING, /* This lasts until </think>. */
    REPLY_ANSWER
} reply_part;

/* The three texts only grow, and do not depend on how the output was cut into pieces. */
typedef struct {
    reply_part part;
    buffer text;              /* All of the output, with the tags spelled out. */
    buffer reasoning, answer; /* Without the newlines that follow <think> and </think>. */

    /* With this set, `reasoning` and `answer` are tagged text that keeps the tags of calls. */
    bool keeps_call_tags;
    size_t max_layout; /* How many newlines are dropped before the answer, at most. */
    bool after_tag;    /* The present part has had nothing but newlines since its tag. */
    size_t n_layout;   /* Newlines dropped since that tag. */
    const tokenizer *tokenizer;
    tag_tokens tags;
    utf8_stream decoder;
    size_t n_split; /* Bytes of `text` that have been given to a part. */
} reply;

/* Starts a reply in the part where its prompt left off. The tokenizer may be NULL if the output is
 * only known as text; its tags are then found by their spelling. */
void reply_start(reply *, const tokenizer *, reply_part);

gloam_status reply_add_token(reply *, int32_t token, gloam_error *);

/* Adds ordinary text. It can spell only those tags that have no token. */
gloam_status reply_add(reply *, text_view bytes, gloam_error *);

/* Releases what was held back. If the model ended its turn without closing its reasoning, the
 * reasoning is the answer too. */
gloam_status reply_finish(reply *, bool turn_ended, gloam_error *);

void reply_free(reply *);

#endif
