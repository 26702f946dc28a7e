/* The card's limits: how fast it reads its memory, and multiplies F16 values that are not zeros. */
#include "backend/cuda/operations.cuh"
#include "backend/cuda/tiles.cuh"

extern "C" {
#include "base/os/clock.h"
}

namespace {

constexpr size_t READ_BYTES = 512 << 20; /* That is far more than any L2 cache holds. */
constexpr int READ_THREADS = 256, READS = 8, N_PRODUCTS = 4096, PRODUCT_WARPS = 16, COLUMNS = 128;

/* The results are stored on a condition that the compiler cannot see through. */
__global__ void read_all(uint4 *memory) {
    follow_previous_kernel();
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < READS; i++)
        sum += load_streaming(memory + (blockIdx.x * READS + i) * READ_THREADS + threadIdx.x,
                              READ_AGAIN)
                   .x;
    if (sum == 1)
        memory->x = sum;
}

/* Values between 1/2 and 1 of either sign. */
DEVICE uint4 noise(int index) {
    const auto halves = [&](int i) {
        return ((Halves)random_at(index, i) & 0x83FF83FF) | 0x38003800;
    };
    return {halves(0), halves(1), halves(2), halves(3)};
}

__global__ void __launch_bounds__(PRODUCT_WARPS * 32) multiply_all(float *memory) {
    await_earlier_kernels();
    const SharedTile<COLUMNS> tile = {shared_memory()};
    for (int i = threadIdx.x; i < tile.SLAB_BYTES / 16; i += blockDim.x)
        ((uint4 *)tile.bytes)[i] = noise(i);
    wgmma_publish();
    __syncthreads();
    uint4 a[4] = {noise(threadIdx.x), noise(threadIdx.x + 1), noise(threadIdx.x + 2),
                  noise(threadIdx.x + 3)};
    float sums[COLUMNS / 2] = {}, total = 0;
    for (int i = 0; i < N_PRODUCTS; i += 4) {
        wgmma_begin(sums, a);
#pragma unroll
        for (int step = 0; step < 4; step++) {
            if constexpr (HAS_WGMMA)
                wgmma<COLUMNS>(sums, a[step], tile.descriptor(0, 0, step));
            else
#pragma unroll
                for (int at = 0; at < COLUMNS / 2; at += 4)
                    mma(sums + at, a[step], a[at / 4 % 4].x, a[at / 16].y);
        }
        wgmma_commit();
        wgmma_wait(sums);
    }
#pragma unroll
    for (const float sum : sums)
        total += sum;
    if (total == 1)
        *memory = total;
}

/* The time of one launch, from many. */
template <class Launch>
double seconds_of(Device &device, int n_launches, Launch launch) {
    launch();
    device.note(cudaStreamSynchronize(device.stream));
    const double start = clock_seconds();
    for (int i = 0; i < n_launches; i++)
        launch();
    device.note(cudaStreamSynchronize(device.stream));
    return (clock_seconds() - start) / n_launches;
}

} // namespace

gloam_status measure_peak(backend *base, peak_rates *rates, gloam_error *error) {
    Device &device = device_of(base);
    void *memory;
    TRY(base->allocate(base, &memory, READ_BYTES, error));
    device.note(cudaMemsetAsync(memory, 0x5A, READ_BYTES, device.stream));
    rates->bytes_per_s =
        READ_BYTES / seconds_of(device, 100, [&] {
            device.launch(read_all, READ_BYTES / (sizeof(uint4) * READS * READ_THREADS),
                          READ_THREADS, 0, (uint4 *)memory);
        });
    const double flops = 2.0 * 16 * 16 * COLUMNS * N_PRODUCTS * PRODUCT_WARPS;
    rates->flops_per_s =
        flops * device.n_multiprocessors / seconds_of(device, 30, [&] {
            device.launch(multiply_all, device.n_multiprocessors, PRODUCT_WARPS * 32,
                          SharedTile<COLUMNS>::SLAB_BYTES, (float *)memory);
        });
    base->release(base, memory);
    return device.report(error);
}
