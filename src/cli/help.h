#ifndef GLOAM_CLI_HELP_H
#define GLOAM_CLI_HELP_H

#include <stdio.h>

#include "cli/commands.h"

void help_print_overview(FILE *);
void help_print_command(FILE *, const command *);

#endif
