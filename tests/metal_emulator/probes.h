/* What tests may see and change of the emulator. */
#ifndef GLOAM_TEST_METAL_PROBES_H
#define GLOAM_TEST_METAL_PROBES_H

#include <stdbool.h>
#include <stddef.h>

#include "backend/metal/gpu.h"

enum { MAX_SITES = 128, NO_SITE = -1, EVERY_SITE = -2 };

/* The barriers that threads have come to, by their site, and the site that they will run past as
 * if it were not in the source. */
extern bool barriers_reached[MAX_SITES];
extern int barrier_removed;

extern size_t command_buffers_committed;

/* The machine that gpu_open finds. It starts as EMULATED_M1. */
extern const gpu_properties EMULATED_M1;
extern gpu_properties emulated_machine;

/* Does what macOS does to the buffers of a process that has been idle for a second. */
void emulator_unwire(gpu *);
bool emulator_is_resident(gpu *);

#endif
