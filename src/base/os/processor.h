/* What the host's processor offers this process. */
#ifndef GLOAM_BASE_OS_PROCESSOR_H
#define GLOAM_BASE_OS_PROCESSOR_H

#include <stdbool.h>
#include <stdint.h>

/* The physical cores in the affinity mask, capped by the control groups' quotas; at least 1.
 * `root` goes before /proc and /sys, and is "" for this machine. */
int processor_usable_cores(const char *root);

typedef struct {
    uint64_t bits[16];
} affinity_mask;

/* The hardware threads that a process may run on, and the choice of them for the calling thread.
 * macOS has no such thing: there the mask is empty, and an empty one changes nothing. */
affinity_mask processor_affinity_of(int64_t process);
void processor_set_affinity(const affinity_mask *);

typedef enum {
    HAS_BASELINE,     /* every processor */
    HAS_AVX2,         /* with FMA and F16C */
    HAS_AVX512_VNNI,  /* with the above, and AVX-512 F, BW, DQ and VL */
    HAS_AVX512_VBMI,  /* permutes of bytes: from Ice Lake and Zen 4 on */
    HAS_FAST_GATHERS, /* Intel's from Alder Lake on; AMD and patched older ones are slow */
    HAS_DOTPROD,      /* arm64's dot product of bytes */
    HAS_I8MM          /* with the above, its matrix product of bytes */
} processor_feature;

/* True only if the operating system also saves the registers. */
bool processor_has(processor_feature);

#endif
