/* A split `experts` in prefill. The host reads the routes, and divides the absent experts between
 * the link and the CPU. The card multiplies its own experts while the others travel, and then
 * theirs as they land. The link goes on to the next layer's experts while that layer attends. */
#include <vector>

#include "backend/cuda/split/handover.cuh"

extern "C" {
#include "base/os/clock.h"
}

namespace {

/* It has a block for each row. */
__global__ void __launch_bounds__(HANDOVER_THREADS) take_rows(const __grid_constant__ Handover h) {
    follow_previous_kernel();
    h.take_row([](int, float4) {}, [] {});
}

/* A kernel brings in the host's lists, since a copy would wait behind the experts on the link. */
__global__ void take_lists(PairBuffers to, PairLists lists, int n_pairs) {
    follow_previous_kernel();
    const int pair = blockIdx.x * blockDim.x + threadIdx.x;
    if (pair >= n_pairs)
        return;
    const int32_t place = __ldcv(lists.order + pair), cpu_row = __ldcv(lists.cpu_rows + pair);
    if (const int32_t *item = &lists.items[pair].plane; pair < lists.n_items)
        to.items[pair] = {__ldcv(item), __ldcv(item + 1), __ldcv(item + 2)};
    to.order[pair] = place, to.cpu_rows[pair] = cpu_row;
}

/* It has a block for each row. */
__global__ void __launch_bounds__(HANDOVER_THREADS) send_rows(const __grid_constant__ Handover h) {
    follow_previous_kernel();
    const ExactInputs &normed = h.buffers.normed;
    for (int i = threadIdx.x * 4; i < normed.width; i += HANDOVER_THREADS * 4)
        h.send_to_cpu(h.buffers.cpu_rows + blockIdx.x * h.routes.n_slots, i,
                      load_4(normed.values + (size_t)blockIdx.x * normed.width + i));
}

/* The link can go on to the next layer and the CPU cannot, so the CPU's share is made to end later,
 * by the time that this many experts take to send. */
constexpr int LINK_LEAD = 3;

class SplitPrefill {
    Device &device;
    Split &split;
    TransferQueue &transfers;
    const op &o;
    split_layer &layer;
    const Handover handover;
    PairLists lists;
    const int n_experts, n_pairs;

    int32_t rows[MAX_EXPERTS] = {}; /* How many rows chose each expert. */
    division absent;                /* The absent experts that were not sent ahead. */
    int n_ahead = 0;                /* How many of the next layer's experts to send. */

    /* Each expert's place in the card's list, or -1 for the CPU's. */
    int32_t next_place[MAX_EXPERTS];
    std::vector<PairRange> ranges; /* The resident experts' range, and then each transfer's. */

    /* The card goes on to the norm and the shared expert, which need no plan. */
    void read_routes() {
        const routing &from = o.experts.routes, &to = split.host_routes;
        device.note(cudaMemcpyAsync(to.experts, from.experts, n_pairs * sizeof *to.experts,
                                    cudaMemcpyDefault, device.stream));
        device.note(cudaEventRecord(split.progress, device.stream));
        device.launch(take_rows, o.n_rows, HANDOVER_THREADS, 0, handover);
        launch_shared_expert(device, o);
        device.note(cudaEventSynchronize(split.progress));
        if (device.fault != cudaSuccess)
            std::fill_n(to.experts, n_pairs, NO_EXPERT);
        split_note(&split.shared, &layer, &to, o.n_rows);
        for (int pair = 0; pair < n_pairs; pair++)
            if (to.experts[pair] != NO_EXPERT)
                rows[to.experts[pair]]++;
    }

    void divide() {
        const int most_rows = split.shared.sides_agree ? split.n_cpu_rows : 0;
        int32_t unplaced[MAX_EXPERTS];
        for (int e = 0; e < n_experts; e++)
            unplaced[e] = residency_lacks(&layer.residents, e) ? rows[e] : 0;
        division_make(&absent, unplaced, n_experts, 0, most_rows, split.shared.pace);
        plan_ahead();

        int n_on_the_way = MAX(MIN(n_ahead, LINK_LEAD), 0);
        for (int i = 0; i < transfers.count(); i++) {
            n_on_the_way += transfers.has_arrived(i) ? 0 : transfers[i].n_experts;
            for (int j = 0; j < transfers[i].n_experts; j++)
                unplaced[transfers[i].experts[j]] = 0;
        }
        division_make(&absent, unplaced, n_experts, n_on_the_way, most_rows, split.shared.pace);
        std::sort(absent.experts + absent.n_computed, absent.experts + absent.n_experts);
    }

    /* Takes the next layer to be like this one, and leaves part of the link's share to be chosen by
     * its real routes. A guess pays only if most experts find rows, and never if it costs a read
     * of the disk. */
    void plan_ahead() {
        int n_unused = 0;
        for (int e = 0; e < n_experts; e++)
            n_unused += residency_lacks(&layer.residents, e) && rows[e] == 0;
        if (!split.shared.fixed && !split.shared.pager && next_layer())
            n_ahead = MAX(absent.n_experts - 2 * absent.n_computed,
                          (absent.n_experts - absent.n_computed) / 2) -
                      n_unused;
    }

    /* Lists the items of experts whose planes lie together. */
    void add_range(const int32_t *experts, int count, const plane_table *planes) {
        PairRange range = {lists.n_items, 0,
                           ranges.empty() ? 0 : ranges.back().first + ranges.back().count};
        for (int i = 0; i < count; i++) {
            const int expert = experts[i], n = rows[expert];
            next_place[expert] = range.first + range.count;
            for (int done = 0; done < n; done += MOST_ITEM_PAIRS)
                lists.items[lists.n_items++] = {planes ? planes->of[expert] : i,
                                                next_place[expert] + done,
                                                MIN(MOST_ITEM_PAIRS, n - done)};
            range.count += n;
        }
        range.n_items = lists.n_items - range.first_item;
        ranges.push_back(range);
    }

    /* Leaves in the host's routes the expert of each of the CPU's rows. */
    void make_lists() {
        int32_t residents[MAX_EXPERTS], n_residents = 0, *experts = split.host_routes.experts;
        for (int e = 0; e < n_experts; e++)
            if (!residency_lacks(&layer.residents, e))
                residents[n_residents++] = e;
        std::fill_n(next_place, n_experts, -1);
        add_range(residents, n_residents, &layer.residents.planes);
        for (int i = 0; i < transfers.count(); i++)
            add_range(transfers[i].experts, transfers[i].n_experts, nullptr);
        const int each = transfers.sizes.transfer_experts;
        for (int i = absent.n_computed; i < absent.n_experts; i += each)
            add_range(absent.experts + i, MIN(each, absent.n_experts - i), nullptr);
        for (int pair = 0, n_cpu_rows = 0; pair < n_pairs; pair++) {
            const int expert = experts[pair];
            lists.cpu_rows[pair] = -1;
            if (expert != NO_EXPERT && next_place[expert] >= 0)
                lists.order[next_place[expert]++] = pair;
            else if (expert != NO_EXPERT)
                experts[lists.cpu_rows[pair] = n_cpu_rows++] = expert;
        }
    }

    void compute_on_cpu() {
        if (cudaEventSynchronize(split.progress) != cudaSuccess)
            return;
        const double start = clock_seconds();
        split_compute_pairs(&split.shared, &layer, PASS_PREFILL, split.cpu_x,
                            split.host_routes.experts, absent.n_computed_rows);
        const double work =
            division_work(absent.n_computed, absent.n_computed_rows) * split_expert_bytes(&layer);
        if (!split.shared.fixed)
            pace_follow(&split.shared.pace.computing_a_row, (clock_seconds() - start) / work);
    }

    void multiply(const ffn &planes, const PairRange &range) {
        launch_exact_experts(device, split.shared, handover.buffers, planes,
                             o.experts.routes.n_slots, range);
    }

    /* Sends as many as the ring takes, and returns their number. In order, they travel faster. */
    int send(split_layer *whose, const int32_t *experts, int count) {
        int n_sent = 0;
        while (n_sent < count && transfers.count() < N_TRANSFERS) {
            Transfer transfer = {whose, MIN(count - n_sent, transfers.sizes.transfer_experts)};
            std::copy_n(experts + n_sent, transfer.n_experts, transfer.experts);
            transfers.send(transfer);
            n_sent += transfer.n_experts;
        }
        return n_sent;
    }

    /* Returns NULL unless the next split layer has as many rows. The last one may have few. */
    split_layer *next_layer() const {
        for (const op *later = &o + 1; later < device.end; later++)
            if (split_layer *found = split_layer_of(device, later))
                return later->n_rows == o.n_rows ? found : nullptr;
        return nullptr;
    }

    /* Transfers are multiplied on a stream of their own, so that each frees its landing place at
     * once, and the resident experts fill the card around these small launches. */
    void multiply_on_card() {
        int n_placed = absent.n_computed;
        const auto fill_ring = [&] {
            n_placed += send(&layer, absent.experts + n_placed, absent.n_experts - n_placed);
        };
        fill_ring();
        multiply(o.experts.routed, ranges[0]);
        std::swap(device.stream, split.side_stream);
        device.note(cudaStreamWaitEvent(device.stream, split.progress, 0));
        for (size_t i = 1; i < ranges.size(); i++) {
            multiply(transfers.await_first(), ranges[i]);
            transfers.drop();
            fill_ring();
        }
        device.note(cudaEventRecord(split.side_done, device.stream));
        std::swap(device.stream, split.side_stream);
        device.note(cudaStreamWaitEvent(device.stream, split.side_done, 0));
        if (split_layer *next = n_ahead > 0 ? next_layer() : nullptr) {
            int32_t likely[N_TRANSFERS * MOST_TRANSFER_EXPERTS];
            const int most = MIN(n_ahead, N_TRANSFERS * transfers.sizes.transfer_experts);
            const int count = residency_likeliest_absent(likely, most, &next->residents);
            std::sort(likely, likely + count);
            send(next, likely, count);
        }
    }

  public:
    SplitPrefill(Device &card, const op &operation)
        : device(card), split(*card.split), transfers(split.transfers), o(operation),
          layer(*split_layer_of(card, &o)), handover(card, o, nullptr), lists(split.lists),
          n_experts(layer.residents.n_experts), n_pairs(o.n_rows * o.experts.routes.n_slots) {}

    void run() {
        if (transfers.count() > 0 && transfers[0].stays)
            settle_transfer(device);
        read_routes();
        divide();
        make_lists();
        device.launch(take_lists, CEIL_DIV(n_pairs, 128), 128, 0, handover.buffers, lists, n_pairs);
        if (absent.n_computed > 0)
            device.launch(send_rows, o.n_rows, HANDOVER_THREADS, 0, handover);
        device.note(cudaEventRecord(split.progress, device.stream));
        if (absent.n_computed > 0)
            split.side_by_side([&] { compute_on_cpu(); }, [&] { multiply_on_card(); });
        else
            multiply_on_card();
        launch_pair_sums(device, handover, o.n_rows);
    }
};

} // namespace

void run_split_prefill(Device &device, const op &o) {
    SplitPrefill(device, o).run();
}
