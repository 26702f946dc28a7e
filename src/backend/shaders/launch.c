#include "backend/shaders/launch.h"

#include <assert.h>

#include "base/sizes.h"

enum { SCRATCH_ALIGNMENT = 64 };

void launch_kernel(encoding *e, const launch *wanted) {
    if (!e->is_dry)
        e->device->dispatch(e->device, wanted, e->overlaps);
    e->overlaps = false;
}

void launch_without_barrier(encoding *e) {
    e->overlaps = true;
}

void launch_yield(encoding *e) {
    if (!e->is_dry && e->op->pass == PASS_PREFILL)
        e->device->submit(e->device);
}

void *launch_scratch(encoding *e, size_t n_values) {
    const size_t offset = e->scratch_bytes;
    e->scratch_bytes += ROUND_UP(n_values * sizeof(float), SCRATCH_ALIGNMENT);
    e->peak_scratch_bytes = MAX(e->peak_scratch_bytes, e->scratch_bytes);
    if (e->is_dry)
        return e;
    assert(e->scratch_bytes <= e->device->scratch_bytes);
    return (char *)e->device->scratch + offset;
}

int32_t launch_threads(int32_t n, int32_t each, int32_t most) {
    return MIN(ROUND_UP(CEIL_DIV(n, each), SIMD_LANES), most);
}
