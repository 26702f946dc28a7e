/* What tests may see and change of the emulator. */
#ifndef GLOAM_TEST_METAL_PROBES_H
#define GLOAM_TEST_METAL_PROBES_H

#include <stdbool.h>
#include <stddef.h>

enum { MAX_SITES = 128, NO_SITE = -1, EVERY_SITE = -2 };

/* The barriers that threads have come to, by their site, and the site that they will run past as
 * if it were not in the source. */
extern bool barriers_reached[MAX_SITES];
extern int barrier_removed;

extern size_t command_buffers_committed;

#endif
