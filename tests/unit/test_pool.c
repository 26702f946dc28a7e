/* The thread pool, and the count of cores that it defaults to. */
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/os/processor.h"
#include "base/pool.h"
#include "support/scratch.h"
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
        usleep(100);
    if (thread != 0)
        usleep(30000);
    counts->runs[index] = 1 << thread;
}

static void sleeping_threads_wake(void **state) {
    (void)state;
    thread_pool *pool = open_pool(MOST_THREADS);
    for (int loop = 0; loop < 3; loop++) {
        usleep(30000);
        tally counts = {0};
        pool_for(pool, MOST_THREADS, meet, &counts);
        int threads = 0;
        for (int i = 0; i < MOST_THREADS; i++)
            threads |= counts.runs[i];
        assert_int_equal(threads, (1 << MOST_THREADS) - 1);
    }
    pool_close(pool);
}

static void the_thread_count_is_checked(void **state) {
    (void)state;
    gloam_error error;
    thread_pool *pool = open_pool(0);
    assert_int_equal(pool_size(pool), processor_usable_cores(""));
    pool_close(pool);
    assert_fails_with(pool_open(&pool, -1, &error), &error, "thread count");
    assert_fails_with(pool_open(&pool, MAX_THREADS + 1, &error), &error, "1025");
}

#ifdef __linux__
/* Writes a file of a made-up machine, and the folders above it. */
static void describe(const char *name, const char *text) {
    for (const char *slash = name; (slash = strchr(slash + 1, '/'));) {
        char folder[128];
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - name), name);
        mkdir(scratch_path(folder).text, 0700);
    }
    scratch_write(name, text, strlen(text));
}

static int usable_cores(void) {
    return processor_usable_cores(scratch_path("").text);
}

/* Skips the test unless two or more processors are allowed. */
static cpu_set_t allowed_processors(void) {
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    if (CPU_COUNT(&allowed) < 2)
        skip();
    return allowed;
}

static void only_allowed_cores_count(void **state) {
    (void)state;
    const cpu_set_t allowed = allowed_processors();
    assert_int_equal(usable_cores(), CPU_COUNT(&allowed));
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    const int n_cores = usable_cores();
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
    assert_int_equal(n_cores, 1);
}

static void threads_of_one_core_count_once(void **state) {
    (void)state;
    const cpu_set_t allowed = allowed_processors();
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        char name[96];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list",
                 cpu);
        if (CPU_ISSET(cpu, &allowed))
            describe(name, "0-1023\n");
    }
    assert_int_equal(usable_cores(), 1);
}

static void an_ancestors_quota_counts(void **state) {
    (void)state;
    const cpu_set_t allowed = allowed_processors();
    describe("proc/self/cgroup", "0::/outer/inner\n");
    describe("sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
    assert_int_equal(usable_cores(), CPU_COUNT(&allowed));
    describe("sys/fs/cgroup/outer/cpu.max", "250000 100000\n");
    assert_int_equal(usable_cores(), 2);
    describe("sys/fs/cgroup/cpu.max", "50000 100000\n");
    assert_int_equal(usable_cores(), 1);
}

static void a_first_version_quota_counts(void **state) {
    (void)state;
    const cpu_set_t allowed = allowed_processors();
    describe("proc/self/cgroup", "5:memory:/job\n4:cpu,cpuacct:/job\n");
    describe("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000\n");
    describe("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "-1\n");
    assert_int_equal(usable_cores(), CPU_COUNT(&allowed));
    describe("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "100000\n");
    assert_int_equal(usable_cores(), 1);
}
#endif

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),        cmocka_unit_test(sleeping_threads_wake),
        cmocka_unit_test(the_thread_count_is_checked),
#ifdef __linux__
        scratch_test(only_allowed_cores_count),        scratch_test(threads_of_one_core_count_once),
        scratch_test(an_ancestors_quota_counts),       scratch_test(a_first_version_quota_counts),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
