/* A split `experts` in decode, inside the step's graph. One kernel posts the routes to the host,
 * and the rows that have absent experts. The card and the CPU then each work on their own experts,
 * and another kernel waits for the CPU's rows. The host never waits for the stream. */
#include "backend/cuda/split/handover.cuh"

extern "C" {
#include "base/os/thread.h"
}

namespace {

constexpr int MOST_GUESSING_ROWS = 4;
/* Up to this many rows, each pair is an item of its own. */
constexpr int MOST_MATVEC_ROWS = 8;

/* Counts of the operation's other pairs, which give a pair its place. */
struct Standing {
    int cpu_row = 0;               /* The CPU's pairs that come before it. */
    int first = 0;                 /* The card's pairs in lower planes. */
    int n_before = 0, n_alike = 0; /* Its own plane's pairs before it, and in all. */
};

/* All lanes of a warp call it. */
DEVICE Standing standing_of(int own, int plane, const int32_t *experts, int n_pairs,
                            const plane_table &table) {
    Standing s;
    for (int pair = lane_index(); pair < ROUND_UP(n_pairs, 32); pair += 32) {
        const int expert = pair < n_pairs ? experts[pair] : (int)NO_EXPERT;
        const int other = expert != NO_EXPERT ? table.of[expert] : (int)NO_EXPERT;
        const auto count = [&](bool holds) {
            return __popc(__ballot_sync(ALL_LANES, expert != NO_EXPERT && holds));
        };
        s.cpu_row += count(other == NO_EXPERT && pair < own);
        s.first += count(other != NO_EXPERT && other < plane);
        s.n_before += count(other == plane && pair < own);
        s.n_alike += count(other == plane);
    }
    return s;
}

/* It has a block for each row, and a warp for each slot. Every pair has an item, which is empty
 * unless the pair is the first of a group. */
__global__ void __launch_bounds__(HANDOVER_THREADS)
    ask_cpu(const __grid_constant__ Handover h, const plane_table *table, Request *request,
            int capacity) {
    static_assert(MAX_EXPERTS_USED * 32 <= HANDOVER_THREADS);
    __shared__ int32_t cpu_rows[MAX_EXPERTS_USED];
    const int n_slots = h.routes.n_slots, slot = warp_index(), pair = blockIdx.x * n_slots + slot;
    follow_previous_kernel();
    if (slot < n_slots) {
        const int expert = h.routes.experts[pair];
        const int plane = expert != NO_EXPERT ? table->of[expert] : (int)NO_EXPERT;
        const Standing s = standing_of(pair, plane, h.routes.experts, gridDim.x * n_slots, *table);
        if (lane_index() == 0) {
            const bool leads = plane != NO_EXPERT && s.n_before % capacity == 0;
            request->experts[pair] = expert;
            h.buffers.cpu_rows[pair] = cpu_rows[slot] =
                expert != NO_EXPERT && plane == NO_EXPERT ? s.cpu_row : -1;
            h.buffers.items[pair] = {plane, s.first + s.n_before,
                                     leads ? min(s.n_alike - s.n_before, capacity) : 0};
            if (plane != NO_EXPERT)
                h.buffers.order[s.first + s.n_before] = pair;
        }
    }
    h.take_row([&](int column, float4 values) { h.send_to_cpu(cpu_rows, column, values); },
               [&] {
                   __syncthreads();
                   if (threadIdx.x == 0)
                       tell_host(request->states + blockIdx.x, Request::ASKED);
               });
}

/* Runs the next split layer's router on this layer's x, which that layer's will resemble. The card
 * has time for it while the CPU works. Larger batches keep both too busy. */
void launch_guess(Device &device, const op &o, Request &next_request) {
    const op *next = std::find_if(&o + 1, device.end,
                                  [&](const op &later) { return split_layer_of(device, &later); });
    if (next == device.end || next[-1].kind != OP_ROUTE || next->n_rows > MOST_GUESSING_ROWS)
        return;
    op guess[2] = {next[-1]}; /* A router looks at the operation after it. */
    guess->n_rows = 1;
    guess->route.routes.experts = next_request.guess;
    guess->route.routes.weights = device.split->guessed_weights;
    guess->variant->run(&device, guess);
}

/* Waits until the condition holds. Returns false if it never will, because the card has failed. */
template <class Condition>
bool await_card(const Device &device, const std::atomic<bool> &all_launched, Condition holds) {
    for (unsigned n_tries = 1; !holds(); n_tries++) {
        if (n_tries % 4096 == 0 && all_launched &&
            cudaStreamQuery(device.stream) != cudaErrorNotReady)
            return holds();
        os_yield();
    }
    return true;
}

bool is_asked(const Request &request, int n_rows) {
    return std::all_of(request.states, request.states + n_rows, [](const uint32_t &state) {
        return __atomic_load_n(&state, __ATOMIC_ACQUIRE) == Request::ASKED;
    });
}

bool has_guess(const Request &request, int n_slots) {
    return std::none_of(request.guess, request.guess + n_slots, [](const int32_t &expert) {
        return __atomic_load_n(&expert, __ATOMIC_RELAXED) == Request::NOT_GUESSED;
    });
}

void answer(Split &split, split_layer &layer, Request &request, int n_rows) {
    const routing routes = {request.experts, nullptr, split.shared.n_slots};
    if (!split_note(&split.shared, &layer, &routes, n_rows))
        return;
    const int32_t *end =
        std::remove_if(routes.experts, routes.experts + n_rows * routes.n_slots,
                       [&](int32_t e) { return !residency_lacks(&layer.residents, e); });
    split_compute_pairs(&split.shared, &layer, PASS_DECODE, split.cpu_x, routes.experts,
                        (int32_t)(end - routes.experts));
}

} // namespace

void launch_split_decode(Device &device, const op &o, int index) {
    const Split &split = *device.split;
    const Handover h(device, o, split.requests[index].states);
    const int n_slots = o.experts.routes.n_slots, n_pairs = o.n_rows * n_slots;
    const int capacity = o.n_rows <= MOST_MATVEC_ROWS ? 1 : MOST_ITEM_PAIRS;
    device.launch(ask_cpu, o.n_rows, HANDOVER_THREADS, 0, h,
                  (const plane_table *)split.tables + o.layer, split.requests + index, capacity);
    launch_shared_expert(device, o);
    launch_guess(device, o, split.requests[index + 1]);
    launch_exact_experts(device, split.shared, h.buffers, o.experts.routed, n_slots,
                         {0, n_pairs, 0, n_pairs, capacity == 1});
    launch_pair_sums(device, h, o.n_rows);
}

void serve_split_decode(Device &device, const program &p, const std::atomic<bool> &all_launched) {
    Split &split = *device.split;
    Request *request = split.requests;
    for (const op *o = p.ops; o < p.ops + p.n_ops; o++) {
        split_layer *layer = split_layer_of(device, o);
        if (!layer)
            continue;
        const int n_slots = split.shared.n_slots;
        const auto is_due = [&] { return is_asked(*request, o->n_rows); };
        await_card(device, all_launched, [&] { return has_guess(*request, n_slots) || is_due(); });
        if (!is_due() && has_guess(*request, n_slots))
            split_prefetch(&split.shared, layer, request->guess, request->states);
        if (await_card(device, all_launched, is_due))
            answer(split, *layer, *request, o->n_rows);
        for (int row = 0; row < o->n_rows; row++)
            __atomic_store_n(request->states + row, Request::ANSWERED, __ATOMIC_RELEASE);
        std::fill_n(request->guess, n_slots, Request::NOT_GUESSED);
        request++;
    }
}
