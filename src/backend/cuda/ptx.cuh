/* Every instruction that the kernels need beyond plain CUDA C++, with its stand-in on cards that
 * lack it. The tests replace this one file to run the kernels on a CPU. */
#pragma once

#include <cuda_fp16.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__

/* Two F16 values in a register, the first in its low half. */
using Halves = uint32_t;

DEVICE __half2 as_half2(Halves bits) {
    return reinterpret_cast<__half2 &>(bits);
}
DEVICE Halves as_halves(__half2 pair) {
    return reinterpret_cast<Halves &>(pair);
}
DEVICE Halves halves_from(float first, float second) {
    return as_halves(__floats2half2_rn(first, second));
}
DEVICE float2 halves_to_floats(Halves a) {
    return __half22float2(as_half2(a));
}
DEVICE Halves halves_subtract(Halves a, Halves b) {
    return as_halves(__hsub2_rn(as_half2(a), as_half2(b)));
}
DEVICE Halves halves_multiply(Halves a, Halves b) {
    return as_halves(__hmul2_rn(as_half2(a), as_half2(b)));
}
DEVICE Halves halves_multiply_add(Halves a, Halves b, Halves c) {
    return as_halves(__hfma2(as_half2(a), as_half2(b), as_half2(c)));
}
DEVICE Halves first_twice(Halves a) {
    return as_halves(__low2half2(as_half2(a)));
}
DEVICE Halves second_twice(Halves a) {
    return as_halves(__high2half2(as_half2(a)));
}

/* The bits of `a` where `mask` is set and of `b` elsewhere, in one instruction. */
DEVICE uint32_t blend_bits(uint32_t a, uint32_t b, uint32_t mask) {
    uint32_t blend;
    asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(blend) : "r"(a), "r"(mask), "r"(b));
    return blend;
}

/* Each of the selector's low four nibbles picks a byte of b:a. With the nibble's top bit set, it
 * gives eight copies of that byte's top bit. */
DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
    uint32_t picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(a), "r"(b), "r"(selector));
    return picked;
}

DEVICE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

DEVICE uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0U, value);
#else
    for (int distance = 16; distance; distance /= 2)
        value = max(value, __shfl_xor_sync(~0U, value, distance));
    return value;
#endif
}

/* A word in the host's pinned memory. What the block wrote before it tells is there first, and what
 * the host wrote before the word is there once it is heard. */
DEVICE void tell_host(uint32_t *word, uint32_t value) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}
DEVICE uint32_t hear_host(const uint32_t *word) {
    uint32_t value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

/* Blocks of one launch that wait for each other must all be on the card at once. */
constexpr int MOST_COOPERATING_BLOCKS = 1024;

/* Values that another running block writes or reads. Each word arrives whole, in no set order. */
DEVICE uint32_t load_live(const uint32_t *from) {
    uint32_t v;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(from) : "memory");
    return v;
}
DEVICE uint2 load_live(const uint2 *from) {
    uint2 v;
    asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];"
                 : "=r"(v.x), "=r"(v.y)
                 : "l"(from)
                 : "memory");
    return v;
}
DEVICE uint4 load_live(const uint4 *from) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}
DEVICE void store_live(uint32_t *to, uint32_t value) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}
DEVICE void store_live(uint4 *to, uint4 v) {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x),
                 "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

/* What a block wrote before a barrier and this increment is there for a block that has seen the
 * increment and passed a barrier. */
DEVICE void increment_after_writes(uint32_t *word) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(word) : "memory");
}
DEVICE uint32_t load_before_reads(const uint32_t *word) {
    uint32_t value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

/* Whether this holds for any lane that is running together with this one. */
DEVICE bool any_active_lane(bool condition) {
    return __any_sync(__activemask(), condition);
}

/* Ends the launch with an error. */
DEVICE void abandon_launch() {
    __trap();
}

DEVICE uint64_t clock_nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* From Hopper on, a kernel may start once all blocks of the one before it have called
 * let_next_kernel_start() or ended. Until a block calls await_earlier_kernels(), it may read only
 * what no running kernel writes, and write only what none uses. Some block must call it. */
#if __CUDA_ARCH__ >= 900
constexpr bool CAN_OVERLAP = true;
#else
constexpr bool CAN_OVERLAP = false;
#endif
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void prefetch_line(const uint8_t *from) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

/* From Hopper on, a thread starts moving a 16-byte-aligned range into the L2 cache. */
DEVICE void prefetch_range([[maybe_unused]] const uint8_t *from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

/* On any card, a warp does the same. */
DEVICE void warp_prefetch(const uint8_t *from, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 == 0)
        prefetch_range(from, bytes);
#else
    for (int at = threadIdx.x % 32 * 64; at < bytes; at += 32 * 64)
        prefetch_line(from + at);
#endif
}

/* What the L2 cache should expect of data: createpolicy's results for evict_first and _normal. */
constexpr uint64_t READ_ONCE = 0x12F0000000000000, READ_AGAIN = 0x1000000000000000;

/* These two read weights from the card's memory or from shared memory, as the compiler finds. */
template <class T>
DEVICE T load_field(const T *from) {
    return __isShared(from) ? *from : __ldg(from);
}

/* Weights must not push activations out of the L1 cache. */
DEVICE uint4 load_streaming(const uint4 *from, uint64_t policy) {
    if (__isShared(from))
        return *from;
#if __CUDA_ARCH__ >= 800
    uint4 v;
    asm("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
        : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
        : "l"(from), "l"(policy));
    return v;
#else
    return __ldg(from);
#endif
}

/* The block's dynamic shared memory. Kernels that need it aligned have no static part. */
DEVICE uint8_t *shared_memory() {
    extern __shared__ __align__(1024) uint8_t dynamic_shared[];
    return dynamic_shared;
}
DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* The same as shared_memory(), but kept in a register: each use of that reads a slow special one.
 */
DEVICE uint8_t *held_shared_memory() {
    return (uint8_t *)__cvta_shared_to_generic(
        __shfl_sync(~0U, shared_address(shared_memory()), 0));
}

/* Starts copying 16 bytes to shared memory; zeros instead, unless `valid`. It takes no
 * policy, because ptxas 13.0 turns some such copies into illegal instructions. */
DEVICE void copy_async(void *to, const void *from, bool valid) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
#else
    *(uint4 *)to = valid ? *(const uint4 *)from : uint4{};
#endif
}
/* Starts copying N such pieces, `to_step` and `from_step` bytes apart, which the L2 cache need not
 * keep. All lanes of a warp call it. The shuffle hides from ptxas that a part of the address is
 * uniform, which is the case that it gets wrong. */
template <int N>
DEVICE void copy_async_once(uint8_t *to, int to_step, const uint8_t *from, int from_step,
                            bool valid) {
    [[maybe_unused]] const uint32_t at = __shfl_sync(~0U, shared_address(to), threadIdx.x % 32);
#pragma unroll
    for (int i = 0; i < N; i++)
#if __CUDA_ARCH__ >= 800
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                         at + i * to_step),
                     "l"(from + i * from_step), "r"(valid ? 16 : 0), "l"(READ_ONCE)
                     : "memory");
#else
        copy_async(to + i * to_step, from + i * from_step, valid);
#endif
}
/* Starts copying one value to shared memory. */
DEVICE void copy_async(float *to, const float *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
                 : "memory");
#else
    *to = *from;
#endif
}
DEVICE void copies_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
/* Waits until at most PENDING of this thread's committed groups of copies are unfinished. */
template <int PENDING>
DEVICE void copies_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

/* From Hopper on, a copy can be one instruction, and say how long the L2 cache should keep it. */
struct CopyMode {
    bool bulk;
    uint64_t policy;
};

/* A warp starts moving a 16-byte-aligned range into the L2 cache. */
DEVICE void warp_prefetch(const uint8_t *from, int bytes, [[maybe_unused]] CopyMode mode) {
#if __CUDA_ARCH__ >= 900
    if (mode.bulk)
        return warp_prefetch(from, bytes);
#endif
#pragma unroll 1
    for (int at = threadIdx.x % 32 * 128; at < bytes; at += 32 * 128)
        prefetch_line(from + at);
}

/* On consumer Blackwell, a copy that might reach another block is a slow call, for which the driver
 * takes gigabytes of stack. Toolkits before 12.8 have no other kind. */
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define BULK_DESTINATION "shared::cta"
#else
#define BULK_DESTINATION "shared::cluster"
#endif

/* A barrier among a block's first eight warps. */
DEVICE void eight_warps_barrier() {
    asm volatile("bar.sync 3, 256;" ::: "memory");
}

#if __CUDA_ARCH__ >= 800
/* Waits for the end of an mbarrier's latest phase whose number has this parity. */
DEVICE void await_phase(const void *barrier, int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier."
#if __CUDA_ARCH__ >= 900
        "try_wait"
#else
        "test_wait"
#endif
        ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(shared_address(barrier)),
        "r"(parity)
        : "memory");
}
#endif

/* In shared memory: tells when a set of copies into it is complete, and then serves for the next.
 * Each copy is made by LANES neighbouring threads. A warp awaits its own copies; those of smaller
 * teams are awaited by the block's first eight warps. */
template <int LANES>
struct Arrival {
    uint64_t barrier;

    /* One thread calls this, before a barrier. */
    DEVICE void prepare([[maybe_unused]] int n_copies, [[maybe_unused]] CopyMode mode) {
#if __CUDA_ARCH__ >= 800
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(mode.bulk ? n_copies : n_copies * LANES)
                     : "memory");
#endif
#if __CUDA_ARCH__ >= 900
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }

    /* All lanes of a warp call this. All is aligned to 16 bytes. No fence holds it back: whoever
     * read `to` must have stored something made from those values, before a barrier. */
    DEVICE void copy(uint8_t *to, const uint8_t *from, int bytes, [[maybe_unused]] CopyMode mode) {
#if __CUDA_ARCH__ >= 900
        if (mode.bulk) {
            /* A copy takes 40 cycles to start, so a warp's teams share one where they can. */
            const int offset = threadIdx.x % 32 / LANES * bytes;
            const auto adjoin = [&](uintptr_t at) {
                return at - offset == __shfl_sync(~0U, at, 0);
            };
            const bool joined = LANES == 32 || __all_sync(~0U, adjoin((uintptr_t)from) &
                                                                   adjoin(shared_address(to)));
            if (threadIdx.x % LANES == 0)
                asm volatile(
                    "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                    "r"(bytes)
                    : "memory");
            if (threadIdx.x % (joined ? 32 : LANES) == 0)
                asm volatile("cp.async.bulk." BULK_DESTINATION
                             ".global.mbarrier::complete_tx::bytes"
                             ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
                             "l"(from), "r"(joined ? 32 / LANES * bytes : bytes),
                             "r"(shared_address(this)), "l"(mode.policy)
                             : "memory");
            return;
        }
#endif
#pragma unroll(CAN_OVERLAP ? 1 : 4)
        for (int at = threadIdx.x % LANES * 16; at < bytes; at += LANES * 16)
            copy_async(to + at, from + at, true);
#if __CUDA_ARCH__ >= 800
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
#endif
    }

    /* One thread calls this after a barrier, if the memory is to serve for something else. */
    DEVICE void retire() {
#if __CUDA_ARCH__ >= 800
        asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
#endif
    }

    /* `phase` is the number of earlier sets, modulo 2. */
    DEVICE void await([[maybe_unused]] int phase) {
#if __CUDA_ARCH__ >= 800
        await_phase(this, phase);
#else
        LANES == 32 ? __syncwarp() : eight_warps_barrier();
#endif
    }
};

/* A barrier in shared memory between warps that do different jobs. A phase ends when all of its
 * arrivals, and the copies that were attached to it, are complete. */
struct Barrier {
    /* Before Ampere, it holds the arrivals of a phase and those of all phases so far. */
    uint64_t word;

    /* One thread calls this, before a block-wide barrier. */
    DEVICE void prepare(int n_arrivals) {
#if __CUDA_ARCH__ >= 800
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(n_arrivals)
                     : "memory");
#else
        word = n_arrivals;
#endif
#if __CUDA_ARCH__ >= 900
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }

    /* One arrival for a whole warp, after all that its lanes have read and written. */
    DEVICE void warp_arrive() {
        __syncwarp();
        if (threadIdx.x % 32 != 0)
            return;
#if __CUDA_ARCH__ >= 800
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
#else
        __threadfence_block();
        atomicAdd((uint32_t *)&word + 1, 1);
#endif
    }

    /* The phase also waits for all that this thread has passed to copy_async(). */
    DEVICE void attach_copies() {
#if __CUDA_ARCH__ >= 800
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
#endif
    }

    /* A warp starts N copies to shared memory, `stride` apart there, and arrives. All is aligned to
     * 16 bytes, and the first or the last is the longest. */
    template <int N>
    DEVICE void warp_copy(uint8_t *to, int stride, const uint8_t *const (&from)[N],
                          const int (&bytes)[N], [[maybe_unused]] CopyMode mode) {
#if __CUDA_ARCH__ >= 900
        if (mode.bulk) {
            if (threadIdx.x % 32 == 0) {
                int total = 0;
#pragma unroll
                for (int i = 0; i < N; i++)
                    total += bytes[i];
                asm volatile(
                    "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                    "r"(total)
                    : "memory");
#pragma unroll
                for (int i = 0; i < N; i++)
                    asm volatile(
                        "cp.async.bulk." BULK_DESTINATION ".global.mbarrier::complete_tx::bytes"
                        ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to) +
                                                                          i * stride),
                        "l"(from[i]), "r"(bytes[i]), "r"(shared_address(this)), "l"(mode.policy)
                        : "memory");
            }
            return __syncwarp();
        }
#endif
#pragma unroll 1
        for (int at = threadIdx.x % 32 * 16; at < max(bytes[0], bytes[N - 1]); at += 32 * 16)
#pragma unroll
            for (int i = 0; i < N; i++)
                if (at < bytes[i])
                    copy_async(to + i * stride + at, from[i] + at, true);
        attach_copies();
        warp_arrive();
    }

    /* Waits for the end of the latest phase whose number has this parity. Phase -1 has ended. */
    DEVICE void await(int parity) {
#if __CUDA_ARCH__ >= 800
        await_phase(this, parity);
#else
        const volatile uint32_t *counts = (const volatile uint32_t *)&word;
        while ((int)(counts[1] / counts[0] % 2) == parity)
            __nanosleep(20);
        __threadfence_block();
        __syncwarp();
#endif
    }
};

/* Adds to four aligned values of which this thread is the only writer, without waiting for them. */
DEVICE void add_to_memory(float *to, float4 v) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
    atomicAdd((float4 *)to, v);
#else
    atomicAdd(to, v.x), atomicAdd(to + 1, v.y), atomicAdd(to + 2, v.z), atomicAdd(to + 3, v.w);
#endif
}

/* Loads four 8 x 8 F16 matrices: lane i names row i % 8 of matrix i / 8. */
template <bool TRANSPOSED = false>
DEVICE uint4 load_matrices(const void *row) {
    uint4 m;
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                     : "r"(shared_address(row))
                     : "memory");
    return m;
}

#define SUMS_4(c, i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS_8(c, i) SUMS_4(c, i), SUMS_4(c, i + 4)
#define SUMS_16(c, i) SUMS_8(c, i), SUMS_8(c, i + 8)

/* c (16 x 8, F32) += a (16 x 16) b (16 x 8), on a warp. With g = lane / 4 and t = lane % 4:
 *     a.x = a[g][2t..]   a.y = a[g + 8][2t..]   a.z = a[g][2t + 8..]   a.w = a[g + 8][2t + 8..]
 *     b0 = b[2t..][g]    b1 = b[2t + 8..][g]    c[0..1] = c[g][2t..]   c[2..3] = c[g + 8][2t..] */
DEVICE void mma(float *c, uint4 a, Halves b0, Halves b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "
                 "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : SUMS_4(c, 0)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "
                 "{%4, %5}, {%8}, {%0, %1, %2, %3};"
                 "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "
                 "{%6, %7}, {%9}, {%0, %1, %2, %3};"
                 : SUMS_4(c, 0)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

/* Two BF16 values in a register, and the same product for them, which needs Ampere. */
DEVICE uint32_t bf16_pair_from(float first, float second) {
    uint32_t pair = 0;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
#endif
    return pair;
}
DEVICE void mma_bf16(float *c, uint4 a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
                 "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : SUMS_4(c, 0)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}
#if __CUDA_ARCH__ >= 800
constexpr bool HAS_BF16 = true;
#else
constexpr bool HAS_BF16 = false;
#endif

/* A block-wide barrier that warps may reach from different places in the code. */
DEVICE void block_barrier() {
    asm volatile("barrier.sync 0;" ::: "memory");
}

/* A barrier among the four warps of a warpgroup, of which two may use one. */
DEVICE void warpgroup_barrier(int warpgroup) {
    if (warpgroup == 0)
        asm volatile("bar.sync 1, 128;" ::: "memory");
    else
        asm volatile("bar.sync 2, 128;" ::: "memory");
}

/* Hopper's warpgroup products. Four warps compute 64 rows, each holding 16 as it does for mma();
 * operands in shared memory are named by descriptors (tiles.cuh). The products between
 * wgmma_begin() and wgmma_commit() run in the background until wgmma_wait(). */
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr bool HAS_WGMMA = true;
#define WGMMA_ASM(...) asm volatile(__VA_ARGS__)
#else
constexpr bool HAS_WGMMA = false;
#define WGMMA_ASM(...)
#endif

/* Makes this thread's writes to shared memory visible to products after the next barrier. */
DEVICE void wgmma_publish() {
    WGMMA_ASM("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Keeps the compiler from moving any use of the sums across this point. */
template <int N>
DEVICE void pin(float (&sums)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) /* A range would not always unroll. */
        asm volatile("" : "+f"(sums[i])::"memory");
}
template <int N, int STEPS>
DEVICE void wgmma_begin(float (&sums)[N], uint4 (&a)[STEPS]) {
#pragma unroll
    for (uint4 &step : a)
        asm volatile("" : "+r"(step.x), "+r"(step.y), "+r"(step.z), "+r"(step.w)::"memory");
    pin(sums);
    WGMMA_ASM("wgmma.fence.sync.aligned;" ::: "memory");
}
/* The same for products that start by overwriting the sums. */
template <int N, int STEPS>
DEVICE void wgmma_begin_afresh(float (&sums)[N], uint4 (&a)[STEPS]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        asm volatile("" : "=f"(sums[i]));
    wgmma_begin(sums, a);
}
template <int N>
DEVICE void wgmma_begin(float (&sums)[N]) {
    pin(sums);
    WGMMA_ASM("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void wgmma_commit() {
    WGMMA_ASM("wgmma.commit_group.sync.aligned;" ::: "memory");
}
/* Waits for all but the last PENDING commits. */
template <int PENDING>
DEVICE void wgmma_wait() {
    WGMMA_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
template <int PENDING = 0, int N>
DEVICE void wgmma_wait(float (&sums)[N]) {
    wgmma_wait<PENDING>();
    pin(sums);
}

/* Warpgroups with different jobs divide the block's registers anew, to N for each thread. */
template <int N>
DEVICE void give_up_registers() {
    WGMMA_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N>
DEVICE void take_registers() {
    WGMMA_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 "
#define FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_24 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FIRST_32 FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_40 FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FIRST_48 FIRST_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_56 FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FIRST_64 FIRST_56 ", %56, %57, %58, %59, %60, %61, %62, %63"

/* c (64 x N) += a (64 x 16) b, or = without ADDS. A tile's rows are the columns of b, or its rows
 * if TRANSPOSED. */
template <int N, bool TRANSPOSED = false, bool ADDS = true>
DEVICE void wgmma(float *c, uint4 a, uint64_t b) {
#define SHAPE(n, sums_text, operands_text, ...)                                                    \
    if constexpr (N == n)                                                                          \
    WGMMA_ASM(WGMMA(n) "{" sums_text "}, " operands_text ";"                                       \
              : __VA_ARGS__                                                                        \
              : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"((int)ADDS),                    \
                "n"((int)TRANSPOSED))
    static_assert(N % 16 == 0 && N <= 128);
    SHAPE(16, FIRST_8, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14", SUMS_8(c, 0));
    SHAPE(32, FIRST_16, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22", SUMS_16(c, 0));
    SHAPE(48, FIRST_24, "{%24, %25, %26, %27}, %28, %29, 1, 1, %30", SUMS_16(c, 0), SUMS_8(c, 16));
    SHAPE(64, FIRST_32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", SUMS_16(c, 0), SUMS_16(c, 16));
    SHAPE(80, FIRST_40, "{%40, %41, %42, %43}, %44, %45, 1, 1, %46", SUMS_16(c, 0), SUMS_16(c, 16),
          SUMS_8(c, 32));
    SHAPE(96, FIRST_48, "{%48, %49, %50, %51}, %52, %53, 1, 1, %54", SUMS_16(c, 0), SUMS_16(c, 16),
          SUMS_16(c, 32));
    SHAPE(112, FIRST_56, "{%56, %57, %58, %59}, %60, %61, 1, 1, %62", SUMS_16(c, 0), SUMS_16(c, 16),
          SUMS_16(c, 32), SUMS_8(c, 48));
    SHAPE(128, FIRST_64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", SUMS_16(c, 0), SUMS_16(c, 16),
          SUMS_16(c, 32), SUMS_16(c, 48));
#undef SHAPE
}

/* The same with both in shared memory. */
template <int N, bool TRANSPOSED = false>
DEVICE void wgmma(float *c, uint64_t a, uint64_t b) {
#define OPERANDS "l"(a), "l"(b), "n"((int)TRANSPOSED)
    static_assert(N == 64 || N == 128);
    if constexpr (N == 64) {
        WGMMA_ASM(WGMMA(64) "{" FIRST_32 "}, %32, %33, 1, 1, 1, 0, %34;"
                  : SUMS_16(c, 0), SUMS_16(c, 16)
                  : OPERANDS);
    } else {
        WGMMA_ASM(WGMMA(128) "{" FIRST_64 "}, %64, %65, 1, 1, 1, 0, %66;"
                  : SUMS_16(c, 0), SUMS_16(c, 16), SUMS_16(c, 32), SUMS_16(c, 48)
                  : OPERANDS);
    }
#undef OPERANDS
}
