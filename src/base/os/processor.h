/* What the host's processor offers this process. */
#ifndef GLOAM_BASE_OS_PROCESSOR_H
#define GLOAM_BASE_OS_PROCESSOR_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t bits[16];
} affinity_mask;

/* The first gives the hardware threads that a process may run on, and the second sets those of the
 * calling thread. On macOS the mask is empty, and setting it does nothing. Only gloam-mpi uses
 * them, so Windows lacks them. */
affinity_mask processor_affinity_of(int64_t process);
void processor_set_affinity(const affinity_mask *);

typedef enum {
    HAS_BASELINE,     /* Every processor has it. */
    HAS_AVX2,         /* With FMA and F16C. */
    HAS_AVX512_VNNI,  /* With AVX2, and AVX-512 F, BW, DQ and VL. */
    HAS_AVX512_VBMI,  /* Byte permutes, from Ice Lake and Zen 4 on. */
    HAS_AMX,          /* With AVX-512 VNNI, tiles of BF16: Xeons from Sapphire Rapids on. */
    HAS_FAST_GATHERS, /* Intel from Alder Lake on. AMD's and older ones' are slow. */
    HAS_DOTPROD,      /* The dot product of bytes on arm64. */
    HAS_I8MM          /* With that, the matrix product of bytes. */
} processor_feature;

/* True only if the operating system also saves the registers. */
bool processor_has(processor_feature);

#endif
