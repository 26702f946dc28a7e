/* What back ends that work in the host's memory have in common. */
#ifndef GLOAM_BACKEND_HOST_H
#define GLOAM_BACKEND_HOST_H

#include "backend/backend.h"

/* A back end whose memory is the heap, whose weights stay where they are mapped, and whose `run`
 * calls each operation's variant in turn. Its name, device, limits on rows, variants, close,
 * reserve and measure_peak are left to fill. */
backend host_backend(void);

/* Makes `*scratch`, of `*size` bytes, at least `bytes` large. Its contents are not kept. */
gloam_status host_reserve(void **scratch, size_t *size, size_t bytes, gloam_error *);

#endif
