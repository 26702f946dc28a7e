#include "base/os/topology.h"

#include "base/sizes.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sys/syscall.h>

typedef struct {
    char text[4096];
} file_line;

/* The first line of a file, or an empty one if there is no such file. */
static file_line read_line(const char *folder, const char *name) {
    file_line line = {""};
    char path[PATH_MAX];
    FILE *file =
        snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "r") : NULL;
    if (!file)
        return line;
    if (!fgets(line.text, sizeof line.text, file))
        line.text[0] = '\0';
    fclose(file);
    return line;
}

/* The number that a file starts with, or `otherwise`. */
static long read_number(const char *folder, const char *name, long otherwise) {
    const file_line line = read_line(folder, name);
    char *end;
    const long number = strtol(line.text, &end, 10);
    return end == line.text ? otherwise : number;
}

/* Reads a list such as "0-7,16". */
static cpu_set_t read_list(const char *folder, const char *name) {
    file_line line = read_line(folder, name);
    cpu_set_t set;
    CPU_ZERO(&set);
    for (char *at = line.text; *at >= '0' && *at <= '9'; at += *at == ',') {
        const long first = strtol(at, &at, 10), last = *at == '-' ? strtol(at + 1, &at, 10) : first;
        for (long i = first; i <= last && i < CPU_SETSIZE; i++)
            CPU_SET(i, &set);
    }
    return set;
}

/* A group's quota in cores, from either version of control groups; 0 if it has none. */
static double group_quota(const char *folder) {
    const file_line line = read_line(folder, "cpu.max");
    char *rest;
    long limit = strtol(line.text, &rest, 10), period = strtol(rest, NULL, 10);
    if (limit <= 0) {
        limit = read_number(folder, "cpu.cfs_quota_us", 0);
        period = read_number(folder, "cpu.cfs_period_us", 0);
    }
    return limit > 0 && period > 0 ? (double)limit / (double)period : 0;
}

/* The tightest quota of this process's groups and their ancestors. */
static double least_quota(const char *root) {
    char line[PATH_MAX / 2], folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(folder, "r");
    double least = 0;
    if (!groups)
        return least;
    while (fgets(line, sizeof line, groups)) { /* id:controllers:/path */
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':'), *group = strstr(line, ":/");
        if (!group || group == controllers)
            continue;
        *group++ = '\0';
        for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
            *end = '\0';
            snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controllers + 1, group);
            const double quota = group_quota(folder);
            if (quota > 0 && (least == 0 || quota < least))
                least = quota;
        }
    }
    fclose(groups);
    return least;
}

/* Arm's cores differ in the scheduler's capacity, and most of Intel's only in their top clock. */
static const char *const SPEED_FILES[] = {"cpu_capacity", "cpufreq/cpuinfo_max_freq"};

static long read_cpu_number(const char *system, int cpu, const char *name, long otherwise) {
    char path[96];
    snprintf(path, sizeof path, "cpu/cpu%d/%s", cpu, name);
    return read_number(system, path, otherwise);
}

/* Lowers each thread's speed to its share of the highest number that a file of this name has. */
static void read_speeds(hardware_thread *threads, const cpu_set_t *allowed, const char *system,
                        const char *name) {
    long speeds[CPU_SETSIZE], highest = 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        speeds[cpu] = CPU_ISSET(cpu, allowed) ? read_cpu_number(system, cpu, name, 0) : 0;
        highest = MAX(highest, speeds[cpu]);
    }
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (speeds[cpu] <= 0)
            continue;
        const int share = (int)(FULL_SPEED * (double)speeds[cpu] / (double)highest);
        if (threads[cpu].speed == 0 || share < threads[cpu].speed)
            threads[cpu].speed = share;
    }
}

static void read_nodes(hardware_thread *threads, const char *system) {
    const cpu_set_t nodes = read_list(system, "node/online");
    for (int node = 0; node < CPU_SETSIZE; node++) {
        if (!CPU_ISSET(node, &nodes))
            continue;
        char name[64];
        snprintf(name, sizeof name, "node/node%d/cpulist", node);
        const cpu_set_t members = read_list(system, name);
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
            if (CPU_ISSET(cpu, &members))
                threads[cpu].node = node;
    }
}

void processor_read_topology(processor_topology *topology, const char *root) {
    char system[PATH_MAX];
    snprintf(system, sizeof system, "%s/sys/devices/system", root);
    cpu_set_t allowed;
    if (*root || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        allowed = read_list(system, "cpu/online");

    /* The threads are first indexed by the system's numbers, and then packed. */
    *topology = (processor_topology){.quota = least_quota(root)};
    read_nodes(topology->threads, system);
    for (size_t i = 0; i < COUNT_OF(SPEED_FILES); i++)
        read_speeds(topology->threads, &allowed, system, SPEED_FILES[i]);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        /* A core is named after its first hardware thread. */
        topology->threads[cpu].core =
            (int)read_cpu_number(system, cpu, "topology/thread_siblings_list", cpu);
        topology->threads[topology->n_threads++] = topology->threads[cpu];
    }
}

void os_interleave_memory(void) {
    unsigned long nodes[16] = {0};
    const unsigned long n_bits = 8 * sizeof nodes;
    int policy;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) == 0 && policy == MPOL_DEFAULT &&
        syscall(SYS_get_mempolicy, NULL, nodes, n_bits, NULL, MPOL_F_MEMS_ALLOWED) == 0)
        syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, nodes, n_bits);
}
#else
#include <sys/sysctl.h>

static int system_number(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 ? value : 0;
}

/* macOS gives no speeds. An efficiency core of Apple's has about a third of the others' speed. */
void processor_read_topology(processor_topology *topology, const char *root) {
    (void)root;
    const int n_cores = system_number("hw.physicalcpu");
    const int n_fast = system_number("hw.perflevel0.physicalcpu");
    *topology = (processor_topology){.n_threads = MIN(n_cores, MAX_HARDWARE_THREADS)};
    for (int i = 0; i < topology->n_threads; i++)
        topology->threads[i] = (hardware_thread){
            .core = i, .speed = n_fast == 0 || i < n_fast ? FULL_SPEED : FULL_SPEED / 3};
}

void os_interleave_memory(void) {}
#endif
