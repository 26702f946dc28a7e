/* From a conversation to its prompt. */
#ifndef GLOAM_TEXT_CHAT_CHAT_H
#define GLOAM_TEXT_CHAT_CHAT_H

#include <jansson.h>

#include "base/buffer.h"
#include "text/chat/chat_format.h"
#include "text/tokenizer/tokenizer.h"
#include "vision/image.h"

#define IMAGE_START "<|begin_of_image|>"
#define IMAGE_PLACEHOLDER "<|image|>"
#define IMAGE_END "<|end_of_image|>"

typedef enum { CHOICE_DEFAULT, CHOICE_OFF, CHOICE_ON } choice;
typedef enum { EFFORT_MAX, EFFORT_HIGH, EFFORT_LOW } reasoning_effort;

/* What a chat template is given. Each message is an object with the strings "role" (system, user,
 * assistant or tool) and "content". An assistant's may also have the string "reasoning_content",
 * and "tool_calls": objects with a string "name" and an object "arguments". Any other may have
 * "tool_references", the names of deferred tools that are shown in it, and "images":
 * objects with an "offset" in the content's bytes and an "index" in `images`, by offset. */
typedef struct {
    json_t *messages;
    json_t *tools; /* [{"type": "function", "function": {...}}], or NULL. */
    choice thinking, clear_thinking;
    reasoning_effort effort;
    /* Whether the prompt opens a new turn. By default it does unless the last message is the
     * assistant's, which is then continued. */
    choice generation_prompt;
    /* Some templates cannot defer a tool, keep reasoning or turn it off. The prompt does so all the
     * same, in the format's own markup, unless this is set. */
    bool follows_template;
    /* If it is NULL, the model is told that it cannot see the images. One without an "index" keeps
     * its placeholder. The list must outlive the prompt. */
    const image_list *images;
} conversation;

void conversation_free(conversation *);

/* Sets the effort, and thinking, by an API's word from "none" to "max". False if it is not one. */
bool conversation_set_effort(conversation *, text_view word);

/* Puts images[index] after any others of the message, before the byte `offset` of its content. */
gloam_status message_add_image(json_t *message, size_t offset, size_t index, gloam_error *);

/* A tool's "function", or the tool itself if it is written without one. */
json_t *tool_function(const json_t *tool);

/* An earlier turn in which the assistant called tools. It points into the conversation. */
typedef struct {
    text_span span;            /* In the prompt, between two control tokens. */
    text_view reasoning, text; /* As far as the prompt shows them. */
    const json_t *calls;
} chat_turn;

typedef struct {
    size_t start; /* Its placeholder lies here in the prompt. */
    const image *image;
} chat_image;

/* Starts as {0}, or with `max_bytes` set. */
typedef struct {
    size_t max_bytes; /* Unless it is 0, rendering stops here and sets `is_cut`. */
    bool is_cut;
    buffer text;
    buffer markup;          /* The text_spans that the format wrote, as opposed to the messages. */
    buffer turns;           /* An array of chat_turn. */
    buffer images;          /* An array of chat_image. */
    size_t next_turn_start; /* Where the span of the turn that the prompt opens starts, or 0. */
} chat_prompt;

/* Free the prompt after a failure too. */
gloam_status chat_render(chat_prompt *, chat_format, const conversation *, gloam_error *);

/* These append the tokens of the prompt, or of a span that starts and ends beside control tokens.
 * Text from the messages never becomes a control token. Images replace their placeholders. */
gloam_status chat_encode(token_list *, const tokenizer *, const chat_prompt *, gloam_error *);
gloam_status chat_encode_span(token_list *, const tokenizer *, const chat_prompt *, text_span,
                              gloam_error *);

void chat_prompt_free(chat_prompt *);

#endif
