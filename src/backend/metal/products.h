/* Metal has its own kernels for everything that multiplies matrices. */
#ifndef GLOAM_BACKEND_METAL_PRODUCTS_H
#define GLOAM_BACKEND_METAL_PRODUCTS_H

#include "backend/metal/arguments.h"
#include "backend/shaders/operations.h"

enum { LAST_SHARED_KERNEL = N_SHARED_KERNELS - 1, FOR_EACH_METAL_KERNEL(KERNEL_ID) };

/* These are its product_kernels. */
void metal_multiply(encoding *, const matmul *, int32_t count);
void metal_attend(encoding *, const attention *, const row_slice *, float *out);
void metal_score(encoding *, const index_arguments *, const row_slice *, const float *queries,
                 uint32_t *sort_keys);

/* The down kernel counts the slots as it runs, or is compiled for their number. */
void encode_experts(encoding *);
void encode_experts_unrolled(encoding *);
/* Gate, up and SiLU are three dispatches. */
void encode_experts_unfused(encoding *);

/* Returns how many lanes share a dot product of this length. */
int32_t lanes_per_row(int32_t n_in);

/* Fills in the back end's variants and its product_kernels. */
void metal_list_variants(shader_backend *);

#endif
