/* Random weights in any block format, for checks and benchmarks. */
#ifndef GLOAM_QUANT_SYNTHETIC_H
#define GLOAM_QUANT_SYNTHETIC_H

#include "quant/quant.h"

/* Writes `n_rows` rows of `n` weights, a multiple of the type's block, whose mean is about 0 and
 * whose standard deviation is about `spread`. Every bit field takes random values, and scales
 * differ from block to block in size and sign. `rng` is a state for random_next(). */
void quant_fill_random_rows(void *blocks, tensor_type type, size_t n, size_t n_rows, float spread,
                            uint64_t *rng);

/* One row. Unless rows have a scale, that is the same as several shorter ones. */
static inline void quant_fill_random(void *blocks, tensor_type type, size_t n, float spread,
                                     uint64_t *rng) {
    quant_fill_random_rows(blocks, type, n, 1, spread, rng);
}

#endif
