/* The terminal behind the standard streams. */
#ifndef GLOAM_BASE_OS_TERMINAL_H
#define GLOAM_BASE_OS_TERMINAL_H

#include <stdbool.h>
#include <stdio.h>

bool os_is_terminal(FILE *);

/* Whether the stream is a terminal, and the user has not set NO_COLOR. */
bool os_shows_colour(FILE *);

#endif
