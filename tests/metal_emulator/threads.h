/* Running the threads of a dispatch. */
#ifndef GLOAM_TEST_METAL_THREADS_H
#define GLOAM_TEST_METAL_THREADS_H

#include <stddef.h>
#include <stdint.h>

enum { MAX_THREADS = 1024, MAX_SHARED_BYTES = 32 << 10 };

/* Runs a kernel over the buffers in `emulated`. Returns what it did wrong, or NULL. */
const char *threads_run(int kernel, const int32_t n_groups[3], int n_threads, size_t shared_bytes);

#endif
