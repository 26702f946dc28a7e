#include "backend/cuda/split/handover.cuh"

namespace {

constexpr int THREADS = 128;
constexpr uint64_t PATIENCE_NANOSECONDS = 60'000'000'000;

DEVICE void await_answer(const Handover &h, int row) {
    for (const uint64_t start = clock_nanoseconds(); hear_host(h.states + row) == Request::ASKED;)
        if (clock_nanoseconds() - start > PATIENCE_NANOSECONDS)
            return tell_host(h.abandoned, 1);
}

/* The grid is (rows, ranges of columns). All of a thread's reads over the link start at once. */
__global__ void __launch_bounds__(THREADS) add_pairs(const __grid_constant__ Handover h) {
    const int row = blockIdx.x, n_slots = h.routes.n_slots, first = row * n_slots;
    const size_t width = h.buffers.normed.width, column = (blockIdx.y * THREADS + threadIdx.x) * 4;
    follow_previous_kernel();
    const bool is_cpus = lane_index() < n_slots && h.buffers.cpu_rows[first + lane_index()] >= 0;
    if (__ballot_sync(ALL_LANES, is_cpus) && h.states && threadIdx.x == 0)
        await_answer(h, row);
    __syncthreads();
    if (column >= width)
        return;
    const float4 input = load_4(h.buffers.normed.values + row * width + column);
    float4 results[MAX_EXPERTS_USED], sum = {};
#pragma unroll
    for (int slot = 0; slot < MAX_EXPERTS_USED; slot++)
        if (slot < n_slots && h.buffers.cpu_rows[first + slot] >= 0)
            results[slot] = __ldcv(
                (const float4 *)(h.cpu_x + h.buffers.cpu_rows[first + slot] * width + column));
#pragma unroll
    for (int slot = 0; slot < MAX_EXPERTS_USED; slot++) {
        const int pair = first + slot;
        if (slot >= n_slots || h.routes.experts[pair] == NO_EXPERT)
            continue;
        const float4 v = h.buffers.cpu_rows[pair] >= 0
                             ? results[slot]
                             : input + load_4(h.buffers.outputs + pair * width + column);
        const float w = h.routes.weights[pair];
        sum = {fmaf(v.x - input.x, w, sum.x), fmaf(v.y - input.y, w, sum.y),
               fmaf(v.z - input.z, w, sum.z), fmaf(v.w - input.w, w, sum.w)};
    }
    float4 &result = *(float4 *)(h.x + row * width + column);
    result = result + sum;
}

} // namespace

void launch_shared_expert(Device &device, const op &o) {
    op shared = o;
    shared.experts.routes = {}, shared.experts.routed = {};
    device.previous = nullptr; /* The handover comes between. */
    if (shared.experts.shared.gate.data)
        o.variant->run(&device, &shared);
}

void launch_pair_sums(Device &device, const Handover &h, int n_rows) {
    device.launch(add_pairs, dim3(n_rows, CEIL_DIV(h.buffers.normed.width, THREADS * 4)), THREADS,
                  0, h);
}
