#include "cli/terminal/long_job.h"

#include "base/os/signals.h"

static bool advance(void *user, size_t done, size_t total) {
    long_job *job = user;
    progress_show(&job->bar, done, total);
    return !*job->was_signalled;
}

progress long_job_begin(long_job *job, const char *label) {
    job->bar = progress_begin(label);
    job->was_signalled =
        os_catch_signals(OS_INTERRUPT | OS_TERMINATE | OS_HANGUP | OS_UNLESS_IGNORED);
    return (progress){advance, job};
}

void long_job_end(long_job *job) {
    progress_end(&job->bar);
    os_release_signals();
    os_resend_signal();
}
