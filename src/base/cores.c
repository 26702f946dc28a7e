#include "base/cores.h"

#include "base/os/topology.h"
#include "base/sizes.h"

/* A slow core adds its share to a loop, but every loop also waits for its last task. This keeps the
 * efficiency cores of Intel, AMD and Arm's larger designs. It drops Intel's low-power cores, Arm's
 * little ones and Apple's efficiency cores, which also have a narrower path to memory. */
static const double LEAST_SPEED_SHARE = 0.58;

/* A core's other hardware threads would share its arithmetic units and its path to memory. */
static bool is_first_of_core(const processor_topology *topology, int thread) {
    for (int other = 0; other < thread; other++)
        if (topology->threads[other].core == topology->threads[thread].core)
            return false;
    return true;
}

core_choice cores_choose(const char *root) {
    processor_topology topology;
    processor_read_topology(&topology, root);
    int fastest = 0;
    for (int i = 0; i < topology.n_threads; i++)
        fastest = MAX(fastest, topology.threads[i].speed);

    core_choice choice = {0};
    for (int i = 0; i < topology.n_threads; i++) {
        const hardware_thread *thread = &topology.threads[i];
        const bool is_slow = thread->speed > 0 && thread->speed < LEAST_SPEED_SHARE * fastest;
        choice.n_threads += !is_slow && is_first_of_core(&topology, i);
        choice.spans_nodes |= thread->node != topology.threads[0].node;
    }
    /* A process that outruns its quota is stopped for the rest of the period, so round down. */
    if (topology.quota > 0 && topology.quota < choice.n_threads)
        choice.n_threads = (int)topology.quota;
    choice.n_threads = MAX(choice.n_threads, 1);
    return choice;
}
