#include "cluster/launcher.h"

#include <xxhash.h>

#include "base/os/clock.h"
#include "base/os/library.h"
#include "base/os/process.h"
#include "base/os/processor.h"

static const double PAUSE_SECONDS = 0.3;

void launcher_unbind(void) {
    const affinity_mask cores = processor_affinity_of(os_parent_id());
    if (os_environment("OMPI_MCA_orte_bound_at_launch") &&
        !os_environment("OMPI_MCA_hwloc_base_binding_policy"))
        processor_set_affinity(&cores);
}

uint64_t launcher_cores(void) {
    const affinity_mask cores = processor_affinity_of(os_process_id());
    return XXH3_64bits(&cores, sizeof cores);
}

/* The variable is set directly and late, because Open MPI's setting of the same name would also
 * hide why a job does not start. */
void launcher_mute_warnings(void) {
    bool *is_quiet = os_library_symbol(NULL, "orte_execute_quiet");
    if (is_quiet)
        *is_quiet = true;
}

static bool is_mpirun(int64_t process) {
    return os_runs_program(process, "orterun") || os_runs_program(process, "mpirun");
}

/* The pauses let mpirun print this rank's last output. A second signal makes it end at once. */
void launcher_end(void) {
    const int64_t parent = os_parent_id();
    for (int i = 0; i < 2 && is_mpirun(parent); i++) {
        clock_sleep(PAUSE_SECONDS);
        os_terminate(parent);
    }
}
