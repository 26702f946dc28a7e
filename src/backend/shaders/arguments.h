/* What the host and the kernels of every back end agree on. It compiles as C and as Metal, and the
 * build turns its enums and structs into GLSL. */
#ifndef GLOAM_BACKEND_SHADERS_ARGUMENTS_H
#define GLOAM_BACKEND_SHADERS_ARGUMENTS_H

#include "ops/states.h"

/* The kernels that every back end has, with the same grids, buffers and arguments. */
#define FOR_EACH_SHARED_KERNEL(X)                                                                  \
    X(embed_rows)                                                                                  \
    X(normalize_rows)                                                                              \
    X(choose_experts)                                                                              \
    X(add_slots)                                                                                   \
    X(apply_epilogue)                                                                              \
    X(prepare_heads)                                                                               \
    X(select_positions)                                                                            \
    X(pool_keys)                                                                                   \
    X(keep_pool_inputs)                                                                            \
    X(run_delta_rule)                                                                              \
    X(step_streams)                                                                                \
    X(mix_streams)                                                                                 \
    X(choose_tokens)                                                                               \
    X(measure_reads)

/* The first constant of a launch is the type of its weights or its cache. */
enum { CONSTANT_TYPE, CONSTANT_SECOND_TYPE, CONSTANT_UNROLLED, N_SHARED_CONSTANTS };

enum {
    MAX_BINDINGS = 16, /* The most buffers that a kernel takes. */
    SIMD_LANES = 32,   /* The threads of the smallest workgroup. */
    ELEMENTWISE_THREADS = 64,
    SMALL_GROUP = 256,
    LARGE_GROUP = 1024,
    SUBBLOCK_WEIGHTS = 16, /* A decoder yields this many weights at a time. */
    WIDTH_MULTIPLE = 8     /* Every row's width is a multiple of this. */
};

/* ---- Matrices ---- */

typedef struct {
    uint64_t plane_bytes;
    uint32_t row_bytes;
    uint32_t skipped_bytes; /* Metal binds at multiples of 4, and a matrix may lie between. */
    int32_t n_in, n_out;
} weights_layout;

typedef struct {
    weights_layout table;
    float scale;
} embed_arguments;

/* ---- Rows and routes ---- */

typedef struct {
    int32_t width, out_stride, n_threads, gathers, has_weight;
    float eps;
} normalize_arguments;

typedef struct {
    int32_t n_heads, head_dims;
    int32_t has_bias, has_norm, has_norm_bias, has_rotations, has_gelu, has_gates, has_gate_bias;
    float eps, limit;
} epilogue_arguments;

typedef struct {
    int32_t width, n_slots;
    float limit;
} slots_arguments;

typedef struct {
    int32_t n_experts, n_slots, has_bias, is_softmax, normalizes;
    float scale, min_share;
} route_arguments;

typedef struct {
    int32_t stride, n_candidates, n_threads, wants_probabilities;
} sample_arguments;

typedef struct {
    int32_t n_threads, n_steps;
} measure_arguments;

/* ---- Attention and the indexer ---- */

/* Each head of each row goes through those of these steps that are asked for, in this order. */
typedef struct {
    int32_t width, in_stride, in_head_stride;
    int32_t is_in_place; /* The input is the output, which is then bound only once. */
    int32_t has_bias, is_centred;
    int32_t n_normed; /* The norm covers this many values, from the first. */
    float eps;
    int32_t has_shift;
    int32_t rope_offset, rope_dims, rope_halves;
    int32_t is_rotated;
    /* A cached head goes to its row's place in the cache, and another to a row of the output. */
    int32_t is_cached, group_heads;
    uint32_t out_row_bytes, out_group_bytes, out_head_bytes, out_skipped_bytes;
} prepare_arguments;

typedef struct {
    uint32_t row_bytes;
    int32_t width, n_heads, score_stride, top_k, n_threads;
    int32_t span, max_keys; /* `span` positions share a key, and a row selects `max_keys`. */
} index_arguments;

typedef struct {
    uint32_t row_bytes;
    int32_t width, n_rows, state_width, table_length, ring_rows;
    float eps;
} pool_arguments;

enum {
    RADIX = 256,
    SELECTION_WORDS = RADIX + 2 + 2 * SIMD_LANES, /* The shared memory of select_positions. */
    QUERY_PADDING = 32 /* Kernels may read this many queries past the last. */
};

/* ---- Linear attention and hyper-connections ---- */

enum {
    COLUMN_LANES = 4, /* This many threads hold a column of M in their registers. */
    MAX_LINEAR_DIMS = 128,
    LINEAR_THREADS = COLUMN_LANES * MAX_LINEAR_DIMS /* A workgroup has at most this many. */
};

typedef struct {
    head_state at;
    int32_t n_rows, n_heads, head_dims, is_prefill;
    int32_t state_width, table_length, undo_rows;
    float decay_bound, eps;
} linear_arguments;

typedef struct {
    int32_t step, width, has_weights, n_iterations, n_threads;
    float rms_eps, eps;
} streams_arguments;

#endif
