/* The kernels for AVX-512 with VNNI. */
#include "backend/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define KERNEL_SET avx512_kernels
#define HAS_DOT_SHORTS
#define HAS_GATHERS
#define HAS_PERMUTES
#define HAS_TILES
enum { LANES = 16, N_REGISTERS = 32, WIDE_FLIP = 0x80 };

#include "backend/cpu/kernels/vector.h"

INLINE words load_quads(const uint8_t *const *rows, size_t at) {
    __m512i v = _mm512_castsi128_si512(_mm_loadu_si128((const void *)(rows[0] + at)));
    v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(rows[4] + at)), 1);
    v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(rows[8] + at)), 2);
    return (words)_mm512_inserti32x4(v, _mm_loadu_si128((const void *)(rows[12] + at)), 3);
}

INLINE __m512i load_halves(const void *low, const void *high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256(low)),
                              _mm256_loadu_si256(high), 1);
}

INLINE void load_quad_pairs(words *first, words *second, const uint8_t *const *rows, size_t at) {
    const __m512i a = load_halves(rows[0] + at, rows[4] + at);
    const __m512i b = load_halves(rows[8] + at, rows[12] + at);
    *first = (words)_mm512_shuffle_i32x4(a, b, 0x88);
    *second = (words)_mm512_shuffle_i32x4(a, b, 0xDD);
}

INLINE void transpose_quads(words v[4]) {
    const __m512i low01 = _mm512_unpacklo_epi32((__m512i)v[0], (__m512i)v[1]);
    const __m512i high01 = _mm512_unpackhi_epi32((__m512i)v[0], (__m512i)v[1]);
    const __m512i low23 = _mm512_unpacklo_epi32((__m512i)v[2], (__m512i)v[3]);
    const __m512i high23 = _mm512_unpackhi_epi32((__m512i)v[2], (__m512i)v[3]);
    v[0] = (words)_mm512_unpacklo_epi64(low01, low23);
    v[1] = (words)_mm512_unpackhi_epi64(low01, low23);
    v[2] = (words)_mm512_unpacklo_epi64(high01, high23);
    v[3] = (words)_mm512_unpackhi_epi64(high01, high23);
}

INLINE quad add_quads(floats v) {
    const __m256 half = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

INLINE ints load_signed_bytes(const void *from) {
    return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

INLINE floats load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE floats load_bf16(const void *from) {
    return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

INLINE floats low_f16(words v) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)v));
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE words pick_bytes(words from, words indices) {
    return (words)_mm512_shuffle_epi8((__m512i)from, (__m512i)indices);
}

INLINE words gather_words(const void *table, words indices) {
    __mmask16 all = 0xFFFF;
    /* Unless the mask is hidden from GCC, the gather waits for its register's old contents. */
    __asm__("" : "+Yk"(all));
    return (words)_mm512_mask_i32gather_epi32(_mm512_setzero_si512(), all, (__m512i)indices, table,
                                              8);
}

/* Here and in dot_shorts, the intrinsic makes GCC 12 keep two copies of each sum, and spill. */
INLINE ints dot_step(ints sums, words weights, const int8_t *inputs, ptrdiff_t word,
                     byte_range range) {
    (void)range;
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(splat_word(inputs + 4 * word)));
    return sums;
}

INLINE ints dot_shorts(ints sums, words a, words b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

#include "backend/cpu/kernels/set.h"
#endif
