/* The model's output as it arrives, as valid UTF-8, with its reasoning apart from its answer. */
#ifndef GLOAM_TEXT_REPLY_H
#define GLOAM_TEXT_REPLY_H

#include "text/utf8.h"

typedef enum {
    REPLY_OPENING,   /* it may start with <think> */
    REPLY_REASONING, /* up to </think> */
    REPLY_ANSWER
} reply_part;

/* Starts as {.part = where the prompt left off}. The three texts only grow, and do not depend on
 * how the output was cut into pieces. */
typedef struct {
    reply_part part;
    buffer text;              /* all of it, with the tags */
    buffer reasoning, answer; /* without the newlines that follow a tag */

    utf8_stream decoder;
    size_t n_split; /* bytes of `text` that have been given to a part */
    bool after_tag;
} reply;

gloam_status reply_add(reply *, text_view bytes, gloam_error *);

/* Releases what was held back. If the model ended its turn without closing its reasoning, that is
 * the answer too. */
gloam_status reply_finish(reply *, bool turn_ended, gloam_error *);

void reply_free(reply *);

#endif
