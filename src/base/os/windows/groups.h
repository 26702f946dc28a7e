/* Processor groups. Windows divides a machine into groups of at most 64 hardware threads, and
 * before Windows 11 it keeps a process within one of them. */
#ifndef GLOAM_BASE_OS_WINDOWS_GROUPS_H
#define GLOAM_BASE_OS_WINDOWS_GROUPS_H

#include <windows.h>

#include "base/os/topology.h"

enum { MAX_GROUPS = MAX_HARDWARE_THREADS / 64 };

typedef struct {
    KAFFINITY masks[MAX_GROUPS];
} group_masks;

/* Reads what GetLogicalProcessorInformationEx gives, and keeps the allowed hardware threads. */
void groups_read_records(processor_topology *, const void *records, size_t size,
                         const group_masks *allowed);

/* Counts a new thread in the group that has the fewest for its size, and returns that group. */
int groups_choose(int n_threads[MAX_GROUPS], const group_masks *allowed);

/* Moves a new thread to such a group, if the process may use several. */
void groups_place_thread(HANDLE thread);

#endif
