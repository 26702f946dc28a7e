#include "base/os/memory.h"

#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __APPLE__
#include <mach/mach.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "base/sizes.h"

size_t os_page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

void *os_allocate_aligned(size_t bytes, size_t alignment) {
    void *memory;
    return posix_memalign(&memory, MAX(alignment, sizeof memory), MAX(bytes, 1)) == 0 ? memory
                                                                                      : NULL;
}

void os_release_aligned(void *memory) {
    free(memory);
}

void *os_allocate_pages(size_t bytes) {
    void *pages = mmap(NULL, MAX(bytes, 1), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

void os_release_pages(void *pages, size_t bytes) {
    if (pages)
        munmap(pages, MAX(bytes, 1));
}

void os_prefer_huge_pages(const void *pages, size_t bytes) {
#ifdef MADV_HUGEPAGE
    madvise((void *)pages, bytes, MADV_HUGEPAGE);
#else
    (void)pages, (void)bytes;
#endif
}

void os_let_heaps_shrink(void) {
#ifdef __GLIBC__
    mallopt(M_MXFAST, 0); /* Otherwise small blocks do not merge when they are freed. */
    mallopt(M_TRIM_THRESHOLD, 128 << 10);
    mallopt(M_MMAP_THRESHOLD, 16 << 20); /* Setting any of these stops its automatic rise. */
#endif
}

void os_trim_heaps(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

size_t os_gpu_budget_bytes(const char luid[8]) {
    (void)luid;
    return SIZE_MAX;
}

#ifdef __APPLE__

size_t os_free_bytes(void) {
    vm_statistics64_data_t pages;
    mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
    if (host_statistics64(mach_host_self(), HOST_VM_INFO64, (host_info64_t)&pages, &count) != 0)
        return (size_t)sysconf(_SC_PHYS_PAGES) * vm_page_size;
    return ((size_t)pages.free_count + pages.purgeable_count + pages.external_page_count) *
           vm_page_size;
}

size_t os_used_bytes(void) {
    mach_task_basic_info_data_t task = {0};
    mach_msg_type_number_t count = MACH_TASK_BASIC_INFO_COUNT;
    task_info(mach_task_self(), MACH_TASK_BASIC_INFO, (task_info_t)&task, &count);
    return task.resident_size;
}

#else

/* The number after `label` on the first line that starts with it, or `otherwise`. */
static size_t read_number(const char *folder, const char *name, const char *label,
                          size_t otherwise) {
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *stream = fopen(path, "re");
    if (!stream)
        return otherwise;
    size_t number = otherwise;
    char line[256];
    while (fgets(line, sizeof line, stream)) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *end;
        const size_t parsed = strtoull(line + strlen(label), &end, 10);
        if (end > line + strlen(label))
            number = parsed;
        break;
    }
    fclose(stream);
    return number;
}

size_t os_used_bytes(void) {
    return read_number("/proc/self", "status", "VmRSS:", 0) * 1024;
}

/* Where a version of control groups keeps its memory accounts. */
typedef struct {
    const char *marker; /* It precedes the group's path in /proc/self/cgroup. */
    const char *root, *limit, *usage;
    const char *active_files, *inactive_files; /* Labels in memory.stat. */
} group_layout;

static const group_layout group_layouts[] = {
    {"0::", "/sys/fs/cgroup", "memory.max", "memory.current", "active_file ", "inactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_active_file ", "total_inactive_file "},
};

/* The least room that a group or any of its ancestors has left. */
static size_t group_room(const group_layout *layout, const char *group) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s", layout->root, group);
    size_t room = SIZE_MAX;
    for (; strlen(folder) >= strlen(layout->root); *strrchr(folder, '/') = '\0') {
        const size_t limit = read_number(folder, layout->limit, "", SIZE_MAX);
        const size_t usage = read_number(folder, layout->usage, "", 0);
        const size_t files = read_number(folder, "memory.stat", layout->active_files, 0) +
                             read_number(folder, "memory.stat", layout->inactive_files, 0);
        const size_t held = usage - MIN(usage, files);
        room = MIN(room, limit - MIN(limit, held));
    }
    return room;
}

size_t os_free_bytes(void) {
    const size_t installed = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    size_t room = read_number("/proc", "meminfo", "MemAvailable:", installed / 1024) * 1024;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return room;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        for (size_t i = 0; i < COUNT_OF(group_layouts); i++) {
            const group_layout *layout = &group_layouts[i];
            const char *marker = strstr(line, layout->marker);
            const size_t allowed =
                marker ? group_room(layout, marker + strlen(layout->marker)) : SIZE_MAX;
            room = MIN(room, allowed);
        }
    }
    fclose(groups);
    return room;
}

#endif
