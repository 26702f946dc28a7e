/* `route` by itself. In decode it usually shares a launch with the experts that follow it. */
#include "backend/cuda/route.cuh"

#include "backend/cuda/operations.cuh"

namespace {

constexpr int PREFILL_ROWS = 8, PREFILL_EXPERTS = 8; /* of a warp */

__global__ void __launch_bounds__(ROUTE_WARPS * 32)
    route_prefill(const __grid_constant__ Router r) {
    route_block<PREFILL_ROWS, PREFILL_EXPERTS, 1>(r, blockIdx.x, blockIdx.y);
}

__global__ void __launch_bounds__(ROUTE_WARPS * 32) route_decode(const __grid_constant__ Router r) {
    route_decode_block(r, blockIdx.x);
}

} // namespace

size_t route_bytes(const backend *, const op *o) {
    return (size_t)o->n_rows * o->route.n_experts * sizeof(float);
}

void run_route(backend *base, const op *o) {
    Device &device = device_of(base);
    if (o->pass == PASS_PREFILL) {
        const Router r(device, *o, ROUTE_WARPS * PREFILL_EXPERTS);
        device.keep_l1_cache((const void *)route_prefill);
        device.launch(route_prefill, dim3(r.n_expert_blocks, CEIL_DIV(r.n_rows, PREFILL_ROWS)),
                      ROUTE_WARPS * 32, 0, r);
    } else if (!experts_take_over(o, device.next)) {
        const Router r(device, *o, DECODE_ROUTE_EXPERTS);
        device.launch(route_decode, decode_route_blocks(r), ROUTE_WARPS * 32, 0, r);
    }
}
