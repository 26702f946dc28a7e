/* The kernels for AVX2 with FMA and F16C. */
#include "backend/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define KERNEL_SET avx2_kernels
#define HAS_AVX2_DOTS
#define HAS_BYTE_CHOICE
#define HAS_DOT_SHORTS
#define HAS_GATHERS
#define HAS_ZIPS
#define HAS_IQ3_GATHERS
enum { LANES = 8, N_REGISTERS = 16 };

#include "backend/cpu/kernels/pairs.h"

/* Zen 3 runs four blends in the time of one insertion. */
INLINE words load_quads(const uint8_t *const *rows, size_t at) {
    const __m128i low = _mm_loadu_si128((const void *)(rows[0] + at));
    __m256i high = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(rows[4] + at)));
    return (words)_mm256_blend_epi32(_mm256_castsi128_si256(low), high, 0xF0);
}

INLINE void load_quad_pairs(words *first, words *second, const uint8_t *const *rows, size_t at) {
    *first = load_quads(rows, at);
    *second = load_quads(rows, at + 16);
}

INLINE void transpose_quads(words v[4]) {
    const __m256i low01 = _mm256_unpacklo_epi32((__m256i)v[0], (__m256i)v[1]);
    const __m256i high01 = _mm256_unpackhi_epi32((__m256i)v[0], (__m256i)v[1]);
    const __m256i low23 = _mm256_unpacklo_epi32((__m256i)v[2], (__m256i)v[3]);
    const __m256i high23 = _mm256_unpackhi_epi32((__m256i)v[2], (__m256i)v[3]);
    v[0] = (words)_mm256_unpacklo_epi64(low01, low23);
    v[1] = (words)_mm256_unpackhi_epi64(low01, low23);
    v[2] = (words)_mm256_unpacklo_epi64(high01, high23);
    v[3] = (words)_mm256_unpackhi_epi64(high01, high23);
}

INLINE quad add_quads(floats v) {
    return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
}

INLINE ints load_signed_bytes(const void *from) {
    return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

INLINE floats load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE floats load_bf16(const void *from) {
    return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}

INLINE floats low_f16(words v) {
    const __m256i low = (__m256i)(v & 0xFFFF);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE words pick_bytes(words from, words indices) {
    return (words)_mm256_shuffle_epi8((__m256i)from, (__m256i)indices);
}

/* With the intrinsic, GCC 12 compares the signs with zero first if they are used twice. */
INLINE words choose_by_sign(words signs, words yes, words no) {
    words chosen;
    __asm__("vpblendvb %3, %2, %1, %0" : "=x"(chosen) : "x"(no), "x"(yes), "x"(signs));
    return chosen;
}

INLINE void zip_bytes(words v[2]) {
    const __m256i low = (__m256i)v[0], high = (__m256i)v[1];
    v[0] = (words)_mm256_unpacklo_epi8(low, high);
    v[1] = (words)_mm256_unpackhi_epi8(low, high);
}

INLINE void unzip_bytes(words v[2]) {
    const words order = splat_table(0x0E0C0A0806040200, 0x0F0D0B0907050301);
    const __m256i first = (__m256i)pick_bytes(v[0], order),
                  second = (__m256i)pick_bytes(v[1], order);
    v[0] = (words)_mm256_unpacklo_epi64(first, second);
    v[1] = (words)_mm256_unpackhi_epi64(first, second);
}

/* A gather's mask. If GCC knows its value, it lets the gather wait for its register's old contents.
 */
INLINE __m256i all_lanes(void) {
    __m256i all = _mm256_set1_epi32(-1);
    __asm__("" : "+x"(all));
    return all;
}

INLINE words gather_words(const void *table, words indices) {
    return (words)_mm256_mask_i32gather_epi32(_mm256_setzero_si256(), table, (__m256i)indices,
                                              all_lanes(), 8);
}

INLINE shorts multiply_pairs(words weights, words inputs, byte_range range) {
    const __m256i w = (__m256i)weights, x = (__m256i)inputs;
    return (shorts)(range == WIDE ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                                  : _mm256_maddubs_epi16(w, x));
}

INLINE ints add_pairs(shorts pairs, int16_t factor) {
    return (ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(factor));
}

INLINE ints dot_shorts(ints sums, words a, words b) {
    return (ints)((words)sums + (words)_mm256_madd_epi16((__m256i)a, (__m256i)b));
}

#include "backend/cpu/kernels/set.h"
#endif
