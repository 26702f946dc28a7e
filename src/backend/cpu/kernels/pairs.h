/* For instruction sets that multiply bytes only in pairs. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_PAIRS_H
#define GLOAM_BACKEND_CPU_KERNELS_PAIRS_H

#include "backend/cpu/kernels/vector.h"

enum { WIDE_FLIP = 0 };

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

/* Each short is the sum of two neighbouring products. Inputs are never -128, so it fits. */
INLINE shorts multiply_pairs(words weights, words inputs, byte_range);
INLINE ints add_pairs(shorts);

/* The sums of narrow weights stay in 16 bits until the end. */
INLINE ints dot_begin(ints start, byte_range range) {
    return range == NARROW ? (ints){0} : start;
}

INLINE ints dot_step(ints sums, words weights, const int8_t *inputs, ptrdiff_t word,
                     byte_range range) {
    const shorts pairs = multiply_pairs(weights, splat_word(inputs + 4 * word), range);
    sums = range == NARROW ? (ints)((unsigned_shorts)sums + (unsigned_shorts)pairs)
                           : sums + add_pairs(pairs);
#ifdef __x86_64__
    /* Without this barrier, GCC reorders the additions, computes all the products first, and spills
     * them. */
    __asm__("" : "+x"(sums));
#endif
    return sums;
}

INLINE ints dot_end(ints sums, ints start, byte_range range) {
    return range == NARROW ? start + add_pairs((shorts)sums) : sums;
}

#endif
