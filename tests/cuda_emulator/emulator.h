/* Runs CUDA kernels on one CPU thread, so that their logic is tested where there is no card.
 *
 * Blocks run one after another, and each of their threads is a fiber. A warp runs on alone until it
 * reaches a barrier, and asynchronous copies land only when they are waited for, so a missing
 * barrier or wait gives wrong results. It says nothing about speed, or about overlapping kernels.
 */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <functional>

#define __device__
#define __host__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct dim3 {
    unsigned x, y, z;
    dim3(unsigned nx = 1, unsigned ny = 1, unsigned nz = 1) : x(nx), y(ny), z(nz) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int SHARED_LIMIT = 227 << 10;
extern uint8_t shared[SHARED_LIMIT];

void run_grid(dim3 grid, unsigned n_threads, size_t shared_bytes, const std::function<void()> &);

/* Lanes write to the board, meet, and then read it. */
extern uint8_t *warp_board;
void warp_meet();
void block_meet();
void let_other_warps_run();

void copy_later(void *to, const void *from);
void commit_copies();
void finish_copies(size_t n_pending);
void finish_oldest_copies();

/* These add a product to the calling lane's share of c. An operand of 64 bits is the descriptor of
 * a matrix in shared memory, and `n` counts the columns of b. */
void mma(float *c, uint4 a, uint32_t b0, uint32_t b1, bool is_bf16 = false);
void wgmma(float *c, uint4 a, uint64_t b, int n, bool transposed);
void wgmma(float *c, uint64_t a, uint64_t b, int n, bool transposed);

inline uint32_t nibbles_to_bytes(uint32_t nibbles) {
    const uint32_t pairs = (nibbles & 0xFF) | (nibbles & 0xFF00) << 8;
    return (pairs | pairs << 4) & 0x0F0F0F0F;
}

/* Every lane's value. */
template <class T>
const T *gather(T own) {
    T *all = (T *)warp_board;
    all[threadIdx.x % 32] = own;
    warp_meet();
    return all;
}

} // namespace emulator

using std::max;
using std::min;

inline void __syncthreads() {
    emulator::block_meet();
}
inline void __threadfence() {}
inline void __syncwarp() {
    emulator::warp_meet();
}

template <class T>
T __shfl_sync(unsigned, T value, int lane, int width = 32) {
    return emulator::gather(value)[threadIdx.x % 32 / width * width + (lane & (width - 1))];
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x ^ distance);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
    return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0));
}
inline unsigned __ballot_sync(unsigned, bool vote) {
    const bool *votes = emulator::gather(vote);
    unsigned ballot = 0;
    for (int lane = 0; lane < 32; lane++)
        ballot |= (unsigned)votes[lane] << lane;
    return ballot;
}

template <class T>
T atomicAdd(T *to, T value) {
    return (*to += value) - value;
}

template <class T>
T __ldg(const T *from) {
    return *from;
}
#define __ldcg __ldg
#define __ldcv __ldg
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __expf expf
#define __log2f log2f
#define __fadd_rn(a, b) ((a) + (b))
#define __fmul_rn(a, b) ((a) * (b))
#define __fdividef(a, b) ((a) / (b))
#define __float_as_uint(x) __builtin_bit_cast(uint32_t, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (uint32_t)(x))

inline uint32_t __byte_perm(uint32_t a, uint32_t b, uint32_t selector) {
    using Words = uint32_t __attribute__((vector_size(16)));
    using Bytes = char __attribute__((vector_size(16)));
    const Words indices = {emulator::nibbles_to_bytes(selector) & 0x07070707};
    return ((Words)__builtin_ia32_pshufb128((Bytes)Words{a, b}, (Bytes)indices))[0];
}
inline float rsqrtf(float x) {
    return 1 / sqrtf(x);
}
inline void sincospif(float x, float *sine, float *cosine) {
    *sine = (float)sin(M_PI * x), *cosine = (float)cos(M_PI * x);
}
