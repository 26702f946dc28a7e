/* Products of a quantised panel. One input meets each run as it is decoded. For more, a stretch of
 * the panel is unpacked into the first-level cache and used for them all. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_QUANTIZED_H
#define GLOAM_BACKEND_CPU_KERNELS_QUANTIZED_H

#include "backend/cpu/kernels/decoders.h"
#include "backend/cpu/kernels/grid_decoders.h"
#include "backend/cpu/kernels/iq3_decoders.h"
#include "backend/cpu/kernels/trellis_decoders.h"
#include "quant/type_table.h"

#ifdef HAS_AVX2_DOTS
#include "backend/cpu/kernels/avx2_tiles.h"
#else
#include "backend/cpu/kernels/tiles.h"
#endif

#include <assert.h>

/* The three loops that each type has a copy of. `rows` are LANES rows of weights. */
typedef struct {
    floats (*dot)(const uint8_t *const *rows, size_t row_bytes, const input_run *,
                  uintptr_t *ahead);
    void (*unpack)(weight_run *, const uint8_t *const *rows, size_t first_run, size_t n_runs);
    void (*multiply)(float *tile, stretch *, const input_row *, int32_t n_rows);
} type_loops;

static void multiply_one(float *tile, const panel *weights, const input_run *input,
                         const type_loops *loops) {
    const uint8_t *rows[PANEL];
    list_rows(rows, weights);
    if (weights->results) {
        prefetch_to_write((uintptr_t)weights->results);
        prefetch_to_write((uintptr_t)weights->results + CACHE_LINE);
    }
    uintptr_t ahead = (uintptr_t)(weights->next ? weights->next : weights->data);
    for (int first = 0; first < weights->n_out; first += LANES)
        store(tile + first, loops->dot(rows + first, weights->row_bytes, input, &ahead));
}

static void multiply_many(float *tile, const panel *weights, const input_row *inputs,
                          int32_t n_rows, const type_loops *loops) {
    const uint8_t *rows[PANEL];
    list_rows(rows, weights);
    const int32_t n_runs = weights->n_in / RUN;
    /* Unpacking takes as long as one tile of two inputs, and memory must not idle for half the
     * time. On Zen 3 that is worth a fifth for Q6_K, and costs 2 % if there are more tiles. */
    const bool fetches_early = TILE_ROWS == 2 && n_rows == 2;
    const size_t n_steps =
        (size_t)n_runs * (CEIL_DIV(n_rows, TILE_ROWS) + fetches_early) * (PANEL / TILE_WIDTH);
    /* On Sapphire Rapids, long stretches are 5 % faster for 256 inputs and 2 % slower for 16. */
    const int32_t stretch_runs = n_rows > 32 ? MAX_STRETCH_RUNS : BLOCK_RUNS;
    stretch part;
    part.order = order_of(weights->type);
    part.ahead = part.due = (uintptr_t)weights->next;
    part.stream_bytes = weights->next ? PANEL / PANEL_STREAMS * weights->row_bytes : 0;
    part.results = (uintptr_t)weights->results;
    part.result_stride_bytes = weights->result_stride_bytes;
    part.ahead_end = part.ahead + part.stream_bytes;
    part.ahead_bytes = CEIL_DIV(part.stream_bytes, n_steps);
    for (int first = 0; first < weights->n_out; first += TILE_WIDTH)
        for (part.first_run = 0; part.first_run < n_runs; part.first_run += stretch_runs) {
            part.n_runs = MIN(n_runs - part.first_run, stretch_runs);
            for (ptrdiff_t v = 0; v < TILE_VECTORS; v++) {
                if (fetches_early)
                    prefetch_panel(&part, CEIL_DIV(part.ahead_bytes * part.n_runs, TILE_VECTORS));
                loops->unpack(&part.runs[0][v], rows + first + v * LANES, part.first_run,
                              part.n_runs);
            }
            loops->multiply(tile + first, &part, inputs, n_rows);
            part.results = 0;
        }
}

/* The shapes of runs, which types share so that each tile is compiled once. */
// clang-format off
#define RUN_SHAPES(X)                                 \
    X(wide,           1, WIDE,   .bias = WIDE_FLIP)   \
    X(narrow_less_8,  1, NARROW, .bias = 8)           \
    X(narrow_mins,    1, NARROW, .has_mins = true)    \
    X(narrow_centred, 1, NARROW, .is_centred = true)  \
    X(narrow_less_16, 1, NARROW, .bias = 16)          \
    X(offset_mins,    1, NARROW, .bias = 16, .has_mins = true) \
    X(grid,           1, MEDIUM, .bias = GRID_BIAS)   \
    X(halves_mins,    2, NARROW, .has_mins = true)    \
    X(halves_less_4,  2, NARROW, .bias = 4)           \
    X(halves_less_32, 2, NARROW, .bias = 32)          \
    X(grid_halves,    2, MEDIUM, .bias = GRID_BIAS)   \
    X(halves_less_12, 2, NARROW, .bias = 12)          \
    X(wide_halves,    2, WIDE,   .bias = WIDE_FLIP)   \
    X(iq1_halves,     2, NARROW, .bias = IQ1_BIAS)

/* Every quantised type: its id, its block, the block's weights, and its shape. */
#define QUANTIZED_TYPES(X)                                \
    X(TYPE_Q8_0,    q8_0,    SMALL_BLOCK, wide)           \
    X(TYPE_Q4_0,    q4_0,    SMALL_BLOCK, narrow_less_8)  \
    X(TYPE_Q4_1,    q4_1,    SMALL_BLOCK, narrow_mins)    \
    X(TYPE_Q5_0,    q5_0,    SMALL_BLOCK, narrow_less_16) \
    X(TYPE_Q5_1,    q5_1,    SMALL_BLOCK, offset_mins)    \
    X(TYPE_IQ4_NL,  iq4_nl,  SMALL_BLOCK, wide)           \
    X(TYPE_MXFP4,   mxfp4,   SMALL_BLOCK, narrow_less_16) \
    X(TYPE_Q2_K,    q2_k,    SUPER_BLOCK, halves_mins)    \
    X(TYPE_Q3_K,    q3_k,    SUPER_BLOCK, halves_less_4)  \
    X(TYPE_Q4_K,    q4_k,    SUPER_BLOCK, narrow_mins)    \
    X(TYPE_Q5_K,    q5_k,    SUPER_BLOCK, offset_mins)    \
    X(TYPE_Q6_K,    q6_k,    SUPER_BLOCK, halves_less_32) \
    X(TYPE_IQ4_XS,  iq4_xs,  SUPER_BLOCK, wide)           \
    X(TYPE_IQ2_XXS, iq2_xxs, SUPER_BLOCK, grid)           \
    X(TYPE_IQ2_XS,  iq2_xs,  SUPER_BLOCK, grid_halves)    \
    X(TYPE_IQ2_S,   iq2_s,   SUPER_BLOCK, grid_halves)    \
    X(TYPE_IQ3_XXS, iq3_xxs, SUPER_BLOCK, grid)           \
    X(TYPE_IQ3_S,   iq3_s,   SUPER_BLOCK, narrow_centred) \
    X(TYPE_IQ1_S,   iq1_s,   SUPER_BLOCK, narrow_mins)    \
    X(TYPE_IQ1_M,   iq1_m,   SUPER_BLOCK, iq1_halves)     \
    X(TYPE_NVFP4,   nvfp4,   NVFP4_BLOCK, halves_less_12) \
    X(TYPE_Q6_0,    q6_0,    SMALL_BLOCK, grid)           \
    X(TYPE_IQ2_K,   iq2_k,   SUPER_BLOCK, halves_mins)    \
    X(TYPE_IQ3_K,   iq3_k,   SUPER_BLOCK, grid_halves)    \
    X(TYPE_IQ4_K,   iq4_k,   SUPER_BLOCK, wide_halves)    \
    X(TYPE_IQ5_K,   iq5_k,   SUPER_BLOCK, wide_halves)    \
    X(TYPE_IQ6_K,   iq6_k,   SUPER_BLOCK, wide_halves)    \
    X(TYPE_IQ2_KS,  iq2_ks,  SUPER_BLOCK, offset_mins)    \
    X(TYPE_IQ3_KS,  iq3_ks,  SUPER_BLOCK, grid)           \
    X(TYPE_IQ4_KS,  iq4_ks,  SUPER_BLOCK, wide)           \
    X(TYPE_IQ5_KS,  iq5_ks,  SUPER_BLOCK, wide)           \
    X(TYPE_IQ4_KSS, iq4_kss, SUPER_BLOCK, wide)           \
    X(TYPE_IQ2_KL,  iq2_kl,  SUPER_BLOCK, grid)           \
    X(TYPE_IQ1_KT,  iq1_kt,  SUPER_BLOCK, wide)           \
    X(TYPE_IQ2_KT,  iq2_kt,  SUPER_BLOCK, wide)           \
    X(TYPE_IQ3_KT,  iq3_kt,  SUPER_BLOCK, wide)           \
    X(TYPE_IQ4_KT,  iq4_kt,  SUPER_BLOCK, wide)
// clang-format on

#define LIST_ROW_SCALE(TYPE, name, n_weights, encode, scale_bytes, ...)                            \
    [TYPE_##TYPE] = (scale_bytes),

/* Moves to a row's first block. It follows the row's scale, if the type has one. */
INLINE void begin_rows(block_stream *s) {
    static const uint8_t scale_bytes[TYPE_ID_LIMIT] = {FOR_EACH_QUANTIZED_TYPE(LIST_ROW_SCALE)};
    if (scale_bytes[s->type] == 0)
        return;
    words first[4];
    read_4_words(first, s, 0);
    s->row_start = first[0];
    s->at = scale_bytes[s->type];
}

#define DEFINE_SHAPE(name, ...)                                                                    \
    static const run_shape name##_shape = {__VA_ARGS__};                                           \
    static void multiply_##name(float *tile, stretch *part, const input_row *rows,                 \
                                int32_t n_rows) {                                                  \
        multiply_stretch(tile, part, rows, n_rows, name##_shape);                                  \
    }
#define DEFINE_LOOPS(id, name, n_weights, runs_are)                                                \
    static floats dot_##name(const uint8_t *const *rows, size_t row_bytes, const input_run *input, \
                             uintptr_t *ahead) {                                                   \
        block_stream s = {.rows = rows,                                                            \
                          .row_bytes = row_bytes,                                                  \
                          .type = (id),                                                            \
                          .shape = runs_are##_shape,                                               \
                          .input = input,                                                          \
                          .ahead = *ahead,                                                         \
                          .ahead_bytes = sizeof(block_##name) * LANES * RUN / (n_weights)};        \
        for (begin_rows(&s); s.at < row_bytes; s.at += sizeof(block_##name))                       \
            decode_##name(&s);                                                                     \
        *ahead = s.ahead;                                                                          \
        return s.sum;                                                                              \
    }                                                                                              \
    static void unpack_##name(weight_run *runs, const uint8_t *const *rows, size_t first_run,      \
                              size_t n_runs) {                                                     \
        block_stream s = {.rows = rows,                                                            \
                          .type = (id),                                                            \
                          .shape = runs_are##_shape,                                               \
                          .unpacking = true,                                                       \
                          .unpacked = runs};                                                       \
        begin_rows(&s);                                                                            \
        s.at += first_run * RUN / (n_weights) * sizeof(block_##name);                              \
        for (size_t done = 0; done < n_runs * RUN;                                                 \
             done += (n_weights), s.at += sizeof(block_##name))                                    \
            decode_##name(&s);                                                                     \
    }
#define LIST_LOOPS(type, name, n_weights, runs_are)                                                \
    [type] = {dot_##name, unpack_##name, multiply_##runs_are},

RUN_SHAPES(DEFINE_SHAPE)
QUANTIZED_TYPES(DEFINE_LOOPS)

static void multiply_quantized(float *tile, const panel *weights, const input_row *rows,
                               int32_t n_rows) {
    static const type_loops loops[TYPE_ID_LIMIT] = {QUANTIZED_TYPES(LIST_LOOPS)};
    assert(loops[weights->type].dot);
    if (n_rows == 1)
        multiply_one(tile, weights, rows->runs[order_of(weights->type)], &loops[weights->type]);
    else
        multiply_many(tile, weights, rows, n_rows, &loops[weights->type]);
}

#endif
