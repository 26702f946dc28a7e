/* Products of signed bytes. Like ptx.cuh, this file has a twin in the emulator. */
#pragma once

#include "backend/cuda/ptx.cuh"

/* Returns `sum` plus the dot product of two words of four bytes. */
DEVICE int byte_dot(int sum, uint32_t a, uint32_t b) {
    return __dp4a((int)a, (int)b, sum);
}

/* Returns c (16 x 8, 32-bit integers) + a (16 x 16) b (16 x 8). With g, t and c as for mma():
 *     a.x = a[g][4t..]   a.y = a[g + 8][4t..]   b = b[4t..][g] */
DEVICE uint4 byte_mma(uint4 c, uint2 a, uint32_t b) {
    uint4 d;
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, "
                 "{%6}, {%7, %8, %9, %10};"
                 : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)
                 : "r"(a.x), "r"(a.y), "r"(b), "r"(c.x), "r"(c.y), "r"(c.z), "r"(c.w));
#else
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%4, %5};"
                 : "=r"(d.x), "=r"(d.y)
                 : "r"(a.x), "r"(b), "r"(c.x), "r"(c.y));
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%4, %5};"
                 : "=r"(d.z), "=r"(d.w)
                 : "r"(a.y), "r"(b), "r"(c.z), "r"(c.w));
#endif
    return d;
}

/* The same for 32 columns of a, of which a.z and a.w hold the second 16. */
DEVICE uint4 byte_mma(uint4 c, uint4 a, uint2 b) {
#if __CUDA_ARCH__ >= 800
    uint4 d;
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, "
                 "{%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
                 : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(c.x), "r"(c.y),
                   "r"(c.z), "r"(c.w));
    return d;
#else
    return byte_mma(byte_mma(c, uint2{a.x, a.y}, b.x), uint2{a.z, a.w}, b.y);
#endif
}
