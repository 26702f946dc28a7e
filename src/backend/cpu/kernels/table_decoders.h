/* Block decoders for the table types of quant/subblocks.h. There are many of them, so their outer
 * loops stay rolled, which keeps the build short. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_TABLE_DECODERS_H
#define GLOAM_BACKEND_CPU_KERNELS_TABLE_DECODERS_H

#include "backend/cpu/grids.h"
#include "backend/cpu/kernels/decoders.h"
#include "backend/cpu/kernels/open_runs.h"
#include "quant/subblocks.h"

typedef int8_t signed_bytes __attribute__((vector_size(4 * LANES)));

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

/* What a sub-block adds to its levels if that bit of `extra` is set, in each byte. */
INLINE words level_shift(words extra, int bit, tensor_type type) {
    return lanes_with_bit(extra, bit) & repeat_byte(table_format_of(type).shift);
}

INLINE floats signed_byte_at(words w, int index) {
    return to_floats((ints)(w << (24 - 8 * index)) >> 24);
}

/* Word `k` of 32 bytes, whose words are asked for in order. Where registers are few, the second 16
 * bytes are read only once they are needed. */
INLINE words read_word(words w[8], const block_stream *s, size_t offset, ptrdiff_t k) {
    if (N_REGISTERS > 16 && k == 0)
        read_8_words(w, s, offset);
    else if (N_REGISTERS <= 16 && k % 4 == 0)
        read_4_words(w + k, s, offset + 4 * k);
    return w[k];
}

/* ---- Two bits ---- */

/* Opens four runs from the 32 bytes at `offset`. The four levels are -31 + 2 * (0, 9, 16, 24), and
 * the latter are narrow. A nibble holds the codes of two runs, so it is masked once and looked up
 * in a table for each. */
INLINE void put_iq2_words(block_stream *s, open_run runs[4], size_t offset) {
    const words tables[2] = {splat_table(0x1810090018100900, 0x1810090018100900),
                             splat_table(0x0909090900000000, 0x1818181810101010)};
    words qs[8];
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
        const words codes = read_word(qs, s, offset, k);
        FOR_UNROLLED (int j = 0; j < 4; j++)
            put_word(s, runs, j, k, pick_bytes(tables[j % 2], move_bits(codes, j / 2 * 4, 0, 4)));
    }
}

/* `doubled` is twice the sub-block's scale. */
INLINE void set_iq2_scale(const block_stream *s, weight_run *run, int part, floats doubled,
                          words shifted) {
    const float lowest = 15.5F - (float)s->shape.bias;
    run->scales[part] = doubled;
    run->mins[part] = doubled * choose((ints)shifted, splat(lowest - 2.5F), splat(lowest));
}

INLINE void decode_iq2_k(block_stream *s) {
    words head[4];
    read_4_words(head, s, 0);
    const floats doubled = 2 * low_f16(head[0]);
    FOR_ROLLED (size_t half = 0; half < 2; half++) {
        open_run runs[4];
        put_iq2_words(s, runs, offsetof(block_iq2_k, qs) + 32 * half);
        /* With its top bit flipped, a nibble is its scale as a signed number. */
        const words extra = head[0] >> (16 + 8 * half), sl = head[1 + half] ^ 0x88888888;
        FOR_UNROLLED (int j = 0; j < 4; j++) {
            weight_run run;
            FOR_UNROLLED (int i = 2 * j; i < 2 * j + 2; i++)
                set_iq2_scale(s, &run, i % 2, doubled * to_floats((ints)(sl << (28 - 4 * i)) >> 28),
                              lanes_with_bit(extra, i));
            close_run(s, &runs[j], &run);
        }
    }
}

/* Four scales from -16 to 15, as signed bytes. `low` has a nibble of each in a byte, and the lowest
 * four bits of `high` have their fifth bits. */
INLINE words five_bit_scales(words low, words high) {
    return add_bytes(move_bits(low, 0, 0, 4) | spread_bits(high & 15, 4), repeat_byte(256 - 16));
}

INLINE void decode_iq2_ks(block_stream *s) {
    words head[4];
    read_4_words(head, s, 0);
    const floats doubled = 2 * low_f16(s->row_start);
    words flags = head[0], sl = head[0] >> 16;
    FOR_ROLLED (size_t half = 0; half < 2; half++, flags >>= 4, sl = head[1]) {
        open_run runs[4];
        put_iq2_words(s, runs, offsetof(block_iq2_ks, qs) + 32 * half);
        const words pairs = pick_in_words(sl, 0x01010000);
        const words scales = five_bit_scales(merge_bits(0x00FF00FF, pairs, pairs >> 4), flags >> 8);
        FOR_UNROLLED (int j = 0; j < 4; j++) {
            weight_run run;
            set_iq2_scale(s, &run, 0, doubled * signed_byte_at(scales, j),
                          lanes_with_bit(flags, j));
            close_run(s, &runs[j], &run);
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

/* A code has five bits, and pick_bytes takes four. So one table has the levels of the codes from 16
 * on, and another what the lower codes differ by. The fifth bit turns the second look-up off. */
INLINE void decode_iq2_kl(block_stream *s) {
    words head[4], qh[4], qs[4], upper[2], differences[2];
    FOR_UNROLLED (int i = 0; i < 2; i++) {
        const words levels = level_table(iq3_k_levels, 8, GRID_BIAS);
        upper[i] =
            pick_bytes(levels, move_bits(level_table(iq2_kl_pairs + 16, 16, 0), 4 * i, 0, 4));
        differences[i] =
            upper[i] ^ pick_bytes(levels, move_bits(level_table(iq2_kl_pairs, 16, 0), 4 * i, 0, 4));
    }
    read_4_words(head, s, 0);
    read_pair_codes(qh, s, offsetof(block_iq2_kl, qh));
    const floats d = low_f16(s->row_start);
    words sh = head[0], sl = head[0] >> 16 | head[1] << 16;
    FOR_ROLLED (size_t half = 0; half < 2; half++, sh >>= 8, sl >>= 4) {
        /* Each of the four scales takes two bits of the low byte of `sh`. */
        const words nibbles = (sh & 0x0F) | (sh & 0xF0) << 12;
        const words high = (nibbles << 4 | nibbles << 10) & 0x30303030;
        const words scales = add_bytes(move_bits(sl, 0, 0, 4) | high, repeat_byte(256 - 32));
        FOR_UNROLLED (int j = 0; j < 4; j++) {
            if (j % 2 == 0)
                read_pair_codes(qs, s, offsetof(block_iq2_kl, qs) + 32 * half + 8 * (size_t)j);
            open_run open;
            FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
                const words low = move_bits(qs[k / 2], j % 2 * 4, 0, 4);
                put_word(s, &open, 0, k,
                         pick_bytes(upper[k % 2], low) ^
                             pick_bytes(differences[k % 2], low | move_bits(qh[k / 2], j, 7, 1)));
            }
            weight_run run;
            run.scales[0] = d * signed_byte_at(scales, j);
            close_run(s, &open, &run);
        }
        FOR_UNROLLED (int i = 0; i < 4; i++)
            qh[i] >>= 4;
    }
}

/* ---- Three bits ---- */

/* Moves bits 0 to 3 of each byte to bits 2, 0, 6 and 4. */
INLINE words scatter_nibbles(words w) {
    return pick_bytes(splat_table(0x4541444005010400, 0x5551545015111410), move_bits(w, 0, 0, 4));
}

/* Opens four runs from the 32 bytes at `offset`, and the low nibbles of `qh`. A weight's three bits
 * and its sub-block's shift make a nibble, which is looked up. Those of runs 0 and 2 keep their two
 * low bits in the low half of it, and those of runs 1 and 3 in the high half. `shifts` has each
 * part's, a bit above where scatter_nibbles puts the third bits. */
INLINE void put_iq3_words(block_stream *s, open_run runs[4], size_t offset, const words qh[8],
                          const words shifts[2]) {
    const words even =
        add_bytes(level_table(iq3_k_levels, 8, GRID_BIAS),
                  splat_table(0, 0x0101010101010101U * table_format_of(TYPE_IQ3_K).shift));
    const words tables[2] = {even,
                             pick_bytes(even, splat_table(0x0D0905010C080400, 0x0F0B07030E0A0602))};
    words qs[8];
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
        const words low = read_word(qs, s, offset, k),
                    high = scatter_nibbles(qh[k]) | shifts[k / 4];
        const words swapped = (low ^ high) & 0x33333333;
        FOR_UNROLLED (int j = 0; j < 4; j++) {
            const words nibbles = (j % 2 ? low : high) ^ swapped;
            put_word(s, runs, j, k, pick_bytes(tables[j % 2], move_bits(nibbles, j / 2 * 4, 0, 4)));
        }
    }
}

INLINE void drop_low_nibbles(words w[8]) {
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
        w[k] >>= 4;
}

INLINE void decode_iq3_k(block_stream *s) {
    words head[4], qh[8];
    read_4_words(head, s, 0);
    read_8_words(qh, s, offsetof(block_iq3_k, qh));
    const floats d = low_f16(head[0]);
    FOR_ROLLED (size_t half = 0; half < 2; half++, drop_low_nibbles(qh)) {
        const words extra = pick_in_words(head[0] >> (16 + 8 * half), 0);
        words shifts[2];
        FOR_UNROLLED (int part = 0; part < 2; part++)
            shifts[part] = (shift_bits(extra, part, 3) & 0x88888888) |
                           (shift_bits(extra, 2 + part, 1) & 0x22222222);
        open_run runs[4];
        put_iq3_words(s, runs, offsetof(block_iq3_k, qs) + 32 * half, qh, shifts);
        const words signs = head[1] >> 8 * half, sl = head[1 + half] >> 16 | head[2 + half] << 16;
        FOR_UNROLLED (int j = 0; j < 4; j++) {
            weight_run run;
            FOR_UNROLLED (int i = 2 * j; i < 2 * j + 2; i++) {
                const floats size = multiply_add(number_at(&sl, 4 * i, 4), 2 * d, d);
                run.scales[i % 2] = (floats)((words)size ^ signs >> i << 31);
            }
            close_run(s, &runs[j], &run);
        }
    }
}

INLINE void decode_iq3_ks(block_stream *s) {
    words head[4], qh[8];
    read_4_words(head, s, 0);
    read_8_words(qh, s, offsetof(block_iq3_ks, qh));
    const floats d = low_f16(s->row_start);
    words flags = head[0], sl = head[0] >> 16 | head[1] << 16;
    FOR_ROLLED (size_t half = 0; half < 2; half++, flags >>= 4, sl >>= 4, drop_low_nibbles(qh)) {
        const words shift = scatter_nibbles(pick_in_words(flags, 0x01010101)) << 1;
        open_run runs[4];
        put_iq3_words(s, runs, offsetof(block_iq3_ks, qs) + 32 * half, qh, (words[]){shift, shift});
        const words scales = five_bit_scales(sl, flags);
        FOR_UNROLLED (int j = 0; j < 4; j++) {
            weight_run run;
            run.scales[0] = d * signed_byte_at(scales, j);
            close_run(s, &runs[j], &run);
        }
    }
}

/* ---- Four to six bits ---- */

/* The scales and the level shifts of a run's parts. */
typedef struct {
    floats scales[2];
    words shifts[2];
} run_factors;

/* put_word for signed levels, XORed with WIDE_FLIP, that have yet to be shifted. */
INLINE void put_levels(block_stream *s, open_run *runs, const run_factors *factors, int j, int k,
                       words levels) {
    put_word(s, runs, j, k, add_bytes(levels, factors[j].shifts[k * s->shape.n_parts / RUN_WORDS]));
}

INLINE void close_levels(block_stream *s, const open_run *run, const run_factors *factors) {
    weight_run scaled;
    FOR_UNROLLED (int part = 0; part < s->shape.n_parts; part++)
        scaled.scales[part] = factors->scales[part];
    close_run(s, run, &scaled);
}

/* Run j's, from the first 16 bytes of IQ4_K or IQ5_K. */
INLINE run_factors k_factors(const words head[4], floats d, int j, tensor_type type) {
    const words extra = head[0] >> 2 * j, low = head[2 + j / 4] >> j % 4 * 8,
                high = head[1] >> 4 * j;
    run_factors factors;
    FOR_UNROLLED (int part = 0; part < 2; part++) {
        const words scale = bits_at(&low, 4 * part, 4) | (shift_bits(high, 2 * part, 4) & 0x30);
        factors.scales[part] = d * to_floats((ints)scale - 32);
        factors.shifts[part] = level_shift(extra, 16 + part, type);
    }
    return factors;
}

/* The same from the low byte of `scale`, in IQ4_KS and its relatives. */
INLINE run_factors ks_factors(words scale, floats d, tensor_type type) {
    return (run_factors){{d * to_floats((ints)(scale & 254) - 127)}, {level_shift(scale, 0, type)}};
}

INLINE void emit_iq4(block_stream *s, const words qs[4], run_factors factors) {
    const words table = level_table(iq4_levels, 16, WIDE_FLIP);
    open_run run;
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
        put_levels(s, &run, &factors, 0, k,
                   pick_bytes(table, move_bits(qs[k % 4], k / 4 * 4, 0, 4)));
    close_levels(s, &run, &factors);
}

INLINE void decode_iq4_k(block_stream *s) {
    words head[4], qs[4];
    read_4_words(head, s, 0);
    const floats d = low_f16(head[0]);
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        read_4_words(qs, s, offsetof(block_iq4_k, qs) + 16 * (size_t)j);
        emit_iq4(s, qs, k_factors(head, d, j, TYPE_IQ4_K));
    }
}

INLINE void decode_iq4_ks(block_stream *s) {
    words head[4], qs[4];
    read_4_words(head, s, 0);
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        read_4_words(qs, s, offsetof(block_iq4_ks, qs) + 16 * (size_t)j);
        emit_iq4(s, qs, ks_factors(head[j / 4] >> j % 4 * 8, (floats)s->row_start, TYPE_IQ4_KS));
    }
}

INLINE void decode_iq4_kss(block_stream *s) {
    FOR_ROLLED (size_t j = 0; j < BLOCK_RUNS; j++) {
        words qs[4], spare_bits = {0};
        read_4_words(qs, s, 16 * j);
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            const words codes = qs[i] & 0xFFFEFFFE;
            spare_bits |= (qs[i] ^ codes) << 2 * i;
            qs[i] = codes ^ codes >> 1;
        }
        emit_iq4(s, qs,
                 ks_factors(spare_bits | spare_bits >> 15, (floats)s->row_start, TYPE_IQ4_KSS));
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
    const floats d = type == TYPE_IQ5_K ? low_f16(head[0]) : (floats)s->row_start;
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j += 2) {
        open_run runs[2];
        run_factors factors[2];
        FOR_UNROLLED (int odd = 0; odd < 2; odd++)
            factors[odd] = type == TYPE_IQ5_K
                               ? k_factors(head, d, j + odd, type)
                               : ks_factors(head[j / 4] >> (j % 4 + odd) * 8, d, type);
        FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
            const words codes = read_word(qs, s, first_qs + 16 * (size_t)j, k);
            FOR_UNROLLED (int odd = 0; odd < 2; odd++)
                put_levels(s, runs, factors, odd, k,
                           pick_of_32(iq5_k_levels, move_bits(codes, 4 * odd, 0, 4), qh[k], odd));
            qh[k] >>= 2;
        }
        FOR_UNROLLED (int odd = 0; odd < 2; odd++)
            close_levels(s, &runs[odd], &factors[odd]);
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
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j += 2, head[0] >>= 4, drop_low_nibbles(qh)) {
        if (j % 4 == 0)
            read_8_words(qh, s, offsetof(block_iq6_k, qh) + 8 * (size_t)j);
        open_run runs[2];
        run_factors factors[2];
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            factors[i / 2].scales[i % 2] = d * signed_byte_at(sc[j / 2], i);
            factors[i / 2].shifts[i % 2] = level_shift(head[0], 16 + i, TYPE_IQ6_K);
        }
        FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
            const words codes = read_word(qs, s, offsetof(block_iq6_k, qs) + 16 * (size_t)j, k);
            FOR_UNROLLED (int odd = 0; odd < 2; odd++) {
                const words low = move_bits(codes, 4 * odd, 0, 4);
                put_levels(s, runs, factors, odd, k,
                           choose_bytes(qh[k], 2 * odd + 1,
                                        pick_of_32(iq6_k_levels + 32, low, qh[k], 2 * odd),
                                        pick_of_32(iq6_k_levels, low, qh[k], 2 * odd)));
            }
        }
        FOR_UNROLLED (int odd = 0; odd < 2; odd++)
            close_levels(s, &runs[odd], &factors[odd]);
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
    const floats d = 128 * (floats)s->row_start;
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
