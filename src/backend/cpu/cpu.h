/* What the operations of the CPU back end share. */
#ifndef GLOAM_BACKEND_CPU_CPU_H
#define GLOAM_BACKEND_CPU_CPU_H

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/pool.h"
#include "base/sizes.h"

/* What an operation runs with. It divides the scratch memory with `cpu_take`. On a context without
 * memory, the same code runs no kernel and only counts the bytes. */
typedef struct {
    const kernel_set *kernels;
    thread_pool *pool;
    size_t n_threads;
    uint8_t *scratch;
    size_t scratch_used;
    term_type short_terms; /* What attention rounds a cache to, unless that is F32. */
    const op *next;        /* In a decode pass, the operation that follows; otherwise NULL. */
} cpu_context;

/* The result starts on a cache line. */
static inline void *cpu_take(cpu_context *cpu, size_t count, size_t size) {
    const size_t start = cpu->scratch_used;
    cpu->scratch_used += ROUND_UP(count * size, CACHE_LINE);
    return cpu->scratch ? cpu->scratch + start : NULL;
}

static inline float *cpu_take_floats(cpu_context *cpu, size_t count) {
    return cpu_take(cpu, count, sizeof(float));
}

/* Floats for each thread, in cache lines of its own. */
typedef struct {
    float *first;
    size_t stride;
} thread_floats;

static inline thread_floats cpu_take_per_thread(cpu_context *cpu, size_t count) {
    const size_t stride = ROUND_UP(count, CACHE_LINE / sizeof(float));
    return (thread_floats){cpu_take_floats(cpu, cpu->n_threads * stride), stride};
}

static inline float *floats_of(thread_floats all, int thread) {
    return all.first + thread * all.stride;
}

/* Each of these plans the operation, and runs it if the context has memory. */
#define DECLARE_OPERATION(KIND, name) void cpu_##name(cpu_context *, const op *);
FOR_EACH_OP(DECLARE_OPERATION)
void cpu_experts_unfused(cpu_context *, const op *);

gloam_status cpu_measure_peak(const cpu_context *, peak_rates *, gloam_error *);

/* The threads of a back end that cpu_open made. */
thread_pool *cpu_pool(const backend *);

#endif
