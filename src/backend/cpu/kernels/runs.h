/* What a block decoder reads and produces, and the arithmetic on it.
 *
 * Each lane of a vector works on its own row of the matrix. A decoder therefore reads like scalar
 * code for one block, a dot product needs no sum across lanes, and one input serves all lanes. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_RUNS_H
#define GLOAM_BACKEND_CPU_KERNELS_RUNS_H

#include "backend/cpu/kernels/vector.h"
#include "quant/blocks.h"

enum { RUN_WORDS = RUN / 4, BLOCK_RUNS = SUPER_BLOCK / RUN };

/* A tile is some vectors of weights times some inputs. On Sapphire Rapids, six inputs are 12 %
 * faster than four with AVX-512. avx2_tiles.h explains its own shape. */
#ifdef HAS_AVX2_DOTS
enum { TILE_VECTORS = PANEL / LANES, TILE_ROWS = 2 };
#else
enum { TILE_VECTORS = 2, TILE_ROWS = LANES == 16 ? 6 : 4 };
#endif

/* RUN weights of each lane's row: scale * (byte - bias) - min. */
typedef struct {
    words bytes[RUN_WORDS];
    floats scales[2], mins[2]; /* for each part */
} weight_run;

typedef struct {
    int n_parts; /* 1, or 2 when each 16 weights have their own scale */
    byte_range range;
    int bias;
    bool has_mins;
    bool is_centred; /* bytes from 0 to 15 stand for -7.5 to 7.5 */
} run_shape;

/* A block in each of LANES rows, and where its runs go: into a product with one input, at once, or
 * to memory for many inputs. A decoder hands them to `emit`, in order. */
typedef struct {
    const uint8_t *const *rows;
    size_t row_bytes;
    size_t at; /* the block's offset in its row */
    tensor_type type;
    run_shape shape;
    words row_start; /* the first word of each row, where the type has a scale for it */

    bool unpacking;
    weight_run *unpacked;
    const input_run *input;
    floats sum;
    uintptr_t ahead; /* moves through the panel to prefetch, `ahead_bytes` with each run */
    size_t ahead_bytes;
} block_stream;

/* 16 bytes from `offset` in the block. */
INLINE void read_4_words(words w[4], const block_stream *s, size_t offset) {
    FOR_UNROLLED (int i = 0; i < 4; i++)
        w[i] = load_quads(s->rows + i, s->at + offset);
    transpose_quads(w);
}

INLINE void read_8_words(words w[8], const block_stream *s, size_t offset) {
    read_8_columns(w, s->rows, s->at + offset);
}

/* `n_bits` from bit `first` of a string of words. They do not cross from one word to the next. */
INLINE words bits_at(const words *w, int first, int n_bits) {
    return (w[first / 32] >> (first % 32)) & ((1U << n_bits) - 1);
}

INLINE floats number_at(const words *w, int first, int n_bits) {
    return to_floats((ints)bits_at(w, first, n_bits));
}

INLINE words shift_bits(words w, int from, int to) {
    return from > to ? w >> (from - to) : w << (to - from);
}

/* Moves `n_bits` of every byte from bit `from` to bit `to`, and clears the rest. */
INLINE words move_bits(words w, int from, int to, int n_bits) {
    return shift_bits(w, from, to) & (0x01010101U * ((1U << n_bits) - 1) << to);
}

/* Byte j is `value` if bit `first + j * stride` of byte `from` of `flags` is set, and else 0. */
INLINE words flagged_bytes(uint8_t value, words flags, int from, int first, int stride) {
    uint32_t bits = 0;
    FOR_UNROLLED (int j = 0; j < 4; j++)
        bits |= 1U << (8 * j + first + j * stride);
    const bytes flagged = (bytes)(pick_in_words(flags, 0x01010101U * from) & bits);
    return (words)(flagged == (bytes)(bits + (words){0})) & repeat_byte(value);
}

typedef ints tile_of_ints[TILE_ROWS][TILE_VECTORS];
typedef floats tile_of_floats[TILE_ROWS][TILE_VECTORS];

INLINE const int32_t *offsets_of(const input_run *x, run_shape shape, int part) {
    return shape.n_parts == 1 ? &x->offsets : &x->half_offsets[part];
}

INLINE floats minus_sum_of(const input_run *x, run_shape shape, int part) {
    return shape.n_parts == 1 ? splat(x->minus_sum)
                              : to_floats(dot_begin(offsets_of(x, shape, part), 1, MEDIUM));
}

/* The exact dot products of one part of a run. */
INLINE void dot_part(tile_of_ints dots, const weight_run *w, int n_vectors,
                     const input_run *const *x, int n_rows, run_shape shape, int part) {
    const int n_words = RUN_WORDS / shape.n_parts;
    FOR_UNROLLED (int r = 0; r < n_rows; r++)
        FOR_UNROLLED (int v = 0; v < n_vectors; v++)
            dots[r][v] = dot_begin(offsets_of(x[r], shape, part), shape.bias, shape.range);
#ifdef HAS_DOT_SQUARES
    if (n_vectors == TILE_VECTORS) { /* the run was unpacked */
        const ptrdiff_t first = (ptrdiff_t)part * n_words;
        FOR_UNROLLED (int r = 0; r < n_rows; r += 2)
            FOR_UNROLLED (int v = 0; v < n_vectors; v++) {
                const int other = MIN(r + 1, n_rows - 1);
                dot_squares(&dots[r][v], &dots[other][v], w[v].bytes + first,
                            x[r]->bytes + 4 * first, x[other]->bytes + 4 * first, n_words);
            }
        return;
    }
#endif
    FOR_UNROLLED (ptrdiff_t word = 0; word < RUN_WORDS; word++)
        if (word / n_words == part)
            FOR_UNROLLED (int r = 0; r < n_rows; r++)
                FOR_UNROLLED (int v = 0; v < n_vectors; v++)
                    dots[r][v] =
                        dot_step(dots[r][v], w[v].bytes[word], x[r]->bytes, word, shape.range);
    FOR_UNROLLED (int r = 0; r < n_rows; r++)
        FOR_UNROLLED (int v = 0; v < n_vectors; v++)
            dots[r][v] = dot_end(dots[r][v], shape.range);
}

/* Scales a part's dot product, and adds it to the `term` of the part before it, if there is one. */
INLINE floats add_part(floats term, ints dots, const weight_run *w, const input_run *x,
                       run_shape shape, int part) {
    const floats minus_sum =
        shape.has_mins || shape.is_centred ? minus_sum_of(x, shape, part) : splat(0);
    floats dot = to_floats(dots);
    if (shape.is_centred)
        dot = multiply_add(minus_sum, splat(7.5F), dot); /* still exact */
    term = part == 0 ? dot * w->scales[part] : multiply_add(dot, w->scales[part], term);
    return shape.has_mins ? multiply_add(minus_sum, w->mins[part], term) : term;
}

/* sums[r][v] += w[v] . x[r]. Every quantised product is a chain of these in the order of the runs,
 * which is why its bits do not depend on the batch or on the threads. */
INLINE void add_run(tile_of_floats sums, const weight_run *w, int n_vectors,
                    const input_run *const *x, int n_rows, run_shape shape) {
    tile_of_floats terms;
    FOR_UNROLLED (int part = 0; part < shape.n_parts; part++) {
        tile_of_ints dots;
        dot_part(dots, w, n_vectors, x, n_rows, shape, part);
        FOR_UNROLLED (int r = 0; r < n_rows; r++)
            FOR_UNROLLED (int v = 0; v < n_vectors; v++)
                terms[r][v] = add_part(part == 0 ? splat(0) : terms[r][v], dots[r][v], &w[v], x[r],
                                       shape, part);
    }
    FOR_UNROLLED (int r = 0; r < n_rows; r++)
        FOR_UNROLLED (int v = 0; v < n_vectors; v++)
            sums[r][v] = multiply_add(terms[r][v], splat(x[r]->scale), sums[r][v]);
}

/* A product with one input calls this or prefetch_for_run once for each run. prefetch_part says why
 * there are several streams. */
INLINE void prefetch_in_streams(block_stream *s, size_t n_streams) {
    const size_t step = CEIL_DIV(s->ahead_bytes, n_streams);
    const size_t stream_bytes = PANEL * s->row_bytes / n_streams;
    FOR_UNROLLED (size_t i = 0; i < n_streams * CEIL_DIV(step, CACHE_LINE); i++)
        prefetch(s->ahead + i % n_streams * stream_bytes + i / n_streams * CACHE_LINE);
    s->ahead += step;
    /* Without this barrier, GCC gathers a whole block's prefetches into a burst, which halves the
     * speed on Zen 4. */
    __asm__ volatile("" : "+r"(s->ahead));
}

INLINE void prefetch_for_run(block_stream *s) {
    prefetch_in_streams(s, CEIL_DIV(s->ahead_bytes, CACHE_LINE));
}

/* Completes a run whose bytes have been stored. */
INLINE void finish_unpacking(block_stream *s, const weight_run *scaled) {
#ifdef HAS_DOT_SQUARES
    FOR_UNROLLED (int k = 0; k < RUN_WORDS; k += 2)
        arrange_squares(&s->unpacked->bytes[k]);
#endif
    FOR_UNROLLED (int part = 0; part < s->shape.n_parts; part++) {
        s->unpacked->scales[part] = scaled->scales[part];
        if (s->shape.has_mins)
            s->unpacked->mins[part] = scaled->mins[part];
    }
    s->unpacked += TILE_VECTORS;
}

INLINE void emit(block_stream *s, const weight_run *run) {
    if (s->unpacking) {
        FOR_UNROLLED (int k = 0; k < RUN_WORDS; k++)
            s->unpacked->bytes[k] = run->bytes[k];
        finish_unpacking(s, run);
        return;
    }
    tile_of_floats sums;
    prefetch_for_run(s);
    const input_run *input = s->input++;
    sums[0][0] = s->sum;
    add_run(sums, run, 1, &input, 1, s->shape);
    s->sum = sums[0][0];
}

#endif
