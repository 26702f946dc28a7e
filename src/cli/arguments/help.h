#ifndef GLOAM_CLI_ARGUMENTS_HELP_H
#define GLOAM_CLI_ARGUMENTS_HELP_H

#include <stdio.h>

#include "cli/arguments/flags.h"

extern const char help_about_models[];

const char *help_model_operand(const command *); /* " MODEL", " [MODEL]" or "" */

void help_print_overview(FILE *, const command *commands);
void help_print_command(FILE *, const command *);

/* A group is the commands of two words that start with `word`. */
bool help_is_group(const command *commands, const char *word);
void help_print_group(FILE *, const command *commands, const char *word);

#endif
