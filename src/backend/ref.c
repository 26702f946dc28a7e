/* The reference back end, which runs each operation's scalar reference on one thread. */
#include <stdlib.h>
#include <string.h>

#include "backend/host.h"
#include "base/os/clock.h"
#include "base/os/memory.h"
#include "base/sizes.h"
#include "ops/table.h"

typedef struct {
    backend base;
    void *scratch;
    size_t scratch_bytes;
} ref_backend;

static size_t scratch_bytes(const backend *device, const op *o) {
    (void)device;
    return op_reference_bytes(o);
}

static void run(backend *device, const op *o) {
    op_definition_of(o->kind)->reference(o, ((ref_backend *)device)->scratch, &(simulation){0});
}

#define SCALAR_VARIANT(KIND, name) {KIND, "scalar", SERVES_BOTH, NULL, scratch_bytes, run},
static const variant variants[] = {FOR_EACH_OP(SCALAR_VARIANT)};

static void ref_close(backend *device) {
    os_release_aligned(((ref_backend *)device)->scratch);
    free(device);
}

static gloam_status ref_reserve(backend *device, size_t bytes, gloam_error *error) {
    ref_backend *ref = (ref_backend *)device;
    return host_reserve(&ref->scratch, &ref->scratch_bytes, bytes, error);
}

/* Returns the seconds that dot products over n_all floats take, reading only the first n_values. */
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
    device->decode_rows = 256;
    device->mixes_passes = true;
    device->variants = variants;
    device->n_variants = COUNT_OF(variants);
    device->close = ref_close;
    device->reserve = ref_reserve;
    device->measure_peak = ref_measure_peak;
    *opened = device;
    return GLOAM_OK;
}
