/* The vectors that kernels are written over. An instruction set's source defines three constants,
 * includes this file, defines the functions that it declares, and then includes set.h.
 *
 * LANES counts the floats in a vector, and N_REGISTERS the vectors in the processor. WIDE_FLIP is
 * 0x80 where dot_step takes any unsigned byte as a weight, and 0 where wide weights stay signed.
 * PICKS_SLOWLY says that pick_bytes is not an instruction.
 * On x86, HAS_PERMUTES brings in permutes.h, HAS_TILES amx.h, HAS_AVX2_DOTS the files avx2_*.h, and
 * HAS_IQ3_GATHERS iq3_gathers.h. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_VECTOR_H
#define GLOAM_BACKEND_CPU_KERNELS_VECTOR_H

#include "backend/cpu/kernels.h"
#include "base/sizes.h"

#include <string.h>

/* Kernels take their shape as constant arguments, and rely on these two to be specialised. GCC
 * would take minutes to instrument the result for all its sanitizers (cmake/sanitize.cmake). */
#if !defined(__OPTIMIZE__) || (defined(__SANITIZE_ADDRESS__) && !defined(KEEP_SPECIALISED))
#define INLINE static inline
#define FOR_UNROLLED for
#elif defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define FOR_UNROLLED _Pragma("clang loop unroll(full)") for
#else
#define INLINE static inline __attribute__((always_inline))
#define FOR_UNROLLED _Pragma("GCC unroll 32") for
#endif

#define FOR_ROLLED _Pragma("GCC unroll 1") for

/* Adding it leaves a small float's nearest integer in the low bits. */
#define ROUNDER 0x1.8p23F

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint64_t longs __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16))); /* a vector is LANES / 4 of these */
typedef int8_t byte_table __attribute__((vector_size(16)));

enum { NO_BYTE = 0x80 };

/* How large a run's weights are, which decides how their products can be added up. */
typedef enum {
    NARROW, /* 0 to 127; those that share a scale lie at most 512 from the bias in all */
    MEDIUM, /* 0 to 127 */
    WIDE    /* any signed byte, XORed with WIDE_FLIP */
} byte_range;

/* Quad q is the 16 bytes at rows[4 * q] + at. */
INLINE words load_quads(const uint8_t *const *rows, size_t at);
/* The same at `at` and at `at + 16`. */
INLINE void load_quad_pairs(words *first, words *second, const uint8_t *const *rows, size_t at);
/* Transposes the 4 x 4 words that each quad has in the four vectors. */
INLINE void transpose_quads(words v[4]);
INLINE quad add_quads(floats v);

INLINE ints load_signed_bytes(const void *from); /* LANES of them */
INLINE floats load_f16(const void *from);
INLINE floats load_bf16(const void *from);
INLINE floats low_f16(words v); /* from the low half of each word */
INLINE floats multiply_add(floats a, floats b, floats c);
/* The low 4 bits of each byte of `indices` pick a byte of the same quad of `from`; with NO_BYTE, a
 * zero. */
static words pick_bytes(words from, words indices);

/* From a vector of low bytes and one of high bytes to shorts in any order, and back. Without
 * HAS_ZIPS, lookups.h defines them. */
INLINE void zip_bytes(words v[2]);
INLINE void unzip_bytes(words v[2]);

/* Each byte is that of `yes` if that of `signs` is negative, and else that of `no`. */
#ifdef HAS_BYTE_CHOICE
INLINE words choose_by_sign(words signs, words yes, words no);
#else
INLINE words choose_by_sign(words signs, words yes, words no) {
    typedef int8_t signed_bytes __attribute__((vector_size(4 * LANES)));
    const signed_bytes is_set = (signed_bytes)signs < 0;
    return (words)((is_set & (signed_bytes)yes) | (~is_set & (signed_bytes)no));
}
#endif

#ifdef HAS_GATHERS
/* The words at `table + 8 * index`. */
INLINE words gather_words(const void *table, words indices);
#endif

/* A dot product of bytes: each step adds, in each lane, four weights times the four inputs of
 * `word`. It begins at `bias` times minus the inputs' sum. That comes as a word of offsets, made
 * from the sums of the inputs that meet the first and the last two weights of each step. */
INLINE ints make_offsets(words first_and_last);
INLINE ints dot_begin(const int32_t *offsets, int bias, byte_range);
INLINE ints dot_step(ints sums, words weights, const int8_t *inputs, ptrdiff_t word, byte_range);
INLINE ints dot_end(ints sums, byte_range);

#ifdef HAS_DOT_SQUARES
/* Puts two words of weights in the form that dot_squares takes. */
INLINE void arrange_squares(words weights[2]);
/* `n_words` dot_steps for two inputs at once. All the lanes of an input's dots start out equal. */
INLINE void dot_squares(ints *first_dots, ints *second_dots, const words *weights,
                        const int8_t *first, const int8_t *second, int n_words);
#endif

#ifdef HAS_DOT_SHORTS
/* Adds two products of signed halves in each lane, faster than two multiply_adds. */
INLINE ints dot_shorts(ints sums, words a, words b);
#endif

/* w[i] has word i from `at` of each lane's row. */
INLINE void read_8_columns(words w[8], const uint8_t *const *rows, size_t at) {
    FOR_UNROLLED (int i = 0; i < 4; i++)
        load_quad_pairs(&w[i], &w[4 + i], rows + i, at);
    transpose_quads(w);
    transpose_quads(w + 4);
}

INLINE ints lane_numbers(void) {
    static const int32_t numbers[MAX_LANES] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
    ints v;
    memcpy(&v, numbers, sizeof v);
    return v;
}

INLINE floats splat(float value) {
    return value - (floats){0};
}

INLINE words splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (words){0};
}

/* The sum of each word's two signed halves. */
INLINE ints add_halves(words v) {
    return ((ints)(v << 16) >> 16) + ((ints)v >> 16);
}

#ifndef ADDS_IN_PAIRS
INLINE ints make_offsets(words first_and_last) {
    return -add_halves(first_and_last);
}

INLINE ints dot_begin(const int32_t *offsets, int bias, byte_range range) {
    (void)range;
    words minus_sum = splat_word(offsets);
#ifdef __x86_64__
    /* Without this barrier, GCC multiplies a scalar and takes two more steps to make a vector. */
    if (bias)
        __asm__("" : "+v"(minus_sum));
#endif
    return (ints)(minus_sum * (uint32_t)bias);
}

INLINE ints dot_end(ints sums, byte_range range) {
    (void)range;
    return sums;
}
#endif

INLINE floats load(const void *from) {
    floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, floats v) {
    memcpy(to, &v, sizeof v);
}

INLINE floats to_floats(ints v) {
    return __builtin_convertvector(v, floats);
}

INLINE floats choose(ints condition, floats yes, floats no) {
    return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

INLINE float add_lanes(floats v) {
    const quad q = add_quads(v);
    return (q[0] + q[2]) + (q[1] + q[3]);
}

/* Element i is the sum of v[i]'s lanes, added in an order that is the same for every i. */
INLINE quad add_lanes_of_four(const floats v[4]) {
    words t[4] = {(words)v[0], (words)v[1], (words)v[2], (words)v[3]};
    transpose_quads(t);
    return add_quads(((floats)t[0] + (floats)t[1]) + ((floats)t[2] + (floats)t[3]));
}

INLINE words add_bytes(words a, words b) {
    return (words)((bytes)a + (bytes)b);
}

INLINE words repeat_byte(uint8_t byte) {
    return 0x01010101U * byte + (words){0};
}

/* A table for pick_bytes: 16 bytes, in each quad. */
INLINE words splat_table(uint64_t low, uint64_t high) {
    longs table;
    FOR_UNROLLED (int i = 0; i < LANES / 2; i++)
        table[i] = i % 2 ? high : low;
    return (words)table;
}

/* pick_bytes within each word: `order` has four indices from 0 to 3, or NO_BYTE. */
INLINE words pick_in_words(words from, uint32_t order) {
#ifdef PICKS_SLOWLY
    words picked = {0};
    FOR_UNROLLED (int at = 0; at < 32; at += 8)
        if (!(order >> at & NO_BYTE))
            picked |= (from >> 8 * (order >> at & 3) & 0xFF) << at;
    return picked;
#else
    return pick_bytes(from, order + (words)(lane_numbers() & 3) * 0x04040404);
#endif
}

/* Each half of a word times the same half of `factors`. */
INLINE words multiply_shorts(words v, uint32_t factors) {
    return (words)((unsigned_shorts)v * (unsigned_shorts)(factors + (words){0}));
}

INLINE words merge_bits(uint32_t mask, words inside, words outside) {
    return (inside & mask) | (outside & ~mask);
}

/* A short panel repeats its last row. */
static void list_rows(const uint8_t *rows[PANEL], const panel *weights) {
    const uint8_t *row = weights->data;
    FOR_UNROLLED (int i = 0; i < PANEL; i++) {
        rows[i] = row;
        row += i + 1 < weights->n_out ? weights->row_bytes : 0;
    }
}

/* Into the second-level cache. The address is an integer because it may lie past the data's end. */
INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 2);
}

INLINE void prefetch_to_write(uintptr_t address) {
#ifdef __x86_64__
    /* GCC emits it only under a flag, though every x86-64 processor runs or ignores it. */
    __asm__("prefetchw (%0)" ::"r"(address));
#else
    __builtin_prefetch((const void *)address, 1);
#endif
}

/* Part `step` of a region that is prefetched `step_bytes` at a time. Each of its lines comes from
 * another stream, as a core that follows several fetches a quarter more in the same time. That
 * holds only while the streams are in different pages, so the region should be large. */
INLINE void prefetch_part(uintptr_t region, size_t region_bytes, size_t step, size_t step_bytes) {
    const size_t n_streams = CEIL_DIV(step_bytes, CACHE_LINE);
    FOR_UNROLLED (size_t i = 0; i < n_streams; i++)
        prefetch(region + i * (region_bytes / n_streams) + step * CEIL_DIV(step_bytes, n_streams));
}

#endif
