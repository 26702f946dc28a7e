/* What back ends that work in the host's memory have in common. */
#ifndef GLOAM_BACKEND_HOST_H
#define GLOAM_BACKEND_HOST_H

#include "backend/backend.h"

/* Returns a back end that allocates from the heap, leaves weights where they are mapped, and runs
 * each operation's variant in turn. The caller fills in its name, device, limits on rows, variants,
 * close, reserve and measure_peak. */
backend host_backend(void);

/* Makes `*scratch`, of `*size` bytes, at least `bytes` large. Its contents are not kept. */
gloam_status host_reserve(void **scratch, size_t *size, size_t bytes, gloam_error *);

/* Runs each operation in turn, as backend.run. */
void host_run(backend *, program *, double *seconds);

#endif
