/* Threads claim tasks one by one, and a loop ends as soon as its tasks have. So a thread that the
 * system has descheduled delays the loop only if it holds a task. */
#include "base/pool.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/cores.h"
#include "base/os/memory.h"
#include "base/os/thread.h"

/* A thread spins for about 10 us and yields for about 1 ms before it sleeps, which covers the gaps
 * within a decode step. */
enum { N_SPINS = 400, N_YIELDS = 2000, CACHE_LINE = 64 };

typedef struct {
    os_condition signal;
    atomic_int n_sleepers;
} wait_queue;

typedef struct {
    thread_pool *pool;
    os_thread *handle;
    int number;
} worker;

struct thread_pool {
    alignas(CACHE_LINE) atomic_llong n_unclaimed; /* Late claims take it below zero. */
    pool_task *task;
    void *context;
    size_t n_tasks;
    atomic_bool closing;

    alignas(CACHE_LINE) atomic_llong n_unfinished;

    alignas(CACHE_LINE) os_mutex lock;
    wait_queue idle, finishing;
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

static void wait_until(thread_pool *pool, wait_queue *queue, bool (*ready)(thread_pool *)) {
    for (int i = 0; i < N_SPINS + N_YIELDS; i++) {
        if (ready(pool))
            return;
        if (i < N_SPINS)
            relax();
        else
            os_yield();
    }
    os_lock(&pool->lock);
    queue->n_sleepers++;
    while (!ready(pool))
        os_wait(&queue->signal, &pool->lock);
    queue->n_sleepers--;
    os_unlock(&pool->lock);
}

static void wake(thread_pool *pool, wait_queue *queue) {
    if (queue->n_sleepers == 0)
        return;
    os_lock(&pool->lock);
    os_wake_all(&queue->signal);
    os_unlock(&pool->lock);
}

/* A loop cannot end until each claimed task has been counted as finished, so its fields do not
 * change while this runs. */
static void run_tasks(thread_pool *pool, int thread) {
    long long n_run = 0;
    for (long long left; (left = atomic_fetch_sub(&pool->n_unclaimed, 1)) > 0; n_run++)
        pool->task(pool->context, pool->n_tasks - (size_t)left, thread);
    if (n_run > 0 && atomic_fetch_sub(&pool->n_unfinished, n_run) == n_run)
        wake(pool, &pool->finishing);
}

static void work(void *argument) {
    const worker *self = argument;
    while (!self->pool->closing) {
        run_tasks(self->pool, self->number);
        wait_until(self->pool, &self->pool->idle, has_work);
    }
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
        n_threads = cores_choose("").n_threads;

    thread_pool *pool = os_allocate_aligned(sizeof *pool, alignof(thread_pool));
    if (!pool)
        return FAIL_MEMORY(error);
    *pool = (thread_pool){.workers = calloc((size_t)n_threads, sizeof(worker))};
    if (!pool->workers) {
        os_release_aligned(pool);
        return FAIL_MEMORY(error);
    }
    os_mutex_init(&pool->lock);
    os_condition_init(&pool->idle.signal);
    os_condition_init(&pool->finishing.signal);
    for (; pool->n_workers < n_threads - 1; pool->n_workers++) {
        worker *next = &pool->workers[pool->n_workers];
        *next = (worker){.pool = pool, .number = pool->n_workers + 1};
        const gloam_status status = os_thread_start(&next->handle, work, next, error);
        if (status != GLOAM_OK) {
            pool_close(pool);
            error_prefix(error, "cannot start %d threads", n_threads);
            return status;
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
        os_thread_join(pool->workers[i].handle);
    os_condition_destroy(&pool->idle.signal);
    os_condition_destroy(&pool->finishing.signal);
    os_mutex_destroy(&pool->lock);
    free(pool->workers);
    os_release_aligned(pool);
}

int pool_size(const thread_pool *pool) {
    return pool->n_workers + 1;
}
