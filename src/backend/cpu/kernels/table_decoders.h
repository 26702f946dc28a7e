/* Block decoders for the table types of quant/subblocks.h. Most take half a block at a time. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_TABLE_DECODERS_H
#define GLOAM_BACKEND_CPU_KERNELS_TABLE_DECODERS_H

#include "backend/cpu/grids.h"
#include "backend/cpu/kernels/decoders.h"
#include "backend/cpu/kernels/open_runs.h"
#include "quant/subblocks.h"

/* A table for pick_bytes: 8 or 16 levels, with a bias added. */
INLINE words level_table(const void *levels, size_t n, uint8_t bias) {
    uint64_t low, high;
    memcpy(&low, levels, sizeof low);
    memcpy(&high, (const uint8_t *)levels + n - sizeof high, sizeof high);
    return add_bytes(splat_table(low, high), repeat_byte(bias));
}

/* Each byte is that of `yes` if its bit `bit` is set in `selector`, and else that of `no`. Two
 * neighbouring bits share a shift, because shifts compete with look-ups and additions do not. */
INLINE words choose_bytes(words selector, int bit, words yes, words no) {
    const words odd = selector << (7 - (bit | 1));
    return choose_by_sign(bit % 2 ? odd : add_bytes(odd, odd), yes, no);
}

/* One of 32 levels, by a nibble and by bit `bit` of `high`. */
INLINE words pick_of_32(const void *levels, uint8_t bias, words low, words high, int bit) {
    return choose_bytes(high, bit,
                        pick_bytes(level_table((const uint8_t *)levels + 16, 16, bias), low),
                        pick_bytes(level_table(levels, 16, bias), low));
}

/* ---- Scales and shifts, a byte for each open run ---- */

/* The four nibbles from byte `from` on become the low nibbles of the bytes. */
INLINE words spread_nibbles(words w, int from) {
    const words apart = pick_in_words(w, 0x80018000U + 0x10001U * from);
    return apart | apart << 4;
}

/* Byte `from` of `extra` has a bit for each part, from the lowest on. */
INLINE void set_shifts(const block_stream *s, open_runs *runs, words extra, int from) {
    FOR_UNROLLED (int part = 0; part < s->shape.n_parts; part++)
        runs->shifts[part] = flagged_bytes(shift_of(s), extra, from, part, s->shape.n_parts);
}

/* From -16 to 15: the low nibbles of `low`, and the low four bits of byte `from` of `high`. */
INLINE words five_bit_scales(words low, words high, int from) {
    return move_bits(low, 0, 0, 4) | flagged_bytes(256 - 16, ~high, from, 0, 1);
}

/* From -32 to 31: the low four bits of each byte of `low`, and the low two of `high`. */
INLINE words six_bit_scales(words low, words high) {
    return add_bytes(move_bits(low, 0, 0, 4) | move_bits(high, 0, 4, 2), repeat_byte(256 - 32));
}

/* ---- Two bits ---- */

/* The four levels are IQ2_LOWEST + 2 * (0, 9, 16, 24). A nibble of the 32 bytes at `offset` holds
 * the codes of two runs, so it is masked once and looked up in a table for each. */
INLINE void put_iq2_runs(block_stream *s, open_runs *runs, size_t offset) {
    const words tables[2] = {splat_table(0x1810090018100900, 0x1810090018100900),
                             splat_table(0x0909090900000000, 0x1818181810101010)};
    words qs[8], levels[OPEN_RUNS];
    FOR_UNROLLED (int k = 0; k < N_SLICES; k++) {
        const words codes = read_slice(qs, s, offset, k);
        FOR_UNROLLED (int j = 0; j < OPEN_RUNS; j++)
            levels[j] = pick_bytes(tables[j % 2], move_bits(codes, j / 2 * 4, 0, 4));
        put_slices(s, runs, levels, OPEN_RUNS, 0, k);
    }
}

INLINE void decode_iq2_k(block_stream *s) {
    words head[4];
    read_4_words(head, s, 0);
    const floats d = low_f16(head[0]);
    FOR_ROLLED (int half = 0; half < 2; half++) {
        open_runs runs;
        runs.d = d;
        FOR_UNROLLED (int part = 0; part < 2; part++)
            runs.scales[part] =
                add_bytes(move_bits(head[1 + half], 4 * part, 0, 4), repeat_byte(256 - 8));
        set_shifts(s, &runs, head[0], 2 + half);
        put_iq2_runs(s, &runs, offsetof(block_iq2_k, qs) + 32 * (size_t)half);
    }
}

INLINE void decode_iq2_ks(block_stream *s) {
    words head[4];
    read_4_words(head, s, 0);
    FOR_ROLLED (int half = 0; half < 2; half++) {
        const words flags = head[0] >> 4 * half, sl = spread_nibbles(head[half], half ? 0 : 2);
        open_runs runs;
        runs.d = low_f16(s->row_start);
        runs.scales[0] = five_bit_scales(sl, flags, 1);
        set_shifts(s, &runs, flags, 0);
        put_iq2_runs(s, &runs, offsetof(block_iq2_ks, qs) + 32 * (size_t)half);
    }
}

/* Bytes 0, 2, 4, 6, then 1, 3, 5, 7 of each 8, so that pairs of weights come out TRANSPOSED. */
INLINE void read_pair_codes(words w[4], const block_stream *s, size_t offset) {
    FOR_UNROLLED (int i = 0; i < 4; i++)
        w[i] = pick_bytes(load_quads(s->rows + i, s->at + offset),
                          splat_table(0x0705030106040200, 0x0F0D0B090E0C0A08));
    transpose_quads(w);
}

/* A code of five bits names a pair of levels. There are two tables for the first of the pair, and
 * two for the second. */
INLINE void decode_iq2_kl(block_stream *s) {
    words head[4], qh[4], qs[4], tables[2][2], levels[2];
    FOR_UNROLLED (size_t i = 0; i < 4; i++)
        tables[i / 2][i % 2] = pick_bytes(
            level_table(iq3_k_levels, 8, GRID_BIAS),
            move_bits(level_table(iq2_kl_pairs + 16 * (i % 2), 16, 0), 4 * (int)(i / 2), 0, 4));
    read_4_words(head, s, 0);
    read_pair_codes(qh, s, offsetof(block_iq2_kl, qh));
    const words sl = head[0] >> 16 | head[1] << 16;
    FOR_ROLLED (int half = 0; half < 2; half++) {
        /* Each of the four scales takes two bits of this byte. */
        const words sh = bits_at(head, 8 * half, 8), nibbles = (sh | sh << 12) & 0x000F000F;
        open_runs runs;
        runs.d = low_f16(s->row_start);
        runs.scales[0] = six_bit_scales(sl >> 4 * half, nibbles | nibbles << 6);
        FOR_UNROLLED (int j = 0; j < OPEN_RUNS; j += 2) {
            read_pair_codes(qs, s, offsetof(block_iq2_kl, qs) + 8 * (size_t)(4 * half + j));
            FOR_UNROLLED (int k = 0; k < N_SLICES; k++) {
                FOR_UNROLLED (int odd = 0; odd < 2; odd++) {
                    const words low = move_bits(qs[k / 2], 4 * odd, 0, 4);
                    levels[odd] = choose_bytes(qh[k / 2], 4 * half + j + odd,
                                               pick_bytes(tables[k % 2][1], low),
                                               pick_bytes(tables[k % 2][0], low));
                }
                put_slices(s, &runs, levels, 2, j, k);
            }
        }
    }
}

/* ---- Three bits ---- */

/* Takes the 32 bytes at `offset`, and that half of each byte of `qh`. The codes of runs 0 and 2
 * become the nibbles of one byte, and those of runs 1 and 3 the nibbles of another. Their top bits
 * are clear, so they need no mask. */
INLINE void put_iq3_runs(block_stream *s, open_runs *runs, size_t offset, const words qh[8],
                         int half) {
    const words table = level_table(iq3_k_levels, 8, GRID_BIAS);
    const words third_bits[2] = {splat_table(0x4440444004000400, 0x4440444004000400),
                                 splat_table(0x0404000004040000, 0x4444404044444040)};
    words qs[8], levels[OPEN_RUNS];
    FOR_UNROLLED (int k = 0; k < N_SLICES; k++) {
        const words low = read_slice(qs, s, offset, k), high = move_bits(qh[k], 4 * half, 0, 4);
        FOR_UNROLLED (int j = 0; j < OPEN_RUNS; j++) {
            const words codes =
                (low >> j % 2 * 2 & 0x33333333) | pick_bytes(third_bits[j % 2], high);
            levels[j] = pick_bytes(table, codes >> j / 2 * 4);
        }
        put_slices(s, runs, levels, OPEN_RUNS, 0, k);
    }
}

INLINE void decode_iq3_k(block_stream *s) {
    words head[4], qh[8];
    read_4_words(head, s, 0);
    read_8_words(qh, s, offsetof(block_iq3_k, qh));
    const floats d = low_f16(head[0]);
    FOR_ROLLED (int half = 0; half < 2; half++) {
        open_runs runs;
        runs.d = d;
        const words sl = head[1 + half] >> 16 | head[2 + half] << 16;
        /* Flipping all but the lowest bit negates an odd number. */
        FOR_UNROLLED (int part = 0; part < 2; part++)
            runs.scales[part] = (move_bits(sl, 4 * part, 1, 4) | repeat_byte(1)) ^
                                flagged_bytes(0xFE, head[1], half, part, 2);
        set_shifts(s, &runs, head[0], 2 + half);
        put_iq3_runs(s, &runs, offsetof(block_iq3_k, qs) + 32 * (size_t)half, qh, half);
    }
}

INLINE void decode_iq3_ks(block_stream *s) {
    words head[4], qh[8];
    read_4_words(head, s, 0);
    read_8_words(qh, s, offsetof(block_iq3_ks, qh));
    const words sl = head[0] >> 16 | head[1] << 16;
    FOR_ROLLED (int half = 0; half < 2; half++) {
        const words flags = head[0] >> 4 * half;
        open_runs runs;
        runs.d = low_f16(s->row_start);
        runs.scales[0] = five_bit_scales(sl >> 4 * half, flags, 0);
        set_shifts(s, &runs, flags, 1);
        put_iq3_runs(s, &runs, offsetof(block_iq3_ks, qs) + 32 * (size_t)half, qh, half);
    }
}

/* ---- Four to six bits ---- */

/* From the first 16 bytes of IQ4_K or IQ5_K. */
INLINE void set_k_scales(const block_stream *s, open_runs *runs, const words head[4], int half) {
    const words sh = spread_nibbles(head[1], 2 * half);
    FOR_UNROLLED (int part = 0; part < 2; part++)
        runs->scales[part] = six_bit_scales(head[2 + half] >> 4 * part, sh >> 2 * part);
    set_shifts(s, runs, head[0], 2 + half);
}

/* From the scale bytes of IQ4_KS and its relatives. */
INLINE void set_ks_bytes(const block_stream *s, open_runs *runs, words sc) {
    runs->scales[0] = (sc | repeat_byte(1)) ^ repeat_byte(0x80);
    runs->shifts[0] = move_bits(sc, 0, __builtin_ctz(shift_of(s)), 1);
}

INLINE void put_iq4_run(block_stream *s, open_runs *runs, int j, const words qs[4]) {
    const words table = level_table(iq4_levels, 16, WIDE_FLIP);
    FOR_UNROLLED (int k = 0; k < N_SLICES; k++) {
        const words levels = pick_bytes(table, move_bits(qs[k % 4], k / 4 * 4, 0, 4));
        put_slices(s, runs, &levels, 1, j, k);
    }
}

INLINE void put_iq4_runs(block_stream *s, open_runs *runs, size_t offset) {
    FOR_UNROLLED (int j = 0; j < OPEN_RUNS; j++) {
        words qs[4];
        read_4_words(qs, s, offset + 16 * (size_t)j);
        put_iq4_run(s, runs, j, qs);
    }
}

INLINE void decode_iq4_k(block_stream *s) {
    words head[4];
    read_4_words(head, s, 0);
    const floats d = low_f16(head[0]);
    FOR_ROLLED (int half = 0; half < 2; half++) {
        open_runs runs;
        runs.d = d;
        set_k_scales(s, &runs, head, half);
        put_iq4_runs(s, &runs, offsetof(block_iq4_k, qs) + 64 * (size_t)half);
    }
}

INLINE void decode_iq4_ks(block_stream *s) {
    words sc[4];
    read_4_words(sc, s, 0);
    FOR_ROLLED (int half = 0; half < 2; half++) {
        open_runs runs;
        runs.d = (floats)s->row_start;
        set_ks_bytes(s, &runs, sc[half]);
        put_iq4_runs(s, &runs, offsetof(block_iq4_ks, qs) + 64 * (size_t)half);
    }
}

INLINE void decode_iq4_kss(block_stream *s) {
    FOR_ROLLED (size_t j = 0; j < BLOCK_RUNS; j++) {
        open_runs runs;
        runs.d = (floats)s->row_start;
        words qs[4], spare_bits = {0};
        read_4_words(qs, s, 16 * j);
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            const words codes = qs[i] & 0xFFFEFFFE;
            spare_bits |= (qs[i] ^ codes) << 2 * i;
            qs[i] = codes ^ codes >> 1;
        }
        set_ks_bytes(s, &runs, spare_bits | spare_bits >> 15);
        put_iq4_run(s, &runs, 0, qs);
    }
}

/* Takes that half of a block whose codes start at `qs`. */
INLINE void put_iq5_runs(block_stream *s, open_runs *runs, size_t qs, const words qh[8], int half) {
    words codes[8], levels[2];
    FOR_UNROLLED (int j = 0; j < OPEN_RUNS; j += 2)
        FOR_UNROLLED (int k = 0; k < N_SLICES; k++) {
            const words low = read_slice(codes, s, qs + 16 * (size_t)(4 * half + j), k),
                        high = slice_of(qh, s, qs + 128, k);
            FOR_UNROLLED (int odd = 0; odd < 2; odd++)
                levels[odd] = pick_of_32(iq5_k_levels, WIDE_FLIP, move_bits(low, 4 * odd, 0, 4),
                                         high, 4 * half + j + odd);
            put_slices(s, runs, levels, 2, j, k);
        }
}

INLINE void decode_iq5_k(block_stream *s) {
    words head[4], qh[8];
    read_4_words(head, s, 0);
    read_8_words(qh, s, offsetof(block_iq5_k, qh));
    const floats d = low_f16(head[0]);
    FOR_ROLLED (int half = 0; half < 2; half++) {
        open_runs runs;
        runs.d = d;
        set_k_scales(s, &runs, head, half);
        put_iq5_runs(s, &runs, offsetof(block_iq5_k, qs), qh, half);
    }
}

INLINE void decode_iq5_ks(block_stream *s) {
    words sc[4], qh[8];
    read_4_words(sc, s, 0);
    read_8_words(qh, s, offsetof(block_iq5_ks, qh));
    FOR_ROLLED (int half = 0; half < 2; half++) {
        open_runs runs;
        runs.d = (floats)s->row_start;
        set_ks_bytes(s, &runs, sc[half]);
        put_iq5_runs(s, &runs, offsetof(block_iq5_ks, qs), qh, half);
    }
}

/* One of 64 levels, by a nibble and by the two bits from `bit` on of `high`. */
INLINE words pick_iq6_levels(words low, words high, int bit) {
    return choose_bytes(high, bit + 1, pick_of_32(iq6_k_levels + 32, WIDE_FLIP, low, high, bit),
                        pick_of_32(iq6_k_levels, WIDE_FLIP, low, high, bit));
}

INLINE void decode_iq6_k(block_stream *s) {
    words head[4], sc[4], qh[8], qs[8], levels[2];
    read_4_words(head, s, 0);
    read_4_words(sc, s, offsetof(block_iq6_k, sc));
    const floats d = low_f16(head[0]);
    FOR_ROLLED (size_t half = 0; half < 2; half++) {
        open_runs runs;
        runs.d = d;
        FOR_UNROLLED (int part = 0; part < 2; part++)
            runs.scales[part] = pick_in_words(sc[2 * half], 0x80800200U + 0x101U * part) |
                                pick_in_words(sc[2 * half + 1], 0x02008080U + 0x1010000U * part);
        set_shifts(s, &runs, head[0], 2 + (int)half);
        const size_t qh_offset = offsetof(block_iq6_k, qh) + 32 * half;
        read_8_words(qh, s, qh_offset);
        FOR_UNROLLED (int j = 0; j < OPEN_RUNS; j += 2)
            FOR_UNROLLED (int k = 0; k < N_SLICES; k++) {
                const words codes =
                    read_slice(qs, s, offsetof(block_iq6_k, qs) + 64 * half + 16 * (size_t)j, k);
                FOR_UNROLLED (int odd = 0; odd < 2; odd++)
                    levels[odd] = pick_iq6_levels(move_bits(codes, 4 * odd, 0, 4),
                                                  slice_of(qh, s, qh_offset, k), 2 * (j + odd));
                put_slices(s, &runs, levels, 2, j, k);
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

/* As nvfp4_scale, but 128 times smaller, for a byte of `sc` that is not NaN. */
INLINE floats small_nvfp4_scale(words sc, int index) {
    return low_f16(shift_bits(sc, 8 * index, 7) & 0x7F << 7);
}

INLINE void decode_nvfp4(block_stream *s) {
    words head[4], qs[4];
    read_4_words(head, s, 0);
    const floats d = 128 * (floats)s->row_start;
    const words sc = head[0] & (words)((bytes)head[0] != 0x7F);
    FOR_UNROLLED (int j = 0; j < 2; j++) {
        weight_run run;
        read_4_words(qs, s, offsetof(block_nvfp4, qs) + 16 * (size_t)j);
        FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
            run.bytes[k] = move_bits(qs[k / 4 * 2 + k % 2], k / 2 % 2 * 4, 0, 4);
        translate_nibbles(&run, mxfp4_levels, s->shape.bias);
        FOR_UNROLLED (int part = 0; part < 2; part++)
            run.scales[part] = d * small_nvfp4_scale(sc, 2 * j + part);
        emit(s, &run);
    }
}

#endif
