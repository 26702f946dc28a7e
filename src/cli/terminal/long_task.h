/* A long task that writes files. It has a progress bar, and can clear up before a signal ends it.
 */
#ifndef GLOAM_CLI_TERMINAL_LONG_TASK_H
#define GLOAM_CLI_TERMINAL_LONG_TASK_H

#include <stdatomic.h>

#include "base/progress.h"
#include "cli/terminal/output.h"

typedef struct {
    progress_bar bar;
    const atomic_bool *was_signalled;
} long_task;

progress long_task_begin(long_task *, const char *label);

/* If a signal came, it now has its usual effect. */
void long_task_end(long_task *);

#endif
