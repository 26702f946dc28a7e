#include "base/os/processor.h"

#include "base/sizes.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_extension(processor_feature feature) {
    unsigned a, b, c, d;
    __builtin_cpu_init(); /* A constructor may call this before main. */
    if (feature == HAS_AVX2)
        return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
               __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    if (feature == HAS_AVX512_VBMI)
        return __builtin_cpu_supports("avx512vbmi");
    if (feature == HAS_FAST_GATHERS) /* Fast gathers came with AVX-VNNI. */
        return __get_cpuid(0, &a, &b, &c, &d) && b == signature_INTEL_ebx &&
               __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
    return feature == HAS_AVX512_VNNI && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool is_set(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

static bool has_extension(processor_feature feature) {
    return (feature == HAS_DOTPROD && is_set("hw.optional.arm.FEAT_DotProd")) ||
           (feature == HAS_I8MM && is_set("hw.optional.arm.FEAT_I8MM"));
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static bool has_extension(processor_feature feature) {
    return (feature == HAS_DOTPROD && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) ||
           (feature == HAS_I8MM && (getauxval(AT_HWCAP2) & HWCAP2_I8MM));
}
#else
static bool has_extension(processor_feature feature) {
    (void)feature;
    return false;
}
#endif

bool processor_has(processor_feature feature) {
    switch (feature) {
    case HAS_BASELINE: return true;
    case HAS_AVX512_VNNI: return has_extension(HAS_AVX2) && has_extension(feature);
    case HAS_I8MM: return has_extension(HAS_DOTPROD) && has_extension(feature);
    default: return has_extension(feature);
    }
}

#ifdef __linux__
static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "r") : NULL;
}

/* The first two numbers of a file; 0 for each that is not there. */
static void read_numbers(long numbers[2], const char *folder, const char *name) {
    char line[64] = "", *rest;
    FILE *file = open_in(folder, name);
    if (file) {
        if (!fgets(line, sizeof line, file))
            line[0] = '\0';
        fclose(file);
    }
    numbers[0] = strtol(line, &rest, 10);
    numbers[1] = strtol(rest, NULL, 10);
}

static int count_cores(const char *root) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return CPU_SETSIZE; /* The machine has more than a mask can hold. */
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        char name[96];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list",
                 cpu);
        /* A core is identified by its first hardware thread. */
        int first = cpu;
        FILE *file = open_in(root, name);
        if (file) {
            if (fscanf(file, "%4d", &first) != 1)
                first = cpu;
            fclose(file);
        }
        CPU_SET(first, &cores);
    }
    return CPU_COUNT(&cores);
}

/* A group's quota in whole cores, from either version of control groups. */
static long group_quota(const char *folder) {
    long limit[2], period[2];
    read_numbers(limit, folder, "cpu.max");
    if (limit[0] <= 0) {
        read_numbers(limit, folder, "cpu.cfs_quota_us");
        read_numbers(period, folder, "cpu.cfs_period_us");
        limit[1] = period[0];
    }
    return limit[0] > 0 && limit[1] > 0 ? MAX(limit[0] / limit[1], 1) : LONG_MAX;
}

/* The tightest quota of this process's groups and their ancestors. */
static long least_quota(const char *root) {
    long least = LONG_MAX;
    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups)
        return least;
    char line[PATH_MAX / 2], folder[PATH_MAX];
    while (fgets(line, sizeof line, groups)) { /* id:controllers:/path */
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':'), *group = strstr(line, ":/");
        if (!group || group == controllers)
            continue;
        *group++ = '\0';
        for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
            *end = '\0';
            snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controllers + 1, group);
            const long quota = group_quota(folder);
            least = MIN(least, quota);
        }
    }
    fclose(groups);
    return least;
}

int processor_usable_cores(const char *root) {
    const long cores = count_cores(root), quota = least_quota(root);
    return (int)MAX(MIN(cores, quota), 1);
}

affinity_mask processor_affinity_of(int64_t process) {
    affinity_mask mask = {0};
    sched_getaffinity((pid_t)process, sizeof mask, (cpu_set_t *)&mask);
    return mask;
}

void processor_set_affinity(const affinity_mask *mask) {
    sched_setaffinity(0, sizeof *mask, (const cpu_set_t *)mask);
}
#else
affinity_mask processor_affinity_of(int64_t process) {
    (void)process;
    return (affinity_mask){0};
}

void processor_set_affinity(const affinity_mask *mask) {
    (void)mask;
}

int processor_usable_cores(const char *root) {
    (void)root;
    return (int)MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);
}
#endif
