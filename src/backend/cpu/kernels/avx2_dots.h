/* Q4_K and Q6_K times one input on AVX2, where the count of instructions sets decode's speed.
 *
 * The weights are multiplied as they lie, and only their sums are transposed. That takes fewer
 * steps and registers than the decoders in decoders.h.
 *
 * The bits are those of add_run. It multiplies a dot product by (d * scale), and here d multiplies
 * (dot product * scale). Both brackets are exact, so the same number is rounded. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_AVX2_DOTS_H
#define GLOAM_BACKEND_CPU_KERNELS_AVX2_DOTS_H

#include "backend/cpu/kernels/pairs.h"
#include "backend/cpu/kernels/runs.h"

#include <immintrin.h>

/* Has the compiler put a vector in a register at this point, so that steps keep their order. */
#define SETTLE(vector) __asm__ volatile("" : "+x"(vector))

/* Moves on by a run. On Zen 3, two streams are 3 % faster for these types than three or four. */
INLINE const input_run *next_input(block_stream *s) {
    prefetch_in_streams(s, 2);
    return s->input++;
}

INLINE words repeat_inputs(const input_run *x, ptrdiff_t half) {
    return (words)_mm256_broadcastsi128_si256(
        _mm_loadu_si128((const void *)(x->bytes + 16 * half)));
}

INLINE ints add_sums(__m256i a, __m256i b, byte_range range) {
    return (ints)(range == NARROW ? _mm256_add_epi16(a, b) : _mm256_add_epi32(a, b));
}

/* Takes in the products of rows + i, for i from 0 to 3 in order. After the last, lane k of sums[0]
 * has row k's, in two shorts if they are narrow. */
INLINE void add_row(ints sums[2], int i, shorts products, byte_range range) {
    ints row = range == NARROW ? (ints)products : add_pairs(products, 1);
    if (i % 2)
        row = add_sums(_mm256_unpacklo_epi32((__m256i)sums[i / 2], (__m256i)row),
                       _mm256_unpackhi_epi32((__m256i)sums[i / 2], (__m256i)row), range);
    if (i == 3)
        row = add_sums(_mm256_unpacklo_epi64((__m256i)sums[0], (__m256i)row),
                       _mm256_unpackhi_epi64((__m256i)sums[0], (__m256i)row), range);
    SETTLE(row); /* GCC would start on the next rows, and spill. */
    sums[i == 2] = row;
}

/* That half of `low`, and then that half of `high`. */
INLINE ints join_halves(ints low, ints high, ptrdiff_t half) {
    return (ints)(half == 0 ? _mm256_inserti128_si256((__m256i)low,
                                                      _mm256_castsi256_si128((__m256i)high), 1)
                            : _mm256_permute2x128_si256((__m256i)low, (__m256i)high, 0x31));
}

/* The sum of two products of signed halves in each lane. */
INLINE ints dot_halves(words a, words b) {
    return dot_shorts((ints){0}, a, b);
}

/* Byte `from` of a string of words, in each byte of a word where `places` has a 1. */
INLINE words byte_in(const words *w, ptrdiff_t from, uint32_t places) {
    const uint32_t order = 0x01010101U * NO_BYTE ^ (uint32_t)(NO_BYTE | from % 4) * places;
    return pick_in_words(w[from / 4], order);
}

/* Runs are scaled this many at a time, each step for all of them before the next. */
enum { SCALED_RUNS = 4 };

typedef struct {
    floats d, dmin;
    words scales[2], mins[2];
} q4_k_head;

/* Adds the runs from j on to the product. */
INLINE void scale_q4_k_runs(block_stream *s, const q4_k_head *head, const ints *sums,
                            const input_run *x, ptrdiff_t j) {
    ints dots[SCALED_RUNS];
    floats terms[SCALED_RUNS], mins[SCALED_RUNS];
    FOR_UNROLLED (ptrdiff_t k = 0; k < SCALED_RUNS; k++) {
        dots[k] = dot_halves((words)sums[j + k], byte_in(head->scales, j + k, 0x10001));
        SETTLE(dots[k]);
    }
    FOR_UNROLLED (ptrdiff_t k = 0; k < SCALED_RUNS; k++) {
        mins[k] = head->dmin * to_floats((ints)byte_in(head->mins, j + k, 1));
        SETTLE(mins[k]);
    }
    FOR_UNROLLED (ptrdiff_t k = 0; k < SCALED_RUNS; k++) {
        terms[k] = head->d * to_floats(dots[k]);
        SETTLE(terms[k]);
    }
    FOR_UNROLLED (ptrdiff_t k = 0; k < SCALED_RUNS; k++) {
        terms[k] = multiply_add(splat(x[j + k].minus_sum), mins[k], terms[k]);
        SETTLE(terms[k]);
    }
    FOR_UNROLLED (ptrdiff_t k = 0; k < SCALED_RUNS; k++)
        s->sum = multiply_add(terms[k], splat(x[j + k].scale), s->sum);
    SETTLE(s->sum);
}

/* Each half of a vector has 16 bytes of a row. */
INLINE void dot_q4_k_block(block_stream *s, floats d, floats dmin, const words scales[2],
                           const words mins[2]) {
    q4_k_head head = {d, dmin, {scales[0], scales[1]}, {mins[0], mins[1]}};
    __asm__("" : "+m"(head)); /* The registers are needed for the sums. */
    const input_run *first = s->input;
    ints run_sums[BLOCK_RUNS];
    FOR_UNROLLED (int j = 0; j < BLOCK_RUNS; j += 2) {
        const input_run *x = next_input(s);
        const words inputs[2][2] = {{repeat_inputs(x, 0), repeat_inputs(x, 1)},
                                    {repeat_inputs(x + 1, 0), repeat_inputs(x + 1, 1)}};
        ints sums[2][2];
        FOR_UNROLLED (int i = 0; i < 4; i++) {
            words qs[2];
            load_quad_pairs(qs, qs + 1, s->rows + i,
                            s->at + offsetof(block_q4_k, qs) + 16 * (size_t)j);
            FOR_UNROLLED (int k = 0; k < 2; k++)
                add_row(sums[k], i,
                        multiply_pairs(move_bits(qs[0], 4 * k, 0, 4), inputs[k][0], NARROW) +
                            multiply_pairs(move_bits(qs[1], 4 * k, 0, 4), inputs[k][1], NARROW),
                        NARROW);
            if (i == 1)
                next_input(s);
        }
        FOR_UNROLLED (int k = 0; k < 2; k++)
            run_sums[j + k] = sums[k][0];
    }
    FOR_UNROLLED (ptrdiff_t j = 0; j < BLOCK_RUNS; j += SCALED_RUNS)
        scale_q4_k_runs(s, &head, run_sums, first, j);
}

/* One row's weights of the four runs from j on. The high nibble of `low` changes places with the
 * low one of `high`, which makes two runs. */
INLINE void read_q6_k_runs(words weights[4], const uint8_t *block, ptrdiff_t j) {
    words qh = (words)load(block + offsetof(block_q6_k, qh) + 8 * j);
    SETTLE(qh);
    FOR_UNROLLED (ptrdiff_t odd = 0; odd < 2; odd++) {
        words low = (words)load(block + 16 * j + 32 * odd);
        SETTLE(low);
        const words high = qh >> 2 * odd & 0x33333333, swapped = (low >> 4 ^ high) & 0x0F0F0F0F;
        weights[odd] = low ^ swapped << 4;
        weights[2 + odd] = high ^ swapped;
    }
}

/* The sums of those runs in four rows. Each half of a vector has one part of a run. */
INLINE void sum_q6_k_rows(ints run_sums[4], block_stream *s, const uint8_t *const *rows,
                          const input_run *x, ptrdiff_t j) {
    ints sums[4][2];
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        words weights[4];
        read_q6_k_runs(weights, rows[i] + s->at, j);
        FOR_UNROLLED (int k = 0; k < 4; k++)
            add_row(sums[k], i, multiply_pairs(weights[k], (words)load(x[k].bytes), NARROW),
                    NARROW);
        if (i % 2)
            next_input(s);
    }
    FOR_UNROLLED (int k = 0; k < 4; k++)
        run_sums[k] = sums[k][0];
}

/* The scales go to the high byte of a short, which keeps their sign, and `d` allows for that. A
 * part's dot product then stays below 16 * 32 * 127 * 2^15, and so below 2^31. */
typedef struct {
    floats d;
    words sc[4];
} q6_k_head;

/* Adds the runs from j on to the product. `sums` has those of rows 0 to 3, and then of 4 to 7. */
INLINE void scale_q6_k_runs(block_stream *s, const q6_k_head *head, ints sums[2][SCALED_RUNS],
                            const input_run *x, ptrdiff_t j) {
    ints dots[SCALED_RUNS][2];
    floats terms[SCALED_RUNS];
    FOR_UNROLLED (ptrdiff_t k = 0; k < SCALED_RUNS; k++) {
        FOR_UNROLLED (ptrdiff_t part = 0; part < 2; part++) {
            const ints start = dot_begin(&x[k].half_offsets[part], s->shape.bias, NARROW);
            dots[k][part] =
                add_products(start, (shorts)join_halves(sums[0][k], sums[1][k], part), NARROW);
            SETTLE(dots[k][part]);
        }
    }
    FOR_UNROLLED (ptrdiff_t k = 0; k < SCALED_RUNS; k++)
        FOR_UNROLLED (ptrdiff_t part = 0; part < 2; part++) {
            dots[k][part] =
                dot_halves((words)dots[k][part], byte_in(head->sc, 2 * (j + k) + part, 0x1000100));
            SETTLE(dots[k][part]);
        }
    FOR_UNROLLED (ptrdiff_t k = 0; k < SCALED_RUNS; k++) {
        terms[k] = head->d * to_floats(dots[k][0]);
        SETTLE(terms[k]);
    }
    FOR_UNROLLED (ptrdiff_t k = 0; k < SCALED_RUNS; k++) {
        terms[k] = multiply_add(head->d, to_floats(dots[k][1]), terms[k]);
        SETTLE(terms[k]);
    }
    FOR_UNROLLED (ptrdiff_t k = 0; k < SCALED_RUNS; k++)
        s->sum = multiply_add(terms[k], splat(x[k].scale), s->sum);
    SETTLE(s->sum);
}

INLINE void dot_q6_k_block(block_stream *s, floats d, const words sc[4]) {
    q6_k_head head = {d * 0x1p-8F, {sc[0], sc[1], sc[2], sc[3]}};
    __asm__("" : "+m"(head));
    FOR_UNROLLED (ptrdiff_t j = 0; j < BLOCK_RUNS; j += SCALED_RUNS) {
        const input_run *x = s->input;
        ints sums[2][SCALED_RUNS];
        FOR_UNROLLED (ptrdiff_t half = 0; half < 2; half++)
            sum_q6_k_rows(sums[half], s, s->rows + 4 * half, x, j);
        scale_q6_k_runs(s, &head, sums, x, j);
    }
}

#endif
