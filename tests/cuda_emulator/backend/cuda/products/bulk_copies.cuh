/* Stands in for the header of the same name. */
#pragma once

#include "backend/cuda/ptx.cuh"

inline void end_reads_before_copies() {}

template <int N>
void copy_ranges(Barrier &filled, uint8_t *to, int stride, const uint8_t *const (&from)[N],
                 const int (&bytes)[N], CopyMode mode) {
    filled.warp_copy(to, stride, from, bytes, mode);
}

template <int N>
void prefetch_ranges(const uint8_t *const (&from)[N], const int (&bytes)[N], int first, int count,
                     CopyMode mode) {
    for (int i = 0; i < N; i++)
        warp_prefetch(from[i] + first * bytes[i], count * bytes[i], mode);
}
