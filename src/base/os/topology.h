/* The cores and memory nodes that this process may use. */
#ifndef GLOAM_BASE_OS_TOPOLOGY_H
#define GLOAM_BASE_OS_TOPOLOGY_H

enum { MAX_HARDWARE_THREADS = 1024, FULL_SPEED = 1024 };

typedef struct {
    int core;  /* The hardware threads of one core have the same number. */
    int node;  /* Its NUMA node. */
    int speed; /* FULL_SPEED for the fastest of them, and 0 if it is unknown. */
} hardware_thread;

typedef struct {
    hardware_thread threads[MAX_HARDWARE_THREADS]; /* Those in the affinity mask. */
    int n_threads;
    double quota; /* The processor time that a container allows, in cores; 0 for no limit. */
} processor_topology;

/* `root` is "" for this machine. On Linux, it may be a folder with a recording of another one's
 * /proc and /sys. */
void processor_read_topology(processor_topology *, const char *root);

/* Spreads over all NUMA nodes the pages that this thread, and those that it starts, touch first.
 * A policy that the user has set, as with numactl, is kept. Only Linux has this. */
void os_interleave_memory(void);

#endif
