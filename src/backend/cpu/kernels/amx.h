/* Products of BF16 terms on AMX's tiles, for avx512.c. A tile has up to 16 rows of 16 words. They
 * are in assembly, since the compilers' intrinsics do not say which memory they read. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_AMX_H
#define GLOAM_BACKEND_CPU_KERNELS_AMX_H

#include "backend/cpu/kernels/strips.h"

enum { AMX_ROWS = 16, AMX_WORDS = 16 };

/* Tiles 0 to 3 hold a square of sums, 4 and 5 its upper and lower rows of terms, and 6 and 7 its
 * left and right columns of the strip. */
#define LOAD_TILE(tile, from, stride)                                                              \
    __asm__ volatile("tileloadd (%0,%1,4), %%tmm" #tile ::"r"(from), "r"((size_t)(stride))         \
                     : "memory")
#define STORE_TILE(tile, to, stride)                                                               \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,4)" ::"r"(to), "r"((size_t)(stride))       \
                     : "memory")
#define ADD_PRODUCT(sums, rows, columns)                                                           \
    __asm__ volatile("tdpbf16ps %%tmm" #columns ", %%tmm" #rows ", %%tmm" #sums ::)

/* Each word has a value of `first` in its low half, and that of `second` in its high half. */
INLINE floats round_pair_to_bf16(floats first, floats second) {
    const words order = (words)lane_numbers() * 0x00010001 + (LANES << 16);
    __m512i both;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
    return (floats)_mm512_permutexvar_epi16((__m512i)order, both);
}

static void configure_tiles(int32_t n_rows) {
    const uint8_t upper = (uint8_t)MIN(n_rows, AMX_ROWS), lower = (uint8_t)MAX(n_rows - upper, 1);
    const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t n_rows[16];
    } config = {.palette = 1,
                .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                .n_rows = {upper, upper, lower, lower, upper, lower, AMX_WORDS, AMX_WORDS}};
    __asm__ volatile("ldtilecfg %0" ::"m"(config));
}

/* The configured rows from `row` on, times two vectors of the strip from `column` on. */
INLINE void multiply_square(const strip_product *p, size_t row, size_t column, bool has_lower) {
    const size_t stride = p->rows->stride, out_stride = p->out_stride;
    float *upper = p->out + row * out_stride + column;
    float *lower = has_lower ? upper + AMX_ROWS * out_stride : NULL;
    LOAD_TILE(0, upper, out_stride);
    LOAD_TILE(1, upper + LANES, out_stride);
    if (has_lower) {
        LOAD_TILE(2, lower, out_stride);
        LOAD_TILE(3, lower + LANES, out_stride);
    }
    for (ptrdiff_t word = 0; word < p->n_words; word += AMX_WORDS) {
        const float *terms = p->rows->terms + row * stride + p->first_word + word;
        const float *columns = (const float *)p->strip + word * STRIP + column;
        LOAD_TILE(4, terms, stride);
        LOAD_TILE(6, columns, STRIP);
        ADD_PRODUCT(0, 4, 6);
        LOAD_TILE(7, columns + LANES, STRIP);
        ADD_PRODUCT(1, 4, 7);
        if (has_lower) {
            LOAD_TILE(5, terms + AMX_ROWS * stride, stride);
            ADD_PRODUCT(2, 5, 6);
            ADD_PRODUCT(3, 5, 7);
        }
        FOR_UNROLLED (int i = 0; i < 4; i++)
            prefetch_keys(p->later, &p->later->n_fetched, &p->later->fetched_bytes);
    }
    STORE_TILE(0, upper, out_stride);
    STORE_TILE(1, upper + LANES, out_stride);
    if (has_lower) {
        STORE_TILE(2, lower, out_stride);
        STORE_TILE(3, lower + LANES, out_stride);
    }
}

/* All the scales of BF16 terms are 1, and `n_words` is a multiple of AMX_WORDS. */
static void multiply_strip_on_tiles(const strip_product *p) {
    for (int32_t row = 0; row < p->rows->n_rows; row += 2 * AMX_ROWS) {
        const int32_t n_rows = MIN(p->rows->n_rows - row, 2 * AMX_ROWS);
        if (row == 0 || n_rows < 2 * AMX_ROWS)
            configure_tiles(n_rows);
        for (int column = 0; column < STRIP; column += 2 * LANES)
            multiply_square(p, row, column, n_rows > AMX_ROWS);
    }
    __asm__ volatile("tilerelease");
}

#endif
