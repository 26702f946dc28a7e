/* Look-ups by AVX-512's permutes: of bytes where cpu_grids.permutes_bytes allows, and otherwise of
 * shorts. VBMI's one instruction is in assembly, so that the compiler uses VBMI nowhere else. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_PERMUTES_H
#define GLOAM_BACKEND_CPU_KERNELS_PERMUTES_H

#include "backend/cpu/grids.h"
#include "backend/cpu/kernels/vector.h"

#include <immintrin.h>

/* One of 128 entries: each permute replaces the indices that are its own, and keeps the others. */
INLINE __m512i permute_128_shorts(const uint16_t *table, __m512i wanted) {
    const __m512i *quarters = (const void *)table, bit = _mm512_set1_epi16(64);
    const __m512i low = _mm512_mask2_permutex2var_epi16(
        quarters[0], wanted, _mm512_testn_epi16_mask(wanted, bit), quarters[1]);
    return _mm512_mask2_permutex2var_epi16(quarters[2], low, _mm512_test_epi16_mask(wanted, bit),
                                           quarters[3]);
}

enum { MOST_PERMUTED_SHORTS = 512 }; /* For a larger table, plain loads are as fast. */

INLINE words permute_shorts(words indices, grid g) {
    const __m512i wanted = (__m512i)indices;
    __m512i found[MOST_PERMUTED_SHORTS / 128];
    int n_found = g.n_entries / 128;
    FOR_UNROLLED (ptrdiff_t i = 0; i < n_found; i++)
        found[i] = permute_128_shorts(cpu_grids.entries + g.first + 128 * i, wanted);
    FOR_UNROLLED (int bit = 7; bit < __builtin_ctz(g.n_entries); bit++) {
        const __mmask32 odd = _mm512_test_epi16_mask(wanted, _mm512_set1_epi16((short)(1 << bit)));
        n_found /= 2;
        FOR_UNROLLED (ptrdiff_t i = 0; i < n_found; i++)
            found[i] = _mm512_mask_blend_epi16(odd, found[2 * i], found[2 * i + 1]);
    }
    return (words)found[0];
}

INLINE words permute(const uint8_t *table, words indices) {
    words found;
    __asm__ volatile("vpermb %2, %1, %0" : "=v"(found) : "v"(indices), "m"(*(const bytes *)table));
    return found;
}

INLINE words permute_where(__mmask64 wanted, const uint8_t *table, words indices, words others) {
    __asm__("vpermb %2, %1, %0%{%3%}"
            : "+v"(others)
            : "v"(indices), "m"(*(const bytes *)table), "Yk"(wanted));
    return others;
}

INLINE __mmask64 bytes_with_bit(words v, int bit) {
    return bit == 7 ? _mm512_movepi8_mask((__m512i)v)
                    : _mm512_test_epi8_mask((__m512i)v, _mm512_set1_epi8((char)(1 << bit)));
}

INLINE words permute_256(const uint8_t *table, words indices) {
    const __mmask64 odd = bytes_with_bit(indices, 6), high = bytes_with_bit(indices, 7);
    const __mmask64 later[] = {odd, high, _kand_mask64(odd, high)};
    words found = permute(table, indices);
    FOR_UNROLLED (size_t i = 0; i < COUNT_OF(later); i++)
        found = permute_where(later[i], table + (i + 1) * sizeof found, indices, found);
    return found;
}

/* table[low + 256 * high], where `n_entries` is a power of two from 256 to 2048. */
INLINE words permute_plane(const uint8_t *table, int n_entries, words low, words high) {
    __m512i found[8];
    int n_found = n_entries / 256;
    FOR_UNROLLED (ptrdiff_t i = 0; i < n_found; i++)
        found[i] = (__m512i)permute_256(table + 256 * i, low);
    FOR_UNROLLED (int bit = 0; bit < __builtin_ctz(n_entries / 256); bit++) {
        const __mmask64 odd = bytes_with_bit(high, bit);
        n_found /= 2;
        FOR_UNROLLED (ptrdiff_t i = 0; i < n_found; i++)
            found[i] = _mm512_mask_blend_epi8(odd, found[2 * i], found[2 * i + 1]);
    }
    return (words)found[0];
}

/* The same as permute_plane on IQ1's high bytes, in a quarter of the instructions. */
INLINE words climb_iq1_steps(words low, words high) {
    const words groups = merge_bits(0x07070707, low >> 5, high << 3);
    words found = permute(cpu_grids.iq1_steps[0].highs, groups);
    FOR_UNROLLED (size_t i = 1; i < COUNT_OF(cpu_grids.iq1_steps); i++) {
        const words starts = permute(cpu_grids.iq1_steps[i].starts, groups);
        found = permute_where(_mm512_cmpge_epu8_mask((__m512i)low, (__m512i)starts),
                              cpu_grids.iq1_steps[i].highs, groups, found);
    }
    return found;
}

/* Tables of 1,024 entries take longer to permute than to gather from, where gathers are fast. */
INLINE bool uses_planes(grid g) {
    return cpu_grids.permutes_bytes && !(cpu_grids.gathers && g.n_entries >= 1024);
}

/* From the low and the high bytes of indices to those of their entries. */
INLINE void permute_planes(words v[2], grid g) {
    const words low = v[0], high = v[1];
    v[0] = permute_plane(cpu_grids.planes[0] + g.first, g.n_entries, low, high);
    v[1] = g.first == IQ1_GRID.first
               ? climb_iq1_steps(low, high)
               : permute_plane(cpu_grids.planes[1] + g.first, g.n_entries, low, high);
}

#endif
