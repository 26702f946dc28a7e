#ifndef GLOAM_CLI_COMMANDS_REPL_H
#define GLOAM_CLI_COMMANDS_REPL_H

#include "cli/commands/answer.h"

/* Answers each line of standard input, until it ends. A terminal gets line editing. */
gloam_status repl_run(run_session *, gloam_error *);

#endif
