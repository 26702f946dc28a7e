/* Block decoders for the trellis types of quant/subblocks.h. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_TRELLIS_DECODERS_H
#define GLOAM_BACKEND_CPU_KERNELS_TRELLIS_DECODERS_H

#include "backend/cpu/kernels/table_decoders.h"

/* The levels of weights `first` and `first + 1` after a start, plus TRELLIS_MEAN, in two bytes. A
 * dot product with ones adds up a state's bytes. Each state is a multiple of the start, so that no
 * multiplication waits for another. */
INLINE words trellis_pair(words start, int first) {
    static const int8_t ones[RUN] = {1, 1, 1, 1};
    uint32_t factor = TRELLIS_MULTIPLIER;
    FOR_UNROLLED (int i = 0; i < first; i++)
        factor *= TRELLIS_MULTIPLIER;
    const ints zero = {0};
    const ints second =
        dot_step(zero, start * (factor * TRELLIS_MULTIPLIER) & TRELLIS_MASK, ones, 0, NARROW);
    const ints both =
        dot_step((ints)((words)second << 8), start * factor & TRELLIS_MASK, ones, 0, NARROW);
    return (words)dot_end(both, NARROW);
}

/* Sets the words of a run that come from seed `index`, of `n_words` each. */
INLINE void grow_seed(weight_run *run, int index, int n_words, words seed) {
    const words start = seed + TRELLIS_OFFSET;
    FOR_UNROLLED (int k = 0; k < n_words; k++)
        run->bytes[index * n_words + k] =
            add_bytes(trellis_pair(start, 4 * k) | trellis_pair(start, 4 * k + 2) << 16,
                      repeat_byte((uint8_t)(WIDE_FLIP - TRELLIS_MEAN)));
}

/* The level of IQ4_NL that the low nibble of each word names. */
INLINE floats iq4_level_of(words nibble) {
    return to_floats((ints)(pick_bytes(level_table(iq4_levels, 16, 0), nibble & 15) << 24) >> 24);
}

INLINE void decode_iq1_kt(block_stream *s) {
    words sc[4], ql[8], qh[4];
    read_4_words(sc, s, 0);
    read_8_words(ql, s, offsetof(block_iq1_kt, ql));
    read_4_words(qh, s, offsetof(block_iq1_kt, qh));
    const floats d = (floats)s->row_start;
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        weight_run run;
        const words scale = bits_at(sc, 8 * j, 8);
        const words high =
            (qh[j % 4] >> j / 4 * 4 & 0x0F0F0F0F) | flagged_bytes(16, scale, 0, 4, 1);
        FOR_UNROLLED (int i = 0; i < 4; i++)
            grow_seed(&run, i, 2, bits_at(ql + j, 8 * i, 8) | bits_at(&high, 8 * i, 8) << 8);
        run.scales[0] = d * iq4_level_of(scale);
        emit(s, &run);
    }
}

/* Gives signed bytes, XORed with WIDE_FLIP, the sign in bit `bit` of each byte of `signs`. */
INLINE words with_signs(words levels, words signs, int bit) {
    const bytes plain = (bytes)(levels ^ WIDE_FLIP_WORD);
    return choose_bytes((words)plain ^ signs << (7 - bit), 7, (words)-plain, (words)plain) ^
           WIDE_FLIP_WORD;
}

INLINE void decode_iq2_or_iq3_kt(block_stream *s, tensor_type type) {
    words sc[4], seeds[16], signs[8];
    read_4_words(sc, s, 0);
    FOR_ROLLED (size_t half = 0; half < 2; half++)
        read_8_words(seeds + 8 * half, s, offsetof(block_iq2_kt, seeds) + 32 * half);
    if (type == TYPE_IQ3_KT)
        read_8_words(signs, s, offsetof(block_iq3_kt, sg));
    const floats d = (floats)s->row_start * trellis_gain(type);
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        weight_run run;
        FOR_UNROLLED (int i = 0; i < 4; i++)
            grow_seed(&run, i, 2, bits_at(seeds + 2 * (size_t)j, 16 * i, 16));
        if (type == TYPE_IQ3_KT)
            FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
                run.bytes[k] = with_signs(run.bytes[k], signs[k], j);
        const words scale = sc[0] >> (j % 4 * 8 + j / 4 * 4) & 15;
        run.scales[0] = d * (type == TYPE_IQ3_KT ? to_floats((ints)scale) : iq4_level_of(scale));
        emit(s, &run);
    }
}

INLINE void decode_iq2_kt(block_stream *s) {
    decode_iq2_or_iq3_kt(s, TYPE_IQ2_KT);
}

INLINE void decode_iq3_kt(block_stream *s) {
    decode_iq2_or_iq3_kt(s, TYPE_IQ3_KT);
}

INLINE void decode_iq4_kt(block_stream *s) {
    words block[sizeof(block_iq4_kt) / 4];
    FOR_ROLLED (size_t at = 0; at < sizeof(block_iq4_kt); at += 32)
        read_8_words(block + at / 4, s, at);
    const words *ql = block + offsetof(block_iq4_kt, ql) / 4;
    const words *qh = block + offsetof(block_iq4_kt, qh) / 4;
    const floats d = (floats)s->row_start;
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        weight_run run;
        const words u = block[j];
        FOR_UNROLLED (int i = 0; i < RUN_WORDS; i++) {
            const words middle = qh[j % 4 * 2 + i / 4] >> j / 4 * 4;
            grow_seed(&run, i, 1,
                      bits_at(ql + 2 * (size_t)j, 8 * i, 8) |
                          (shift_bits(middle, i % 4 * 8, 8) & 0x0F00) |
                          (shift_bits(u, 8 + 3 * i, 12) & 0x7000) | (u & 1) << 15);
        }
        run.scales[0] = d * to_floats((ints)bits_at(&u, 1, 7) - 64);
        emit(s, &run);
    }
}

#endif
