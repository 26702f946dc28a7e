/* The table of commands, which drives parsing, --help, the man page and completions. */
#ifndef GLOAM_CLI_COMMANDS_TABLE_H
#define GLOAM_CLI_COMMANDS_TABLE_H

#include "cli/arguments/flags.h"

/* The last row has no name. */
extern const command all_commands[];

#endif
