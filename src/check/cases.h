/* Synthetic operations: their shapes, the catalogue of them, and their seeded contents. */
#ifndef GLOAM_CHECK_CASES_H
#define GLOAM_CHECK_CASES_H

#include "check/op_data.h"

/* A case's traits say how its contents differ from plain random ones. */
typedef enum {
    TRAIT_LARGE = 1 << 0,           /* --small leaves the case out. */
    TRAIT_NAN = 1 << 1,             /* The last row's input has a NaN. */
    TRAIT_HUGE = 1 << 2,            /* The inputs are beyond F16's range. */
    TRAIT_HUGE_PRODUCTS = 1 << 3,   /* The inputs fit F16, but SwiGLU's products do not. */
    TRAIT_SUM_131072 = 1 << 4,      /* Weights of 16 meet inputs of 32. */
    TRAIT_TIES = 1 << 5,            /* Keys, router rows or logits repeat exactly. */
    TRAIT_SKEWED = 1 << 6,          /* One expert has every row, and one has none. */
    TRAIT_SLOTS_OFF = 1 << 7,       /* Some slots are switched off. */
    TRAIT_FEW_SELECTED = 1 << 8,    /* Selections are shorter than they could be. */
    TRAIT_CLOSE_BIASES = 1 << 9,    /* Logits are equal, and biases are 7, 7.0005, ... */
    TRAIT_FALLING_LOGITS = 1 << 10, /* The router's logits are 2, 1, 0, ... */
    TRAIT_GREEDY = 1 << 11,
    TRAIT_OUTLIERS = 1 << 12, /* A few inputs are huge, and their weights are zero. */
    TRAIT_TINY_TEMPERATURES = 1 << 13,
    TRAIT_UNMASKED = 1 << 14,     /* Every row has the last position. */
    TRAIT_SHARED_PREFIX = 1 << 15 /* Neighbouring sequences begin with the same pages. */
} case_trait;

/* The rows are divided evenly among the sequences. The first sequence starts at position `depth`,
 * and the others before it. */
typedef struct {
    pass_kind pass;
    int32_t n_rows, n_sequences, depth;
} case_rows;

/* In `shape`, a buffer or matrix that is present points to OP_PRESENT. */
typedef struct {
    op shape;
    int32_t n_sequences, depth;
    unsigned traits;
} check_case;

typedef struct {
    int32_t n_heads, rank, n_plain, n_rotated, n_values;
} attention_shape;

typedef struct {
    int32_t n_heads, n_groups, head_dims, n_rotated;
    bool rope_halves;
} grouped_shape;

typedef struct {
    int32_t width, n_rotated, n_heads, top_k;
} indexer_shape;

static const ffn NO_FFN = {0};
static const attention_shape FLASH_ATTENTION = {20, 512, 192, 64, 256};
static const attention_shape GLM52_ATTENTION = {64, 512, 192, 64, 256};
static const indexer_shape GLM52_INDEXER = {128, 64, 32, 2048};
static const tensor_type INDEX_CACHES[] = {TYPE_F32,  TYPE_F16,  TYPE_BF16, TYPE_Q8_0,  TYPE_Q5_1,
                                           TYPE_Q5_0, TYPE_Q4_1, TYPE_Q4_0, TYPE_IQ4_NL};

matrix shape_matrix(tensor_type, int32_t n_in, int32_t n_out, int32_t n_planes);
ffn shape_ffn(tensor_type gate, tensor_type up, tensor_type down, int32_t width, int32_t hidden,
              int32_t n_planes);

/* Returns the example from the operation's definition. */
check_case shape_example(case_rows, op_kind);

/* These resize the example. Each has every optional input, a norm included, and its attention is
 * dense where that is a choice. */
check_case shape_embed(case_rows, matrix table);
check_case shape_normalize(case_rows, int32_t width);
check_case shape_project(case_rows, int32_t n_matrices, const matrix *);
check_case shape_index(case_rows, indexer_shape, tensor_type cache);
check_case shape_pooled_index(case_rows, indexer_shape, tensor_type cache);
check_case shape_linear(case_rows, int32_t n_heads, int32_t head_dims);
check_case shape_streams(case_rows, int32_t width, streams_step);
check_case shape_attend(case_rows, attention_shape, tensor_type cache, tensor_type weights);
check_case shape_grouped(case_rows, grouped_shape, tensor_type cache);
check_case shape_route(case_rows, int32_t width, int32_t n_experts, int32_t n_slots);
check_case shape_experts(case_rows, ffn routed, int32_t n_slots, ffn shared);
check_case shape_sample(case_rows, int32_t n_candidates);
selection shape_selection(int32_t top_k);

void case_describe(char name[OP_TEXT_BYTES], const check_case *);

typedef struct case_list {
    check_case *at;
    size_t count, capacity;
    bool out_of_memory;
} case_list;

/* Lists every case of the suite. The caller frees `at`. */
gloam_status case_catalogue(case_list *, gloam_error *);

/* A case with contents, on the host. Outputs, and whatever must not be read, hold NaN. */
typedef struct {
    op_data start;
    void *weights[MAX_MATRICES];
    int32_t longest; /* The largest max_length that its page tables cover. */
} case_data;

/* The caller frees the data, after a failure too. */
gloam_status case_fill(case_data *, const check_case *, uint64_t seed, gloam_error *);
void case_free(case_data *);

#endif
