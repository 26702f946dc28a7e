/* A flag's value, read from its text. */
#ifndef GLOAM_CLI_ARGUMENTS_VALUE_H
#define GLOAM_CLI_ARGUMENTS_VALUE_H

#include "cli/arguments/flags.h"
#include "text/view.h"

/* Sets the flag's field, which may keep the pointer to the text. */
gloam_status value_store(options *, const flag *, const char *text, gloam_error *);

/* `words` are "a|b". */
bool value_is_among(text_view text, const char *words, bool any_case);

#endif
