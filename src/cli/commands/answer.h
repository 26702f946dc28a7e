/* One answer of `gloam run`: generated, and shown as it comes. */
#ifndef GLOAM_CLI_COMMANDS_ANSWER_H
#define GLOAM_CLI_COMMANDS_ANSWER_H

#include "cli/arguments/options.h"
#include "engine/generation.h"
#include "model/model.h"
#include "text/chat.h"
#include "text/reply.h"

/* What the answers of a run have in common. */
typedef struct {
    const options *given;
    gloam_model *model;
    engine *engine;
    sequence *sequence;
    chat_format format;
    sampling how;
    conversation talk;
} speaker;

/* Starts as {0}, and is freed after a failure too. */
typedef struct {
    token_list prompt, tokens;
    reply reply;
    generation_stats stats;
    stop_reason stop; /* STOP_NONE: by Ctrl-C */
} answer;

/* Appends a message to the conversation. */
gloam_status speaker_add_message(speaker *, const char *role, text_view text, gloam_error *);

/* Makes the prompt for the next turn of the conversation. */
gloam_status answer_prompt_chat(answer *, const speaker *, gloam_error *);

/* Generates from the prompt. The answer goes to standard output, and the reasoning and the figures
 * to standard error; with --json, all of it goes to standard output, at the end. */
gloam_status answer_generate(answer *, const speaker *, gloam_error *);

void answer_free(answer *);

#endif
