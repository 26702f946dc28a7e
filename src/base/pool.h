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
void pool_close(thread_pool *); /* accepts NULL */
int pool_size(const thread_pool *);

/* Runs tasks 0 to n_tasks - 1, which start in that order, and returns when all have ended. The
 * caller works too, as thread 0. One thread calls it at a time, and never from a task. */
void pool_for(thread_pool *, size_t n_tasks, pool_task *, void *context);

#ifdef __cplusplus
}
#endif

#endif
