/* What the host and Vulkan's own shaders agree on. The build turns its enums and structs into GLSL.
 */
#ifndef GLOAM_BACKEND_VULKAN_ARGUMENTS_H
#define GLOAM_BACKEND_VULKAN_ARGUMENTS_H

#include "backend/shaders/arguments.h"

/* Each is a file NAME.comp, or one that is compiled again with INTEGER_DOT or COOPERATIVE. The
 * second form always follows the first, so adding a bool to a kernel's number chooses its form. */
#define FOR_EACH_VULKAN_KERNEL(X)                                                                  \
    X(matvec)                                                                                      \
    X(matvec_integer)                                                                              \
    X(matvec_gate_up)                                                                              \
    X(matvec_gate_up_integer)                                                                      \
    X(matvec_down)                                                                                 \
    X(matvec_down_integer)                                                                         \
    X(matmul)                                                                                      \
    X(matmul_cooperative)                                                                          \
    X(score_keys)                                                                                  \
    X(score_keys_cooperative)                                                                      \
    X(mix_values)                                                                                  \
    X(mix_values_cooperative)                                                                      \
    X(score_index)                                                                                 \
    X(score_index_cooperative)                                                                     \
    X(measure_tiles)                                                                               \
    X(measure_tiles_cooperative)                                                                   \
    X(route_rows)                                                                                  \
    X(round_rows)                                                                                  \
    X(sort_slots)                                                                                  \
    X(join_splits)                                                                                 \
    X(attend_f32)                                                                                  \
    X(score_index_f32)

/* ---- Specialization constants ---- */

/* matvec.glsl says what these mean. */
enum {
    MATVEC_INPUTS = N_SHARED_CONSTANTS,
    MATVEC_LANES,
    MATVEC_RUN,
    MATVEC_CHUNK_RUNS,
    MATVEC_PREFETCHES,
    MATVEC_HAS_NORM
};

/* tile.glsl and keys.glsl say what these mean. */
enum {
    TILE_CONSTANT_ROWS = N_SHARED_CONSTANTS,
    TILE_CONSTANT_COLUMNS,
    TILE_CONSTANT_DEPTH,
    TILE_CONSTANT_SLICE_ROWS,
    TILE_CONSTANT_SELECTS
};

/* Every pipeline gets these after those of its launch. */
enum {
    CONSTANT_LOCAL_SIZE = 10,
    CONSTANT_THREADS,
    CONSTANT_SHARED_WORDS,
    CONSTANT_SUBGROUP_SIZE,
    CONSTANT_MATRIX_ROWS,
    CONSTANT_MATRIX_COLUMNS,
    CONSTANT_MATRIX_DEPTH,
    N_PIPELINE_CONSTANTS
};

/* ---- Weights ---- */

enum { ROW_ALIGNMENT = 16 }; /* Each row of a matrix starts at a multiple of this many bytes. */

/* Where each table of quant/codebooks.h starts. */
enum {
    GRID_IQ1 = 0,
    GRID_IQ2_XXS = GRID_IQ1 + 2048,
    GRID_IQ2_XS = GRID_IQ2_XXS + 256,
    GRID_IQ2_S = GRID_IQ2_XS + 512,
    GRID_IQ3_XXS = GRID_IQ2_S + 1024,
    GRID_IQ3_S = GRID_IQ3_XXS + 256,
    GRID_IQ2_KL = GRID_IQ3_S + 512, /* An entry is its two levels. */
    N_GRID_ENTRIES = GRID_IQ2_KL + 32,

    LEVELS_IQ4 = 0,
    LEVELS_MXFP4 = LEVELS_IQ4 + 16,
    LEVELS_IQ2_K = LEVELS_MXFP4 + 16,
    LEVELS_IQ3_K = LEVELS_IQ2_K + 4,
    LEVELS_IQ5_K = LEVELS_IQ3_K + 8,
    LEVELS_IQ6_K = LEVELS_IQ5_K + 32,
    N_LEVELS = LEVELS_IQ6_K + 64
};

typedef struct {
    uint8_t levels[N_LEVELS];
    uint16_t grids[N_GRID_ENTRIES];
} codebook_tables;

/* ---- Products. Strides count values. ---- */

enum {
    PREFETCH_BYTES = 32,  /* One load brings at least this much into a GPU's cache. */
    MAX_PREFETCHES = 16,  /* A thread has at most this many such loads for a matrix. */
    MAX_STAGED_EIGHTS = 6 /* A thread stages at most this many times 8 inputs for a chunk. */
};

/* With routes, a row of the output belongs to a slot, and `slots_per_input` of them share an input.
 */
typedef struct {
    weights_layout weights;
    int32_t n_rows, in_stride, in_plane_stride, out_stride, out_plane_stride;
    int32_t slots_per_input, accumulates;
    float eps;
} product_arguments;

typedef struct {
    weights_layout gate, up;
    int32_t n_rows, slots_per_input;
    float eps, limit;
} gate_up_arguments;

typedef struct {
    weights_layout routed, shared_expert;
    int32_t n_slots;
} down_projection_arguments;

typedef struct {
    route_arguments choice;
    int32_t width, n_rows;
    float eps;
} routing_arguments;

typedef struct {
    int32_t width, in_stride, in_plane_stride, out_stride;
    int32_t interleaves; /* Each four values are written in the order 0, 2, 1, 3. */
    float eps, limit;
} rounding_arguments;

/* Slots that chose one expert: sorted_slots[first], and those after it. */
typedef struct {
    int32_t expert, first, count;
} slot_tile;

typedef struct {
    int32_t n_experts, n_slots, n_tiles, tile_rows;
} sorting_arguments;

/* ---- Attention ---- */

enum {
    MAX_SPLITS = 64,
    MIN_SPLIT_KEYS = 512,      /* The shortest contexts then need no step that joins splits. */
    SPLIT_KEYS_MULTIPLE = 256, /* It is a multiple of every tile's columns and depth. */
    JOIN_LANES = 32
};

/* A group has `n_queries`, row after row, which start `group_queries` after the group before. A
 * pack of them shares a list of keys: the heads of a row, or all the rows of a dense prefill. */
typedef struct {
    uint32_t row_bytes, group_bytes;
    int32_t dims; /* These are the keys' when scoring, and the values' afterwards. */
    int32_t n_queries, group_queries, group_heads, pack_queries;
    int32_t top_k;      /* It is 0 if attention is dense. */
    int32_t key_stride; /* A query has room for this many weights. */
    int32_t max_splits;
    float scale;
} attention_arguments;

typedef struct {
    attention_arguments attention;
    int32_t n_splits, is_rotated;
} joining_arguments;

typedef struct {
    attention_arguments attention; /* Its `dims` are the keys'. */
    int32_t value_dims;
    uint32_t key_bytes;
} f32_attention_arguments;

#endif
