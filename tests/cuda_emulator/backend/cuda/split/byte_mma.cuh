/* Stands in for the header of the same name. */
#pragma once

#include <array>

#include "backend/cuda/ptx.cuh"

DEVICE uint4 byte_mma(uint4 c, uint32_t a0, uint32_t a1, uint32_t b) {
    struct Operands {
        int8_t a[2][4], b[4];
    };
    const auto *all = (const Operands *)emulator::gather(std::array<uint32_t, 3>{a0, a1, b});
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto dot = [&](int half, int column) {
        uint32_t sum = 0;
        for (int k = 0; k < 16; k++)
            sum += all[4 * g + k / 4].a[half][k % 4] * all[4 * column + k / 4].b[k % 4];
        return sum;
    };
    return {c.x + dot(0, 2 * t), c.y + dot(0, 2 * t + 1), c.z + dot(1, 2 * t),
            c.w + dot(1, 2 * t + 1)};
}
