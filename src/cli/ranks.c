#include "cli/ranks.h"

/* Weak, since gloam-mpi has mpi/ranks.c in its place. */
__attribute__((weak)) gloam_status ranks_run(const command *chosen, options *args,
                                             gloam_error *error) {
    if (args->layer_counts.count > 0)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "--layers divides a model among ranks: run gloam-mpi with mpirun");
    return chosen->run(args, error);
}
