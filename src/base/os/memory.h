/* Memory from the system, and figures about it. */
#ifndef GLOAM_BASE_OS_MEMORY_H
#define GLOAM_BASE_OS_MEMORY_H

#include <stddef.h>

size_t os_page_bytes(void);

/* Zeroed, page-aligned memory that costs nothing until it is touched. NULL on failure. */
void *os_allocate_pages(size_t bytes);
void os_release_pages(void *pages, size_t bytes);

/* Uninitialised memory at a multiple of `alignment`, a power of two. NULL on failure. */
void *os_allocate_aligned(size_t bytes, size_t alignment);
void os_release_aligned(void *);

enum { HUGE_PAGE_BYTES = 2 << 20 };

/* Asks for huge pages in a range that starts at a page boundary, for what is not yet in memory. In
 * a mapped file it also makes the system read that much at a time. Only Linux takes the advice. */
void os_prefer_huge_pages(const void *pages, size_t bytes);

/* glibc gives threads their own heaps, and each stays as large as it has ever been. The first call
 * makes them shrink at their ends from now on. The second returns their holes to the system, which
 * can take milliseconds. */
void os_let_heaps_shrink(void);
void os_trim_heaps(void);

/* What this process can still use without swapping, within its control group's limit. The page
 * cache counts as free. */
size_t os_free_bytes(void);

/* What this process has in memory, including the pages of mapped files. */
size_t os_used_bytes(void);

/* What this process can still put on the GPU with that LUID, before Windows starts to move its
 * memory to the host in silence. SIZE_MAX where no such budget exists. */
size_t os_gpu_budget_bytes(const char luid[8]);

#endif
