/* A place in a ring of stages in shared memory, each of which has its barriers. */
#pragma once

#include "backend/cuda/warp.cuh"

template <int N_STAGES>
struct Ring {
    int stage = 0, phase = 0;

    DEVICE void advance() {
        if (++stage == N_STAGES)
            stage = 0, phase ^= 1;
    }
};
