/* What the host and the kernels agree on. It compiles as C and as Metal. */
#ifndef GLOAM_BACKEND_SHADERS_ARGUMENTS_H
#define GLOAM_BACKEND_SHADERS_ARGUMENTS_H

#include "ops/states.h"

#ifdef __METAL_VERSION__
typedef atomic_uint shared_counter;
#else
typedef uint32_t shared_counter;
#endif

#define FOR_EACH_KERNEL(X)                                                                         \
    X(embed_rows)                                                                                  \
    X(normalize_rows)                                                                              \
    X(matvec)                                                                                      \
    X(matvec_experts)                                                                              \
    X(down_slots)                                                                                  \
    X(matmul)                                                                                      \
    X(choose_experts)                                                                              \
    X(group_by_expert)                                                                             \
    X(apply_gates)                                                                                 \
    X(add_slots)                                                                                   \
    X(prepare_heads)                                                                               \
    X(attend_tiles)                                                                                \
    X(merge_splits)                                                                                \
    X(score_positions)                                                                             \
    X(select_positions)                                                                            \
    X(pool_keys)                                                                                   \
    X(keep_pool_inputs)                                                                            \
    X(run_delta_rule)                                                                              \
    X(step_streams)                                                                                \
    X(mix_streams)                                                                                 \
    X(choose_tokens)                                                                               \
    X(measure_reads)                                                                               \
    X(measure_products)

/* The function constants, by index; kernels/common.metal says what each means. */
enum {
    CONSTANT_TYPE,
    CONSTANT_SECOND_TYPE,
    CONSTANT_UNROLLED,
    CONSTANT_LANES_PER_ROW,
    CONSTANT_IS_FUSED,
    N_CONSTANTS
};

enum {
    MAX_BINDINGS = 16, /* The most buffers that a kernel takes. */
    SIMD_LANES = 32,
    SMALL_GROUP = 256, /* threads */
    LARGE_GROUP = 1024,
    SUBBLOCK_WEIGHTS = 16, /* what a decoder yields at a time */
    BLOCK_SIDE = 8         /* of a simdgroup matrix */
};

/* ---- Products ---- */

enum {
    MATVEC_OUTPUTS = 4, /* dot products that the lanes of a row work on at once */
    MATVEC_INPUTS = 4,  /* the most rows that share one reading of the weights */
    MIN_LANES_PER_ROW = 4,
    MATVEC_THREADS = 64,
    ELEMENTWISE_THREADS = 64,
    DOWN_THREADS = 9 * SIMD_LANES, /* at most */

    TILE_SIDE = 64, /* rows, and outputs */
    TILE_DEPTH = 32,
    TILE_STRIDE = TILE_DEPTH + 4, /* spreads a column over the memory's banks */
    TILE_THREADS = 128,
    TILE_FLOATS = 2 * TILE_SIDE * TILE_STRIDE
};

typedef struct {
    uint64_t plane_bytes;
    uint32_t row_bytes;
    uint32_t skipped_bytes; /* a buffer is bound at a multiple of 4, and a matrix may not be */
    int32_t n_in, n_out;
} weights_layout;

typedef struct {
    weights_layout table;
    float scale;
} embed_arguments;

/* Strides count floats. With routes, a row of the output belongs to a slot, and so does a row of
 * the input unless `slots_per_input` of them share it. */
typedef struct {
    weights_layout weights, second;
    int32_t n_rows;
    int32_t in_stride, in_plane_stride, out_stride, out_plane_stride;
    int32_t is_routed, slots_per_input;
    int32_t accumulates;
    float eps;
    float limit; /* of a gated product, as in ffn */
} matmul_arguments;

/* Up to TILE_SIDE slots that chose one expert: sorted_slots[first], and those after it. */
typedef struct {
    int32_t expert, first, count;
} expert_tile;

typedef struct {
    weights_layout routed, shared;
    int32_t n_slots, has_shared, n_simds;
} down_arguments;

/* ---- Rows and routes ---- */

typedef struct {
    int32_t width, out_stride, n_threads, gathers, has_weight;
    float eps;
} normalize_arguments;

typedef struct {
    int32_t width, n_slots;
    float limit;
} slots_arguments;

typedef struct {
    int32_t n_experts, n_slots, has_bias, is_softmax, normalizes;
    float scale, min_share;
} route_arguments;

typedef struct {
    int32_t n_experts, n_all_slots, n_tiles;
} grouping_arguments;

typedef struct {
    int32_t stride, n_candidates, n_threads, wants_probabilities;
} sample_arguments;

typedef struct {
    int32_t n_threads, n_steps;
} measure_arguments;

/* ---- Attention and the indexer ---- */

enum {
    QUERY_BLOCKS = 4, /* at most, in a tile of queries */
    TILE_QUERIES = QUERY_BLOCKS * BLOCK_SIDE,
    STEP_KEYS = 64,
    SCORE_STRIDE = STEP_KEYS + 4,
    KV_TILE_DIMS = 64, /* of BLOCK_SIDE cache rows, which a simdgroup decodes for itself */
    KV_TILE_STRIDE = KV_TILE_DIMS + 4,
    KV_TILE_FLOATS = BLOCK_SIDE * KV_TILE_STRIDE,
    MAX_VALUE_DIMS = SMALL_GROUP / SIMD_LANES * KV_TILE_DIMS,
    SCORING_THREADS = 128,
    SCORING_KEYS = 128,
    RADIX = 256
};

/* Each head of each row goes through those of these steps that are asked for, in this order. */
typedef struct {
    int32_t width, in_stride, in_head_stride;
    int32_t is_in_place; /* Metal assumes that two parameters are never the same memory */
    int32_t has_bias, is_centred;
    int32_t n_normed; /* the first values */
    float eps;
    int32_t has_shift;
    int32_t rope_offset, rope_dims, rope_halves;
    int32_t is_rotated;
    /* To the row's place in the cache, or else to its own row of the output. */
    int32_t is_cached, group_heads;
    uint32_t out_row_bytes, out_group_bytes, out_head_bytes, out_skipped_bytes;
} prepare_arguments;

/* Queries are [n_groups, n_rows, group_heads, key_dims]. A pack of them shares a list of keys:
 * the heads of a row, or of all the rows of a dense prefill. Tiles do not cross packs. */
typedef struct {
    uint32_t row_bytes, group_bytes, key_bytes; /* values start `key_bytes` into their group */
    int32_t key_dims, value_dims;
    int32_t n_rows, n_groups, group_heads;
    int32_t pack_queries, pack_tiles, tile_queries, n_tiles;
    int32_t max_splits, n_splits; /* a row has no more than either */
    int32_t n_simds;
    int32_t top_k; /* 0: dense */
    int32_t is_rotated;
    float scale;
} attend_arguments;

/* In threadgroup memory, where a K/V tile for each simdgroup follows it. */
typedef struct {
    float scores[TILE_QUERIES * SCORE_STRIDE];
    float rescale[TILE_QUERIES * BLOCK_SIDE]; /* diagonal matrices */
    float highest[TILE_QUERIES], total[TILE_QUERIES];
} softmax_state;

typedef struct {
    uint32_t row_bytes;
    int32_t width, n_heads, score_stride, top_k, n_threads;
    int32_t span, max_keys; /* the positions that share a key, and the keys that a row selects */
} index_arguments;

typedef struct {
    uint32_t row_bytes;
    int32_t width, n_rows, state_width, table_length, ring_rows;
    float eps;
} pool_arguments;

typedef struct {
    shared_counter counts[RADIX];
    uint32_t digit, n_wanted;
    uint32_t n_above[SIMD_LANES], n_equal[SIMD_LANES]; /* of each simdgroup */
} selection_state;

/* ---- Linear attention and hyper-connections ---- */

enum {
    COLUMN_LANES = 4, /* share a column of M, which they hold in registers */
    MAX_LINEAR_DIMS = 128,
    LINEAR_THREADS = COLUMN_LANES * MAX_LINEAR_DIMS /* at most */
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
