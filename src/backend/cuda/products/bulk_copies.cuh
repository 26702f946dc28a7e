/* Copies that a warp starts many times over. The lane that issues them is chosen by `elect`, which
 * spares each copy the compiler's loop over the lanes. The tests replace this file. */
#pragma once

#include "backend/cuda/ptx.cuh"

#if __CUDA_ARCH__ >= 900
DEVICE bool is_elected_lane() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected)::"memory");
    return elected;
}
#endif

/* A bulk copy can overtake reads of shared memory that are still queued, even after a barrier. This
 * ends the thread's reads, so that their memory may be copied to again. */
DEVICE void end_reads_before_copies() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* A warp starts N copies to shared memory, `stride` apart there, and arrives at the barrier. All is
 * aligned to 16 bytes, and the first or the last is the longest. */
template <int N>
DEVICE void copy_ranges(Barrier &filled, uint8_t *to, int stride, const uint8_t *const (&from)[N],
                        const int (&bytes)[N], CopyMode mode) {
#if __CUDA_ARCH__ >= 900
    if (mode.bulk) {
        __syncwarp();
        if (is_elected_lane()) {
            const uint32_t barrier = shared_address(&filled), first = shared_address(to);
            int total = 0;
#pragma unroll
            for (int i = 0; i < N; i++)
                total += bytes[i];
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
                         "r"(total)
                         : "memory");
#pragma unroll
            for (int i = 0; i < N; i++)
                asm volatile("cp.async.bulk." BULK_DESTINATION
                             ".global.mbarrier::complete_tx::bytes"
                             ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(first + i * stride),
                             "l"(from[i]), "r"(bytes[i]), "r"(barrier), "l"(mode.policy)
                             : "memory");
        }
        return;
    }
#endif
    filled.warp_copy(to, stride, from, bytes, {false, mode.policy});
}

/* A warp starts moving `count` of each range's length into the L2 cache, from `first` of them on.
 */
template <int N>
DEVICE void prefetch_ranges(const uint8_t *const (&from)[N], const int (&bytes)[N], int first,
                            int count, CopyMode mode) {
#if __CUDA_ARCH__ >= 900
    if (mode.bulk) {
        if (is_elected_lane())
#pragma unroll
            for (int i = 0; i < N; i++)
                asm volatile(
                    "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from[i] + first * bytes[i]),
                    "r"(count * bytes[i]));
        return;
    }
#endif
#pragma unroll
    for (int i = 0; i < N; i++)
        warp_prefetch(from[i] + first * bytes[i], count * bytes[i], {false, mode.policy});
}
