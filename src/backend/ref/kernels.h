/* The reference kernels: one for each operation of ops.h, in scalar F32. */
#ifndef GLOAM_BACKEND_REF_KERNELS_H
#define GLOAM_BACKEND_REF_KERNELS_H

#include "backend/backend.h"

typedef struct {
    backend base;
    void *scratch;
    size_t scratch_bytes;
} ref_backend;

static inline float *ref_scratch(backend *device) {
    return ((ref_backend *)device)->scratch;
}

/* Splits `n` floats off the front of a kernel's scratch memory. */
static inline float *ref_take(float **scratch, size_t n) {
    float *taken = *scratch;
    *scratch += n;
    return taken;
}

float ref_dot(const float *a, const float *b, int32_t n);

/* out[r] = plane of `weights` times in[r], for rows that lie a stride apart. `decoded` has room for
 * one row of weights. */
void ref_multiply(float *out, size_t out_stride, const matrix *weights, int32_t plane,
                  const float *in, size_t in_stride, int32_t n_rows, float *decoded);

void ref_embed(backend *, const op *);
void ref_normalize(backend *, const op *);
void ref_project(backend *, const op *);
void ref_index(backend *, const op *);
void ref_attend(backend *, const op *);
void ref_grouped(backend *, const op *);
void ref_route(backend *, const op *);
void ref_experts(backend *, const op *);
void ref_sample(backend *, const op *);

size_t ref_project_scratch(const backend *, const op *);
size_t ref_index_scratch(const backend *, const op *);
size_t ref_attend_scratch(const backend *, const op *);
size_t ref_grouped_scratch(const backend *, const op *);
size_t ref_route_scratch(const backend *, const op *);
size_t ref_experts_scratch(const backend *, const op *);

#endif
