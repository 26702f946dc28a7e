/* One answer of `gloam run`: generated, and shown as it comes. */
#ifndef GLOAM_CLI_COMMANDS_ANSWER_H
#define GLOAM_CLI_COMMANDS_ANSWER_H

#include "cli/arguments/options.h"
#include "model/model.h"
#include "runtime/runtime.h"
#include "text/chat/chat.h"

/* What the answers of a run have in common. */
typedef struct {
    const options *args;
    gloam_model *model;
    engine *engine;
    runtime *runtime;
    chat_format format;
    sampling how;
    conversation chat;
    image_list images;
    size_t n_sent_images; /* The others go before the text of the user's next message. */
} run_session;

/* Appends a message to the conversation. */
gloam_status session_add_message(run_session *, const char *role, text_view text, gloam_error *);

/* Reads an image for the user's next message. */
gloam_status session_attach_image(run_session *, const char *path, gloam_error *);

/* Drops all but the first `count` messages. */
void session_keep_messages(run_session *, size_t count);

/* Makes the prompt for the next turn of the conversation. */
gloam_status answer_prompt_chat(runtime_request *, const run_session *, gloam_error *);

/* Applies the flags to a request that has its prompt. It needs no engine yet. */
gloam_status answer_set_up(runtime_request *, const run_session *, gloam_error *);

/* Runs the request, which Ctrl-C cancels. The answer goes to standard output, and the reasoning and
 * the figures to standard error; with --json, all of it goes to standard output, at the end. */
gloam_status answer_generate(runtime_request *, const run_session *, gloam_error *);

#endif
