#include "base/os/memory.h"

#include <malloc.h>
#include <windows.h>

#include <psapi.h>

#include "base/sizes.h"

size_t os_page_bytes(void) {
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    return system.dwPageSize;
}

void *os_allocate_aligned(size_t bytes, size_t alignment) {
    return _aligned_malloc(MAX(bytes, 1), alignment);
}

void os_release_aligned(void *memory) {
    _aligned_free(memory);
}

void *os_allocate_pages(size_t bytes) {
    return VirtualAlloc(NULL, MAX(bytes, 1), MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void os_release_pages(void *pages, size_t bytes) {
    (void)bytes;
    if (pages)
        VirtualFree(pages, 0, MEM_RELEASE);
}

/* Windows gives large pages only to a privileged process, and never for a file. */
void os_prefer_huge_pages(const void *pages, size_t bytes) {
    (void)pages, (void)bytes;
}

/* Windows' heap returns free pages by itself. */
void os_let_heaps_shrink(void) {}
void os_trim_heaps(void) {}

/* Windows promises no more memory than it can back, even if the pages are never touched. */
size_t os_free_bytes(void) {
    MEMORYSTATUSEX memory = {.dwLength = sizeof memory};
    GlobalMemoryStatusEx(&memory);
    return MIN(memory.ullAvailPhys, memory.ullAvailPageFile);
}

size_t os_used_bytes(void) {
    PROCESS_MEMORY_COUNTERS counters = {.cb = sizeof counters};
    GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
    return counters.WorkingSetSize;
}
