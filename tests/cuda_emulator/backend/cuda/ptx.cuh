/* The instructions of src/backend/cuda/ptx.cuh, as the PTX manual defines them. */
#pragma once

#include <assert.h>
#include <emmintrin.h>
#include <sched.h>
#include <stdlib.h>

#include "emulator.h"

#define DEVICE inline

using Halves = uint32_t;

/* Built-in functions, as immintrin.h would double the time that each file takes to lint. */
DEVICE __m128 widen(Halves a) {
    return __builtin_ia32_vcvtph2ps((__v8hi)_mm_cvtsi32_si128((int)a));
}
DEVICE Halves narrow(__m128 a) {
    return (Halves)_mm_cvtsi128_si32((__m128i)__builtin_ia32_vcvtps2ph(a, 0));
}
DEVICE Halves halves_from(float first, float second) {
    return narrow(__m128{first, second, 0, 0});
}
DEVICE float2 halves_to_floats(Halves a) {
    return {widen(a)[0], widen(a)[1]};
}
DEVICE Halves halves_subtract(Halves a, Halves b) {
    return narrow(widen(a) - widen(b));
}
DEVICE Halves halves_multiply(Halves a, Halves b) {
    return narrow(widen(a) * widen(b));
}
DEVICE Halves halves_multiply_add(Halves a, Halves b, Halves c) {
    return narrow(widen(a) * widen(b) + widen(c));
}
DEVICE Halves first_twice(Halves a) {
    return (a & 0xFFFF) * 0x10001;
}
DEVICE Halves second_twice(Halves a) {
    return first_twice(a >> 16);
}
DEVICE uint32_t blend_bits(uint32_t a, uint32_t b, uint32_t mask) {
    return (a & mask) | (b & ~mask);
}
/* A selector's fourth bit replaces the byte with its sign. */
DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
    const uint32_t picked = __byte_perm(a, b, selector);
    const uint32_t is_sign = (emulator::nibbles_to_bytes(selector) >> 3 & 0x01010101) * 255;
    return blend_bits((picked >> 7 & 0x01010101) * 255, picked, is_sign);
}
DEVICE float fast_exp2(float x) {
    return exp2f(x);
}
DEVICE uint32_t warp_max(uint32_t value) {
    const uint32_t *all = emulator::gather(value);
    return *std::max_element(all, all + 32);
}
DEVICE void tell_host(uint32_t *word, uint32_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
DEVICE uint32_t hear_host(const uint32_t *word) {
    sched_yield();
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

/* Blocks run one after another here, so one takes all the jobs, and none may have to wait. */
constexpr int MOST_COOPERATING_BLOCKS = 1;
template <class T>
T load_live(const T *from) {
    return *from;
}
template <class T>
void store_live(T *to, T value) {
    *to = value;
}
DEVICE void increment_after_writes(uint32_t *word) {
    ++*word;
}
DEVICE uint32_t load_before_reads(const uint32_t *word) {
    emulator::let_other_warps_run();
    return *word;
}
DEVICE bool any_active_lane(bool condition) {
    return condition;
}
DEVICE void abandon_launch() {
    abort();
}

DEVICE uint64_t clock_nanoseconds() {
    return __builtin_ia32_rdtsc();
}

constexpr bool CAN_OVERLAP = false;
DEVICE void let_next_kernel_start() {}
DEVICE void await_earlier_kernels() {}

DEVICE void prefetch_line(const uint8_t *) {}
DEVICE void prefetch_range(const uint8_t *from, int bytes) {
    assert(((uintptr_t)from | bytes) % 16 == 0);
}
DEVICE void warp_prefetch(const uint8_t *from, int bytes) {
    prefetch_range(from, bytes);
}
constexpr uint64_t READ_ONCE = 0, READ_AGAIN = 0;
template <class T>
T load_field(const T *from) {
    return *from;
}
DEVICE uint4 load_streaming(const uint4 *from, uint64_t) {
    return *from;
}
DEVICE uint8_t *shared_memory() {
    return emulator::shared;
}
DEVICE uint8_t *held_shared_memory() {
    return emulator::shared;
}
DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)((const uint8_t *)pointer - emulator::shared);
}
DEVICE void copy_async(void *to, const void *from, bool valid) {
    emulator::copy_later(to, valid ? from : nullptr);
}
template <int N>
void copy_async_once(uint8_t *to, int to_step, const uint8_t *from, int from_step, bool valid) {
    for (int i = 0; i < N; i++)
        copy_async(to + i * to_step, from + i * from_step, valid);
}
DEVICE void copy_async(float *to, const float *from) {
    *to = *from;
}
DEVICE void copies_commit() {
    emulator::commit_copies();
}
template <int PENDING>
DEVICE void copies_wait() {
    emulator::finish_copies(PENDING);
}

struct CopyMode {
    bool bulk;
    uint64_t policy;
};

DEVICE void warp_prefetch(const uint8_t *from, int bytes, CopyMode) {
    warp_prefetch(from, bytes);
}

/* By `n_threads` of the block, which share the count. */
DEVICE void counted_barrier(uint64_t &n_arrived, int n_threads) {
    const uint64_t all = (n_arrived++ / n_threads + 1) * n_threads;
    do
        emulator::let_other_warps_run();
    while (n_arrived < all);
}

DEVICE void eight_warps_barrier() {
    static uint64_t n_arrived;
    counted_barrier(n_arrived, 256);
}

template <int LANES>
struct Arrival {
    uint64_t n_awaits; /* by all threads */

    void prepare(int n_copies, CopyMode) {
        assert(n_copies * LANES == n_threads());
        n_awaits = 0;
    }
    void copy(uint8_t *to, const uint8_t *from, int bytes, CopyMode) {
        assert(bytes % 16 == 0);
        for (int at = threadIdx.x % LANES * 16; at < bytes; at += LANES * 16)
            emulator::copy_later(to + at, from + at);
        emulator::commit_copies();
    }
    void await(int phase) {
        assert((int)(n_awaits++ / n_threads() % 2) == phase);
        emulator::finish_oldest_copies();
        LANES == 32 ? __syncwarp() : eight_warps_barrier();
    }
    void retire() {}
    static int n_threads() {
        return LANES == 32 ? 32 : 256;
    }
};

struct Barrier {
    uint32_t per_phase, n_arrived;

    void prepare(int n_arrivals) {
        per_phase = n_arrivals, n_arrived = 0;
    }
    void warp_arrive() {
        __syncwarp();
        n_arrived += threadIdx.x % 32 == 0;
        __syncwarp();
    }
    static void attach_copies() {
        copies_commit();
        copies_wait<0>();
    }
    template <int N>
    void warp_copy(uint8_t *to, int stride, const uint8_t *const (&from)[N], const int (&bytes)[N],
                   CopyMode) {
        for (int i = 0; i < N; i++) {
            assert(bytes[i] % 16 == 0 && bytes[i] <= max(bytes[0], bytes[N - 1]));
            for (int at = threadIdx.x % 32 * 16; at < bytes[i]; at += 32 * 16)
                copy_async(to + i * stride + at, from[i] + at, true);
        }
        attach_copies();
        warp_arrive();
    }
    void await(int parity) const {
        while ((int)(n_arrived / per_phase % 2) == parity)
            emulator::let_other_warps_run();
    }
};

DEVICE void add_to_memory(float *to, float4 v) {
    assert((uintptr_t)to % 16 == 0);
    to[0] += v.x, to[1] += v.y, to[2] += v.z, to[3] += v.w;
}

DEVICE void block_barrier() {
    __syncthreads();
}

DEVICE void warpgroup_barrier(int warpgroup) {
    static uint64_t n_arrived[8];
    counted_barrier(n_arrived[warpgroup], 128);
}

template <bool TRANSPOSED = false>
[[gnu::noinline]] uint4 load_matrices(const void *row) {
    struct Row {
        uint16_t values[8];
    };
    assert((uintptr_t)row % 16 == 0);
    const Row *rows = emulator::gather(*(const Row *)row);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto pair = [&](int matrix) -> Halves {
        const Row *m = rows + matrix * 8;
        return TRANSPOSED ? m[2 * t].values[g] | (Halves)m[2 * t + 1].values[g] << 16
                          : m[g].values[2 * t] | (Halves)m[g].values[2 * t + 1] << 16;
    };
    return {pair(0), pair(1), pair(2), pair(3)};
}

DEVICE void mma(float *c, uint4 a, Halves b0, Halves b1) {
    emulator::mma(c, a, b0, b1);
}

constexpr bool HAS_BF16 = true;
DEVICE uint32_t bf16_pair_from(float first, float second) {
    const auto round = [](float value) {
        const uint32_t bits = __float_as_uint(value);
        return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
    };
    return round(first) | round(second) << 16;
}
DEVICE void mma_bf16(float *c, uint4 a, uint32_t b0, uint32_t b1) {
    emulator::mma(c, a, b0, b1, true);
}

constexpr bool HAS_WGMMA = true;
DEVICE void wgmma_publish() {}
DEVICE void pin(float *) {}
DEVICE void wgmma_begin(float *, uint4 * = nullptr) {}
DEVICE void wgmma_begin_afresh(float *, uint4 *) {}
DEVICE void wgmma_commit() {}
template <int PENDING = 0>
DEVICE void wgmma_wait(float * = nullptr) {}
template <int N>
DEVICE void give_up_registers() {}
template <int N>
DEVICE void take_registers() {}

template <int N, bool TRANSPOSED = false, bool ADDS = true>
void wgmma(float *c, uint4 a, uint64_t b) {
    if (!ADDS)
        std::fill_n(c, N / 2, 0.0F);
    emulator::wgmma(c, a, b, N, TRANSPOSED);
}

template <int N, bool TRANSPOSED = false>
DEVICE void wgmma(float *c, uint64_t a, uint64_t b) {
    emulator::wgmma(c, a, b, N, TRANSPOSED);
}
