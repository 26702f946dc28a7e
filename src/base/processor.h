/* What the host's processor offers this process. */
#ifndef GLOAM_BASE_PROCESSOR_H
#define GLOAM_BASE_PROCESSOR_H

#include <stdbool.h>

/* The physical cores in the affinity mask, capped by the control groups' quotas; at least 1.
 * `root` goes before /proc and /sys, and is "" for this machine. */
int processor_usable_cores(const char *root);

/* Each is true only if the operating system also saves the registers. */
bool processor_has_avx2(void);        /* with FMA and F16C */
bool processor_has_avx512_vnni(void); /* with the above, and AVX-512 F, BW, DQ and VL */

#endif
