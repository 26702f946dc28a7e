/* A long job that writes files: a progress bar, and signals that let it clear up before it stops.
 */
#ifndef GLOAM_CLI_LONG_JOB_H
#define GLOAM_CLI_LONG_JOB_H

#include <signal.h>

#include "base/progress.h"
#include "cli/output.h"

enum { N_STOP_SIGNALS = 3 };

typedef struct {
    progress_bar bar;
    struct sigaction before[N_STOP_SIGNALS];
} long_job;

progress long_job_begin(long_job *, const char *label);

/* If a signal came, it now has its usual effect. */
void long_job_end(long_job *);

typedef struct {
    char text[32];
} size_text;

size_text size_in_words(size_t bytes); /* "17.6 GB" */

#endif
