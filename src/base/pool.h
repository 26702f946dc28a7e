/* A pool of threads that runs the tasks of one loop at a time. */
#ifndef GLOAM_BASE_POOL_H
#define GLOAM_BASE_POOL_H

#include "base/error.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MAX_THREADS = 1024 };

typedef struct thread_pool thread_pool;

/* `thread` is below pool_size. Tasks that run at the same time have different values of it. */
typedef void pool_task(void *context, size_t index, int thread);

/* `n_threads` counts the caller's thread; 0 is one per usable core. */
gloam_status pool_open(thread_pool **, int n_threads, gloam_error *);
void pool_close(thread_pool *); /* Accepts NULL. */
int pool_size(const thread_pool *);

/* Runs tasks 0 to n_tasks - 1, which start in about that order, and returns when all have ended.
 * The caller works too, as thread 0. One thread calls it at a time, and never from a task. */
void pool_for(thread_pool *, size_t n_tasks, pool_task *, void *context);

#define NO_TASK SIZE_MAX

/* `next` is the task that this thread will probably run after this one, or NO_TASK. */
typedef void pool_range_task(void *context, size_t index, size_t next, int thread);

/* Like pool_for, but each thread starts on its own range of consecutive tasks, so that it can read
 * memory in a stream. */
void pool_for_ranges(thread_pool *, size_t n_tasks, pool_range_task *, void *context);

/* Where a thread's range starts; for thread pool_size, n_tasks. */
size_t pool_range_start(const thread_pool *, size_t n_tasks, int thread);

/* The thread whose range holds a task. */
int pool_range_owner(const thread_pool *, size_t n_tasks, size_t task);

/* Names bytes that a thread will read in a later loop. From the next loop on, it prefetches them
 * whenever it has to wait. They need not be readable. */
void pool_expect(thread_pool *, int thread, const void *bytes, size_t size);

/* The start of the last bytes that were named for a thread, or NULL. */
const void *pool_expected(const thread_pool *, int thread);

#ifdef __cplusplus
}
#endif

#endif
