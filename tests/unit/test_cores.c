/* The default number of threads, on this machine and on recordings of others. */
#include <stdio.h>
#include <string.h>

#include "base/cores.h"
#include "base/os/topology.h"
#include "base/sizes.h"
#include "support/scratch.h"
#include "support/test.h"

static void this_machine_has_a_core(void **state) {
    (void)state;
    processor_topology topology;
    processor_read_topology(&topology, "");
    assert_in_range(cores_choose("").n_threads, 1, topology.n_threads);
}

#ifdef __linux__
#include <sched.h>
#include <sys/stat.h>

/* Consecutive hardware threads that are alike. Each has its sibling `sibling_step` away, if that is
 * not 0. A capacity or a clock of 0 has no file. */
typedef struct {
    int count, sibling_step, capacity, mhz;
} thread_run;

typedef struct {
    thread_run runs[6];
    const char *nodes[4];
} machine;

/* The figures of these four are from the recordings of /sys that hwloc's tests have. */
static const machine CORE_I7_1370P = {{{4, 1, 0, 5000},
                                       {2, 1, 0, 5200},
                                       {2, 1, 0, 5000},
                                       {2, 1, 0, 5200},
                                       {2, 1, 0, 5000},
                                       {8, 0, 0, 3900}},
                                      {"0-19"}};
static const machine NVIDIA_GB10 = {{{5, 0, 718, 2808},
                                     {5, 0, 997, 3900},
                                     {5, 0, 731, 2808},
                                     {4, 0, 1017, 3900},
                                     {1, 0, 1024, 3900}},
                                    {"0-19"}};
static const machine TWO_XEON_SILVER_4108 = {{{32, 16, 0, 0}}, {"0-7,16-23", "8-15,24-31"}};
static const machine TWO_ARM_SERVER_CHIPS = {{{128, 0, 1024, 0}},
                                             {"0-31", "32-63", "64-95", "96-127"}};

/* These two are models of processors with very slow cores, and are not recordings. */
static const machine CORE_ULTRA_7_155H = {{{12, 1, 0, 4800}, {8, 0, 0, 3800}, {2, 0, 0, 2500}},
                                          {"0-21"}};
static const machine ROCKCHIP_RK3588 = {{{4, 0, 414, 1800}, {4, 0, 1024, 2400}}, {"0-7"}};

/* Writes a file of the recording, and the folders above it. */
static void describe(const char *name, const char *text) {
    for (const char *slash = name; (slash = strchr(slash + 1, '/'));) {
        char folder[128];
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - name), name);
        mkdir(scratch_path(folder).text, 0700);
    }
    scratch_write(name, text, strlen(text));
}

static void describe_cpu(int cpu, const char *file, int first, int second) {
    char name[128], text[32];
    snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/%s", cpu, file);
    snprintf(text, sizeof text, "%d\n", first);
    if (second != first)
        snprintf(text, sizeof text, "%d%c%d\n", first, second == first + 1 ? '-' : ',', second);
    describe(name, text);
}

static void record(const machine *m) {
    char text[64];
    int cpu = 0, n_nodes = 0;
    for (const thread_run *run = m->runs; run < m->runs + COUNT_OF(m->runs); run++)
        for (int i = 0; i < run->count; i++, cpu++) {
            const int step = run->sibling_step, first = step && i / step % 2 ? cpu - step : cpu;
            describe_cpu(cpu, "topology/thread_siblings_list", first, first + step);
            if (run->capacity)
                describe_cpu(cpu, "cpu_capacity", run->capacity, run->capacity);
            if (run->mhz)
                describe_cpu(cpu, "cpufreq/cpuinfo_max_freq", 1000 * run->mhz, 1000 * run->mhz);
        }
    snprintf(text, sizeof text, "0-%d\n", cpu - 1);
    describe("sys/devices/system/cpu/online", text);
    for (; n_nodes < (int)COUNT_OF(m->nodes) && m->nodes[n_nodes]; n_nodes++) {
        snprintf(text, sizeof text, "sys/devices/system/node/node%d/cpulist", n_nodes);
        describe(text, m->nodes[n_nodes]);
    }
    snprintf(text, sizeof text, "0-%d\n", n_nodes - 1);
    describe("sys/devices/system/node/online", text);
}

static void assert_choice(int n_threads, bool spans_nodes) {
    const core_choice choice = cores_choose(scratch_path("").text);
    assert_int_equal(choice.n_threads, n_threads);
    assert_int_equal(choice.spans_nodes, spans_nodes);
}

static void efficiency_cores_count_and_siblings_do_not(void **state) {
    (void)state;
    record(&CORE_I7_1370P);
    assert_choice(6 + 8, false);
}

static void the_middle_cores_of_arm_count(void **state) {
    (void)state;
    record(&NVIDIA_GB10);
    assert_choice(20, false);
}

static void low_power_cores_do_not_count(void **state) {
    (void)state;
    record(&CORE_ULTRA_7_155H);
    assert_choice(6 + 8, false);
}

static void little_cores_count_only_if_they_are_alone(void **state) {
    (void)state;
    record(&ROCKCHIP_RK3588);
    assert_choice(4, false);
    describe("sys/devices/system/cpu/online", "0-2\n");
    assert_choice(3, false);
}

static void both_sockets_count(void **state) {
    (void)state;
    record(&TWO_XEON_SILVER_4108);
    assert_choice(16, true);
    describe("sys/devices/system/cpu/online", "8-15,24-31\n");
    assert_choice(8, false);
}

static void an_ancestors_quota_counts(void **state) {
    (void)state;
    record(&TWO_ARM_SERVER_CHIPS);
    describe("proc/self/cgroup", "0::/outer/inner\n");
    describe("sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
    assert_choice(128, true);
    describe("sys/fs/cgroup/outer/cpu.max", "250000 100000\n");
    assert_choice(2, true);
    describe("sys/fs/cgroup/cpu.max", "50000 100000\n");
    assert_choice(1, true);
}

static void a_first_version_quota_counts(void **state) {
    (void)state;
    record(&CORE_I7_1370P);
    describe("proc/self/cgroup", "5:memory:/job\n4:cpu,cpuacct:/job\n");
    describe("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000\n");
    describe("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "-1\n");
    assert_choice(14, false);
    describe("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "100000\n");
    assert_choice(1, false);
}

static void a_machine_that_says_nothing_gets_one_thread(void **state) {
    (void)state;
    assert_choice(1, false);
}

static void only_allowed_cores_count(void **state) {
    (void)state;
    cpu_set_t allowed, one;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    processor_topology topology;
    processor_read_topology(&topology, "");
    assert_int_equal(topology.n_threads, CPU_COUNT(&allowed));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    const int n_threads = cores_choose("").n_threads;
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
    assert_int_equal(n_threads, 1);
}
#endif

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(this_machine_has_a_core),
#ifdef __linux__
        scratch_test(efficiency_cores_count_and_siblings_do_not),
        scratch_test(the_middle_cores_of_arm_count),
        scratch_test(low_power_cores_do_not_count),
        scratch_test(little_cores_count_only_if_they_are_alone),
        scratch_test(both_sockets_count),
        scratch_test(an_ancestors_quota_counts),
        scratch_test(a_first_version_quota_counts),
        scratch_test(a_machine_that_says_nothing_gets_one_thread),
        cmocka_unit_test(only_allowed_cores_count),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
