#include "base/os/processor.h"

#include <sched.h>

#ifdef __linux__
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
#endif
