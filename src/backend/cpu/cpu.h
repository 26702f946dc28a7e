/* What the operations of the CPU back end share. */
#ifndef GLOAM_BACKEND_CPU_CPU_H
#define GLOAM_BACKEND_CPU_CPU_H

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/pool.h"
#include "base/sizes.h"

/* The means of one operation. Each has a `plan` function, which divides the scratch memory with
 * `cpu_take`; run on a workshop without memory, it only counts the bytes. */
typedef struct {
    const kernel_set *kernels;
    thread_pool *pool;
    size_t n_threads;
    uint8_t *scratch;
    size_t scratch_used;
} workshop;

/* Starts on a cache line. */
static inline void *cpu_take(workshop *shop, size_t count, size_t size) {
    const size_t start = shop->scratch_used;
    shop->scratch_used += ROUND_UP(count * size, CACHE_LINE);
    return shop->scratch ? shop->scratch + start : NULL;
}

static inline float *cpu_take_floats(workshop *shop, size_t count) {
    return cpu_take(shop, count, sizeof(float));
}

/* Floats for each thread, in cache lines of its own. */
typedef struct {
    float *first;
    size_t stride;
} thread_floats;

static inline thread_floats cpu_take_per_thread(workshop *shop, size_t count) {
    const size_t stride = ROUND_UP(count, CACHE_LINE / sizeof(float));
    return (thread_floats){cpu_take_floats(shop, shop->n_threads * stride), stride};
}

static inline float *floats_of(thread_floats all, int thread) {
    return all.first + thread * all.stride;
}

/* Each of these plans the operation, and runs it if the workshop has memory. */
#define DECLARE_OPERATION(KIND, name) void cpu_##name(workshop *, const op *);
FOR_EACH_OP(DECLARE_OPERATION)
void cpu_experts_unfused(workshop *, const op *);

gloam_status cpu_measure_peak(const workshop *, peak_rates *, gloam_error *);

#endif
