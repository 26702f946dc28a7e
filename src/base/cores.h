/* How many threads suit a machine. */
#ifndef GLOAM_BASE_CORES_H
#define GLOAM_BASE_CORES_H

#include <stdbool.h>

typedef struct {
    int n_threads;    /* At least 1. */
    bool spans_nodes; /* The cores lie on several NUMA nodes, so memory should too. */
} core_choice;

/* One thread for each physical core that the process may use, apart from those that are far slower
 * than the rest, and no more than its quota. `root` is as for processor_read_topology. */
core_choice cores_choose(const char *root);

#endif
