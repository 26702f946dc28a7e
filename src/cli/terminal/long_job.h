/* A long job that writes files. It has a progress bar, and can clear up before a signal ends it. */
#ifndef GLOAM_CLI_TERMINAL_LONG_JOB_H
#define GLOAM_CLI_TERMINAL_LONG_JOB_H

#include <stdatomic.h>

#include "base/progress.h"
#include "cli/terminal/output.h"

typedef struct {
    progress_bar bar;
    const atomic_bool *was_signalled;
} long_job;

progress long_job_begin(long_job *, const char *label);

/* If a signal came, it now has its usual effect. */
void long_job_end(long_job *);

#endif
