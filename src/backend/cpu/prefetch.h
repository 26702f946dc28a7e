/* Uses the time in which the CPU waits for a GPU to fetch weights into its caches. */
#ifndef GLOAM_BACKEND_CPU_PREFETCH_H
#define GLOAM_BACKEND_CPU_PREFETCH_H

#include "base/pool.h"
#include "ops/ops.h"

typedef struct {
    const ffn *network;
    const int32_t *experts; /* They are in ascending order. */
    int32_t n_experts;
    const uint32_t *stop; /* Prefetching ends early once this is not 0. */
} expert_guess;

/* Each thread fetches a part of every panel that it would multiply. */
void prefetch_experts(thread_pool *, const expert_guess *);

#endif
