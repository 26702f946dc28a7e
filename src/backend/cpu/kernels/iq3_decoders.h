/* Block decoders for IQ3, whose grids have four weights in an entry. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_IQ3_DECODERS_H
#define GLOAM_BACKEND_CPU_KERNELS_IQ3_DECODERS_H

#include "backend/cpu/kernels/iq3_block.h"
#include "backend/cpu/kernels/lookups.h"

#ifdef HAS_IQ3_GATHERS
#include "backend/cpu/kernels/iq3_gathers.h"
#endif

/* The low and the high bytes of a half's indices. */
INLINE void split_indices(words planes[2], const iq3_block *block, int j, int half, grid g) {
    planes[0] = block->qs[j][half];
    planes[1] = (words){0};
    if (is_iq3_s(g))
        planes[1] = (words)(((bytes)(block->ninths[j] & 0x08040201U << 4 * half) != 0) & 1);
}

/* Without planes, each half's indices wait in a pair of vectors, where their entries replace
 * them. */
typedef words iq3_pairs[2 * BLOCK_RUNS][2];

INLINE void begin_pairs(iq3_pairs pairs, const iq3_block *block, grid g) {
    FOR_UNROLLED (int h = 0; h < 2 * BLOCK_RUNS; h++) {
        split_indices(pairs[h], block, h / 2, h % 2, g);
        zip_bytes(pairs[h]);
    }
}

/* For each half of run j, the low and the high bytes of its entries. */
INLINE void permute_entries(words planes[2][2], const iq3_block *block, int j, grid g) {
    FOR_UNROLLED (int half = 0; half < 2; half++) {
        split_indices(planes[half], block, j, half, g);
        permute_planes(planes[half], g);
    }
}

INLINE void fetch_entries(words planes[2][2], iq3_pairs pairs, int j, grid g) {
    look_ahead(pairs, 2, j, g);
    FOR_UNROLLED (int half = 0; half < 2; half++) {
        planes[half][0] = pairs[2 * j + half][0];
        planes[half][1] = pairs[2 * j + half][1];
        unzip_bytes(planes[half]);
    }
}

/* A weight becomes its rank among the 16 signed levels: its number plus 8, or 7 less its number. */
INLINE void set_ranks(weight_run *run, words planes[2][2], words signs) {
    const words flips[2] = {splat_table(0x7778878877788788, 0x7778878877788788),
                            splat_table(0x8787878788888888, 0x7777777778787878)};
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++) {
        const int half = k / 4, plane = k / 2 % 2;
        const words ranks =
            planes[half][plane] ^ pick_bytes(flips[plane], spread_signs(signs, half));
        run->bytes[k] = move_bits(ranks, 4 * (k % 2), 0, 4);
    }
}

INLINE void emit_iq3(block_stream *s, const iq3_block *block, grid g) {
#ifdef HAS_IQ3_GATHERS
    if (cpu_grids.gathers && !s->unpacking) {
        dot_iq3_by_gathers(s, block, g);
        return;
    }
#endif
    const bool by_planes = uses_planes(g);
    iq3_pairs pairs;
    if (!by_planes)
        begin_pairs(pairs, block, g);
    FOR_ROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        weight_run run;
        words planes[2][2];
        if (by_planes)
            permute_entries(planes, block, j, g);
        else
            fetch_entries(planes, pairs, j, g);
        set_ranks(&run, planes, block->signs[j]);
        run.scales[0] = block->scales[j];
        if (is_iq3_s(g))
            run.scales[0] *= 2; /* Its levels are the odd numbers, twice the centred ranks. */
        else
            FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
                run.bytes[k] = pick_bytes((words)load(cpu_grids.iq3_xxs_weights), run.bytes[k]);
        emit(s, &run);
    }
}

INLINE void decode_iq3_xxs(block_stream *s) {
    iq3_block block;
    read_iq3_xxs(&block, s);
    emit_iq3(s, &block, IQ3_XXS_GRID);
}

INLINE void decode_iq3_s(block_stream *s) {
    iq3_block block;
    read_iq3_s(&block, s);
    emit_iq3(s, &block, IQ3_S_GRID);
}

#endif
