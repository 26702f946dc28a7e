/* Standard output, and progress bars on standard error. */
#ifndef GLOAM_CLI_TERMINAL_OUTPUT_H
#define GLOAM_CLI_TERMINAL_OUTPUT_H

#include <stdio.h>

#include "text/json.h"
#include "text/tokenizer/tokenizer.h"

/* The reader has gone, as `head` does: stop, and say nothing. */
#define OUTPUT_CLOSED GLOAM_ERROR_CANCELLED

gloam_status output_flush(gloam_error *);

/* Prints the value on one line and releases it. NULL stands for a lack of memory. */
gloam_status output_json(json_t *value, gloam_error *);
json_t *json_of_tokens(const token_list *);

/* Drawn only on a terminal, and only once the work has taken a noticeable time. */
typedef struct {
    const char *label;
    double start, next_drawing;
    bool drawn;
} progress_bar;

progress_bar progress_begin(const char *label);
void progress_show(progress_bar *, size_t done, size_t total);
void progress_end(progress_bar *); /* It erases the bar. */

#endif
