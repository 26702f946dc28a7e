/* Stands in for the header of the same name. */
#pragma once

#include <array>

#include "backend/cuda/ptx.cuh"

DEVICE int byte_dot(int sum, uint32_t a, uint32_t b) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return sum;
}

DEVICE uint4 byte_mma(uint4 c, uint2 a, uint32_t b) {
    const auto *all = emulator::gather(std::array<uint32_t, 3>{a.x, a.y, b});
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto dot = [&](int half, int column) {
        int sum = 0;
        for (int word = 0; word < 4; word++)
            sum = byte_dot(sum, all[4 * g + word][half], all[4 * column + word][2]);
        return (uint32_t)sum;
    };
    return {c.x + dot(0, 2 * t), c.y + dot(0, 2 * t + 1), c.z + dot(1, 2 * t),
            c.w + dot(1, 2 * t + 1)};
}

DEVICE uint4 byte_mma(uint4 c, uint4 a, uint2 b) {
    return byte_mma(byte_mma(c, uint2{a.x, a.y}, b.x), uint2{a.z, a.w}, b.y);
}
