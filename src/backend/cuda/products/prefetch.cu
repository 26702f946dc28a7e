#include "backend/cuda/products/prefetch.cuh"

extern "C" {
#include "ops/table.h"
}

/* A matrix is taken whole or not at all, since a product lasts as long as its slowest block. */
Prefetch::Prefetch(const Device &device, int n_blocks) {
    if (!device.overlaps || !device.previous)
        return;
    size_t room = device.l2_bytes / 4;
    const auto add = [&](const void *start, size_t bytes) {
        if (bytes > room || n_ranges == MOST_RANGES)
            return;
        room -= bytes;
        ranges[n_ranges++] = {(const uint8_t *)start, (int)bytes,
                              ROUND_UP(CEIL_DIV((int)bytes, n_blocks), 128)};
    };
    for (const op *o = device.previous + 2; o < device.end; o++) {
        const op_layout layout = op_layout_of(o, {});
        for (size_t i = 0; i < layout.n_matrices; i++)
            if (const matrix &m = *layout.matrices[i].weights; !layout.matrices[i].is_routed)
                add(m.data, m.n_planes * m.plane_bytes);
        if (o->kind == OP_ROUTE)
            add(o->route.router, (size_t)o->route.n_experts * o->route.width * sizeof(float));
        if (layout.cache)
            break;
    }
}
