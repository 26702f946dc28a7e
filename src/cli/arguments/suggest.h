/* Suggests the known name that is nearest to a mistyped one. */
#ifndef GLOAM_CLI_ARGUMENTS_SUGGEST_H
#define GLOAM_CLI_ARGUMENTS_SUGGEST_H

#include "base/error.h"
#include "text/view.h"

/* Starts as {.typed = ...}. */
typedef struct {
    text_view typed;
    text_view nearest; /* Empty while no name is near. */
    size_t distance;
} suggestion;

/* `names` are "a|b". Of two that are equally near, the earlier one stays. */
void suggestion_consider(suggestion *, const char *names);

/* Fails with "unknown WHAT 'typed'", and the nearest name if there is one. */
gloam_status suggestion_fail(const suggestion *, const char *what, gloam_error *);

#endif
