#include "backend/cuda/products/prefetch.cuh"

#include "backend/cuda/experts/forms.cuh"
#include "backend/cuda/products/strip_layout.cuh"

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
    /* With a few rows, the output projection queues its tiles, and later matrices gain more. */
    const op *first = device.previous + 2;
    if (first < device.end && first->n_rows > 1 && first->n_rows <= GROUP_ROWS)
        first++;
    for (const op *o = first; o < device.end; o++) {
        const op_layout layout = op_layout_of(o, {});
        /* The kernel for one row fetches the shared expert early enough by itself. */
        const bool is_wanted = o->kind != OP_EXPERTS || !suits_one_row(device, *o);
        for (size_t i = 0; i < layout.n_matrices && is_wanted; i++)
            if (const matrix &m = *layout.matrices[i].weights; !layout.matrices[i].is_routed)
                add(m.data, m.n_planes * m.plane_bytes);
        if (o->kind == OP_ROUTE) {
            /* Where routers are guessed, each is first read a layer early. */
            const op *guessed = router_results(device, o).guessed;
            const route_op &r = (guessed ? guessed : o)->route;
            add(r.router, (size_t)r.n_experts * r.width * sizeof(float));
        }
        if (layout.cache)
            break;
    }
}
