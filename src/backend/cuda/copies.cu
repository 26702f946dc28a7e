#include "backend/cuda/copies.cuh"

namespace {

constexpr size_t MOST_QUEUED_BYTES = 128 << 10;
constexpr int COPY_THREADS = 512;

/* A block makes one copy. It never lets the next kernel start early, as that may read anything. */
__global__ void copy_all(const __grid_constant__ CopyQueue queue) {
    const CopyQueue::Copy &copy = queue.copies[blockIdx.x];
    await_earlier_kernels();
    for (size_t i = threadIdx.x; i < copy.n_vectors; i += COPY_THREADS)
        copy.to[i] = copy.from[i];
}

bool must_follow(const CopyQueue::Copy &later, const CopyQueue::Copy &earlier) {
    const auto overlap = [&](const uint4 *of_later, const uint4 *of_earlier) {
        return of_later < of_earlier + earlier.n_vectors && of_earlier < of_later + later.n_vectors;
    };
    return overlap(later.from, earlier.to) || overlap(later.to, earlier.from) ||
           overlap(later.to, earlier.to);
}

} // namespace

void CopyQueue::add(Device &device, void *to, const void *from, size_t bytes) {
    if (bytes > MOST_QUEUED_BYTES || ((uintptr_t)to | (uintptr_t)from | bytes) % sizeof(uint4)) {
        flush(device);
        return device.note(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, device.stream));
    }
    const Copy added = {(uint4 *)to, (const uint4 *)from, bytes / sizeof(uint4)};
    if (n_copies == CAPACITY || std::any_of(copies, copies + n_copies, [&](const Copy &earlier) {
            return must_follow(added, earlier);
        }))
        flush(device);
    copies[n_copies++] = added;
}

void CopyQueue::flush(Device &device) {
    if (n_copies > 0)
        device.launch(copy_all, n_copies, COPY_THREADS, 0, *this);
    n_copies = 0;
}
