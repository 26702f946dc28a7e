/* The tensor cores' product of bytes. Like ptx.cuh, it has a twin in the emulator. */
#pragma once

#include "backend/cuda/ptx.cuh"

/* Returns c (16 x 8, 32-bit integers) + a (16 x 16) b (16 x 8), both of signed bytes. With g and t
 * and c as for mma():   a0 = a[g][4t..]   a1 = a[g + 8][4t..]   b = b[4t..][g] */
DEVICE uint4 byte_mma(uint4 c, uint32_t a0, uint32_t a1, uint32_t b) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, "
                 "{%6}, {%0, %1, %2, %3};"
                 : "+r"(c.x), "+r"(c.y), "+r"(c.z), "+r"(c.w)
                 : "r"(a0), "r"(a1), "r"(b));
#else
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c.x), "+r"(c.y)
                 : "r"(a0), "r"(b));
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c.z), "+r"(c.w)
                 : "r"(a1), "r"(b));
#endif
    return c;
}
