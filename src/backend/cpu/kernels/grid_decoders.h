/* Block decoders for IQ2 and IQ1, whose grids have eight weights in an entry. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_GRID_DECODERS_H
#define GLOAM_BACKEND_CPU_KERNELS_GRID_DECODERS_H

#include "backend/cpu/kernels/grid_fields.h"
#include "backend/cpu/kernels/lookups.h"

enum { IQ1_BIAS = 9 };

/* Two indices for each half of a run: a byte of `qs` each, and `n_bits` more from `qh`, where the
 * fields lie `step` bits apart and the runs `run_bits`. */
INLINE void join_indices(words indices[BLOCK_RUNS][2], const words qs[BLOCK_RUNS], const words *qh,
                         int n_bits, int step, int run_bits) {
    FOR_UNROLLED (int j = 0; j < BLOCK_RUNS; j++)
        FOR_UNROLLED (int half = 0; half < 2; half++)
            indices[j][half] = two_bytes(qs[j], half) |
                               two_fields(qh, j * run_bits + 2 * half * step, step, n_bits, 8);
}

typedef struct {
    words entries[BLOCK_RUNS][2]; /* two for each half; indices at first */
    words signs[BLOCK_RUNS];
    floats scales[BLOCK_RUNS][2];
} iq2_block;

/* A number and two signs make a nibble. Each word's table knows which of the signs is its own. */
INLINE void emit_iq2(block_stream *s, iq2_block *block, grid g) {
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        weight_run run;
        look_ahead(block->entries, 1, j, g);
        FOR_UNROLLED (int half = 0; half < 2; half++) {
            const words signs = spread_signs(block->signs[j], half);
            FOR_UNROLLED (int k = 0; k < 4; k++) {
                const uint32_t mask = k < 2 ? 0x0C0C0C0C : 0x03030303;
                const words numbers = block->entries[j][half] >> (4 * (k % 2));
                run.bytes[4 * half + k] = pick_bytes((words)load(cpu_grids.iq2_weights[k]),
                                                     merge_bits(mask, numbers, signs));
            }
        }
        FOR_UNROLLED (int part = 0; part < s->shape.n_parts; part++)
            run.scales[part] = block->scales[j][part];
        emit(s, &run);
    }
}

INLINE void set_nibble_scales(iq2_block *block, floats d, const words sc[2]) {
    FOR_UNROLLED (int i = 0; i < 2 * BLOCK_RUNS; i++)
        block->scales[i / 2][i % 2] = odd_scale(d, bits_at(sc, 4 * i, 4));
}

INLINE void decode_iq2_xxs(block_stream *s) {
    const floats d = read_scale(s, 0.125F);
    iq2_block block;
    words sub[BLOCK_RUNS][2];
    read_16_words(sub, s, offsetof(block_iq2_xxs, sub));
    FOR_UNROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        FOR_UNROLLED (int half = 0; half < 2; half++)
            block.entries[j][half] = two_bytes(sub[j][0], half);
        block.signs[j] = unpack_signs(sub[j][1]);
        block.scales[j][0] = odd_scale(d, sub[j][1] >> 28);
    }
    emit_iq2(s, &block, IQ2_XXS_GRID);
}

INLINE void decode_iq2_xs(block_stream *s) {
    const uint32_t odd_bytes = 0x0301, no_bytes = 0x0101 * NO_BYTE;
    iq2_block block;
    words qs[BLOCK_RUNS][2], tail[4];
    read_16_words(qs, s, offsetof(block_iq2_xs, qs));
    FOR_UNROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        FOR_UNROLLED (int half = 0; half < 2; half++)
            block.entries[j][half] = qs[j][half] & 0x01FF01FF;
        const words highs = pick_in_words(qs[j][0], odd_bytes | no_bytes << 16) |
                            pick_in_words(qs[j][1], no_bytes | odd_bytes << 16);
        block.signs[j] = complete_signs(move_bits(highs, 1, 0, 7));
    }
    read_4_words(tail, s, sizeof(block_iq2_xs) - 16);
    set_nibble_scales(&block, read_scale(s, 0.125F), tail + 2);
    emit_iq2(s, &block, IQ2_XS_GRID);
}

INLINE void decode_iq2_s(block_stream *s) {
    iq2_block block;
    words qs[BLOCK_RUNS], tail[4];
    read_8_words(qs, s, offsetof(block_iq2_s, qs));
    read_4_words(tail, s, offsetof(block_iq2_s, qh));
    join_indices(block.entries, qs, tail, 2, 2, 8);
    read_8_words(block.signs, s, offsetof(block_iq2_s, sg));
    set_nibble_scales(&block, read_scale(s, 0.125F), tail + 2);
    emit_iq2(s, &block, IQ2_S_GRID);
}

/* An IQ1 weight is its level's number less 7/8, or with its sign bit less 9/8. */
INLINE void decode_iq1_s(block_stream *s) {
    const floats d = read_scale(s, 1);
    words qs[BLOCK_RUNS], qh[4], entries[BLOCK_RUNS][2];
    floats scales[BLOCK_RUNS], offsets[BLOCK_RUNS];
    read_8_words(qs, s, offsetof(block_iq1_s, qs));
    read_4_words(qh, s, offsetof(block_iq1_s, qh));
    join_indices(entries, qs, qh, 3, 3, 16);
    FOR_UNROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        scales[j] = odd_scale(d, bits_at(qh, 16 * j + 12, 3));
        offsets[j] = multiply_add(number_at(qh, 16 * j + 15, 1), splat(0.25F), splat(0.875F));
    }
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        weight_run run;
        look_ahead(entries, 1, j, IQ1_GRID);
        FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
            run.bytes[k] = move_bits(entries[j][k / 4], 2 * (k % 4), 0, 2);
        run.scales[0] = scales[j];
        run.mins[0] = scales[j] * offsets[j];
        emit(s, &run);
    }
}

/* Here each 8 weights have a sign bit, so a byte holds the weight in eighths. */
INLINE void decode_iq1_m(block_stream *s) {
    words qs[BLOCK_RUNS], qh[4], tail[4], entries[BLOCK_RUNS][2], raises[BLOCK_RUNS][2];
    words d_bits = {0};
    floats scales[BLOCK_RUNS][2];
    read_8_words(qs, s, offsetof(block_iq1_m, qs));
    read_4_words(qh, s, offsetof(block_iq1_m, qh));
    join_indices(entries, qs, qh, 3, 4, 16);
    read_4_words(tail, s, sizeof(block_iq1_m) - 16);
    const words *sc = tail + 2;
    FOR_UNROLLED (int i = 0; i < 4; i++)
        d_bits |= bits_at(sc, 16 * i + 12, 4) << (4 * i);
    const floats d = 0.125F * low_f16(d_bits);
    FOR_UNROLLED (int h = 0; h < 2 * BLOCK_RUNS; h++) {
        const words lowered = two_fields(qh, 8 * h + 3, 4, 1, 9);
        raises[h / 2][h % 2] = pick_in_words(lowered ^ 0x02000200, 0x03030101);
        scales[h / 2][h % 2] = odd_scale(d, bits_at(sc, 16 * (h / 4) + 3 * (h % 4), 3));
    }
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        weight_run run;
        look_ahead(entries, 1, j, IQ1_GRID);
        FOR_UNROLLED (int half = 0; half < 2; half++) {
            FOR_UNROLLED (int k = 0; k < 4; k++)
                run.bytes[4 * half + k] =
                    move_bits(entries[j][half], 2 * k, 3, 2) | raises[j][half];
            run.scales[half] = scales[j][half];
        }
        emit(s, &run);
    }
}

#endif
