#include "cli/terminal/long_task.h"

#include "base/os/signals.h"

static bool advance(void *user, size_t done, size_t total) {
    long_task *task = user;
    progress_show(&task->bar, done, total);
    return !*task->was_signalled;
}

progress long_task_begin(long_task *task, const char *label) {
    task->bar = progress_begin(label);
    task->was_signalled =
        os_catch_signals(OS_INTERRUPT | OS_TERMINATE | OS_HANGUP | OS_UNLESS_IGNORED);
    return (progress){advance, task};
}

void long_task_end(long_task *task) {
    progress_end(&task->bar);
    os_release_signals();
    os_resend_signal();
}
