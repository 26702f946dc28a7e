/* Q4_K and Q6_K times one input on AVX2, where the count of instructions sets decode's speed.
 *
 * The weights are multiplied as they lie, 16 bytes of a row in each half of a vector, and only
 * their sums are transposed. That takes fewer steps and registers than the decoders in decoders.h.
 * The integer sums and the order of the F32 arithmetic are those of add_run, and so are the bits.
 */
#ifndef GLOAM_BACKEND_CPU_KERNELS_AVX2_DOTS_H
#define GLOAM_BACKEND_CPU_KERNELS_AVX2_DOTS_H

#include "backend/cpu/kernels/pairs.h"
#include "backend/cpu/kernels/runs.h"

#include <immintrin.h>

INLINE words repeat_inputs(const input_run *x, ptrdiff_t half) {
    return (words)_mm256_broadcastsi128_si256(
        _mm_loadu_si128((const void *)(x->bytes + 16 * half)));
}

/* Takes in the products of rows + i, for i from 0 to 3 in order. After the last, lane k of sums[0]
 * has row k's, in two shorts. */
INLINE void add_row(__m256i sums[2], int i, shorts products) {
    __m256i row = (__m256i)products;
    if (i % 2)
        row = _mm256_add_epi16(_mm256_unpacklo_epi32(sums[i / 2], row),
                               _mm256_unpackhi_epi32(sums[i / 2], row));
    if (i == 3)
        row = _mm256_add_epi16(_mm256_unpacklo_epi64(sums[0], row),
                               _mm256_unpackhi_epi64(sums[0], row));
    __asm__ volatile("" : "+x"(row)); /* GCC would start on the next rows, and spill. */
    sums[i == 2] = row;
}

/* Byte `from` of a string of words, as byte `to` of an otherwise empty word, and then as a float.
 */
INLINE floats byte_at(const words *w, int from, int to) {
    const uint32_t order = 0x01010101U * NO_BYTE ^ (uint32_t)(NO_BYTE | from % 4) << 8 * to;
    return to_floats((ints)pick_in_words(w[from / 4], order));
}

INLINE void dot_q4_k_block(block_stream *s, floats d, floats dmin, const words scales[2],
                           const words mins[2]) {
    struct {
        floats d, dmin;
        words scales[2], mins[2];
    } head = {d, dmin, {scales[0], scales[1]}, {mins[0], mins[1]}};
    __asm__("" : "+m"(head)); /* The registers are needed for the sums. */
    FOR_UNROLLED (int j = 0; j < BLOCK_RUNS; j += 2) {
        const input_run *x = next_input(s);
        const words inputs[2][2] = {{repeat_inputs(x, 0), repeat_inputs(x, 1)},
                                    {repeat_inputs(x + 1, 0), repeat_inputs(x + 1, 1)}};
        __m256i sums[2][2];
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            words qs[2];
            load_quad_pairs(qs, qs + 1, s->rows + i,
                            s->at + offsetof(block_q4_k, qs) + 16 * (size_t)j);
            FOR_UNROLLED (int k = 0; k < 2; k++)
                add_row(sums[k], i,
                        multiply_pairs(move_bits(qs[0], 4 * k, 0, 4), inputs[k][0], NARROW) +
                            multiply_pairs(move_bits(qs[1], 4 * k, 0, 4), inputs[k][1], NARROW));
        }
        next_input(s);
        FOR_UNROLLED (int k = 0; k < 2; k++) {
            const floats dot = to_floats(dot_end((ints)sums[k][0], NARROW));
            const floats term =
                multiply_add(splat(x[k].minus_sum), head.dmin * byte_at(head.mins, j + k, 0),
                             dot * (head.d * byte_at(head.scales, j + k, 0)));
            s->sum = multiply_add(term, splat(x[k].scale), s->sum);
        }
        __asm__ volatile("" : "+x"(s->sum));
    }
}

/* The products of one half of each of the four runs from j on. */
INLINE void dot_q6_k_halves(floats dots[4], block_stream *s, const input_run *x, int j, int half) {
    const size_t at = s->at + 16 * (size_t)half;
    __m256i sums[4][2];
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        const words qh = load_quads(s->rows + i, at + offsetof(block_q6_k, qh) + 8 * (size_t)j);
        FOR_UNROLLED (int odd = 0; odd < 2; odd++) {
            const words ql = load_quads(s->rows + i, at + 16 * (size_t)j + 32 * (size_t)odd);
            FOR_UNROLLED (int k = odd; k < 4; k += 2) {
                const words weights = move_bits(ql, 4 * (k / 2), 0, 4) | move_bits(qh, 2 * k, 4, 2);
                add_row(sums[k], i, multiply_pairs(weights, repeat_inputs(x + k, half), NARROW));
            }
        }
        if (i % 2)
            next_input(s);
    }
    FOR_UNROLLED (int k = 0; k < 4; k++) {
        const ints start = dot_begin(&x[k].half_offsets[half], s->shape.bias, NARROW);
        dots[k] = to_floats(dot_end((ints)_mm256_add_epi16(sums[k][0], (__m256i)start), NARROW));
    }
}

INLINE void dot_q6_k_block(block_stream *s, floats d, const words sc[4]) {
    struct {
        floats d; /* It is for scales in the top byte of a word, which keeps their sign. */
        words sc[4];
    } head = {d * 0x1p-24F, {sc[0], sc[1], sc[2], sc[3]}};
    __asm__("" : "+m"(head));
    FOR_UNROLLED (int j = 0; j < BLOCK_RUNS; j += 4) {
        const input_run *x = s->input;
        floats terms[4], dots[4];
        dot_q6_k_halves(dots, s, x, j, 0);
        FOR_UNROLLED (int k = 0; k < 4; k++)
            terms[k] = dots[k] * (head.d * byte_at(head.sc, 2 * (j + k), 3));
        __asm__ volatile("" : "+m"(terms));
        dot_q6_k_halves(dots, s, x, j, 1);
        FOR_UNROLLED (int k = 0; k < 4; k++) {
            const floats scale = head.d * byte_at(head.sc, 2 * (j + k) + 1, 3);
            s->sum =
                multiply_add(multiply_add(dots[k], scale, terms[k]), splat(x[k].scale), s->sum);
        }
        __asm__ volatile("" : "+x"(s->sum));
    }
}

#endif
