/* The thread pool. */
#include <stdatomic.h>

#include "base/cores.h"
#include "base/os/clock.h"
#include "base/pool.h"
#include "support/test.h"

enum { MOST_TASKS = 100, MOST_THREADS = 5 };

typedef struct {
    int runs[MOST_TASKS];
    atomic_int on_thread[MOST_THREADS];
    atomic_int n_clashes, n_started;
} tally;

static thread_pool *open_pool(int n_threads) {
    gloam_error error;
    thread_pool *pool;
    assert_ok(pool_open(&pool, n_threads, &error), &error);
    return pool;
}

static void count_run(void *context, size_t index, int thread) {
    tally *counts = context;
    counts->n_clashes += counts->on_thread[thread]++;
    counts->runs[index]++;
    counts->on_thread[thread]--;
}

static void every_task_runs_once(void **state) {
    (void)state;
    for (int n_threads = 1; n_threads <= MOST_THREADS; n_threads += 2) {
        thread_pool *pool = open_pool(n_threads);
        assert_int_equal(pool_size(pool), n_threads);
        for (size_t loop = 0; loop < 3000; loop++) {
            const size_t n_tasks = loop % MOST_TASKS;
            tally counts = {0};
            pool_for(pool, n_tasks, count_run, &counts);
            for (size_t i = 0; i < MOST_TASKS; i++)
                assert_int_equal(counts.runs[i], i < n_tasks);
            assert_int_equal(counts.n_clashes, 0);
        }
        pool_close(pool);
    }
}

/* Ends only if every thread takes a task. The workers then keep the caller waiting. */
static void meet(void *context, size_t index, int thread) {
    tally *counts = context;
    counts->n_started++;
    while (counts->n_started < MOST_THREADS)
        clock_sleep(1e-4);
    if (thread != 0)
        clock_sleep(0.03);
    counts->runs[index] = 1 << thread;
}

static void sleeping_threads_wake(void **state) {
    (void)state;
    thread_pool *pool = open_pool(MOST_THREADS);
    for (int loop = 0; loop < 3; loop++) {
        clock_sleep(0.03);
        tally counts = {0};
        pool_for(pool, MOST_THREADS, meet, &counts);
        int threads = 0;
        for (int i = 0; i < MOST_THREADS; i++)
            threads |= counts.runs[i];
        assert_int_equal(threads, (1 << MOST_THREADS) - 1);
    }
    pool_close(pool);
}

typedef struct {
    atomic_int runs[MOST_TASKS];
    atomic_int n_run, n_strays;
    size_t n_tasks;
} range_tally;

static void count_range_run(void *context, size_t index, size_t next, int thread) {
    (void)thread;
    range_tally *counts = context;
    counts->runs[index]++;
    counts->n_strays +=
        next != NO_TASK && (next >= counts->n_tasks || (next != index + 1 && next + 1 != index));
}

static void every_task_of_the_ranges_runs_once(void **state) {
    (void)state;
    for (int n_threads = 1; n_threads <= MOST_THREADS; n_threads += 2) {
        thread_pool *pool = open_pool(n_threads);
        for (size_t loop = 0; loop < 1000; loop++) {
            range_tally counts = {.n_tasks = loop % MOST_TASKS};
            pool_expect(pool, (int)loop % n_threads, loop % 2 ? &counts : NULL, 4096);
            assert_ptr_equal(pool_expected(pool, (int)loop % n_threads), loop % 2 ? &counts : NULL);
            pool_for_ranges(pool, counts.n_tasks, count_range_run, &counts);
            for (size_t i = 0; i < MOST_TASKS; i++)
                assert_int_equal(counts.runs[i], i < counts.n_tasks);
            assert_int_equal(counts.n_strays, 0);
            assert_int_equal(pool_range_start(pool, counts.n_tasks, n_threads), counts.n_tasks);
            for (size_t i = 0; i < counts.n_tasks; i++) {
                const int owner = pool_range_owner(pool, counts.n_tasks, i);
                assert_in_range(i, pool_range_start(pool, counts.n_tasks, owner),
                                pool_range_start(pool, counts.n_tasks, owner + 1) - 1);
            }
        }
        pool_close(pool);
    }
}

/* The first task of the range of each thread but the last ends only after all the other tasks. */
static void stall(void *context, size_t index, size_t next, int thread) {
    (void)next, (void)thread;
    enum { RANGE = MOST_TASKS / MOST_THREADS, N_STALLED = MOST_THREADS - 1 };
    range_tally *counts = context;
    if (index % RANGE != 0 || index / RANGE == N_STALLED)
        counts->n_run++;
    else
        while (counts->n_run < MOST_TASKS - N_STALLED)
            clock_sleep(100e-6);
    counts->runs[index]++;
}

static void the_ranges_of_stalled_threads_are_taken_over(void **state) {
    (void)state;
    thread_pool *pool = open_pool(MOST_THREADS);
    range_tally counts = {0};
    pool_for_ranges(pool, MOST_TASKS, stall, &counts);
    for (size_t i = 0; i < MOST_TASKS; i++)
        assert_int_equal(counts.runs[i], 1);
    pool_close(pool);
}

static void the_thread_count_is_checked(void **state) {
    (void)state;
    gloam_error error;
    thread_pool *pool = open_pool(0);
    assert_int_equal(pool_size(pool), cores_choose("").n_threads);
    pool_close(pool);
    assert_fails_with(pool_open(&pool, -1, &error), &error, "thread count");
    assert_fails_with(pool_open(&pool, MAX_THREADS + 1, &error), &error, "1025");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(sleeping_threads_wake),
        cmocka_unit_test(every_task_of_the_ranges_runs_once),
        cmocka_unit_test(the_ranges_of_stalled_threads_are_taken_over),
        cmocka_unit_test(the_thread_count_is_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
