/* The inner loops of the CPU back end. kernels/ holds them, written once over a vector type and
 * compiled for each instruction set. None of them starts a thread or allocates. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_H
#define GLOAM_BACKEND_CPU_KERNELS_H

#include "backend/ops.h"

enum {
    RUN = 32,        /* inputs that share a scale */
    PANEL = 32,      /* rows of a matrix, or keys, that are worked on together */
    MAX_LANES = 16,  /* floats in the widest vector */
    HEAD_GROUP = 32, /* the indexer's heads are padded to a multiple of this */
    CACHE_LINE = 64
};

/* RUN inputs as scale * bytes. An infinity or a NaN among them makes the scale NaN. */
typedef struct {
    int8_t bytes[RUN];
    float scale;
    int32_t minus_sum, minus_half_sums[2]; /* of the bytes */
} input_run;

/* Matrices of F32, F16 and BF16 read the values, and all others the runs. */
typedef struct {
    float *values;
    input_run *runs;
} input_row;

/* Up to PANEL consecutive rows of a matrix, where they lie in the model's file. */
typedef struct {
    const uint8_t *data;
    tensor_type type;
    int32_t n_in, n_out;
    size_t row_bytes;
    const uint8_t *next; /* the panel to fetch from memory meanwhile, or NULL */
} panel;

/* Softmax attention over the keys so far. Head h has the sum of exp(score - peaks[h]) in totals[h],
 * and the values weighted by the same terms in row h of `sums`. */
typedef struct {
    float *peaks, *totals, *sums;
    int32_t n_heads;
    int32_t width; /* of `sums`: a multiple of MAX_LANES */
} running_softmax;

/* Up to PANEL cache rows in a float type. Those of a short block repeat its last. */
typedef struct {
    const uint8_t *rows[PANEL];
    tensor_type type;
    int32_t n_keys, width;       /* a key is the start of its row */
    int32_t first_value;         /* the column of the row where its value starts */
    const uint8_t *later[PANEL]; /* rows of the cache to fetch from memory meanwhile */
    int32_t n_later;
    size_t later_bytes; /* of each */
} key_block;

/* One row's queries for the indexer. Padding heads have weight 0. */
typedef struct {
    float *queries; /* [width, n_heads] */
    float *weights; /* [n_heads] */
    int32_t width, n_heads;
} index_queries;

typedef struct {
    const char *name;

    /* `out` may be `in`. */
    void (*normalize)(float *out, const float *in, rms_norm, int32_t n);
    void (*add_scaled)(float *sums, const float *values, float factor, int32_t n);
    void (*quantize)(input_run *, const float *values, int32_t n);
    /* quant_format.decode, faster for the usual types of a cache. */
    void (*decode)(float *values, tensor_type, const void *blocks, int32_t n);

    /* tile[r * PANEL + i] = dot(row i of the panel, rows[r]), in bits that depend on nothing but
     * those two. Columns from n_out on are left with any value. */
    void (*multiply)(float *tile, const panel *, const input_row *rows, int32_t n_rows);
    /* gates = silu(gates) * ups; `n` is a multiple of PANEL. */
    void (*activate)(float *gates, const float *ups, size_t n);

    /* Takes in a block of keys, whose values are as wide as the sums. There is a query, and room
     * for a row of `tile`, for each head. */
    void (*attend)(const running_softmax *, float *tile, const input_row *queries, float scale,
                   const key_block *);
    /* The indexer's scores of PANEL keys, [PANEL, width]. */
    void (*score)(float *scores, const index_queries *, const float *keys);

    /* For the roofline. Each returns a value that depends on all of its work. */
    uint32_t (*read_memory)(const void *data, size_t bytes);
    uint32_t (*repeat_products)(size_t n_products);
} kernel_set;

extern const kernel_set portable_kernels;
#ifdef __x86_64__
extern const kernel_set avx2_kernels, avx512_kernels;
#endif

static inline bool is_float_type(tensor_type type) {
    return type == TYPE_F32 || type == TYPE_F16 || type == TYPE_BF16;
}

#endif
