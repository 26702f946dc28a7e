/* The dispatches that are Vulkan's own: all that multiplies matrices. */
#ifndef GLOAM_BACKEND_VULKAN_PRODUCTS_H
#define GLOAM_BACKEND_VULKAN_PRODUCTS_H

#include "backend/shaders/operations.h"
#include "backend/vulkan/kernels.h"
#include "backend/vulkan/state.h"

/* An encoding's `products` is the start of one of these. */
typedef struct {
    product_kernels base;
    bool is_plain; /* It uses neither integer dot products nor cooperative matrices. */
    bool is_f32;   /* It is plain, and uses no tiles of F16 either. */
} vulkan_kernels;

static inline const vulkan_device *device_of(const encoding *e) {
    return &((const vulkan_backend *)e->device)->device;
}

static inline bool is_plain(const encoding *e) {
    return ((const vulkan_kernels *)e->products)->is_plain;
}

/* Whether the operation's matrices are multiplied by tiles, or else as in decode. */
static inline bool uses_tiles(const encoding *e) {
    return e->op->pass == PASS_PREFILL && !((const vulkan_kernels *)e->products)->is_f32;
}

static inline bool is_quantized(tensor_type type) {
    return quant_format_of(type)->block_weights > 1;
}

/* ---- matvec.c ---- */

/* A product for one of the matvec shaders. */
typedef struct {
    const matrix *weights;
    const matrix *second; /* The up projection, the shared expert's down projection, or NULL. */
    int32_t n_slots;      /* A down projection adds up this many, with the shared expert. */
    bool has_norm;
    int32_t n_rows;     /* These share the weights. */
    int32_t n_products; /* There is one for each plane or slot. */
} matvec_shape;

/* Fills in a launch's form, constants, threads, and its grid as rows and outputs. */
void vulkan_shape_matvec(launch *, const encoding *, matvec_shape);

void vulkan_matvec(encoding *, const matmul *);

/* A decode pass's `route` in one dispatch. */
void vulkan_route(encoding *);

/* ---- tiles.c ---- */

typedef struct {
    int32_t rows, columns, depth, slice_rows, n_threads;
    bool is_cooperative;
} tile_shape;

/* The tile that suits a product in which about this many rows share the right operand. */
tile_shape vulkan_tile_for(const encoding *, int32_t n_rows);

/* The tile of the indexer, whose rows are keys and whose columns are heads. */
tile_shape vulkan_index_tile(const encoding *);

/* Fills in a launch's form, constants and threads. */
void vulkan_shape_tiles(launch *, const tile_shape *);

/* Rows in F16, as the tiled products take them. */
typedef struct {
    const void *values;
    const float *scales;
    int32_t stride;
} rounded_rows;

typedef struct {
    const float *in;
    int32_t width, n_rows, n_planes, in_stride, in_plane_stride; /* 0 is 1 plane, and dense rows. */
    rms_norm norm;
    const float *ups; /* Then `in` is the gate of a SwiGLU, which `limit` clamps. */
    float limit;
} row_source;

/* Rounds rows into scratch memory, for `weights`. Without those, they are not scaled or padded. */
rounded_rows vulkan_round_rows(encoding *, row_source, const matrix *weights);

/* Whether one rounding of the rows serves both matrices. */
bool vulkan_rounds_alike(const encoding *, const matrix *, const matrix *);

/* Slots, sorted by expert and cut into tiles. */
typedef struct {
    tile_shape shape;
    slot_tile *tiles;
    int32_t *slots;
    int32_t n_tiles;
} sorted_slots;

/* The product's own input and norm are ignored. With `sorted`, its rows are slots, of which
 * `slots_per_input` share a row of the input. */
void vulkan_matmul(encoding *, const matmul *, rounded_rows, const sorted_slots *sorted,
                   int32_t slots_per_input);

/* ---- The product_kernels, and the experts ---- */

void vulkan_multiply(encoding *, const matmul *, int32_t count);
void vulkan_attend(encoding *, const attention *, const row_slice *, float *out);
void vulkan_score(encoding *, const index_arguments *, const row_slice *, const float *queries,
                  uint32_t *sort_keys);

void vulkan_attend_f32(encoding *, const attention *, const row_slice *, float *out);
void vulkan_score_f32(encoding *, const index_arguments *, const row_slice *, const float *queries,
                      uint32_t *sort_keys);

/* Adds to the operation's x what its experts make of `in`, which may be x. */
void vulkan_experts(encoding *, const float *in);

#endif
