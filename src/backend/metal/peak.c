/* Measures the GPU's rates of reading memory and of multiplying simdgroup matrices. */
#include <string.h>

#include "backend/metal/metal.h"
#include "base/sizes.h"

enum {
    READ_BYTES = 512 << 20, /* This is several times the largest system cache. */
    N_THREADS = 1 << 17,
    OUT_FLOATS = N_THREADS / SIMD_LANES * BLOCK_SIDE * BLOCK_SIDE * BLOCK_SIDE,
    PRODUCT_STEPS = 512,
    MAX_SAMPLES = 64
};

static const double SAMPLING_SECONDS = 0.2; /* The GPU's clock rises only under load. */

static double least_seconds(metal_backend *self, kernel_id kernel, int32_t n_steps, const void *in,
                            void *out) {
    const measure_arguments arguments = {N_THREADS, n_steps};
    double least = INFINITY, total = 0;
    for (int i = 0; i < MAX_SAMPLES && total < SAMPLING_SECONDS; i++) {
        launch_kernel(&(encoding){.device = &self->shaders},
                      &(launch){kernel, ARGUMENTS(arguments), BUFFERS(in, out),
                                .n_groups = {N_THREADS / SMALL_GROUP}, .n_threads = SMALL_GROUP});
        const double seconds = metal_wait(self);
        least = MIN(least, seconds);
        total += seconds;
    }
    return least;
}

gloam_status metal_measure_peak(backend *base, peak_rates *peak, gloam_error *error) {
    metal_backend *self = (metal_backend *)base;
    void *in;
    TRY(base->finish(base, error));
    TRY(base->allocate(base, &in, READ_BYTES + sizeof(float) * OUT_FLOATS, error));
    void *out = (char *)memset(in, 0, READ_BYTES) + READ_BYTES;
    const int32_t read_steps = READ_BYTES / N_THREADS / (4 * sizeof(float));
    const double flops = 2.0 * OUT_FLOATS * BLOCK_SIDE * PRODUCT_STEPS;
    peak->bytes_per_s = READ_BYTES / least_seconds(self, KERNEL_measure_reads, read_steps, in, out);
    peak->flops_per_s =
        flops / least_seconds(self, KERNEL_measure_products, PRODUCT_STEPS, in, out);
    base->release(base, in);
    return base->finish(base, error);
}
