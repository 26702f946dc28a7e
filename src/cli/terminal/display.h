/* A reply as it grows: the answer on standard output, and the reasoning, dimmed, on standard error.
 */
#ifndef GLOAM_CLI_TERMINAL_DISPLAY_H
#define GLOAM_CLI_TERMINAL_DISPLAY_H

#include <stdio.h>

#include "text/utf8.h"

/* A stream that shows one part of the reply. */
typedef struct {
    FILE *stream;
    bool is_terminal, dimmed;
    bool has_shown, line_open;
} channel;

typedef struct {
    channel reasoning, answer;
} display;

display display_begin(void);
void display_add(display *, bool is_reasoning, text_view);
void display_end(display *); /* It ends any open line. */

/* Shows a text as reasoning is shown. */
void display_aside(const buffer *text);

#endif
