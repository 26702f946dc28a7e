/* Threads, mutexes and condition variables. */
#ifndef GLOAM_BASE_OS_THREAD_H
#define GLOAM_BASE_OS_THREAD_H

#include "base/error.h"

typedef struct os_thread os_thread;

gloam_status os_thread_start(os_thread **, void (*run)(void *), void *argument, gloam_error *);

/* Waits for the thread to end, and frees it. Accepts NULL. */
void os_thread_join(os_thread *);

/* Lets another thread run on this core. */
void os_yield(void);

/* These hold the system's own objects. Initialise each before use, and do not move it. */
typedef struct {
    uint64_t opaque[8];
} os_mutex;

typedef struct {
    uint64_t opaque[8];
} os_condition;

void os_mutex_init(os_mutex *);
void os_mutex_destroy(os_mutex *);
void os_lock(os_mutex *);
void os_unlock(os_mutex *);

void os_condition_init(os_condition *);
void os_condition_destroy(os_condition *);
void os_wake_one(os_condition *);
void os_wake_all(os_condition *);

/* These release the mutex while they wait. They may return early, so call them in a loop. */
void os_wait(os_condition *, os_mutex *);
void os_wait_for(os_condition *, os_mutex *, double seconds);

/* Runs `initialise` once, however many threads call. The flag is a static that starts as zero. */
typedef struct {
    int state;
} os_once_flag;

void os_once(os_once_flag *, void (*initialise)(void));

#endif
