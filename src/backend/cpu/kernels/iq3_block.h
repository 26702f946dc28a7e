/* A block of IQ3_XXS or IQ3_S, read but not yet looked up. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_IQ3_BLOCK_H
#define GLOAM_BACKEND_CPU_KERNELS_IQ3_BLOCK_H

#include "backend/cpu/grids.h"
#include "backend/cpu/kernels/grid_fields.h"

typedef struct {
    words qs[BLOCK_RUNS][2];  /* the low byte of each index, by halves */
    words ninths[BLOCK_RUNS]; /* IQ3_S's high bits, repeated in each byte */
    words signs[BLOCK_RUNS];
    floats scales[BLOCK_RUNS];
} iq3_block;

INLINE bool is_iq3_s(grid g) {
    return g.first == IQ3_S_GRID.first;
}

INLINE void read_iq3_xxs(iq3_block *block, const block_stream *s) {
    const floats d = read_scale(s, 0.25F);
    words u[BLOCK_RUNS];
    read_16_words(block->qs, s, offsetof(block_iq3_xxs, qs));
    read_8_words(u, s, offsetof(block_iq3_xxs, u));
    FOR_UNROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        block->signs[j] = unpack_signs(u[j]);
        block->scales[j] = odd_scale(d, u[j] >> 28);
    }
}

INLINE void read_iq3_s(iq3_block *block, const block_stream *s) {
    const floats d = read_scale(s, 1);
    words tail[12]; /* the last of qs, then qh, sg and sc */
    read_16_words(block->qs, s, offsetof(block_iq3_s, qs));
    read_4_words(tail, s, sizeof(block_iq3_s) - 48);
    read_8_words(tail + 4, s, sizeof(block_iq3_s) - 32);
    FOR_UNROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        block->ninths[j] = pick_in_words(tail[1 + j / 4], 0x01010101U * (j % 4));
        block->signs[j] = tail[3 + j];
        block->scales[j] = odd_scale(d, bits_at(tail + 11, 4 * j, 4));
    }
}

#endif
