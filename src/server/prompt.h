/* Encodes a request's prompt, with no more work than the context can use. */
#ifndef GLOAM_SERVER_PROMPT_H
#define GLOAM_SERVER_PROMPT_H

#include "base/os/thread.h"
#include "model/types.h"
#include "server/turn_cache.h"
#include "text/chat/chat.h"
#include "text/chat/transcript.h"

/* One for each request. */
typedef struct {
    const tokenizer *tokenizer;
    turn_cache *turns; /* May be NULL. */
    int32_t context;
    size_t n_extra_tokens; /* How far past the context a prompt is still counted in full. */
    digest scope;

    const gloam_model *model;
    image_list *images; /* Those of the body, which its choices share. */
    /* A small file can decode to hundreds of megabytes, so only one does at a time. */
    os_mutex *decoder_lock;

    /* Where the model's next turn starts in the last chat that was encoded. */
    bool has_next_turn;
    digest history;
    size_t next_turn_start; /* In tokens. */
} prompt_encoder;

/* These fill an empty list. They stop with GLOAM_ERROR_CONTEXT once the start of a prompt is too
 * long, but succeed with one that is only somewhat too long. Free the chat_prompt in any case. */
gloam_status prompt_encode_text(token_list *, const prompt_encoder *, text_view, gloam_error *);
gloam_status prompt_encode_chat(token_list *, chat_prompt *, prompt_encoder *, chat_format,
                                const conversation *, gloam_error *);

/* Remembers a reply that ended with calls, so that its own tokens stand in the next prompt however
 * the client spells it. `tokens` holds the prompt and the reply. */
void prompt_remember_turn(const prompt_encoder *, const token_list *tokens, const transcript *);

#endif
