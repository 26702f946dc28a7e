/* The commands that a chat understands, such as /clear. */
#ifndef GLOAM_CLI_COMMANDS_CHAT_COMMANDS_H
#define GLOAM_CLI_COMMANDS_CHAT_COMMANDS_H

#include "cli/commands/answer.h"

typedef struct {
    run_session *session;
    buffer saved_path; /* The one file that /save may replace. */
    bool has_ended;
} chat_state;

/* Whether the entry is meant for gloam and not for the model, be it a known command or not. */
bool chat_is_command(text_view entry);

/* Fails with GLOAM_ERROR_INPUT, and changes nothing, if the command cannot be carried out. */
gloam_status chat_run_command(chat_state *, text_view entry, gloam_error *);

#endif
