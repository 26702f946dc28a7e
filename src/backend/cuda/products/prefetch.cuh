/* While attention runs, the memory has little to do, so it brings later weights to the L2 cache. */
#pragma once

#include "backend/cuda/device.cuh"

class Prefetch {
    static constexpr int MOST_RANGES = 12;

    /* Each block prefetches one piece of each range. */
    struct Range {
        const uint8_t *start;
        int bytes, piece_bytes;
    } ranges[MOST_RANGES] = {};
    int n_ranges = 0;

  public:
    /* It covers the operations after the one that is being launched, up to the next attention. */
    Prefetch(const Device &, int n_blocks);

    /* One warp of each block calls this. */
    DEVICE void start(int block) const {
#pragma unroll 1
        for (int i = 0; i < n_ranges; i++) {
            const Range &r = ranges[i];
            if (const int at = block * r.piece_bytes; at < r.bytes)
                warp_prefetch(r.start + at, min(r.piece_bytes, r.bytes - at));
        }
    }
};
