/* What the decoders of the grid types share. Their runs are TRANSPOSED: word k of a half has
 * weights k, 4 + k, 8 + k and 12 + k, which lie at the same bits of the entries' bytes.
 *
 * Each reads a whole block's indices, signs and scales, and leaves the weights to a loop over the
 * runs. Where that loop is long, it stays rolled to fit the cache of decoded instructions. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_GRID_FIELDS_H
#define GLOAM_BACKEND_CPU_KERNELS_GRID_FIELDS_H

#include "backend/cpu/kernels/runs.h"

INLINE floats read_scale(const block_stream *s, float factor) {
    words head[4];
    read_4_words(head, s, 0);
    return factor * low_f16(head[0]);
}

INLINE void read_16_words(words w[BLOCK_RUNS][2], const block_stream *s, size_t offset) {
    FOR_UNROLLED (size_t first = 0; first < 16; first += 8) {
        words eight[8];
        read_8_words(eight, s, offset + 4 * first);
        FOR_UNROLLED (size_t i = 0; i < 8; i++)
            w[(first + i) / 2][i % 2] = eight[i];
    }
}

INLINE floats odd_scale(floats d, words number) {
    return multiply_add(to_floats((ints)number), d + d, d);
}

/* The two bytes of `w` for a half of a run, as the halves of a word. */
INLINE words two_bytes(words w, int half) {
    return pick_in_words(w, (0x01000100U * NO_BYTE) | (0x00010000U + 0x00020002U * half));
}

/* The `n_bits` at bits `first` and `first + step` of a string of words, moved to bit `to` of the
 * two halves. Both lie in one word, and `to` is 7 or more. A field in the word's last byte is
 * picked with a stray one, which the mask drops. */
INLINE words two_fields(const words *w, int first, int step, int n_bits, int to) {
    const uint32_t a = first % 32, b = a + step;
    const words pairs =
        pick_in_words(w[first / 32], 0x01000100 + a / 8 * 0x0101 + b / 8 * 0x01010000);
    return multiply_shorts(pairs, 1U << (to - a % 8) | 0x10000U << (to - b % 8)) &
           0x00010001U * ((1U << n_bits) - 1) << to;
}

/* A run's signs from seven in each byte. The eighth makes their parity even. */
INLINE words complete_signs(words sevens) {
    const words parities = splat_table(0x8000008000808000, 0x0080800080000080);
    return sevens | pick_bytes(parities, (sevens ^ sevens >> 4) & 0x0F0F0F0F);
}

/* The same from four 7-bit fields. */
INLINE words unpack_signs(words packed) {
    const words pairs = (packed & 0x3FFF) | (packed << 2 & 0x3FFF0000);
    return complete_signs(pairs + (pairs & 0x3F803F80));
}

/* The signs of a half, four in each byte. */
INLINE words spread_signs(words signs, int half) {
    const words eights = two_bytes(signs, half);
    return (eights | eights << 4) & 0x0F0F0F0F;
}

#endif
