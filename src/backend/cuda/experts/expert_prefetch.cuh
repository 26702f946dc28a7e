/* The memory is nearly idle until a layer's router has ended, so the projection before that brings
 * the gate and up strips of likely experts to the L2 cache. A wrong guess only wastes that time.
 *
 * For one row, the likely experts are those that this layer's router chose from the input of the
 * router before. With many rows nearly all are chosen, so each strip gives only its first tile:
 * whole experts would just make the product wait for its arithmetic instead. */
#pragma once

#include "backend/cuda/products/strip_layout.cuh"

class ExpertPrefetch {
    struct {
        const uint8_t *data;
        size_t plane_bytes;
        int strip_bytes, wanted_bytes;
    } matrices[2] = {};
    const uint32_t *guesses = nullptr; /* Without them, it takes the first experts. */
    uint32_t last_expert = 0;
    Divisor n_strips = 1;
    int count = 0; /* The strips to prefetch, which alternate between the matrices. */

  public:
    ExpertPrefetch() = default;

    /* It is empty unless a router and its experts follow the operation that is being launched. */
    explicit ExpertPrefetch(const Device &);

    /* One warp of each block calls this. */
    DEVICE void start(int block, int n_blocks) const {
#pragma unroll 1
        for (int i = block + lane_index() * n_blocks; i < count; i += 32 * n_blocks) {
            const auto &m = matrices[i % 2];
            const int rank = n_strips.quotient(i / 2), strip = i / 2 - rank * n_strips.value;
            /* The guess may not have been stored yet, and be an older one or anything. */
            const int expert = guesses ? min(load_live(guesses + rank), last_expert) : rank;
            prefetch_range(m.data + expert * m.plane_bytes + strip * m.strip_bytes, m.wanted_bytes);
        }
    }
};
