/* Cuts rows into tiles, and packs what the search finds as decode.c reads it. */
#include "quant/search.h"

#include <math.h>

#include "base/os/processor.h"
#include "base/sizes.h"
#include "quant/blocks.h"
#include "quant/codebooks.h"
#include "quant/half.h"
#include "quant/search/tile.h"

/* One block, unpacked. */
typedef struct {
    uint16_t super_scale, super_offset;
    const int32_t *scales, *offsets; /* The codes of each group. */
    uint8_t codes[SUPER_BLOCK];
} block_fields;

typedef union {
    block_q8_0 q8_0;
    block_q4_0 q4_0;
    block_q4_1 q4_1;
    block_q5_0 q5_0;
    block_q5_1 q5_1;
    block_q2_k q2_k;
    block_q3_k q3_k;
    block_q4_k q4_k;
    block_q5_k q5_k;
    block_q6_k q6_k;
    block_iq4_xs iq4_xs;
} any_block;

enum { F16_SIGN = 0x8000 };

/* Takes `n_bits` of each code, from bit `shift` up. Runs of `run` codes go to the same `run` bytes,
 * from their lowest bits up, until those are full. */
static inline void pack_runs(uint8_t *restrict out, const uint8_t *restrict codes, int n_codes,
                             int run, int shift, int n_bits) {
    const int runs_per_byte = 8 / n_bits;
    for (int r = 0; r < n_codes / run; r++)
        for (int i = 0; i < run; i++)
            out[r / runs_per_byte * run + i] |= (codes[r * run + i] >> shift & ((1 << n_bits) - 1))
                                                << r % runs_per_byte * n_bits;
}

/* Each of these fills a zeroed block. */

static void pack_q8_0(any_block *b, const block_fields *f) {
    b->q8_0.d = f->super_scale;
    for (int i = 0; i < SMALL_BLOCK; i++)
        b->q8_0.qs[i] = f->codes[i] - 127;
}

/* IQ4_NL has the same layout. */
static void pack_q4_0(any_block *b, const block_fields *f) {
    b->q4_0.d = f->super_scale;
    pack_runs(b->q4_0.qs, f->codes, SMALL_BLOCK, 16, 0, 4);
}

static void pack_q4_1(any_block *b, const block_fields *f) {
    b->q4_1.d = f->super_scale;
    b->q4_1.m = f->super_offset ^ F16_SIGN;
    pack_runs(b->q4_1.qs, f->codes, SMALL_BLOCK, 16, 0, 4);
}

static void pack_q5_0(any_block *b, const block_fields *f) {
    b->q5_0.d = f->super_scale;
    pack_runs(b->q5_0.qs, f->codes, SMALL_BLOCK, 16, 0, 4);
    pack_runs(b->q5_0.qh, f->codes, SMALL_BLOCK, 1, 4, 1);
}

static void pack_q5_1(any_block *b, const block_fields *f) {
    b->q5_1.d = f->super_scale;
    b->q5_1.m = f->super_offset ^ F16_SIGN;
    pack_runs(b->q5_1.qs, f->codes, SMALL_BLOCK, 16, 0, 4);
    pack_runs(b->q5_1.qh, f->codes, SMALL_BLOCK, 1, 4, 1);
}

static void pack_q2_k(any_block *b, const block_fields *f) {
    b->q2_k.d = f->super_scale;
    b->q2_k.dmin = f->super_offset;
    for (int j = 0; j < 16; j++)
        b->q2_k.sc[j] = f->scales[j] | f->offsets[j] << 4;
    pack_runs(b->q2_k.qs, f->codes, SUPER_BLOCK, 32, 0, 2);
}

static void pack_q3_k(any_block *b, const block_fields *f) {
    uint8_t scales[16];
    for (int j = 0; j < 16; j++)
        scales[j] = f->scales[j] + 32;
    b->q3_k.d = f->super_scale;
    pack_runs(b->q3_k.sc, scales, 16, 8, 0, 4);
    pack_runs(b->q3_k.sc + 8, scales, 16, 4, 4, 2);
    pack_runs(b->q3_k.qs, f->codes, SUPER_BLOCK, 32, 0, 2);
    pack_runs(b->q3_k.qh, f->codes, SUPER_BLOCK, 32, 2, 1);
}

static void pack_six_bit_scales(uint8_t sc[12], const block_fields *f) {
    for (int j = 0; j < 4; j++) {
        sc[j] = f->scales[j] | f->scales[j + 4] >> 4 << 6;
        sc[j + 4] = f->offsets[j] | f->offsets[j + 4] >> 4 << 6;
        sc[j + 8] = (f->scales[j + 4] & 15) | (f->offsets[j + 4] & 15) << 4;
    }
}

static void pack_q4_k(any_block *b, const block_fields *f) {
    b->q4_k.d = f->super_scale;
    b->q4_k.dmin = f->super_offset;
    pack_six_bit_scales(b->q4_k.sc, f);
    pack_runs(b->q4_k.qs, f->codes, SUPER_BLOCK, 32, 0, 4);
}

static void pack_q5_k(any_block *b, const block_fields *f) {
    b->q5_k.d = f->super_scale;
    b->q5_k.dmin = f->super_offset;
    pack_six_bit_scales(b->q5_k.sc, f);
    pack_runs(b->q5_k.qs, f->codes, SUPER_BLOCK, 32, 0, 4);
    pack_runs(b->q5_k.qh, f->codes, SUPER_BLOCK, 32, 4, 1);
}

static void pack_q6_k(any_block *b, const block_fields *f) {
    b->q6_k.d = f->super_scale;
    for (int j = 0; j < 16; j++)
        b->q6_k.sc[j] = f->scales[j];
    pack_runs(b->q6_k.ql, f->codes, SUPER_BLOCK, 64, 0, 4);
    pack_runs(b->q6_k.qh, f->codes, SUPER_BLOCK, 32, 4, 2);
}

static void pack_iq4_xs(any_block *b, const block_fields *f) {
    b->iq4_xs.d = f->super_scale;
    for (int j = 0; j < 8; j++) {
        b->iq4_xs.sl[j / 2] |= ((f->scales[j] + 32) & 15) << 4 * (j % 2);
        b->iq4_xs.sh |= (f->scales[j] + 32) >> 4 << 2 * j;
    }
    pack_runs(b->iq4_xs.qs, f->codes, SUPER_BLOCK, 16, 0, 4);
}

/* Q8_0 never uses -128, because some kernels negate weights as bytes. */
static const struct {
    void (*pack)(any_block *, const block_fields *);
    search_grid grid;
} encoders[TYPE_ID_LIMIT] = {
    [TYPE_Q8_0] = {pack_q8_0, {32, 1, -127, 127, NULL, false, 0, 0, 0, 0.5F, 16}},
    [TYPE_Q4_0] = {pack_q4_0, {32, 1, -8, 7, NULL, false, 0, 0, -1.2F, 0.15F, 16}},
    [TYPE_Q5_0] = {pack_q5_0, {32, 1, -16, 15, NULL, false, 0, 0, -1, 0.2F, 18}},
    [TYPE_Q4_1] = {pack_q4_1, {32, 1, 0, 15, NULL, true, 0, 0, -0.6F, 0.3F, 4}},
    [TYPE_Q5_1] = {pack_q5_1, {32, 1, 0, 31, NULL, true, 0, 0, -0.5F, 0.3F, 5}},
    [TYPE_IQ4_NL] = {pack_q4_0, {32, 1, -127, 113, iq4_levels, false, 0, 0, -15, 5, 9}},
    [TYPE_Q2_K] = {pack_q2_k, {16, 16, 0, 3, NULL, true, 0, 15, -0.7F, 0.25F, 4}},
    [TYPE_Q3_K] = {pack_q3_k, {16, 16, -4, 3, NULL, false, -32, 31, -1, 0.2F, 12}},
    [TYPE_Q4_K] = {pack_q4_k, {32, 8, 0, 15, NULL, true, 0, 63, -0.6F, 0.3F, 4}},
    [TYPE_Q5_K] = {pack_q5_k, {32, 8, 0, 31, NULL, true, 0, 63, -0.5F, 0.3F, 4}},
    [TYPE_Q6_K] = {pack_q6_k, {16, 16, -32, 31, NULL, false, -128, 127, -0.4F, 0.35F, 20}},
    [TYPE_IQ4_XS] = {pack_iq4_xs, {32, 8, -127, 113, iq4_levels, false, -32, 31, -15, 5, 9}},
};

bool search_covers(tensor_type type) {
    return encoders[type].pack != NULL;
}

search_isa search_best_isa(void) {
    return processor_has(HAS_AVX512_VNNI) ? SEARCH_AVX512
           : processor_has(HAS_AVX2)      ? SEARCH_AVX2
                                          : SEARCH_PORTABLE;
}

static const search_kernels *kernels_of(search_isa isa) {
#ifdef __x86_64__
    if (isa != SEARCH_PORTABLE)
        return isa == SEARCH_AVX512 ? &search_avx512 : &search_avx2;
#endif
    (void)isa;
    return &search_portable;
}

/* Loads the weights from `start` on. Groups past the end repeat the first group. */
static void load_tile(search_tile *tile, const search_grid *grid, search_rows rows, size_t start) {
    for (size_t g = 0; g < TILE_GROUPS; g++) {
        size_t at = start + g * grid->group_weights;
        at = at < rows.n_rows * rows.n_columns ? at : start;
        const float *importance = rows.importance ? rows.importance + at % rows.n_columns : NULL;
        for (int i = 0; i < grid->group_weights; i++) {
            tile->values[i][g] = rows.values[at + i];
            tile->importance[i][g] = importance ? importance[i] : 1;
        }
    }
}

/* Chooses each block's super-scale so that its largest value gets the outermost code. */
static void choose_super_scales(float *super_scales, const float *values, const search_grid *grid) {
    const int outermost = grid->block_groups == 1       ? 1
                          : grid->lowest_scale_code < 0 ? grid->lowest_scale_code
                                                        : grid->highest_scale_code;
    for (int first = 0; first < TILE_GROUPS; first += grid->block_groups) {
        float extreme = 0;
        for (int g = first; g < first + grid->block_groups; g++)
            extreme = fabsf(values[g]) > fabsf(extreme) ? values[g] : extreme;
        const float super_scale = MAX(MIN(extreme / (float)outermost, F16_LARGEST), -F16_LARGEST);
        const float stored = f16_to_f32(f32_to_f16(super_scale));
        for (int g = first; g < first + grid->block_groups; g++)
            super_scales[g] = stored;
    }
}

static void store_block(void *out, tensor_type type, const search_tile *tile, int first) {
    const search_grid *grid = &encoders[type].grid;
    block_fields fields;
    fields.super_scale = f32_to_f16(tile->super_scale[first]);
    fields.super_offset = f32_to_f16(tile->super_offset[first]);
    fields.scales = tile->scale_code + first;
    fields.offsets = tile->offset_code + first;
    uint8_t *code = fields.codes;
    for (int g = first; g < first + grid->block_groups; g++)
        for (int i = 0, n = grid->group_weights; i < n; i++)
            *code++ = tile->codes[i][g];
    any_block block;
    memset(&block, 0, sizeof block);
    encoders[type].pack(&block, &fields);
    memcpy(out, &block, quant_format_of(type)->block_bytes);
}

void search_encode(void *blocks, tensor_type type, search_rows rows, search_isa isa) {
    const search_grid *grid = &encoders[type].grid;
    const search_kernels *kernels = kernels_of(isa);
    const quant_format *format = quant_format_of(type);
    const size_t n_weights = rows.n_rows * rows.n_columns;
    char *out = blocks;
    for (size_t done = 0; done < n_weights;) {
        search_tile tile;
        load_tile(&tile, grid, rows, done);
        kernels->fit(&tile, grid);
        choose_super_scales(tile.super_scale, tile.scale, grid);
        choose_super_scales(tile.super_offset, tile.offset, grid);
        kernels->quantize(&tile, grid);
        for (int first = 0; first < TILE_GROUPS && done < n_weights; first += grid->block_groups) {
            store_block(out, type, &tile, first);
            out += format->block_bytes;
            done += format->block_weights;
        }
    }
}
