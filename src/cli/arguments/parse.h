/* Parses the arguments into a command and its options. Every failure is an error of usage. */
#ifndef GLOAM_CLI_ARGUMENTS_PARSE_H
#define GLOAM_CLI_ARGUMENTS_PARSE_H

#include "cli/arguments/flags.h"

/* Finds the command that the first of the NULL-terminated arguments name, and moves past it. */
gloam_status parse_command(const command **, const command *commands, char ***arguments,
                           gloam_error *);

/* With --help among the arguments, it sets `wants_help` and reads no further. */
gloam_status parse_options(options *, bool *wants_help, const command *, char **arguments,
                           gloam_error *);

#endif
