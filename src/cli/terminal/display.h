/* A reply as it grows: the answer on standard output, and the reasoning, dimmed, on standard error.
 */
#ifndef GLOAM_CLI_TERMINAL_DISPLAY_H
#define GLOAM_CLI_TERMINAL_DISPLAY_H

#include <stdio.h>

#include "text/reply.h"

/* A stream that shows one part of the reply. */
typedef struct {
    FILE *stream;
    bool is_terminal, dimmed;
    size_t n_shown;
    bool line_open;
} channel;

typedef struct {
    channel reasoning, answer;
} display;

display display_begin(void);
gloam_status display_reply(display *, const reply *, gloam_error *); /* shows what is new */
void display_end(display *);                                         /* ends the open lines */

/* Shows a text as reasoning is shown. */
void display_aside(const buffer *text);

#endif
