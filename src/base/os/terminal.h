/* The terminal behind the standard streams. */
#ifndef GLOAM_BASE_OS_TERMINAL_H
#define GLOAM_BASE_OS_TERMINAL_H

#include <stdbool.h>
#include <stdio.h>

bool os_is_terminal(FILE *);

/* Whether the stream comes from a pipe, a socket or a file. */
bool os_is_redirected(FILE *);

/* Waits up to `seconds` for input or its end. It cannot see what the stream has buffered. */
bool os_await_input(FILE *, double seconds);

/* Whether the stream is a terminal, and the user has not set NO_COLOR. */
bool os_shows_colour(FILE *);

/* Whether the write that has just failed did so because nobody reads its pipe any more. */
bool os_pipe_was_closed(void);

#endif
