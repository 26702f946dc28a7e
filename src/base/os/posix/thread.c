#include "base/os/thread.h"

#include <assert.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static_assert(sizeof(pthread_mutex_t) <= sizeof(os_mutex), "os_mutex is too small");
static_assert(sizeof(pthread_cond_t) <= sizeof(os_condition), "os_condition is too small");

enum { STACK_BYTES = 8 << 20 }; /* As on Linux. The default of macOS is 512 KiB. */

struct os_thread {
    pthread_t handle;
    void (*run)(void *);
    void *argument;
};

static void *enter(void *argument) {
    const os_thread *thread = argument;
    thread->run(thread->argument);
    return NULL;
}

gloam_status os_thread_start(os_thread **started, void (*run)(void *), void *argument,
                             gloam_error *error) {
    os_thread *thread = *started = malloc(sizeof *thread);
    if (!thread)
        return FAIL_MEMORY(error);
    *thread = (os_thread){.run = run, .argument = argument};
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    const int failure = pthread_create(&thread->handle, &attributes, enter, thread);
    pthread_attr_destroy(&attributes);
    if (!failure)
        return GLOAM_OK;
    free(thread);
    *started = NULL;
    return FAIL(error, GLOAM_ERROR_MEMORY, "cannot start a thread: %s", strerror(failure));
}

void os_thread_join(os_thread *thread) {
    if (thread)
        pthread_join(thread->handle, NULL);
    free(thread);
}

void os_yield(void) {
    sched_yield();
}

void os_mutex_init(os_mutex *mutex) {
    pthread_mutex_init((pthread_mutex_t *)mutex, NULL);
}

void os_mutex_destroy(os_mutex *mutex) {
    pthread_mutex_destroy((pthread_mutex_t *)mutex);
}

void os_lock(os_mutex *mutex) {
    pthread_mutex_lock((pthread_mutex_t *)mutex);
}

void os_unlock(os_mutex *mutex) {
    pthread_mutex_unlock((pthread_mutex_t *)mutex);
}

void os_condition_init(os_condition *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
#ifndef __APPLE__
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
#endif
    pthread_cond_init((pthread_cond_t *)condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void os_condition_destroy(os_condition *condition) {
    pthread_cond_destroy((pthread_cond_t *)condition);
}

void os_wake_one(os_condition *condition) {
    pthread_cond_signal((pthread_cond_t *)condition);
}

void os_wake_all(os_condition *condition) {
    pthread_cond_broadcast((pthread_cond_t *)condition);
}

void os_wait(os_condition *condition, os_mutex *mutex) {
    pthread_cond_wait((pthread_cond_t *)condition, (pthread_mutex_t *)mutex);
}

static struct timespec add_seconds(struct timespec time, double seconds) {
    const int64_t nanoseconds = time.tv_nsec + (int64_t)(seconds * 1e9);
    return (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

void os_wait_for(os_condition *condition, os_mutex *mutex, double seconds) {
    const double bounded = seconds > 1e6 ? 1e6 : seconds > 0 ? seconds : 0;
#ifdef __APPLE__
    const struct timespec span = add_seconds((struct timespec){0}, bounded);
    pthread_cond_timedwait_relative_np((pthread_cond_t *)condition, (pthread_mutex_t *)mutex,
                                       &span);
#else
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    const struct timespec deadline = add_seconds(now, bounded);
    pthread_cond_timedwait((pthread_cond_t *)condition, (pthread_mutex_t *)mutex, &deadline);
#endif
}
