/* The host and Metal's own kernels share these definitions. The file compiles as C and as Metal. */
#ifndef GLOAM_BACKEND_METAL_ARGUMENTS_H
#define GLOAM_BACKEND_METAL_ARGUMENTS_H

#include "backend/shaders/arguments.h"

#ifdef __METAL_VERSION__
typedef atomic_uint shared_counter;
#else
typedef uint32_t shared_counter;
#endif

#define FOR_EACH_METAL_KERNEL(X)                                                                   \
    X(matvec)                                                                                      \
    X(matvec_experts)                                                                              \
    X(down_slots)                                                                                  \
    X(matmul)                                                                                      \
    X(group_by_expert)                                                                             \
    X(apply_gates)                                                                                 \
    X(attend_tiles)                                                                                \
    X(merge_splits)                                                                                \
    X(score_positions)                                                                             \
    X(measure_products)
#define FOR_EACH_KERNEL(X) FOR_EACH_SHARED_KERNEL(X) FOR_EACH_METAL_KERNEL(X)

/* These index the function constants, and kernels/common.metal says what each means. */
enum { CONSTANT_LANES_PER_ROW = N_SHARED_CONSTANTS, CONSTANT_IS_FUSED, N_CONSTANTS };

enum { BLOCK_SIDE = 8 }; /* A simdgroup matrix has this many rows and columns. */

/* ---- Products ---- */

enum {
    MATVEC_OUTPUTS = 4, /* A lane works on this many dot products at once. */
    MATVEC_INPUTS = 4,  /* Up to this many rows share one reading of the weights. */
    MIN_LANES_PER_ROW = 4,
    MATVEC_THREADS = 64,
    DOWN_THREADS = 9 * SIMD_LANES, /* This is an upper limit. */

    TILE_SIDE = 64, /* A tile has this many rows and outputs. */
    TILE_DEPTH = 32,
    TILE_STRIDE = TILE_DEPTH + 4, /* The padding avoids bank conflicts. */
    TILE_THREADS = 128,
    TILE_FLOATS = 2 * TILE_SIDE * TILE_STRIDE
};

/* Strides count floats. With routes, a row of the output belongs to a slot, and so does a row of
 * the input unless `slots_per_input` of them share it. */
typedef struct {
    weights_layout weights, second;
    int32_t n_rows;
    int32_t in_stride, in_plane_stride, out_stride, out_plane_stride;
    int32_t is_routed, slots_per_input;
    int32_t accumulates;
    float eps;
    float limit; /* It clamps a gated product, as in ffn. */
} matmul_arguments;

/* A tile is up to TILE_SIDE slots that chose one expert, starting at sorted_slots[first]. */
typedef struct {
    int32_t expert, first, count;
} expert_tile;

typedef struct {
    weights_layout routed, shared;
    int32_t n_slots, has_shared, n_simds;
} down_arguments;

typedef struct {
    int32_t n_experts, n_all_slots, n_tiles;
} grouping_arguments;

/* ---- Attention and the indexer ---- */

enum {
    QUERY_BLOCKS = 4, /* A tile of queries has up to this many blocks. */
    TILE_QUERIES = QUERY_BLOCKS * BLOCK_SIDE,
    STEP_KEYS = 64,
    SCORE_STRIDE = STEP_KEYS + 4,
    KV_TILE_DIMS = 64, /* A simdgroup decodes this much of BLOCK_SIDE cache rows at a time. */
    KV_TILE_STRIDE = KV_TILE_DIMS + 4,
    KV_TILE_FLOATS = BLOCK_SIDE * KV_TILE_STRIDE,
    MAX_VALUE_DIMS = SMALL_GROUP / SIMD_LANES * KV_TILE_DIMS,
    SCORING_THREADS = 128,
    SCORING_KEYS = 128
};

/* Queries are [n_groups, n_rows, group_heads, key_dims]. A pack of them shares a list of keys:
 * the heads of a row, or of all the rows of a dense prefill. Tiles do not cross packs. */
typedef struct {
    uint32_t row_bytes, group_bytes, key_bytes; /* Values start `key_bytes` into their group. */
    int32_t key_dims, value_dims;
    int32_t n_rows, n_groups, group_heads;
    int32_t pack_queries, pack_tiles, tile_queries, n_tiles;
    int32_t max_splits, n_splits; /* A row has no more splits than either. */
    int32_t n_simds;
    int32_t top_k; /* It is 0 for dense attention. */
    int32_t is_rotated;
    float scale;
} attend_arguments;

/* This lies in threadgroup memory, followed by a K/V tile for each simdgroup. */
typedef struct {
    float scores[TILE_QUERIES * SCORE_STRIDE];
    float rescale[TILE_QUERIES * BLOCK_SIDE]; /* These are diagonal matrices. */
    float highest[TILE_QUERIES], total[TILE_QUERIES];
} softmax_state;

typedef struct {
    shared_counter counts[RADIX];
    uint32_t digit, n_wanted;
    uint32_t n_above[SIMD_LANES], n_equal[SIMD_LANES]; /* Each simdgroup has its own counts. */
} selection_state;

#endif
