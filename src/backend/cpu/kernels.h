/* The inner loops of the CPU back end. kernels/ holds them, written once over a vector type and
 * compiled for each instruction set. None of them starts a thread or allocates. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_H
#define GLOAM_BACKEND_CPU_KERNELS_H

#include "ops/ops.h"

enum {
    RUN = 32,          /* This many inputs share a scale. */
    PANEL = 32,        /* This many rows of a matrix are worked on together. */
    KEY_BLOCK = 64,    /* So are this many keys. */
    MAX_LANES = 16,    /* The floats in the widest vector. */
    WIDEST_STRIP = 64, /* Terms and sums are padded to a multiple of this. */
    CACHE_LINE = 64
};

/* A run is RUN inputs, quantised as scale * bytes. An infinity or a NaN among them makes the scale
 * NaN. */
typedef struct {
    int8_t bytes[RUN];
    float scale;
    float minus_sum; /* The negated sum of the bytes. */
    /* The same for the whole run and for each half, in the form that dot_begin takes. */
    int32_t offsets, half_offsets[2];
} input_run;

/* The IQ1 to IQ3 types decode fastest with each 16 weights transposed as a 4 x 4 matrix, so their
 * inputs are put in that order too. */
typedef enum { IN_ORDER, TRANSPOSED, N_RUN_ORDERS } run_order;

/* Matrices of F32, F16 and BF16 read the values, and all others the runs in their type's order. */
typedef struct {
    float *values;
    input_run *runs[N_RUN_ORDERS];
} input_row;

/* Up to PANEL consecutive rows of a matrix, where they lie in the model's file. */
typedef struct {
    const uint8_t *data;
    tensor_type type;
    int32_t n_in, n_out;
    size_t row_bytes;
    const uint8_t *next; /* The panel to fetch from memory meanwhile, or NULL. */
    /* Where the caller will write each input's results, or NULL. That is fetched meanwhile too,
     * since each row's place is another miss of the cache. */
    const void *results;
    size_t result_stride_bytes;
} panel;

/* A set that cannot multiply 16-bit integers faster takes TERMS_INT16 as TERMS_F32. Only avx512
 * takes TERMS_BF16, and only where the processor has AMX. */
typedef enum { TERMS_F32, TERMS_INT16, TERMS_BF16 } term_type;

/* Queries, keys or values, packed for the attention kernels. Each row is its scale times its terms.
 */
typedef struct {
    float *terms, *scales;
    size_t stride; /* From one row of terms to the next. */
    int32_t n_rows, width;
    term_type type;
} term_rows;

/* Rows of the cache, and how far the kernels have come in fetching them from memory. */
typedef struct {
    const uint8_t *rows[KEY_BLOCK];
    int32_t n_keys, n_fetched;
    size_t row_bytes, fetched_bytes;
} key_list;

/* Softmax attention over the keys so far. Head h has the sum of exp(scale * score - peaks[h]) in
 * totals[h], and the values weighted by the same shares in row h of `sums`. */
typedef struct {
    float *peaks, *totals, *sums;
    size_t stride; /* From one row of `sums` to the next. */
    float scale;
} running_softmax;

typedef struct {
    /* `out` may be `in`. */
    void (*normalize)(float *out, const float *in, rms_norm, int32_t n);
    void (*add_scaled)(float *sums, const float *values, float factor, int32_t n);
    /* With `lost`, which may be `values`, it also gives what the rounding lost. */
    void (*quantize)(input_run *, float *lost, const float *values, int32_t n, run_order);
    /* quant_format.decode, faster for the usual types of a cache. */
    void (*decode)(float *values, tensor_type, const void *blocks, int32_t n);

    /* tile[r * PANEL + i] = dot(row i of the panel, rows[r]), in bits that depend on nothing but
     * those two. Columns from n_out on are left with any value. */
    void (*multiply)(float *tile, const panel *, const input_row *rows, int32_t n_rows);
    /* gates = swiglu(gates, ups, limit); `n` is a multiple of PANEL. */
    void (*activate)(float *gates, const float *ups, float limit, size_t n);

    /* One head of a `linear` operation, over the segment that has these rows. `scratch` has
     * linear_scratch_floats. */
    void (*run_linear_head)(const op *, size_t head, int32_t first_row, int32_t n_rows,
                            float *scratch);

    /* Sets a row from F32 or F16 values. */
    void (*set_terms)(const term_rows *, int32_t row, tensor_type, const void *values);
    /* Row h of `scores` becomes, in F32, query h times each of up to KEY_BLOCK keys. Both come in
     * `n_parts` parts, whose products add up. */
    void (*score)(const term_rows *scores, const term_rows *queries, const term_rows *keys,
                  size_t n_parts, key_list *later);
    /* Takes in those keys' values, and uses up the scores. Head h sees only the first n_visible[h]
     * keys, and its bits do not depend on the others as long as they are finite. */
    void (*mix)(const running_softmax *, const term_rows *scores, const term_rows *values,
                const int32_t *n_visible, key_list *later);
    /* totals[k] = the sum over heads of weight * max(0, score of key k), [KEY_BLOCK] */
    void (*add_heads)(float *totals, const term_rows *scores, const float *weights);

    /* For the roofline. Each returns a value that depends on all of its work. */
    uint32_t (*read_memory)(const void *data, size_t bytes);
    uint32_t (*repeat_products)(size_t n_products);
} kernel_set;

/* A copy of M, and padded vectors: the taps and a few for the position at hand. */
static inline size_t linear_scratch_floats(size_t head_dims) {
    return (head_dims + MAX_LANES) * (head_dims + (size_t)N_LINEAR_INPUTS * (CONV_TAPS + 3));
}

/* Each set that this processor's family has, the best first: its name, what a processor needs to
 * run it, and that in words. X also gets `argument`. */
#if defined(__x86_64__)
#define FAMILY_SETS(X, argument)                                                                   \
    X(avx512, HAS_AVX512_VNNI, "AVX-512 VNNI", argument)                                           \
    X(avx2, HAS_AVX2, "AVX2", argument)
#elif defined(__aarch64__)
#define FAMILY_SETS(X, argument)                                                                   \
    X(i8mm, HAS_I8MM, "NEON i8mm", argument)                                                       \
    X(dotprod, HAS_DOTPROD, "NEON dotprod", argument)
#else
#define FAMILY_SETS(X, argument)
#endif
#define KERNEL_SETS(X, argument)                                                                   \
    FAMILY_SETS(X, argument) X(portable, HAS_BASELINE, "portable", argument)

#define DECLARE_SET(name, ...) extern const kernel_set name##_kernels;
KERNEL_SETS(DECLARE_SET, )

static inline run_order order_of(tensor_type type) {
    switch (type) {
    case TYPE_IQ1_S:
    case TYPE_IQ1_M:
    case TYPE_IQ2_XXS:
    case TYPE_IQ2_XS:
    case TYPE_IQ2_S:
    case TYPE_IQ2_KL:
    case TYPE_IQ3_XXS:
    case TYPE_IQ3_S: return TRANSPOSED;
    default: return IN_ORDER;
    }
}

static inline bool is_float_type(tensor_type type) {
    return type == TYPE_F32 || type == TYPE_F16 || type == TYPE_BF16;
}

#endif
