/* What the scalar references share: products, the cache, and simulated rounding. */
#ifndef GLOAM_OPS_REFERENCE_H
#define GLOAM_OPS_REFERENCE_H

#include "ops/formulas.h"

/* A reference can round its operands as the fast kernels do. How far that moves its result is the
 * error that a sound kernel may have on the same data. With {0} it is exact. */
typedef struct {
    /* If not 0, each operand of a product moves at random, as far as rounding to 16 bits could move
     * it. This is the state of the random numbers. */
    uint64_t noise;
    bool int8;        /* The inputs of quantised matrices are rounded to 8 bits, 32 to a scale. */
    bool int8_noise;  /* They move at random first, which gives another sample of that rounding. */
    bool keeps_cache; /* The cache holds the operation's rows already, and is not written. */
} simulation;

/* Rounds `n` operands in place. `weights` is the matrix that they meet, or NULL. */
void simulate_rounding(simulation *, float *operands, int32_t n, const matrix *weights);

/* Splits `n` floats off the front of the scratch memory. */
static inline float *ref_take(float **scratch, size_t n) {
    float *taken = *scratch;
    *scratch += n;
    return taken;
}

float ref_dot(const float *a, const float *b, int32_t n);
void ref_decode_row(float *values, const matrix *, int32_t plane, int32_t row);

/* out[r] = plane of `weights` times in[r], for rows that lie a stride apart. `decoded` has room for
 * one row of weights. */
void ref_multiply(float *out, size_t out_stride, const matrix *weights, int32_t plane,
                  const float *in, size_t in_stride, int32_t n_rows, float *decoded);

/* These are cache_store and cache_load with simulated rounding. */
void ref_store(const simulation *, const cache_rows *, const row_places *, int32_t row,
               float *values);
void ref_load(float *values, simulation *, const cache_rows *, const row_places *, int32_t row,
              int32_t position);

#endif
