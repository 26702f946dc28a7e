/* The dispatches of each operation. */
#ifndef GLOAM_BACKEND_SHADERS_OPERATIONS_H
#define GLOAM_BACKEND_SHADERS_OPERATIONS_H

#include "backend/shaders/launch.h"

/* A prefill of so few rows may split its keys as a decode pass does. */
enum { FEW_ROWS = 16 };

void encode_embed(encoding *);
void encode_normalize(encoding *);
void encode_epilogue(encoding *);
void encode_project(encoding *);
void encode_index(encoding *);
void encode_attend(encoding *);
void encode_grouped(encoding *);
void encode_linear(encoding *);
void encode_streams(encoding *);
void encode_route(encoding *);
void encode_sample(encoding *);

/* ---- The matrix products, which each back end tiles in its own way ---- */

/* out = weights norm(in), plane by plane. Strides count floats, and 0 is that of dense rows. */
typedef struct {
    const matrix *weights;
    const float *in;
    float *out;
    int32_t n_rows;
    int32_t in_stride, in_plane_stride, out_stride, out_plane_stride;
    rms_norm norm; /* A product with a norm has one plane, and dense rows. */
    bool accumulates;
    bool needs_f32; /* No operand may be rounded to F16. */
} matmul;

/* Consecutive rows of the operation. */
typedef struct {
    int32_t first, n_rows;
    row_places places;
} row_slice;

/* Attention over a cache whose rows hold `n_groups` heads of keys and values. */
typedef struct {
    const cache_rows *cache;
    uint32_t group_bytes, key_bytes; /* Values start `key_bytes` into their group. */
    int32_t key_dims, value_dims, n_groups, group_heads;
    float scale;
    selection selected; /* It is that of the whole operation, and has no positions if dense. */
    float *queries;     /* [n_groups, the slice's rows, group_heads, key_dims] */
} attention;

typedef struct product_kernels {
    /* Runs `count` products, which differ only in `weights` and `out`. */
    void (*multiply)(encoding *, const matmul *, int32_t count);
    /* `out` is [rows, n_groups, group_heads, value_dims], and may be the queries. */
    void (*attend)(encoding *, const attention *, const row_slice *, float *out);
    /* Writes the sort key of each of the indexer's scores. `queries` are those of the slice. */
    void (*score)(encoding *, const index_arguments *, const row_slice *, const float *queries,
                  uint32_t *sort_keys);
    int32_t slice_rows; /* `attend` is given at most this many rows. */
} product_kernels;

static inline void encode_matmul(encoding *e, matmul product) {
    e->products->multiply(e, &product, 1);
}

/* The operation's rows after their norm: in scratch memory, or `in` if there is none. */
const float *encode_norm(encoding *, const float *in, int32_t width, rms_norm);

/* x += the weighted `outputs` of each row's slots, in order. */
void encode_add_slots(encoding *, const float *outputs);

weights_layout layout_of(const matrix *);
route_arguments route_arguments_of(const route_op *);

#endif
