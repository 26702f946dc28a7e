/* Works around habits of Open MPI 4's mpirun that do not suit a server. Under other launchers these
 * calls change nothing. */
#ifndef GLOAM_CLUSTER_LAUNCHER_H
#define GLOAM_CLUSTER_LAUNCHER_H

#include <stdint.h>

/* Unless it is told otherwise, mpirun binds each rank to one core or socket, which suits programs
 * without threads. This gives the calling thread the launcher's own cores. */
void launcher_unbind(void);

/* Returns a hash of the cores that this process may use, so ranks can tell if they share them. */
uint64_t launcher_cores(void);

/* A rank's MPI library waits for mpirun to show each warning, and mpirun sleeps while it ends a
 * job. So a warning about a dead rank would keep the clients from hearing of it. */
void launcher_mute_warnings(void);

/* Ends mpirun, which would otherwise wait a quarter of an hour for a host that is cut off. */
void launcher_end(void);

#endif
