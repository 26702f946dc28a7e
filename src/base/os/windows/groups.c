#include "base/os/windows/groups.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include "base/sizes.h"

typedef SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX record;

static const record *advance(const void *from, size_t bytes) {
    return (const record *)((const char *)from + bytes);
}

/* It follows Flags, where mingw-w64 10 has reserved bytes. A higher class is faster. */
static int efficiency_class(const record *core) {
    return (&core->Processor.Flags)[1];
}

static KAFFINITY allowed_part(GROUP_AFFINITY threads, const group_masks *allowed) {
    return threads.Group < MAX_GROUPS ? threads.Mask & allowed->masks[threads.Group] : 0;
}

/* A node that spans groups is listed with only one of them, so its other cores count as node 0. */
static int node_of(GROUP_AFFINITY core, const void *records, size_t size) {
    for (const record *r = records; r < advance(records, size); r = advance(r, r->Size)) {
        if (r->Relationship == RelationNumaNode && r->NumaNode.GroupMask.Group == core.Group &&
            (r->NumaNode.GroupMask.Mask & core.Mask))
            return (int)r->NumaNode.NodeNumber;
    }
    return 0;
}

void groups_read_records(processor_topology *topology, const void *records, size_t size,
                         const group_masks *allowed) {
    int best_class = 0, n_cores = 0;
    for (const record *r = records; r < advance(records, size); r = advance(r, r->Size)) {
        if (r->Relationship == RelationProcessorCore &&
            allowed_part(r->Processor.GroupMask[0], allowed))
            best_class = MAX(best_class, efficiency_class(r));
    }
    *topology = (processor_topology){0};
    for (const record *r = records; r < advance(records, size); r = advance(r, r->Size)) {
        if (r->Relationship != RelationProcessorCore)
            continue;
        /* Windows ranks cores but gives no speeds. These are typical of Intel's three kinds. */
        const int rank = best_class - efficiency_class(r);
        const int speed = rank == 0 ? FULL_SPEED : rank == 1 ? 750 : 500;
        const GROUP_AFFINITY core = r->Processor.GroupMask[0];
        const hardware_thread thread = {n_cores++, node_of(core, records, size), speed};
        for (KAFFINITY left = allowed_part(core, allowed); left; left &= left - 1)
            topology->threads[topology->n_threads++] = thread;
    }
}

/* A mask that the user has set, as with `start /affinity`, confines the process to one group. */
static group_masks read_allowed(void) {
    group_masks allowed = {0};
    DWORD_PTR own = 0, whole_group = 0;
    GROUP_AFFINITY current = {0};
    GetProcessAffinityMask(GetCurrentProcess(), &own, &whole_group);
    GetThreadGroupAffinity(GetCurrentThread(), &current);
    const int n_groups = MIN(GetActiveProcessorGroupCount(), MAX_GROUPS);
    for (int i = 0; own == whole_group && i < n_groups; i++) {
        const DWORD n_threads = GetActiveProcessorCount((WORD)i);
        allowed.masks[i] = n_threads >= 64 ? UINT64_MAX : (1ULL << n_threads) - 1;
    }
    if (own && current.Group < MAX_GROUPS)
        allowed.masks[current.Group] = own;
    return allowed;
}

/* A job, which is what a container is, may be capped at a share of the whole machine. */
static double read_quota(void) {
    struct {
        DWORD flags, hundredths_of_percent;
    } control = {0};
    const DWORD capped = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
    QueryInformationJobObject(NULL, JobObjectCpuRateControlInformation, &control, sizeof control,
                              NULL);
    if ((control.flags & capped) != capped)
        return 0;
    return control.hundredths_of_percent / 1e4 * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

void processor_read_topology(processor_topology *topology, const char *root) {
    (void)root;
    DWORD size = 0;
    GetLogicalProcessorInformationEx(RelationAll, NULL, &size);
    record *records = malloc(size);
    if (!records || !GetLogicalProcessorInformationEx(RelationAll, records, &size))
        size = 0;
    const group_masks allowed = read_allowed();
    groups_read_records(topology, records, size, &allowed);
    topology->quota = read_quota();
    free(records);
}

void os_interleave_memory(void) {}

int groups_choose(int n_threads[MAX_GROUPS], const group_masks *allowed) {
    int best = 0, best_size = 0;
    for (int i = 0; i < MAX_GROUPS; i++) {
        const int size = __builtin_popcountll(allowed->masks[i]);
        if (size > 0 && (best_size == 0 ||
                         (int64_t)n_threads[i] * best_size < (int64_t)n_threads[best] * size)) {
            best = i;
            best_size = size;
        }
    }
    n_threads[best]++;
    return best;
}

void groups_place_thread(HANDLE thread) {
    static SRWLOCK lock = SRWLOCK_INIT;
    static int n_threads[MAX_GROUPS];
    if (GetActiveProcessorGroupCount() == 1)
        return;
    const group_masks allowed = read_allowed();
    AcquireSRWLockExclusive(&lock);
    const int group = groups_choose(n_threads, &allowed);
    ReleaseSRWLockExclusive(&lock);
    SetThreadGroupAffinity(
        thread, &(GROUP_AFFINITY){.Mask = allowed.masks[group], .Group = (WORD)group}, NULL);
}
