/* The model's output as blocks of reasoning, text and tool calls. They do not depend on how the
 * output was cut into pieces, and every addition to them is valid UTF-8. */
#ifndef GLOAM_TEXT_CHAT_TRANSCRIPT_H
#define GLOAM_TEXT_CHAT_TRANSCRIPT_H

#include "text/chat/call_reader.h"
#include "text/chat/chat_format.h"
#include "text/chat/reply.h"

enum { MAX_STOP_STRINGS = 16 };

typedef enum { BLOCK_REASONING, BLOCK_TEXT, BLOCK_CALL } block_kind;

typedef struct {
    block_kind kind;
    buffer name; /* The tool of a call. */
    buffer text; /* For a call, its arguments, which are a JSON object once it is whole. */
    /* Not to be kept: a call that is not whole, or reasoning that proved to be the answer. */
    bool is_void;
} block;

typedef enum { IN_TEXT, IN_CALL, IN_GARBLED_CALL, AFTER_CALL } transcript_state;

/* Starts as {0}, with any of the settings, and then transcript_start. Only the last block grows. */
typedef struct {
    const json_t *tools; /* As in a conversation. Without any, calls are text. */
    const json_t *stops; /* Strings that end the text, or NULL. */
    int32_t min_tokens;  /* No stop string counts within this many tokens. */
    bool one_call;       /* The first whole call ends the output. */

    block *blocks;
    size_t n_blocks, n_calls; /* Only whole calls are counted. */
    bool ended;               /* By a stop string or its one call. Further output is ignored. */
    const json_t *stop;       /* That string, or NULL. */

    chat_format format;
    reply reply;
    int32_t n_tokens;
    size_t n_reasoning_read;
    transcript_state state;
    size_t n_read;     /* Bytes of the answer that are in blocks. An open call starts here. */
    size_t call_start; /* The offset after the open call's tag. */
    size_t run_start;  /* Where the calls start that no text has followed yet, or SIZE_MAX. */
    int depth;         /* Calls that are open within a garbled one. */
    call_reader call;
    bool call_has_block;
    size_t capacity;
    bool failed;
} transcript;

/* Takes up where a chat's prompt left off; an empty prompt stands for plain text. The tokenizer may
 * be NULL if the output is only known as text. */
void transcript_start(transcript *, const tokenizer *, chat_format, text_view prompt);

gloam_status transcript_add_token(transcript *, int32_t token, gloam_error *);

/* Adds ordinary text, which can spell only those tags that have no token. */
gloam_status transcript_add(transcript *, text_view bytes, gloam_error *);

/* Releases what was held back. `turn_ended` means by a stop token, as opposed to a limit. */
gloam_status transcript_finish(transcript *, bool turn_ended, gloam_error *);

/* Whether calls are written as JSON, and not in GLM's tags. */
bool transcript_has_json_calls(const transcript *);

/* Whether the reasoning ends in a call that would count if the turn ended now. */
bool transcript_holds_call(const transcript *);

/* The text of all blocks of a kind that are not void; NULL without memory. */
json_t *transcript_join(const transcript *, block_kind);

/* A whole call's arguments, as an object; NULL without memory. */
json_t *block_arguments(const block *);

void transcript_free(transcript *);

#endif
