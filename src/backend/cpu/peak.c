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
    atomic_uint results; /* so that no work can be left out */
} trial;

static void fill_piece(void *context, size_t piece, int thread) {
    (void)thread;
    memset(((trial *)context)->memory + piece * PIECE_BYTES, 1, PIECE_BYTES);
}

static void read_piece(void *context, size_t piece, int thread) {
    (void)thread;
    trial *job = context;
    job->results += job->kernels->read_memory(job->memory + piece * PIECE_BYTES, PIECE_BYTES);
}

static void multiply_piece(void *context, size_t piece, int thread) {
    (void)piece, (void)thread;
    trial *job = context;
    job->results += job->kernels->repeat_products(PIECE_PRODUCTS);
}

static double pieces_per_second(thread_pool *pool, size_t n_pieces, pool_task *task, trial *job) {
    double least = INFINITY;
    for (int i = 0; i < N_TRIES; i++) {
        const double start = clock_seconds();
        pool_for(pool, n_pieces, task, job);
        least = fmin(least, clock_seconds() - start);
    }
    return (double)n_pieces / least;
}

gloam_status cpu_measure_peak(const workshop *shop, peak_rates *peak, gloam_error *error) {
    /* 256 to 768 MB: several times the caches of that many cores. */
    const size_t n_pieces = MIN(MAX(16 * shop->n_threads, 128), 384);
    trial job = {.kernels = shop->kernels, .memory = os_allocate_pages(n_pieces * PIECE_BYTES)};
    if (!job.memory)
        return FAIL_MEMORY(error);
    pool_for(shop->pool, n_pieces, fill_piece, &job);
    peak->bytes_per_s = PIECE_BYTES * pieces_per_second(shop->pool, n_pieces, read_piece, &job);
    peak->flops_per_s = 2.0 * PIECE_PRODUCTS *
                        pieces_per_second(shop->pool, 8 * shop->n_threads, multiply_piece, &job);
    os_release_pages(job.memory, n_pieces * PIECE_BYTES);
    return GLOAM_OK;
}
