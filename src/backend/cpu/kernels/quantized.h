/* Products of a quantised panel. One input meets each run as it is decoded. For more, a stretch of
 * the panel is unpacked into the first-level cache and used for them all. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_QUANTIZED_H
#define GLOAM_BACKEND_CPU_KERNELS_QUANTIZED_H

#include "backend/cpu/kernels/decoders.h"
#include "backend/cpu/kernels/grid_decoders.h"
#include "backend/cpu/kernels/iq3_decoders.h"
#include "backend/cpu/kernels/trellis_decoders.h"
#include "quant/half.h"

#include <assert.h>

enum { STRETCH_RUNS = BLOCK_RUNS, TILE_WIDTH = TILE_VECTORS * LANES, PANEL_STREAMS = 4 };

static void quantize_run(input_run *restrict run, const float *restrict values) {
    int32_t largest_bits = 0; /* as integers, infinity and NaN are the largest */
    for (int i = 0; i < RUN; i++) {
        const int32_t bits = (int32_t)(f32_to_bits(values[i]) & 0x7FFFFFFF);
        largest_bits = MAX(largest_bits, bits);
    }
    const float largest = f32_from_bits((uint32_t)largest_bits);
    if (!isfinite(largest) || largest < 0x1p-120F) {
        *run = (input_run){.scale = isfinite(largest) ? 0 : NAN};
        return;
    }
    const float inverse = 127 / largest;
    for (int i = 0; i < RUN; i++)
        run->bytes[i] = (int8_t)f32_to_bits(values[i] * inverse + ROUNDER);
    run->scale = largest * (1.0F / 127);
}

static void sum_run(input_run *run) {
    typedef int16_t eight_shorts __attribute__((vector_size(16)));
    typedef uint16_t eight_unsigned __attribute__((vector_size(16)));
    typedef int32_t four_words __attribute__((vector_size(16)));
    eight_shorts halves[2];
    memcpy(halves, run->bytes, sizeof halves);
    const four_words a =
        (four_words)(((eight_shorts)((eight_unsigned)halves[0] << 8) >> 8) + (halves[0] >> 8));
    const four_words b =
        (four_words)(((eight_shorts)((eight_unsigned)halves[1] << 8) >> 8) + (halves[1] >> 8));
    const four_words both = (four_words)((eight_shorts)(four_words){a[0], b[0], a[1], b[1]} +
                                         (eight_shorts)(four_words){a[2], b[2], a[3], b[3]});
    /* The first and last pairs of the first half's words, and then those of the second half's. */
    const eight_shorts sums =
        (eight_shorts)both + (eight_shorts)(four_words){both[2], both[3], both[0], both[1]};
    const int16_t first = (int16_t)(sums[0] + sums[2]), last = (int16_t)(sums[1] + sums[3]);
    run->minus_sum = (float)-(first + last);
    run->offsets = make_offsets(first, last);
    run->half_offsets[0] = make_offsets(sums[0], sums[1]);
    run->half_offsets[1] = make_offsets(sums[2], sums[3]);
}

static void transpose_run(input_run *run) {
    for (int8_t *half = run->bytes; half < run->bytes + RUN; half += sizeof(byte_table)) {
        byte_table b;
        memcpy(&b, half, sizeof b);
        b = (byte_table){b[0], b[4], b[8],  b[12], b[1], b[5], b[9],  b[13],
                         b[2], b[6], b[10], b[14], b[3], b[7], b[11], b[15]};
        memcpy(half, &b, sizeof b);
    }
}

static void quantize(input_run *runs, float *lost, const float *values, int32_t n,
                     run_order order) {
    for (ptrdiff_t first = 0; first < n; first += RUN, runs++) {
        quantize_run(runs, values + first);
        for (ptrdiff_t i = 0; lost && i < RUN; i += LANES)
            store(lost + first + i,
                  load(values + first + i) -
                      runs->scale * to_floats(load_signed_bytes(runs->bytes + i)));
        if (order == TRANSPOSED)
            transpose_run(runs);
        sum_run(runs);
    }
}

/* Up to STRETCH_RUNS runs of TILE_WIDTH rows. */
typedef struct {
    weight_run runs[STRETCH_RUNS][TILE_VECTORS];
    int32_t first_run, n_runs;
    run_order order;
    /* The next panel is prefetched in several streams. The first has come to `ahead`, and is `due`
     * to move by `ahead_bytes` with each run of each tile. */
    uintptr_t ahead, due, ahead_end;
    size_t ahead_bytes;
    size_t stream_bytes;
    uintptr_t results; /* as in panel; 0 once they have been prefetched */
    size_t result_stride_bytes;
} stretch;

INLINE void multiply_tile(float *tile, stretch *part, const input_row *rows, int n_rows,
                          run_shape shape) {
    tile_of_floats sums;
    const input_run *x[TILE_ROWS];
    FOR_UNROLLED (ptrdiff_t r = 0; r < n_rows; r++) {
        x[r] = rows[r].runs[part->order] + part->first_run;
        FOR_UNROLLED (ptrdiff_t v = 0; v < TILE_VECTORS; v++)
            sums[r][v] = part->first_run ? load(tile + r * PANEL + v * LANES) : splat(0);
    }
    uintptr_t ahead = part->ahead, due = part->due;
    for (int32_t i = 0; i < part->n_runs; i++) {
        for (due = MIN(due + part->ahead_bytes, part->ahead_end); ahead < due; ahead += CACHE_LINE)
            FOR_UNROLLED (int stream = 0; stream < PANEL_STREAMS; stream++)
                prefetch(ahead + stream * part->stream_bytes);
        FOR_UNROLLED (int r = 0; r < n_rows; r++)
            prefetch((uintptr_t)x[r] + STRETCH_RUNS * sizeof(input_run));
        add_run(sums, part->runs[i], TILE_VECTORS, x, n_rows, shape);
        FOR_UNROLLED (int r = 0; r < n_rows; r++)
            x[r]++;
    }
    part->ahead = ahead;
    part->due = due;
    FOR_UNROLLED (ptrdiff_t r = 0; r < n_rows; r++)
        FOR_UNROLLED (ptrdiff_t v = 0; v < TILE_VECTORS; v++)
            store(tile + r * PANEL + v * LANES, sums[r][v]);
}

INLINE void multiply_stretch(float *tile, stretch *part, const input_row *rows, int32_t n_rows,
                             run_shape shape) {
    for (ptrdiff_t r = 0, n = 0; r < n_rows; r += n) {
        n = MIN(n_rows - r, TILE_ROWS);
        n = n == 5 ? 3 : n; /* Each size is compiled for every shape, and this one is rare. */
        for (ptrdiff_t i = r; part->results && i < r + n; i++) {
            prefetch_to_write(part->results + i * part->result_stride_bytes);
            prefetch_to_write(part->results + i * part->result_stride_bytes + CACHE_LINE);
        }
        if (n == TILE_ROWS)
            multiply_tile(tile + r * PANEL, part, rows + r, TILE_ROWS, shape);
        else if (TILE_ROWS > 4 && n == 4)
            multiply_tile(tile + r * PANEL, part, rows + r, 4, shape);
        else if (n == 3)
            multiply_tile(tile + r * PANEL, part, rows + r, 3, shape);
        else if (n == 2)
            multiply_tile(tile + r * PANEL, part, rows + r, 2, shape);
        else
            multiply_tile(tile + r * PANEL, part, rows + r, 1, shape);
    }
}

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
    uintptr_t ahead = (uintptr_t)(weights->next ? weights->next : weights->data);
    for (int first = 0; first < weights->n_out; first += LANES)
        store(tile + first, loops->dot(rows + first, weights->row_bytes, input, &ahead));
}

static void multiply_many(float *tile, const panel *weights, const input_row *inputs,
                          int32_t n_rows, const type_loops *loops) {
    const uint8_t *rows[PANEL];
    list_rows(rows, weights);
    const int32_t n_runs = weights->n_in / RUN;
    const size_t n_steps = (size_t)n_runs * CEIL_DIV(n_rows, TILE_ROWS) * (PANEL / TILE_WIDTH);
    stretch part;
    part.order = order_of(weights->type);
    part.ahead = part.due = (uintptr_t)weights->next;
    part.stream_bytes = weights->next ? PANEL / PANEL_STREAMS * weights->row_bytes : 0;
    part.results = (uintptr_t)weights->results;
    part.result_stride_bytes = weights->result_stride_bytes;
    part.ahead_end = part.ahead + part.stream_bytes;
    part.ahead_bytes = CEIL_DIV(part.stream_bytes, n_steps);
    for (int first = 0; first < weights->n_out; first += TILE_WIDTH)
        for (part.first_run = 0; part.first_run < n_runs; part.first_run += STRETCH_RUNS) {
            part.n_runs = MIN(n_runs - part.first_run, STRETCH_RUNS);
            for (ptrdiff_t v = 0; v < TILE_VECTORS; v++)
                loops->unpack(&part.runs[0][v], rows + first + v * LANES, part.first_run,
                              part.n_runs);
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

/* A row's blocks follow its scale, which none of llama.cpp's own types has. */
INLINE size_t first_block_at(tensor_type type) {
    return type < TYPE_NVFP4 ? 0 : quant_row_bytes(type, 0);
}

#define DEFINE_SHAPE(name, ...)                                                                    \
    static const run_shape name##_shape = {__VA_ARGS__};                                           \
    static void multiply_##name(float *tile, stretch *part, const input_row *rows,                 \
                                int32_t n_rows) {                                                  \
        multiply_stretch(tile, part, rows, n_rows, name##_shape);                                  \
    }
#define DEFINE_LOOPS(type, name, n_weights, runs_are)                                              \
    static floats dot_##name(const uint8_t *const *rows, size_t row_bytes, const input_run *input, \
                             uintptr_t *ahead) {                                                   \
        block_stream s = {.rows = rows,                                                            \
                          .row_bytes = row_bytes,                                                  \
                          .at = first_block_at(type),                                              \
                          .shape = runs_are##_shape,                                               \
                          .input = input,                                                          \
                          .ahead = *ahead,                                                         \
                          .ahead_bytes = sizeof(block_##name) * LANES * RUN / (n_weights)};        \
        for (; s.at < row_bytes; s.at += sizeof(block_##name))                                     \
            decode_##name(&s);                                                                     \
        *ahead = s.ahead;                                                                          \
        return s.sum;                                                                              \
    }                                                                                              \
    static void unpack_##name(weight_run *runs, const uint8_t *const *rows, size_t first_run,      \
                              size_t n_runs) {                                                     \
        block_stream s = {                                                                         \
            .rows = rows, .shape = runs_are##_shape, .unpacking = true, .unpacked = runs};         \
        s.at = first_block_at(type) + first_run * RUN / (n_weights) * sizeof(block_##name);        \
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
