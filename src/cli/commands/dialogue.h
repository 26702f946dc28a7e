#ifndef GLOAM_CLI_COMMANDS_DIALOGUE_H
#define GLOAM_CLI_COMMANDS_DIALOGUE_H

#include "cli/commands/answer.h"

/* Answers each line of standard input, until it ends. A terminal gets line editing. */
gloam_status dialogue_hold(run_session *, gloam_error *);

#endif
