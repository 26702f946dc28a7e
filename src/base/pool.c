/* Threads claim tasks one by one, and a loop ends when its tasks have, not when every thread has
 * turned up. So a thread that the system has set aside delays nobody unless it holds a task. */
#include "base/pool.h"

#include "base/processor.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* About 10 us of spinning, then 1 ms of yielding on an idle machine: a decode step's gaps. */
enum { N_SPINS = 400, N_YIELDS = 2000, CACHE_LINE = 64 };

typedef struct {
    pthread_cond_t signal;
    atomic_int n_sleepers;
} waiting_room;

typedef struct {
    thread_pool *pool;
    pthread_t handle;
    int number;
} worker;

struct thread_pool {
    alignas(CACHE_LINE) atomic_llong n_unclaimed; /* late claims take it below zero */
    pool_task *task;
    void *context;
    size_t n_tasks;
    atomic_bool closing;

    alignas(CACHE_LINE) atomic_llong n_unfinished;

    alignas(CACHE_LINE) pthread_mutex_t lock;
    waiting_room idle, finishing;
    worker *workers;
    int n_workers;
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool has_work(thread_pool *pool) {
    return pool->n_unclaimed > 0 || pool->closing;
}

static bool has_finished(thread_pool *pool) {
    return pool->n_unfinished == 0;
}

static void wait_until(thread_pool *pool, waiting_room *room, bool (*ready)(thread_pool *)) {
    for (int i = 0; i < N_SPINS + N_YIELDS; i++) {
        if (ready(pool))
            return;
        if (i < N_SPINS)
            relax();
        else
            sched_yield();
    }
    pthread_mutex_lock(&pool->lock);
    room->n_sleepers++;
    while (!ready(pool))
        pthread_cond_wait(&room->signal, &pool->lock);
    room->n_sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

static void wake(thread_pool *pool, waiting_room *room) {
    if (room->n_sleepers == 0)
        return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&room->signal);
    pthread_mutex_unlock(&pool->lock);
}

/* A loop cannot end while a claimed task is uncounted, so its fields hold still here. */
static void run_tasks(thread_pool *pool, int thread) {
    long long n_run = 0;
    for (long long left; (left = atomic_fetch_sub(&pool->n_unclaimed, 1)) > 0; n_run++)
        pool->task(pool->context, pool->n_tasks - (size_t)left, thread);
    if (n_run > 0 && atomic_fetch_sub(&pool->n_unfinished, n_run) == n_run)
        wake(pool, &pool->finishing);
}

static void *work(void *argument) {
    const worker *self = argument;
    while (!self->pool->closing) {
        run_tasks(self->pool, self->number);
        wait_until(self->pool, &self->pool->idle, has_work);
    }
    return NULL;
}

void pool_for(thread_pool *pool, size_t n_tasks, pool_task *task, void *context) {
    if (n_tasks <= 1 || pool->n_workers == 0) {
        for (size_t i = 0; i < n_tasks; i++)
            task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->n_tasks = n_tasks;
    pool->n_unfinished = (long long)n_tasks;
    pool->n_unclaimed = (long long)n_tasks;
    wake(pool, &pool->idle);
    run_tasks(pool, 0);
    wait_until(pool, &pool->finishing, has_finished);
}

gloam_status pool_open(thread_pool **opened, int n_threads, gloam_error *error) {
    if (n_threads < 0 || n_threads > MAX_THREADS)
        return FAIL(error, GLOAM_ERROR_INPUT, "the thread count must be from 0 to %d, not %d",
                    MAX_THREADS, n_threads);
    if (n_threads == 0)
        n_threads = processor_usable_cores("");

    thread_pool *pool = aligned_alloc(alignof(thread_pool), sizeof *pool);
    if (!pool)
        return FAIL_MEMORY(error);
    *pool = (thread_pool){.lock = PTHREAD_MUTEX_INITIALIZER,
                          .idle.signal = PTHREAD_COND_INITIALIZER,
                          .finishing.signal = PTHREAD_COND_INITIALIZER,
                          .workers = calloc((size_t)n_threads, sizeof(worker))};
    if (!pool->workers) {
        pool_close(pool);
        return FAIL_MEMORY(error);
    }
    for (; pool->n_workers < n_threads - 1; pool->n_workers++) {
        worker *next = &pool->workers[pool->n_workers];
        *next = (worker){.pool = pool, .number = pool->n_workers + 1};
        const int failure = pthread_create(&next->handle, NULL, work, next);
        if (failure) {
            pool_close(pool);
            return FAIL(error, GLOAM_ERROR_MEMORY, "cannot start %d threads: %s", n_threads,
                        strerror(failure));
        }
    }
    *opened = pool;
    return GLOAM_OK;
}

void pool_close(thread_pool *pool) {
    if (!pool)
        return;
    pool->closing = true;
    wake(pool, &pool->idle);
    for (int i = 0; i < pool->n_workers; i++)
        pthread_join(pool->workers[i].handle, NULL);
    pthread_cond_destroy(&pool->idle.signal);
    pthread_cond_destroy(&pool->finishing.signal);
    pthread_mutex_destroy(&pool->lock);
    free(pool->workers);
    free(pool);
}

int pool_size(const thread_pool *pool) {
    return pool->n_workers + 1;
}
