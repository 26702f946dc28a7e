/* The reference back end: one thread, and the definition of every operation. */
#include <stdlib.h>
#include <string.h>

#include "backend/host.h"
#include "backend/ref/kernels.h"
#include "base/os/clock.h"
#include "base/sizes.h"

static const variant variants[] = {
    {OP_EMBED, "scalar", SERVES_BOTH, NULL, NULL, ref_embed},
    {OP_NORMALIZE, "scalar", SERVES_BOTH, NULL, NULL, ref_normalize},
    {OP_PROJECT, "scalar", SERVES_BOTH, NULL, ref_project_scratch, ref_project},
    {OP_INDEX, "scalar", SERVES_BOTH, NULL, ref_index_scratch, ref_index},
    {OP_ATTEND, "scalar", SERVES_BOTH, NULL, ref_attend_scratch, ref_attend},
    {OP_GROUPED, "scalar", SERVES_BOTH, NULL, ref_grouped_scratch, ref_grouped},
    {OP_ROUTE, "scalar", SERVES_BOTH, NULL, ref_route_scratch, ref_route},
    {OP_EXPERTS, "scalar", SERVES_BOTH, NULL, ref_experts_scratch, ref_experts},
    {OP_SAMPLE, "scalar", SERVES_BOTH, NULL, NULL, ref_sample},
};

static void ref_close(backend *device) {
    free(ref_scratch(device));
    free(device);
}

static gloam_status ref_reserve(backend *device, size_t bytes, gloam_error *error) {
    ref_backend *ref = (ref_backend *)device;
    return host_reserve(&ref->scratch, &ref->scratch_bytes, bytes, error);
}

/* Seconds for dot products over n_all floats in all, taken from the first n_values. */
static double time_dots(float *values, int32_t n_values, size_t n_all) {
    const double start = clock_seconds();
    for (size_t done = 0; done < n_all; done += n_values)
        values[0] = ref_dot(values, values + n_values / 2, n_values / 2);
    return clock_seconds() - start;
}

static gloam_status ref_measure_peak(backend *device, peak_rates *peak, gloam_error *error) {
    (void)device;
    enum { N_LARGE = 1 << 26, N_CACHED = 1 << 12 };
    float *values = malloc(N_LARGE * sizeof *values);
    if (!values)
        return FAIL_MEMORY(error);
    for (int32_t i = 0; i < N_LARGE; i++)
        values[i] = 1e-4F;
    peak->bytes_per_s = (double)N_LARGE * sizeof *values / time_dots(values, N_LARGE, N_LARGE);
    peak->flops_per_s = N_LARGE / time_dots(values, N_CACHED, N_LARGE);
    free(values);
    return GLOAM_OK;
}

gloam_status ref_open(backend **opened, const backend_options *options, gloam_error *error) {
    (void)options;
    ref_backend *ref = calloc(1, sizeof *ref);
    if (!ref)
        return FAIL_MEMORY(error);
    backend *device = &ref->base;
    *device = host_backend();
    device->name = "ref";
    strcpy(device->device, "1 thread, scalar");
    device->prefill_rows = 128;
    device->decode_rows = MAX_DECODE_ROWS;
    device->variants = variants;
    device->n_variants = COUNT_OF(variants);
    device->close = ref_close;
    device->reserve = ref_reserve;
    device->measure_peak = ref_measure_peak;
    *opened = device;
    return GLOAM_OK;
}
