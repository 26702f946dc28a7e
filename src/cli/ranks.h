/* The one place where gloam and gloam-mpi differ. */
#ifndef GLOAM_CLI_RANKS_H
#define GLOAM_CLI_RANKS_H

#include "cli/arguments/flags.h"

/* Runs the command. In gloam-mpi rank 0 does, and the other ranks hold layers for it. */
gloam_status ranks_run(const command *, options *, gloam_error *);

#endif
