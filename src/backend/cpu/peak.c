/* The roofline's limits: reading memory, and products of bytes, on all threads. */
#include "backend/cpu/cpu.h"
#include "base/os/clock.h"
#include "base/os/memory.h"

#include <stdatomic.h>
#include <string.h>

enum { PIECE_BYTES = 1 << 21, PIECE_PRODUCTS = 1 << 26, N_TRIES = 4 };

typedef struct {
    const kernel_set *kernels;
    uint8_t *memory;
    atomic_uint results; /* Results go here, so that the compiler can drop no work. */
} trial;

static void fill_piece(void *context, size_t piece, int thread) {
    (void)thread;
    memset(((trial *)context)->memory + piece * PIECE_BYTES, 1, PIECE_BYTES);
}

static void read_piece(void *context, size_t piece, int thread) {
    (void)thread;
    trial *args = context;
    args->results += args->kernels->read_memory(args->memory + piece * PIECE_BYTES, PIECE_BYTES);
}

static void multiply_piece(void *context, size_t piece, int thread) {
    (void)piece, (void)thread;
    trial *args = context;
    args->results += args->kernels->repeat_products(PIECE_PRODUCTS);
}

static double pieces_per_second(thread_pool *pool, size_t n_pieces, pool_task *task, trial *args) {
    double least = INFINITY;
    for (int i = 0; i < N_TRIES; i++) {
        const double start = clock_seconds();
        pool_for(pool, n_pieces, task, args);
        least = fmin(least, clock_seconds() - start);
    }
    return (double)n_pieces / least;
}

gloam_status cpu_measure_peak(const cpu_context *cpu, peak_rates *peak, gloam_error *error) {
    /* 256 to 768 MB: several times the caches of that many cores. */
    const size_t n_pieces = MIN(MAX(16 * cpu->n_threads, 128), 384);
    trial args = {.kernels = cpu->kernels, .memory = os_allocate_pages(n_pieces * PIECE_BYTES)};
    if (!args.memory)
        return FAIL_MEMORY(error);
    pool_for(cpu->pool, n_pieces, fill_piece, &args);
    peak->bytes_per_s = PIECE_BYTES * pieces_per_second(cpu->pool, n_pieces, read_piece, &args);
    peak->flops_per_s = 2.0 * PIECE_PRODUCTS *
                        pieces_per_second(cpu->pool, 8 * cpu->n_threads, multiply_piece, &args);
    os_release_pages(args.memory, n_pieces * PIECE_BYTES);
    return GLOAM_OK;
}
