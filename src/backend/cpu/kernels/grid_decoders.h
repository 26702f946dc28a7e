/* Block decoders for the types whose weights are entries of a grid. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_GRID_DECODERS_H
#define GLOAM_BACKEND_CPU_KERNELS_GRID_DECODERS_H

#include "backend/cpu/kernels/runs.h"
#include "quant/blocks.h"
#include "quant/codebooks.h"

/* A weight is first a byte that holds its level's number, and its sign in this bit. */
enum { SIGN_BIT = 3, GRID_BIAS = 64 };

#define LOOK_UP(grid, indices) look_up_shorts(grid, COUNT_OF(grid), indices)

/* Entry i is the bias plus `times` level i; from the sign bit on, `negative_times`. */
INLINE byte_table signed_levels(const int8_t *levels, int n_levels, int times, int negative_times) {
    byte_table table = {0};
    FOR_UNROLLED (int i = 0; i < n_levels; i++) {
        table[i] = (int8_t)(GRID_BIAS + times * levels[i]);
        table[i + (1 << SIGN_BIT)] = (int8_t)(GRID_BIAS + negative_times * levels[i]);
    }
    return table;
}

INLINE floats read_scale(const block_stream *s, float factor) {
    words head[4];
    read_4_words(head, s, 0);
    return factor * low_f16(head[0]);
}

INLINE floats odd_scale(floats d, words number) {
    return d * to_floats((ints)(2 * number + 1));
}

/* Bytes `first` and `first + 2` of each word, as its two halves. */
INLINE words alternate_bytes(words w, int first) {
    return (w >> (8 * first)) & 0x00FF00FF;
}

/* Bits that extend alternate_bytes: `n_bits` from bit `first` of w, and from two fields later. */
INLINE words high_bits(words w, int first, int n_bits) {
    const words low = w >> first, mask = ((1U << n_bits) - 1) + (words){0};
    return (low & mask) << 8 | ((low >> (2 * n_bits)) & mask) << 24;
}

/* The level numbers of group `group` of 8 weights, from half `half` of `entries`. */
INLINE void spread_eight(weight_run *run, int group, words entries, int half) {
    FOR_UNROLLED (int k = 0; k < 2; k++) {
        words w = bits_at(&entries, 16 * half + 8 * k, 8);
        w |= w << 12;
        run->bytes[2 * group + k] = (w | w << 6) & 0x03030303;
    }
}

/* The same for both halves, which are groups `first` and `first + 2`. */
INLINE void spread_alternate_eights(weight_run *run, int first, words entries) {
    spread_eight(run, first, entries, 0);
    spread_eight(run, first + 2, entries, 1);
}

/* Words `first` and `first + 2` of the run, from two entries of four 3-bit numbers. */
INLINE void spread_alternate_fours(weight_run *run, int first, words entries) {
    FOR_UNROLLED (int half = 0; half < 2; half++) {
        const words w = bits_at(&entries, 16 * half, 6) | bits_at(&entries, 16 * half + 6, 6) << 16;
        run->bytes[first + 2 * half] = (w | w << 5) & 0x07070707;
    }
}

/* Gives 7 sign bits in each byte the eighth, which makes their parity even. */
INLINE words complete_signs(words signs) {
    words parity = signs ^ signs << 4;
    parity ^= parity << 2;
    return signs | ((parity ^ parity << 1) & 0x80808080);
}

/* From a word of four 7-bit fields. */
INLINE words unpack_signs(words packed) {
    words signs = {0};
    FOR_UNROLLED (int i = 0; i < 4; i++)
        signs |= bits_at(&packed, 7 * i, 7) << (8 * i);
    return complete_signs(signs);
}

/* `signs` has a bit for each weight. */
INLINE void emit_signed(block_stream *s, weight_run *run, byte_table levels, words signs) {
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
        const words sign = spread_bits(bits_at(&signs, 4 * k, 4), SIGN_BIT);
        run->bytes[k] = look_up_bytes(levels, run->bytes[k] | sign);
    }
    emit(s, run);
}

INLINE void read_16_words(words w[16], const block_stream *s, size_t offset) {
    read_8_words(w, s, offset);
    read_8_words(w + 8, s, offset + 32);
}

INLINE void set_nibble_scales(weight_run *run, floats d, const words *sc, int j) {
    FOR_UNROLLED (int part = 0; part < 2; part++)
        run->scales[part] = odd_scale(d, bits_at(sc, 8 * j + 4 * part, 4));
}

INLINE void decode_iq2_xxs(block_stream *s) {
    const byte_table levels = signed_levels(iq2_levels, COUNT_OF(iq2_levels), 1, -1);
    const floats d = read_scale(s, 0.125F);
    words sub[16];
    read_16_words(sub, s, offsetof(block_iq2_xxs, sub));
    for (const words *w = sub; w < sub + 16; w += 2) {
        weight_run run;
        FOR_UNROLLED (int i = 0; i < 2; i++)
            spread_alternate_eights(&run, i, LOOK_UP(iq2_xxs_grid, alternate_bytes(w[0], i)));
        run.scales[0] = odd_scale(d, w[1] >> 28);
        emit_signed(s, &run, levels, unpack_signs(w[1]));
    }
}

INLINE void decode_iq2_xs(block_stream *s) {
    const byte_table levels = signed_levels(iq2_levels, COUNT_OF(iq2_levels), 1, -1);
    const floats d = read_scale(s, 0.125F);
    words qs[16], tail[4];
    read_16_words(qs, s, offsetof(block_iq2_xs, qs));
    read_4_words(tail, s, sizeof(block_iq2_xs) - 16);
    for (int j = 0; j < 8; j++) {
        weight_run run;
        words signs = {0};
        FOR_UNROLLED (int i = 0; i < 2; i++) {
            const words w = qs[2 * j + i], entries = LOOK_UP(iq2_xs_grid, w & 0x01FF01FF);
            spread_eight(&run, 2 * i, entries, 0);
            spread_eight(&run, 2 * i + 1, entries, 1);
            signs |= (bits_at(&w, 9, 7) | (w >> 25) << 8) << (16 * i);
        }
        set_nibble_scales(&run, d, tail + 2, j);
        emit_signed(s, &run, levels, complete_signs(signs));
    }
}

INLINE void decode_iq2_s(block_stream *s) {
    const byte_table levels = signed_levels(iq2_levels, COUNT_OF(iq2_levels), 1, -1);
    const floats d = read_scale(s, 0.125F);
    words qs[8], sg[8], tail[4];
    read_8_words(qs, s, offsetof(block_iq2_s, qs));
    read_8_words(sg, s, offsetof(block_iq2_s, sg));
    read_4_words(tail, s, offsetof(block_iq2_s, qh));
    for (int j = 0; j < 8; j++) {
        weight_run run;
        const words qh = bits_at(tail, 8 * j, 8);
        FOR_UNROLLED (int i = 0; i < 2; i++) {
            const words indices = alternate_bytes(qs[j], i) | high_bits(qh, 2 * i, 2);
            spread_alternate_eights(&run, i, LOOK_UP(iq2_s_grid, indices));
        }
        set_nibble_scales(&run, d, tail + 2, j);
        emit_signed(s, &run, levels, sg[j]);
    }
}

INLINE void decode_iq3_xxs(block_stream *s) {
    const byte_table levels = signed_levels(iq3_xxs_levels, COUNT_OF(iq3_xxs_levels), 1, -1);
    const floats d = read_scale(s, 0.25F);
    words qs[16], u[8];
    read_16_words(qs, s, offsetof(block_iq3_xxs, qs));
    read_8_words(u, s, offsetof(block_iq3_xxs, u));
    for (int j = 0; j < 8; j++) {
        weight_run run;
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            const words indices = alternate_bytes(qs[2 * j + i / 2], i % 2);
            spread_alternate_fours(&run, 4 * (i / 2) + i % 2, LOOK_UP(iq3_xxs_grid, indices));
        }
        run.scales[0] = odd_scale(d, u[j] >> 28);
        emit_signed(s, &run, levels, unpack_signs(u[j]));
    }
}

INLINE void decode_iq3_s(block_stream *s) {
    const byte_table levels = signed_levels(iq3_s_levels, COUNT_OF(iq3_s_levels), 1, -1);
    const floats d = read_scale(s, 1);
    words qs[16], qh[4], sg[8], tail[4];
    read_16_words(qs, s, offsetof(block_iq3_s, qs));
    read_4_words(qh, s, offsetof(block_iq3_s, qh));
    read_8_words(sg, s, offsetof(block_iq3_s, sg));
    read_4_words(tail, s, sizeof(block_iq3_s) - 16);
    for (int j = 0; j < 8; j++) {
        weight_run run;
        const words high = bits_at(qh, 8 * j, 8);
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            const int first = 4 * (i / 2) + i % 2;
            const words indices =
                alternate_bytes(qs[2 * j + i / 2], i % 2) | high_bits(high, first, 1);
            spread_alternate_fours(&run, first, LOOK_UP(iq3_s_grid, indices));
        }
        run.scales[0] = odd_scale(d, bits_at(tail + 3, 4 * j, 4));
        emit_signed(s, &run, levels, sg[j]);
    }
}

/* An IQ1 weight is, in eighths, 8 * level + 1 or 8 * level - 1. `nibbles` has one for each 8
 * weights: three high bits of their index, and that sign. */
INLINE void emit_iq1(block_stream *s, weight_run *run, words qs, words nibbles) {
    const byte_table shifts = {1, 1, 1, 0, 0, 0, 0, 0, -1, -1, -1};
    const byte_table levels = signed_levels(iq1_levels, COUNT_OF(iq1_levels), 8, 8) + shifts;
    FOR_UNROLLED (int i = 0; i < 2; i++) {
        const words indices = alternate_bytes(qs, i) | (high_bits(nibbles, 4 * i, 4) & 0x07000700);
        spread_alternate_eights(run, i, LOOK_UP(iq1_grid, indices));
    }
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
        const words negative = (words)((ints)(nibbles << (28 - 4 * (k / 2))) >> 31);
        run->bytes[k] = look_up_bytes(levels, run->bytes[k] | (negative & 0x01010101U << SIGN_BIT));
    }
    emit(s, run);
}

INLINE void decode_iq1_s(block_stream *s) {
    const floats d = read_scale(s, 0.125F);
    words qs[8], qh[4];
    read_8_words(qs, s, offsetof(block_iq1_s, qs));
    read_4_words(qh, s, offsetof(block_iq1_s, qh));
    for (int j = 0; j < 8; j++) {
        weight_run run;
        const words fields = bits_at(qh, 16 * j, 16);
        words nibbles = (fields >> 15) * 0x8888;
        FOR_UNROLLED (int i = 0; i < 4; i++)
            nibbles |= bits_at(&fields, 3 * i, 3) << (4 * i);
        run.scales[0] = odd_scale(d, bits_at(&fields, 12, 3));
        emit_iq1(s, &run, qs[j], nibbles);
    }
}

INLINE void decode_iq1_m(block_stream *s) {
    words qs[8], qh[4], tail[4], d_bits = {0};
    read_8_words(qs, s, offsetof(block_iq1_m, qs));
    read_4_words(qh, s, offsetof(block_iq1_m, qh));
    read_4_words(tail, s, sizeof(block_iq1_m) - 16);
    const words *sc = tail + 2;
    FOR_UNROLLED (int i = 0; i < 4; i++)
        d_bits |= bits_at(sc, 16 * i + 12, 4) << (4 * i);
    const floats d = 0.125F * low_f16(d_bits);
    for (int j = 0; j < 8; j++) {
        weight_run run;
        FOR_UNROLLED (int part = 0; part < 2; part++)
            run.scales[part] = odd_scale(d, bits_at(sc, 16 * (j / 2) + 6 * (j % 2) + 3 * part, 3));
        emit_iq1(s, &run, qs[j], bits_at(qh, 16 * j, 16));
    }
}

#endif
