/* A split `experts` in decode, inside the step's graph. One kernel posts the routes to the host,
 * and the rows that have absent experts. The card and the CPU then each work on their own experts,
 * and another kernel waits for the CPU's rows. The host never waits for the stream. */
#include "backend/cuda/split/split.cuh"

extern "C" {
#include "base/os/thread.h"
}

namespace {

constexpr int THREADS = 512;
constexpr uint64_t PATIENCE_NANOSECONDS = 60'000'000'000;

struct Handover {
    float *x;
    int width;
    routing chosen, resident;
    const plane_table *table;
    Request *request;
    uint32_t *abandoned;
    float *cpu_x, *asked_x;
    int32_t *waits;
};

/* A block for each row. */
__global__ void __launch_bounds__(THREADS) ask_cpu(const __grid_constant__ Handover h) {
    const int row = blockIdx.x, pair = row * h.chosen.n_slots + lane_index();
    const bool is_slot = lane_index() < h.chosen.n_slots;
    take_turn();
    const int expert = is_slot ? h.chosen.experts[pair] : (int)NO_EXPERT;
    const int plane = expert != NO_EXPERT ? h.table->of[expert] : (int)NO_EXPERT;
    const bool waits = __ballot_sync(ALL_LANES, expert != NO_EXPERT && plane == NO_EXPERT);
    if (warp_index() == 0 && is_slot) {
        const float weight = h.chosen.weights[pair];
        h.request->experts[pair] = expert, h.request->weights[pair] = weight;
        h.resident.experts[pair] = plane,
        h.resident.weights[pair] = plane != NO_EXPERT ? weight : 0;
        h.waits[row] = waits;
    }
    for (int i = row * h.width + threadIdx.x * 4; waits && i < (row + 1) * h.width;
         i += THREADS * 4)
        *(float4 *)(h.cpu_x + i) = *(float4 *)(h.asked_x + i) = load_4(h.x + i);
    __syncthreads();
    if (threadIdx.x == 0)
        tell_host(h.request->states + row, Request::ASKED);
}

/* The CPU has added its experts to its copy of the row. */
__global__ void __launch_bounds__(THREADS) add_answer(const __grid_constant__ Handover h) {
    const int row = blockIdx.y, column = (blockIdx.x * THREADS + threadIdx.x) * 4;
    take_turn();
    if (!h.waits[row])
        return;
    if (threadIdx.x == 0)
        for (const uint64_t start = clock_nanoseconds();
             hear_host(h.request->states + row) == Request::ASKED;)
            if (clock_nanoseconds() - start > PATIENCE_NANOSECONDS) {
                tell_host(h.abandoned, 1);
                break;
            }
    __syncthreads();
    if (const int i = row * h.width + column; column < h.width)
        *(float4 *)(h.x + i) = load_4(h.x + i) + (__ldcv((const float4 *)(h.cpu_x + i)) +
                                                  load_4(h.asked_x + i) * -1.0F);
}

/* False if the request can no longer come, because the card has failed. */
bool await_request(const Device &device, const Request &request, int n_rows,
                   const std::atomic<bool> &all_launched) {
    const auto is_whole = [&] {
        return std::all_of(request.states, request.states + n_rows, [](const uint32_t &state) {
            return __atomic_load_n(&state, __ATOMIC_ACQUIRE) == Request::ASKED;
        });
    };
    for (unsigned n_tries = 1; !is_whole(); n_tries++) {
        if (n_tries % 4096 == 0 && all_launched &&
            cudaStreamQuery(device.stream) != cudaErrorNotReady)
            return is_whole();
        os_yield();
    }
    return true;
}

void answer(Split &split, split_layer &layer, Request &request, int n_rows) {
    const routing routes = {request.experts, request.weights, split.shared.n_slots};
    if (!split_note(&split.shared, &layer, &routes, n_rows))
        return;
    for (int i = 0; i < n_rows * routes.n_slots; i++)
        if (!residency_lacks(&layer.residents, routes.experts[i]))
            routes.experts[i] = NO_EXPERT, routes.weights[i] = 0;
    split_compute(&split.shared, &layer, PASS_DECODE, split.cpu_x, routes, n_rows);
}

} // namespace

void launch_split_decode(Device &device, const op &o, int index) {
    const Split &split = *device.split;
    const Handover h = {o.experts.x,
                        o.experts.width,
                        o.experts.routes,
                        split.routes,
                        split.tables + o.layer,
                        split.requests + index,
                        split.abandoned,
                        split.cpu_x,
                        split.asked_x,
                        split.waits};
    op resident = o;
    resident.experts.routes = split.routes;
    device.previous = nullptr; /* ask_cpu comes between */
    device.launch(ask_cpu, o.n_rows, THREADS, 0, h);
    o.variant->run(&device, &resident);
    device.launch(add_answer, dim3(CEIL_DIV(h.width, THREADS * 4), o.n_rows), THREADS, 0, h);
}

void serve_split_decode(Device &device, const program &p, const std::atomic<bool> &all_launched) {
    Split &split = *device.split;
    Request *request = split.requests;
    for (const op *o = p.ops; o < p.ops + p.n_ops; o++) {
        split_layer *layer = split_layer_of(device, o);
        if (!layer)
            continue;
        if (await_request(device, *request, o->n_rows, all_launched))
            answer(split, *layer, *request, o->n_rows);
        for (int row = 0; row < o->n_rows; row++)
            __atomic_store_n(request->states + row, Request::ANSWERED, __ATOMIC_RELEASE);
        request++;
    }
}
