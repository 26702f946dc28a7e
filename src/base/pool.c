/* Each thread is dealt a share of a loop's tasks. It claims them one by one from the front, and
 * then steals from the back of the others' shares. A loop ends when its tasks have, whoever ran
 * them, so a thread that has lost its core delays the loop only if it holds a task.
 *
 * To make that rare, a worker offers its core to other programs between tasks, before the system
 * would take it in the middle of one. */
#include "base/pool.h"

#include <assert.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/cores.h"
#include "base/os/clock.h"
#include "base/os/memory.h"
#include "base/os/thread.h"
#include "base/sizes.h"

/* A worker waits this long before it sleeps, which covers the gaps within a decode step. */
static const double SPIN_SECONDS = 1e-3;
/* The caller sleeps sooner, so that a worker that has lost its core can move to this one. */
static const double CALLER_SPIN_SECONDS = 300e-6;
/* The time between a worker's offers, while it works and while it waits. A time slice of Linux is
 * 0.7 to 3 ms. */
static const double YIELD_SECONDS = 1e-3, IDLE_YIELD_SECONDS = 50e-6;

enum { CACHE_LINE = 64, PREFETCH_STEP_BYTES = 1024, SHARE_END_SHIFT = 32 };

typedef struct {
    os_condition signal;
    atomic_int n_sleepers;
} wait_queue;

typedef struct {
    /* The unclaimed places of its share: the first in the low half, and their end in the high. */
    alignas(2 * CACHE_LINE) _Atomic uint64_t share;
    atomic_uintptr_t expected, expected_end; /* See pool_expect. */

    /* The rest is the thread's own. */
    alignas(2 * CACHE_LINE) thread_pool *pool;
    os_thread *handle;
    int number;
    uintptr_t prefetched, prefetch_end;
    double last_yield;
} worker;

typedef struct {
    size_t n_tasks;
    pool_task *task;             /* Each share is every pool_size-th task. */
    pool_range_task *range_task; /* Each share is consecutive tasks. */
    void *context;
} loop;

struct thread_pool {
    alignas(2 * CACHE_LINE) atomic_uint n_loops;
    atomic_bool closing;
    loop current;
    worker *workers; /* The first stands for the caller. */
    int n_threads;

    alignas(2 * CACHE_LINE) atomic_size_t n_unfinished;

    alignas(2 * CACHE_LINE) os_mutex lock;
    wait_queue idle, finishing;
};

/* ---- Waiting ---- */

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool has_new_loop(thread_pool *pool, unsigned n_seen) {
    return pool->n_loops != n_seen || pool->closing;
}

static bool has_finished(thread_pool *pool, unsigned unused) {
    (void)unused;
    return pool->n_unfinished == 0;
}

static void sleep_until(thread_pool *pool, wait_queue *queue,
                        bool (*ready)(thread_pool *, unsigned), unsigned argument) {
    os_lock(&pool->lock);
    queue->n_sleepers++;
    while (!ready(pool, argument))
        os_wait(&queue->signal, &pool->lock);
    queue->n_sleepers--;
    os_unlock(&pool->lock);
}

static void wake(thread_pool *pool, wait_queue *queue) {
    if (queue->n_sleepers == 0)
        return;
    os_lock(&pool->lock); /* Whoever was about to sleep now does. */
    os_unlock(&pool->lock);
    os_wake_all(&queue->signal);
}

/* A moment of waiting, which is spent on prefetching if anything is expected. */
static void wait_a_moment(worker *self) {
    const uintptr_t end = MIN(self->prefetched + PREFETCH_STEP_BYTES, self->prefetch_end);
    if (self->prefetched >= end)
        relax();
    for (; self->prefetched < end; self->prefetched += CACHE_LINE)
        __builtin_prefetch((const void *)self->prefetched, 0, 2);
}

static void take_expected(worker *self) {
    const uintptr_t end = atomic_load_explicit(&self->expected_end, memory_order_relaxed);
    if (end != self->prefetch_end)
        self->prefetched = atomic_load_explicit(&self->expected, memory_order_relaxed);
    self->prefetch_end = end;
}

static void offer_core(worker *self) {
    os_yield();
    self->last_yield = clock_seconds();
}

/* ---- Running ---- */

static uint32_t first_place(uint64_t share) {
    return (uint32_t)share;
}

static uint32_t end_place(uint64_t share) {
    return (uint32_t)(share >> SHARE_END_SHIFT);
}

/* A place in a share, and the one that the same claimant would get next. */
typedef struct {
    size_t place, next;
} claim;

static bool claim_from(claim *claimed, worker *owner, bool from_front) {
    uint64_t share = owner->share;
    do {
        if (first_place(share) == end_place(share))
            return false;
    } while (!atomic_compare_exchange_weak(
        &owner->share, &share, from_front ? share + 1 : share - (1ULL << SHARE_END_SHIFT)));
    const size_t first = first_place(share), last = end_place(share) - 1;
    *claimed = from_front ? (claim){first, first + 1} : (claim){last, last - 1};
    if (last - first < (from_front ? 1U : 2U))
        claimed->next = NO_TASK;
    return true;
}

size_t pool_range_start(const thread_pool *pool, size_t n_tasks, int thread) {
    const size_t n_threads = pool->n_threads;
    return n_tasks / n_threads * thread + MIN((size_t)thread, n_tasks % n_threads);
}

int pool_range_owner(const thread_pool *pool, size_t n_tasks, size_t task) {
    const size_t n_each = n_tasks / pool->n_threads, n_longer = n_tasks % pool->n_threads;
    return (int)(task < n_longer * (n_each + 1) ? task / (n_each + 1) : (task - n_longer) / n_each);
}

/* A loop cannot end until each claimed task has been counted as finished, so its fields do not
 * change while this runs. */
static void run_claimed(const thread_pool *pool, int owner, claim claimed, int thread) {
    const loop *current = &pool->current;
    if (current->task) {
        current->task(current->context, claimed.place * pool->n_threads + owner, thread);
        return;
    }
    const size_t start = pool_range_start(pool, current->n_tasks, owner);
    current->range_task(current->context, start + claimed.place,
                        claimed.next == NO_TASK ? NO_TASK : start + claimed.next, thread);
}

static void count_finished(thread_pool *pool, size_t n_run) {
    if (n_run > 0 && atomic_fetch_sub(&pool->n_unfinished, n_run) == n_run)
        wake(pool, &pool->finishing);
}

/* Returns true when no task is left, and false if it stopped because an offer is due. */
static bool run_tasks(worker *self) {
    thread_pool *pool = self->pool;
    size_t n_run = 0;
    for (int i = 0; i < pool->n_threads; i++) {
        const int owner = (self->number + i) % pool->n_threads;
        for (int other = 0; i == 1 && other < pool->n_threads; other++)
            __builtin_prefetch(&pool->workers[other].share);
        for (claim claimed; claim_from(&claimed, &pool->workers[owner], i == 0);) {
            run_claimed(pool, owner, claimed, self->number);
            n_run++;
            if (self->number > 0 && clock_seconds() - self->last_yield > YIELD_SECONDS) {
                count_finished(pool, n_run);
                return false;
            }
        }
    }
    count_finished(pool, n_run);
    return true;
}

static void await_loop(worker *self, unsigned n_seen) {
    thread_pool *pool = self->pool;
    const double start = clock_seconds();
    take_expected(self);
    while (!has_new_loop(pool, n_seen)) {
        const double now = clock_seconds();
        if (now - start > SPIN_SECONDS)
            sleep_until(pool, &pool->idle, has_new_loop, n_seen);
        else if (now - self->last_yield > IDLE_YIELD_SECONDS)
            offer_core(self);
        else
            wait_a_moment(self);
    }
}

static void work(void *argument) {
    worker *self = argument;
    while (!self->pool->closing) {
        const unsigned n_seen = self->pool->n_loops;
        if (run_tasks(self))
            await_loop(self, n_seen);
        else
            offer_core(self);
    }
}

/* The caller keeps its core while it waits, since nothing goes on without it. */
static void await_finish(thread_pool *pool) {
    const double start = clock_seconds();
    take_expected(pool->workers);
    while (!has_finished(pool, 0))
        if (clock_seconds() - start > CALLER_SPIN_SECONDS)
            sleep_until(pool, &pool->finishing, has_finished, 0);
        else
            wait_a_moment(pool->workers);
}

static void run_loop(thread_pool *pool, loop next) {
    assert(next.n_tasks <= UINT32_MAX);
    pool->current = next;
    atomic_store_explicit(&pool->n_unfinished, next.n_tasks, memory_order_relaxed);
    const size_t n_each = next.n_tasks / pool->n_threads, n_more = next.n_tasks % pool->n_threads;
    for (size_t i = 0; i < MIN((size_t)pool->n_threads, next.n_tasks); i++)
        atomic_store_explicit(&pool->workers[i].share,
                              (uint64_t)(n_each + (i < n_more)) << SHARE_END_SHIFT,
                              memory_order_release);
    pool->n_loops++;
    wake(pool, &pool->idle);
    run_tasks(pool->workers);
    await_finish(pool);
}

void pool_for(thread_pool *pool, size_t n_tasks, pool_task *task, void *context) {
    if (n_tasks > 1 && pool->n_threads > 1)
        run_loop(pool, (loop){n_tasks, .task = task, .context = context});
    else
        for (size_t i = 0; i < n_tasks; i++)
            task(context, i, 0);
}

void pool_for_ranges(thread_pool *pool, size_t n_tasks, pool_range_task *task, void *context) {
    run_loop(pool, (loop){n_tasks, .range_task = task, .context = context});
}

void pool_expect(thread_pool *pool, int thread, const void *bytes, size_t size) {
    worker *reader = &pool->workers[thread];
    atomic_store_explicit(&reader->expected, (uintptr_t)bytes, memory_order_relaxed);
    atomic_store_explicit(&reader->expected_end, (uintptr_t)bytes + size, memory_order_relaxed);
}

const void *pool_expected(const thread_pool *pool, int thread) {
    return (const void *)atomic_load_explicit(&pool->workers[thread].expected,
                                              memory_order_relaxed);
}

/* ---- Opening and closing ---- */

gloam_status pool_open(thread_pool **opened, int n_threads, gloam_error *error) {
    if (n_threads < 0 || n_threads > MAX_THREADS)
        return FAIL(error, GLOAM_ERROR_INPUT, "the thread count must be from 0 to %d, not %d",
                    MAX_THREADS, n_threads);
    if (n_threads == 0)
        n_threads = cores_choose("").n_threads;

    thread_pool *pool = os_allocate_aligned(sizeof *pool, alignof(thread_pool));
    worker *workers = os_allocate_aligned(n_threads * sizeof *workers, alignof(worker));
    if (!pool || !workers) {
        os_release_aligned(pool);
        os_release_aligned(workers);
        return FAIL_MEMORY(error);
    }
    *pool = (thread_pool){.workers = workers, .n_threads = n_threads};
    os_mutex_init(&pool->lock);
    os_condition_init(&pool->idle.signal);
    os_condition_init(&pool->finishing.signal);
    for (int i = 0; i < n_threads; i++)
        workers[i] = (worker){.pool = pool, .number = i};
    for (int i = 1; i < n_threads; i++) {
        const gloam_status status = os_thread_start(&workers[i].handle, work, &workers[i], error);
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
    for (int i = 1; i < pool->n_threads; i++)
        os_thread_join(pool->workers[i].handle);
    os_condition_destroy(&pool->idle.signal);
    os_condition_destroy(&pool->finishing.signal);
    os_mutex_destroy(&pool->lock);
    os_release_aligned(pool->workers);
    os_release_aligned(pool);
}

int pool_size(const thread_pool *pool) {
    return pool->n_threads;
}
