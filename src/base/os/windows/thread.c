#include "base/os/thread.h"

#include <errno.h>
#include <math.h>
#include <process.h>
#include <stdlib.h>
#include <string.h>

#include "base/os/windows/groups.h"

enum { STACK_BYTES = 8 << 20 }; /* As on Linux. */

struct os_thread {
    HANDLE handle;
    void (*run)(void *);
    void *argument;
};

static unsigned __stdcall enter(void *argument) {
    const os_thread *thread = argument;
    thread->run(thread->argument);
    return 0;
}

gloam_status os_thread_start(os_thread **started, void (*run)(void *), void *argument,
                             gloam_error *error) {
    os_thread *thread = *started = malloc(sizeof *thread);
    if (!thread)
        return FAIL_MEMORY(error);
    *thread = (os_thread){.run = run, .argument = argument};
    thread->handle =
        (HANDLE)_beginthreadex(NULL, STACK_BYTES, enter, thread,
                               CREATE_SUSPENDED | STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (!thread->handle) {
        error_format(error, "cannot start a thread: %s", strerror(errno));
        free(thread);
        *started = NULL;
        return GLOAM_ERROR_MEMORY;
    }
    groups_place_thread(thread->handle);
    ResumeThread(thread->handle);
    return GLOAM_OK;
}

void os_thread_join(os_thread *thread) {
    if (thread) {
        WaitForSingleObject(thread->handle, INFINITE);
        CloseHandle(thread->handle);
    }
    free(thread);
}

void os_yield(void) {
    SwitchToThread();
}

void os_mutex_init(os_mutex *mutex) {
    InitializeSRWLock((SRWLOCK *)mutex);
}

void os_mutex_destroy(os_mutex *mutex) {
    (void)mutex;
}

void os_lock(os_mutex *mutex) {
    AcquireSRWLockExclusive((SRWLOCK *)mutex);
}

void os_unlock(os_mutex *mutex) {
    ReleaseSRWLockExclusive((SRWLOCK *)mutex);
}

void os_condition_init(os_condition *condition) {
    InitializeConditionVariable((CONDITION_VARIABLE *)condition);
}

void os_condition_destroy(os_condition *condition) {
    (void)condition;
}

void os_wake_one(os_condition *condition) {
    WakeConditionVariable((CONDITION_VARIABLE *)condition);
}

void os_wake_all(os_condition *condition) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)condition);
}

void os_wait(os_condition *condition, os_mutex *mutex) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex, INFINITE, 0);
}

void os_wait_for(os_condition *condition, os_mutex *mutex, double seconds) {
    const double bounded = seconds > 1e6 ? 1e6 : seconds > 0 ? seconds : 0;
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)mutex,
                              (DWORD)ceil(bounded * 1e3), 0);
}
