/* Block decoders for the table types of quant/subblocks.h. There are many of them, so their outer
 * loops stay rolled, which keeps the build short. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_TABLE_DECODERS_H
#define GLOAM_BACKEND_CPU_KERNELS_TABLE_DECODERS_H

#include "backend/cpu/grids.h"
#include "backend/cpu/kernels/decoders.h"
#include "quant/subblocks.h"

typedef int8_t signed_bytes __attribute__((vector_size(4 * LANES)));

/* The word that each row starts with. */
INLINE words row_start(const block_stream *s) {
    words w[4];
    FOR_UNROLLED (int i = 0; i < 4; i++)
        w[i] = load_quads(s->rows + i, 0);
    transpose_quads(w);
    return w[0];
}

INLINE words add_bytes(words a, words b) {
    return (words)((bytes)a + (bytes)b);
}

INLINE words repeat_byte(uint8_t byte) {
    return 0x01010101U * byte + (words){0};
}

/* A table for pick_bytes: `n` levels, repeated, with a bias added. */
INLINE words level_table(const void *levels, size_t n, uint8_t bias) {
    uint64_t halves[2];
    FOR_UNROLLED (size_t at = 0; at < sizeof halves; at += n)
        memcpy((uint8_t *)halves + at, levels, n);
    return add_bytes(splat_table(halves[0], halves[1]), repeat_byte(bias));
}

/* Each byte is that of `yes` if its bit `bit` is set in `selector`, and else that of `no`. */
INLINE words choose_bytes(words selector, int bit, words yes, words no) {
    const signed_bytes is_set = (signed_bytes)(selector << (7 - bit)) < 0;
    return (words)((is_set & (signed_bytes)yes) | (~is_set & (signed_bytes)no));
}

/* All ones in the lanes whose word has that bit. */
INLINE words lanes_with_bit(words w, int bit) {
    return (words)((ints)(w << (31 - bit)) >> 31);
}

/* Raises the levels of each part of a run whose bit is set, from bit `first` of `extra` on. */
INLINE void shift_levels(weight_run *run, int n_parts, words extra, int first, tensor_type type) {
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
        const words shifted = lanes_with_bit(extra, first + k * n_parts / RUN_WORDS);
        run->bytes[k] =
            add_bytes(run->bytes[k], shifted & repeat_byte(table_format_of(type).shift));
    }
}

/* ---- Two bits ---- */

/* The four levels are -31 + 2 * (0, 9, 16, 24), and the latter are narrow. A nibble holds the codes
 * of two runs, so it is masked once and looked up in a table for each. */
INLINE void take_iq2_levels(weight_run *run, const words qs[8], int j) {
    const words table = j % 2 ? splat_table(0x0909090900000000, 0x1818181810101010)
                              : splat_table(0x1810090018100900, 0x1810090018100900);
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
        run->bytes[k] = pick_bytes(table, move_bits(qs[k], j / 2 * 4, 0, 4));
}

INLINE void set_iq2_scale(const block_stream *s, weight_run *run, int part, floats scale,
                          words shifted) {
    const float lowest = (float)(31 - 2 * s->shape.bias);
    run->scales[part] = 2 * scale;
    run->mins[part] = scale * choose((ints)shifted, splat(lowest - 5), splat(lowest));
}

INLINE void decode_iq2_k(block_stream *s) {
    words head[4], qs[8];
    read_4_words(head, s, 0);
    const floats d = low_f16(head[0]);
    FOR_ROLLED (size_t half = 0; half < 2; half++) {
        read_8_words(qs, s, offsetof(block_iq2_k, qs) + 32 * half);
        const words extra = head[0] >> (16 + 8 * half), sl = head[1 + half];
        FOR_UNROLLED (int j = 0; j < 4; j++) {
            weight_run run;
            take_iq2_levels(&run, qs, j);
            FOR_UNROLLED (int i = 2 * j; i < 2 * j + 2; i++)
                set_iq2_scale(s, &run, i % 2, d * (number_at(&sl, 4 * i, 4) - 8),
                              lanes_with_bit(extra, i));
            emit(s, &run);
        }
    }
}

INLINE void decode_iq2_ks(block_stream *s) {
    words head[4], qs[8];
    read_4_words(head, s, 0);
    const floats d = low_f16(row_start(s));
    words extra = head[0], sl = head[0] >> 16;
    FOR_ROLLED (size_t half = 0; half < 2; half++, extra >>= 4, sl = head[1]) {
        read_8_words(qs, s, offsetof(block_iq2_ks, qs) + 32 * half);
        FOR_UNROLLED (int j = 0; j < 4; j++) {
            weight_run run;
            take_iq2_levels(&run, qs, j);
            const words scale = bits_at(&sl, 4 * j, 4) | (~lanes_with_bit(extra, 8 + j) << 4);
            set_iq2_scale(s, &run, 0, d * to_floats((ints)scale), lanes_with_bit(extra, j));
            emit(s, &run);
        }
    }
}

/* Bytes 0, 2, 4, 6, then 1, 3, 5, 7 of each 8, so that pairs of weights come out TRANSPOSED. */
INLINE void read_pair_codes(words w[4], const block_stream *s, size_t offset) {
    FOR_UNROLLED (int i = 0; i < 4; i++)
        w[i] = pick_bytes(load_quads(s->rows + i, s->at + offset),
                          splat_table(0x0705030106040200, 0x0F0D0B090E0C0A08));
    transpose_quads(w);
}

INLINE void decode_iq2_kl(block_stream *s) {
    words head[4], qh[4], qs[4], tables[2][2];
    FOR_UNROLLED (size_t i = 0; i < 4; i++) {
        const words pairs = level_table(iq2_kl_pairs + i % 2 * 16, 16, 0);
        tables[i / 2][i % 2] = pick_bytes(level_table(iq3_k_levels, 8, GRID_BIAS),
                                          move_bits(pairs, (int)i / 2 * 4, 0, 4));
    }
    read_4_words(head, s, 0);
    read_pair_codes(qh, s, offsetof(block_iq2_kl, qh));
    const floats d = low_f16(row_start(s));
    const words sl = head[0] >> 16 | head[1] << 16;
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j += 2) {
        read_pair_codes(qs, s, offsetof(block_iq2_kl, qs) + 8 * (size_t)j);
        FOR_UNROLLED (int odd = 0; odd < 2; odd++) {
            weight_run run;
            FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
                const words low = move_bits(qs[k / 2], 4 * odd, 0, 4);
                run.bytes[k] = choose_bytes(qh[k / 2], j + odd, pick_bytes(tables[k % 2][1], low),
                                            pick_bytes(tables[k % 2][0], low));
            }
            const words scale =
                (sl >> ((j + odd) % 4 * 8 + j / 4 * 4) & 15) | (head[0] >> 2 * (j + odd) & 3) << 4;
            run.scales[0] = d * to_floats((ints)scale - 32);
            emit(s, &run);
        }
    }
}

/* ---- Three bits ---- */

/* Run `j` of four, whose third bits are in the low nibbles of `qh`. */
INLINE void take_iq3_levels(weight_run *run, const words qs[8], const words qh[8], int j) {
    const words table = level_table(iq3_k_levels, 8, GRID_BIAS);
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
        run->bytes[k] =
            pick_bytes(table, move_bits(qs[k], 2 * j, 0, 2) | move_bits(qh[k], j, 2, 1));
}

INLINE void drop_low_nibbles(words w[8]) {
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
        w[k] >>= 4;
}

INLINE void decode_iq3_k(block_stream *s) {
    words head[4], qh[8], qs[8];
    read_4_words(head, s, 0);
    read_8_words(qh, s, offsetof(block_iq3_k, qh));
    const floats d = low_f16(head[0]);
    FOR_ROLLED (size_t half = 0; half < 2; half++, drop_low_nibbles(qh)) {
        read_8_words(qs, s, offsetof(block_iq3_k, qs) + 32 * half);
        const words extra = head[0] >> (16 + 8 * half), signs = head[1] >> 8 * half;
        const words sl = head[1 + half] >> 16 | head[2 + half] << 16;
        FOR_UNROLLED (int j = 0; j < 4; j++) {
            weight_run run;
            take_iq3_levels(&run, qs, qh, j);
            shift_levels(&run, 2, extra, 2 * j, TYPE_IQ3_K);
            FOR_UNROLLED (int i = 2 * j; i < 2 * j + 2; i++) {
                const floats size = multiply_add(number_at(&sl, 4 * i, 4), 2 * d, d);
                run.scales[i % 2] = (floats)((words)size ^ signs >> i << 31);
            }
            emit(s, &run);
        }
    }
}

INLINE void decode_iq3_ks(block_stream *s) {
    words head[4], qh[8], qs[8];
    read_4_words(head, s, 0);
    read_8_words(qh, s, offsetof(block_iq3_ks, qh));
    const floats d = low_f16(row_start(s));
    words flags = head[0], sl = head[0] >> 16 | head[1] << 16;
    FOR_ROLLED (size_t half = 0; half < 2; half++, flags >>= 4, sl >>= 4, drop_low_nibbles(qh)) {
        read_8_words(qs, s, offsetof(block_iq3_ks, qs) + 32 * half);
        FOR_UNROLLED (int j = 0; j < 4; j++) {
            weight_run run;
            take_iq3_levels(&run, qs, qh, j);
            shift_levels(&run, 1, flags, 8 + j, TYPE_IQ3_KS);
            const words scale = bits_at(&sl, 8 * j, 4) | (~lanes_with_bit(flags, j) << 4);
            run.scales[0] = d * to_floats((ints)scale);
            emit(s, &run);
        }
    }
}

/* ---- Four to six bits ---- */

/* Run j's scales and shifts, from the first 16 bytes of IQ4_K or IQ5_K. */
INLINE void finish_k_run(weight_run *run, const words head[4], floats d, int j, tensor_type type) {
    shift_levels(run, 2, head[0], 16 + 2 * j, type);
    FOR_UNROLLED (int part = 0; part < 2; part++) {
        const int i = 2 * j + part;
        const words scale = bits_at(head + 2, 4 * i, 4) | (head[1] >> 2 * i & 3) << 4;
        run->scales[part] = d * to_floats((ints)scale - 32);
    }
}

/* The same from the low byte of `scale`, in IQ4_KS and its relatives. */
INLINE void finish_ks_run(weight_run *run, words scale, floats d, tensor_type type) {
    shift_levels(run, 1, scale, 0, type);
    run->scales[0] = d * to_floats((ints)(scale & 254) - 127);
}

INLINE void take_iq4_levels(weight_run *run, const words qs[4]) {
    split_nibbles(run, qs);
    translate_nibbles(run, iq4_levels, WIDE_FLIP);
}

INLINE void decode_iq4_k(block_stream *s) {
    words head[4], qs[4];
    read_4_words(head, s, 0);
    const floats d = low_f16(head[0]);
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        weight_run run;
        read_4_words(qs, s, offsetof(block_iq4_k, qs) + 16 * (size_t)j);
        take_iq4_levels(&run, qs);
        finish_k_run(&run, head, d, j, TYPE_IQ4_K);
        emit(s, &run);
    }
}

INLINE void decode_iq4_ks(block_stream *s) {
    words head[4], qs[4];
    read_4_words(head, s, 0);
    const floats d = (floats)row_start(s);
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        weight_run run;
        read_4_words(qs, s, offsetof(block_iq4_ks, qs) + 16 * (size_t)j);
        take_iq4_levels(&run, qs);
        finish_ks_run(&run, bits_at(head, 8 * j, 8), d, TYPE_IQ4_KS);
        emit(s, &run);
    }
}

INLINE void decode_iq4_kss(block_stream *s) {
    const floats d = (floats)row_start(s);
    FOR_ROLLED (size_t j = 0; j < BLOCK_RUNS; j++) {
        weight_run run;
        words qs[4], spare_bits = {0};
        read_4_words(qs, s, 16 * j);
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            const words codes = qs[i] & 0xFFFEFFFE;
            spare_bits |= (qs[i] ^ codes) << 2 * i;
            qs[i] = codes ^ codes >> 1;
        }
        take_iq4_levels(&run, qs);
        finish_ks_run(&run, spare_bits | spare_bits >> 15, d, TYPE_IQ4_KSS);
        emit(s, &run);
    }
}

/* One of 32 levels, by a nibble and by bit `bit` of `high`. */
INLINE words pick_of_32(const int8_t levels[32], words low, words high, int bit) {
    return choose_bytes(high, bit, pick_bytes(level_table(levels + 16, 16, WIDE_FLIP), low),
                        pick_bytes(level_table(levels, 16, WIDE_FLIP), low));
}

INLINE void decode_iq5(block_stream *s, tensor_type type, size_t first_qs) {
    words head[4], qh[8], qs[8];
    read_4_words(head, s, 0);
    read_8_words(qh, s, first_qs + 128);
    const floats d = type == TYPE_IQ5_K ? low_f16(head[0]) : (floats)row_start(s);
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j += 2) {
        read_8_words(qs, s, first_qs + 16 * (size_t)j);
        FOR_UNROLLED (int odd = 0; odd < 2; odd++) {
            weight_run run;
            FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
                run.bytes[k] =
                    pick_of_32(iq5_k_levels, move_bits(qs[k], 4 * odd, 0, 4), qh[k], j + odd);
            if (type == TYPE_IQ5_K)
                finish_k_run(&run, head, d, j + odd, type);
            else
                finish_ks_run(&run, bits_at(head, 8 * (j + odd), 8), d, type);
            emit(s, &run);
        }
    }
}

INLINE void decode_iq5_k(block_stream *s) {
    decode_iq5(s, TYPE_IQ5_K, offsetof(block_iq5_k, qs));
}

INLINE void decode_iq5_ks(block_stream *s) {
    decode_iq5(s, TYPE_IQ5_KS, offsetof(block_iq5_ks, qs));
}

INLINE void decode_iq6_k(block_stream *s) {
    words head[4], sc[4], qh[8] = {{0}}, qs[8];
    read_4_words(head, s, 0);
    read_4_words(sc, s, offsetof(block_iq6_k, sc));
    const floats d = low_f16(head[0]);
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j += 2) {
        if (j % 4 == 0)
            read_8_words(qh, s, offsetof(block_iq6_k, qh) + 8 * (size_t)j);
        read_8_words(qs, s, offsetof(block_iq6_k, qs) + 16 * (size_t)j);
        FOR_UNROLLED (int odd = 0; odd < 2; odd++) {
            weight_run run;
            const int bit = 2 * (j % 4 + odd);
            FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
                const words low = move_bits(qs[k], 4 * odd, 0, 4);
                run.bytes[k] =
                    choose_bytes(qh[k], bit + 1, pick_of_32(iq6_k_levels + 32, low, qh[k], bit),
                                 pick_of_32(iq6_k_levels, low, qh[k], bit));
            }
            shift_levels(&run, 2, head[0], 16 + 2 * (j + odd), TYPE_IQ6_K);
            set_signed_scales(&run, d, sc + j / 2, odd);
            emit(s, &run);
        }
    }
}

INLINE void decode_q6_0(block_stream *s) {
    weight_run run;
    words head[4];
    read_small_block(&run, head, s, offsetof(block_q6_0, qs));
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
        const words qh = head[k % 2] >> 16 | head[k % 2 + 1] << 16;
        run.bytes[k] +=
            move_bits(qh, k / 2 % 2 * 4 + k / 4 * 2, 4, 2) + repeat_byte(GRID_BIAS - 32);
    }
    emit(s, &run);
}

/* As nvfp4_scale, but 128 times smaller. */
INLINE floats small_nvfp4_scale(words byte) {
    return low_f16((byte & 0x7F) << 7 & (words)(byte != 0x7F));
}

INLINE void decode_nvfp4(block_stream *s) {
    words head[4], qs[8];
    read_4_words(head, s, 0);
    read_8_words(qs, s, offsetof(block_nvfp4, qs));
    const floats d = 128 * (floats)row_start(s);
    FOR_UNROLLED (int j = 0; j < 2; j++) {
        weight_run run;
        FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
            run.bytes[k] = move_bits(qs[4 * j + k / 4 * 2 + k % 2], k / 2 % 2 * 4, 0, 4);
        translate_nibbles(&run, mxfp4_levels, s->shape.bias);
        FOR_UNROLLED (int part = 0; part < 2; part++)
            run.scales[part] = d * small_nvfp4_scale(bits_at(head, 16 * j + 8 * part, 8));
        emit(s, &run);
    }
}

#endif
