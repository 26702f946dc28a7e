#include "cluster/launcher.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/os/process.h"
#include "base/os/processor.h"

enum { PAUSE_MICROSECONDS = 300000 };

void launcher_unbind(void) {
    const affinity_mask cores = processor_affinity_of(getppid());
    if (getenv("OMPI_MCA_orte_bound_at_launch") && !getenv("OMPI_MCA_hwloc_base_binding_policy"))
        processor_set_affinity(&cores);
}

uint64_t launcher_cores(void) {
    const affinity_mask cores = processor_affinity_of(getpid());
    return XXH3_64bits(&cores, sizeof cores);
}

/* The setting of this name would also hide why a job does not start. */
void launcher_mute_warnings(void) {
    bool *is_quiet = dlsym(RTLD_DEFAULT, "orte_execute_quiet");
    if (is_quiet)
        *is_quiet = true;
}

static bool is_mpirun(pid_t process) {
    return os_runs_program(process, "orterun") || os_runs_program(process, "mpirun");
}

/* It passes on this rank's last words, and takes a second signal as the order not to wait. */
void launcher_end(void) {
    const pid_t parent = getppid();
    for (int i = 0; i < 2 && is_mpirun(parent); i++) {
        usleep(PAUSE_MICROSECONDS);
        kill(parent, SIGTERM);
    }
}
