/* For instruction sets that multiply bytes only in pairs. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_PAIRS_H
#define GLOAM_BACKEND_CPU_KERNELS_PAIRS_H

#define ADDS_IN_PAIRS

#include "backend/cpu/kernels/vector.h"

enum { WIDE_FLIP = 0 };

typedef int16_t shorts __attribute__((vector_size(4 * LANES)));

/* Each short is the sum of two neighbouring products. Inputs are never -128, so it fits. */
INLINE shorts multiply_pairs(words weights, words inputs, byte_range);
/* Each word is the sum of its two shorts, times `factor`. */
INLINE ints add_pairs(shorts, int16_t factor);

INLINE ints make_offsets(words first_and_last) {
    return (ints) - (unsigned_shorts)first_and_last;
}

/* The sums of narrow weights stay in 16 bits until the end. They may wrap around on the way, since
 * with the bias taken off the result fits. */
INLINE ints dot_begin(const int32_t *offsets, int bias, byte_range range) {
    if (bias == 0)
        return (ints){0};
    words pairs = splat_word(offsets);
#ifdef __x86_64__
    /* Without this barrier, GCC multiplies a scalar and takes two more steps to make a vector. */
    __asm__("" : "+x"(pairs));
#endif
    return range == NARROW ? (ints)((unsigned_shorts)pairs * (uint16_t)bias)
                           : add_pairs((shorts)pairs, (int16_t)bias);
}

INLINE ints add_products(ints sums, shorts pairs, byte_range range) {
    return range == NARROW ? (ints)((unsigned_shorts)sums + (unsigned_shorts)pairs)
                           : sums + add_pairs(pairs, 1);
}

INLINE ints dot_step(ints sums, words weights, const int8_t *inputs, ptrdiff_t word,
                     byte_range range) {
    sums = add_products(sums, multiply_pairs(weights, splat_word(inputs + 4 * word), range), range);
#ifdef __x86_64__
    /* Without this barrier, GCC reorders the additions, computes all the products first, and spills
     * them. */
    __asm__("" : "+x"(sums));
#endif
    return sums;
}

INLINE ints dot_end(ints sums, byte_range range) {
    return range == NARROW ? add_pairs((shorts)sums, 1) : sums;
}

#endif
