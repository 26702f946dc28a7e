/* Block decoders for the types that store their weights as plain bits or as nibbles of a table. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_DECODERS_H
#define GLOAM_BACKEND_CPU_KERNELS_DECODERS_H

#include "backend/cpu/kernels/runs.h"
#include "quant/blocks.h"
#include "quant/codebooks.h"

#ifdef HAS_AVX2_DOTS
#include "backend/cpu/kernels/avx2_dots.h"
#endif

#define WIDE_FLIP_WORD (0x01010101U * WIDE_FLIP)

/* 16 bytes, each holding weights i and i + 16. */
INLINE void split_nibbles(weight_run *run, const words packed[4]) {
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
        run->bytes[k] = move_bits(packed[k % 4], 4 * (k / 4), 0, 4);
}

INLINE void translate_nibbles(weight_run *run, const int8_t levels[16], uint8_t bias) {
    uint64_t halves[2];
    memcpy(halves, levels, sizeof halves);
    const words table = (words)((bytes)splat_table(halves[0], halves[1]) + bias);
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
        run->bytes[k] = pick_bytes(table, run->bytes[k]);
}

/* Five-bit weights with a min are given a bias too, since that makes them narrow. */
INLINE void allow_for_bias(weight_run *run, run_shape shape) {
    if (shape.has_mins && shape.bias)
        run->mins[0] = multiply_add(run->scales[0], splat((float)-shape.bias), run->mins[0]);
}

/* A block of one run: its nibbles and first words. Most begin with a scale and an offset. */
INLINE void read_small_block(weight_run *run, words head[4], const block_stream *s, size_t qs) {
    words packed[4];
    read_4_words(head, s, 0);
    read_4_words(packed, s, qs);
    split_nibbles(run, packed);
    run->scales[0] = low_f16(head[0]);
    run->mins[0] = -low_f16(head[0] >> 16);
}

INLINE void decode_q8_0(block_stream *s) {
    weight_run run;
    words head[4];
    read_4_words(head, s, 0);
    read_8_words(run.bytes, s, offsetof(block_q8_0, qs));
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
        run.bytes[k] ^= WIDE_FLIP_WORD;
    run.scales[0] = low_f16(head[0]);
    emit(s, &run);
}

/* Fifth bits, if there are any, lie just before the nibbles. */
INLINE void decode_q4_or_q5(block_stream *s, size_t qs, bool has_fifth_bit) {
    weight_run run;
    words head[4];
    read_small_block(&run, head, s, qs);
    if (has_fifth_bit)
        FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
            const int byte = (int)qs - 4 + k / 2;
            run.bytes[k] |= flagged_bytes(16, head[byte / 4], byte % 4, k % 2 * 4, 1);
        }
    allow_for_bias(&run, s->shape);
    emit(s, &run);
}

INLINE void decode_q4_0(block_stream *s) {
    decode_q4_or_q5(s, offsetof(block_q4_0, qs), false);
}

INLINE void decode_q4_1(block_stream *s) {
    decode_q4_or_q5(s, offsetof(block_q4_1, qs), false);
}

INLINE void decode_q5_0(block_stream *s) {
    decode_q4_or_q5(s, offsetof(block_q5_0, qs), true);
}

INLINE void decode_q5_1(block_stream *s) {
    decode_q4_or_q5(s, offsetof(block_q5_1, qs), true);
}

INLINE void decode_iq4_nl(block_stream *s) {
    weight_run run;
    words head[4];
    read_small_block(&run, head, s, offsetof(block_iq4_nl, qs));
    translate_nibbles(&run, iq4_levels, WIDE_FLIP);
    emit(s, &run);
}

INLINE void decode_mxfp4(block_stream *s) {
    weight_run run;
    words head[4];
    read_small_block(&run, head, s, offsetof(block_mxfp4, qs));
    translate_nibbles(&run, mxfp4_levels, s->shape.bias);
    /* The two smallest scales are subnormal. */
    const words e = bits_at(head, 0, 8);
    run.scales[0] = choose((ints)e < 2, (floats)((e + 1) << 21), (floats)((e - 1) << 23));
    emit(s, &run);
}

/* Sets the run to a field of each byte, and returns the factor for its scale. Where weights may
 * fill a byte, it is cheaper to leave them where they are and shrink the scale. */
INLINE float take_field(weight_run *run, const words packed[8], int first, int n_bits) {
    const int place = WIDE_FLIP ? first : 0;
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
        run->bytes[k] = move_bits(packed[k], first, place, n_bits);
    return 1.0F / (float)(1 << place);
}

INLINE void decode_q2_k(block_stream *s) {
    words sc[4], tail[4], qs[8];
    read_4_words(sc, s, offsetof(block_q2_k, sc));
    read_4_words(tail, s, sizeof(block_q2_k) - 16);
    const floats d = low_f16(tail[3]), dmin = low_f16(tail[3] >> 16);
    FOR_UNROLLED (int j = 0; j < 8; j++) {
        if (j % 4 == 0)
            read_8_words(qs, s, offsetof(block_q2_k, qs) + 8 * (size_t)j);
        weight_run run;
        const floats scale = d * take_field(&run, qs, 2 * (j % 4), 2);
        FOR_UNROLLED (int part = 0; part < 2; part++) {
            run.scales[part] = scale * number_at(sc, 16 * j + 8 * part, 4);
            run.mins[part] = dmin * number_at(sc, 16 * j + 8 * part + 4, 4);
        }
        emit(s, &run);
    }
}

/* Sixteen signed bytes, two for each run. */
INLINE void set_signed_scales(weight_run *run, floats d, const words sc[4], int j) {
    FOR_UNROLLED (int part = 0; part < 2; part++)
        run->scales[part] =
            d * to_floats((ints)(sc[j / 2] << (24 - 16 * (j % 2) - 8 * part)) >> 24);
}

INLINE void decode_q3_k(block_stream *s) {
    words tail[4], packed[3], sc[4], qh[8], qs[8];
    read_4_words(tail, s, sizeof(block_q3_k) - 16);
    const floats d = low_f16(tail[3] >> 16);
    FOR_UNROLLED (int i = 0; i < 3; i++)
        packed[i] = (tail[i] >> 16) | (tail[i + 1] << 16);
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        const words low = move_bits(packed[i % 2], 4 * (i / 2), 0, 4);
        sc[i] = (words)((bytes)(low | move_bits(packed[2], 2 * i, 4, 2)) - 32);
    }
    read_8_words(qh, s, offsetof(block_q3_k, qh));
    FOR_UNROLLED (int j = 0; j < 8; j++) {
        if (j % 4 == 0)
            read_8_words(qs, s, offsetof(block_q3_k, qs) + 8 * (size_t)j);
        weight_run run;
        FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
            run.bytes[k] = move_bits(qs[k], 2 * (j % 4), 0, 2) | move_bits(qh[k], j, 2, 1);
        set_signed_scales(&run, d, sc, j);
        emit(s, &run);
    }
}

/* Q5_K is Q4_K with a fifth bit, and has the same first 16 bytes. */
INLINE void decode_q4_k_or_q5_k(block_stream *s, bool has_fifth_bit) {
    words head[4], qh[8], qs[8];
    read_4_words(head, s, 0);
    const floats d = low_f16(head[0]), dmin = low_f16(head[0] >> 16);
    const words scales[2] = {move_bits(head[1], 0, 0, 6),
                             move_bits(head[3], 0, 0, 4) | move_bits(head[1], 6, 4, 2)};
    const words mins[2] = {move_bits(head[2], 0, 0, 6),
                           move_bits(head[3], 4, 0, 4) | move_bits(head[2], 6, 4, 2)};
#ifdef HAS_AVX2_DOTS
    if (!has_fifth_bit && !s->unpacking) {
        dot_q4_k_block(s, d, dmin, scales, mins);
        return;
    }
#endif
    if (has_fifth_bit)
        read_8_words(qh, s, offsetof(block_q5_k, qh));
    const size_t first_qs = has_fifth_bit ? offsetof(block_q5_k, qs) : offsetof(block_q4_k, qs);
    FOR_UNROLLED (int j = 0; j < 8; j++) {
        if (j % 2 == 0)
            read_8_words(qs, s, first_qs + 16 * (size_t)j);
        weight_run run;
        floats scale = d;
        if (has_fifth_bit)
            FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
                run.bytes[k] = move_bits(qs[k], 4 * (j % 2), 0, 4) | move_bits(qh[k], j, 4, 1);
        else
            scale *= take_field(&run, qs, 4 * (j % 2), 4);
        run.scales[0] = scale * number_at(scales, 8 * j, 8);
        run.mins[0] = dmin * number_at(mins, 8 * j, 8);
        allow_for_bias(&run, s->shape);
        emit(s, &run);
    }
}

INLINE void decode_q4_k(block_stream *s) {
    decode_q4_k_or_q5_k(s, false);
}

INLINE void decode_q5_k(block_stream *s) {
    decode_q4_k_or_q5_k(s, true);
}

INLINE void decode_q6_k(block_stream *s) {
    words sc[4], tail[4], qh[8], ql[2][8];
    read_4_words(sc, s, offsetof(block_q6_k, sc));
    read_4_words(tail, s, sizeof(block_q6_k) - 16);
    const floats d = low_f16(tail[3] >> 16);
#ifdef HAS_AVX2_DOTS
    if (!s->unpacking) {
        dot_q6_k_block(s, d, sc);
        return;
    }
#endif
    FOR_UNROLLED (int j = 0; j < 8; j++) {
        if (j % 4 == 0)
            read_8_words(qh, s, offsetof(block_q6_k, qh) + 8 * (size_t)j);
        if (j % 4 < 2)
            read_8_words(ql[j % 2], s, 64 * (size_t)(j / 4) + 32 * (size_t)(j % 2));
        weight_run run;
        FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
            run.bytes[k] = move_bits(ql[j % 2][k], 4 * (j / 2 % 2), 0, 4) |
                           move_bits(qh[k], 2 * (j % 4), 4, 2);
        set_signed_scales(&run, d, sc, j);
        emit(s, &run);
    }
}

INLINE void decode_iq4_xs(block_stream *s) {
    words head[4], qs[8];
    read_4_words(head, s, 0);
    const floats d = low_f16(head[0]);
    FOR_UNROLLED (int j = 0; j < 8; j++) {
        if (j % 2 == 0)
            read_8_words(qs, s, offsetof(block_iq4_xs, qs) + 16 * (size_t)j);
        weight_run run;
        split_nibbles(&run, j % 2 ? qs + 4 : qs);
        translate_nibbles(&run, iq4_levels, WIDE_FLIP);
        const words scale = bits_at(head, 32 + 4 * j, 4) | bits_at(head, 16 + 2 * j, 2) << 4;
        run.scales[0] = d * to_floats((ints)scale - 32);
        emit(s, &run);
    }
}

#endif
