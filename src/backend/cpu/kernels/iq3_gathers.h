/* IQ3 times one input, for AVX2 with fast gathers. The sums are those of emit_iq3, in fewer steps:
 * a gather yields a word of levels that is ready to multiply, and the signs go to the inputs. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_IQ3_GATHERS_H
#define GLOAM_BACKEND_CPU_KERNELS_IQ3_GATHERS_H

#include "backend/cpu/kernels/iq3_block.h"
#include "backend/cpu/kernels/pairs.h"

#include <immintrin.h>

/* Index `e` of a half's four. The ninth bits take the place of the two indices that are not wanted,
 * so that one shuffle picks both bytes. */
INLINE __m256i iq3_index(const iq3_block *block, int j, int half, int e, grid g) {
    const uint32_t zeros = 0x01010000U * NO_BYTE;
    const words qs = block->qs[j][half];
    if (!is_iq3_s(g))
        return (__m256i)pick_in_words(qs, zeros | NO_BYTE << 8 | e);
    const words bits = block->ninths[j] & 0x02010804U << 4 * half;
    const __m256i ninths = _mm256_min_epu8((__m256i)bits, _mm256_set1_epi8(1));
    const __m256i both = e < 2 ? _mm256_blend_epi16((__m256i)qs, ninths, 0xAA)
                               : _mm256_blend_epi16((__m256i)qs, ninths, 0x55);
    return (__m256i)pick_in_words((words)both, zeros | (e ^ 2) << 8 | e);
}

/* The products of weights 8 * i to 8 * i + 7 of run j, added in fours. A word holds its weights
 * backwards, as that is the order in which one product of shorts spreads their signs. */
INLINE shorts multiply_eight(const iq3_block *block, int j, int i, const int8_t *inputs, grid g) {
    const words twice = pick_in_words(block->signs[j], 0x01000100U * NO_BYTE | 0x00010001U * i);
    /* A sign of 0 would clear its input. */
    const words signs = multiply_shorts(twice, 0x08040201) | 0x01010101;
    shorts products = {0};
    FOR_UNROLLED (int k = 0; k < 2; k++) {
        const ptrdiff_t word = 2 * i + k;
        const __m256i levels = _mm256_mask_i32gather_epi32(
            _mm256_setzero_si256(), (void *)cpu_grids.iq3_levels[g.first],
            iq3_index(block, j, i / 2, (int)word % 4, g), all_lanes(), 4);
        const __m256i flipped = _mm256_sign_epi8((__m256i)splat_word(inputs + 4 * word),
                                                 (__m256i)(k ? signs : signs << 4));
        products += multiply_pairs((words)levels, (words)flipped, MEDIUM);
    }
    return products;
}

INLINE void dot_iq3_by_gathers(block_stream *s, const iq3_block *block, grid g) {
    const words in_order_backwards = splat_table(0x0105090D0004080C, 0x03070B0F02060A0E);
    FOR_UNROLLED (int j = 0; j < BLOCK_RUNS; j++) {
        prefetch_for_run(s);
        const input_run *x = s->input++;
        words inputs = pick_bytes((words)load(x->bytes), in_order_backwards);
        __asm__("" : "+m"(inputs)); /* A word is cheaper to broadcast from memory. */

        /* A short holds 16 of IQ3_S's products, but only 4 of IQ3_XXS's. */
        ints dot = {0};
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            const shorts products = multiply_eight(block, j, i, (const int8_t *)&inputs, g);
            dot = is_iq3_s(g) ? (ints)((shorts)dot + products) : dot + add_pairs(products, 1);
            __asm__("" : "+x"(dot)); /* as in dot_step */
        }
        if (is_iq3_s(g))
            dot = add_pairs((shorts)dot, 1);
        s->sum = multiply_add(to_floats(dot) * block->scales[j], splat(x->scale), s->sum);
    }
}

#endif
