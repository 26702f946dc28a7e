/* A split's memory, and the swaps by which its resident experts follow use. */
#include "backend/cuda/split/split.cuh"

#include <string.h>

#include <utility>

Split::Split(Device &device, expert_split &split, Scratch &on_host, Scratch &on_card)
    : shared(split), transfers(device, split, on_host, on_card) {
    const size_t n_pairs = (size_t)MAX(split.chunk_rows, split.decode_rows) * split.n_slots;
    /* A round passes through the MTP block once for each of its rows at most. */
    n_requests = split.n_layers + MIN(split.decode_rows, 32);
    requests = on_host.take<Request>(n_requests);
    abandoned = on_host.take<uint32_t>(1);
    n_cpu_rows = (int)MIN(n_pairs, (size_t)MAX(MOST_CPU_ROWS, split.decode_rows * split.n_slots));
    cpu_x = on_host.take<float>((size_t)n_cpu_rows * split.width);
    host_routes = {on_host.take<int32_t>(n_pairs), nullptr, split.n_slots};
    lists = {on_host.take<int32_t>(n_pairs), on_host.take<int32_t>(n_pairs),
             on_host.take<PairItem>(n_pairs), 0};
    tables = on_card.take<plane_table>(split.n_layers);
    guessed_weights = on_card.take<float>(MAX_EXPERTS_USED);
    own_buffers = on_card.take<uint8_t>(0);
    PairBuffers(split, on_card, Scratch(nullptr));
}

PairBuffers Split::buffers(const Device &device) const {
    Scratch own(own_buffers);
    return {shared, own, Scratch(device)};
}

void Split::side_by_side(const std::function<void()> &first, const std::function<void()> &second) {
    struct Jobs {
        const std::function<void()> *both[2];
        int card;
    } jobs = {{&first, &second}, card};
    const auto run = [](void *context, size_t index, int) {
        const Jobs &all = *(const Jobs *)context;
        cudaSetDevice(all.card); /* Each thread has its own current card. */
        (*all.both[index])();
    };
    pool_for(pair, 2, run, &jobs);
}

namespace {

void write_table(Device &device, const split_layer &layer) {
    const Split &split = *device.split;
    device.write(&device, split.tables + (&layer - split.shared.layers), &layer.residents.planes,
                 sizeof(plane_table));
}

/* Each step sends at most one transfer, so swaps take little of the link and the host's bandwidth.
 * Its experts move in after a later step, when they have arrived. */
void follow_use(Device &device) {
    Split &split = *device.split;
    TransferQueue &transfers = split.transfers;
    if (transfers.count() > 0 && transfers.has_arrived(0))
        settle_transfer(device);
    for (int n_asked = 0; transfers.count() == 0 && n_asked < split.shared.n_layers; n_asked++) {
        split_layer &layer = split.shared.layers[split.next_layer];
        split.next_layer = (split.next_layer + 1) % split.shared.n_layers;
        expert_swap swaps[MOST_TRANSFER_EXPERTS];
        Transfer transfer = {&layer};
        transfer.stays = true;
        if (layer.held)
            transfer.n_experts =
                residency_propose(swaps, transfers.sizes.transfer_experts, &layer.residents);
        for (int i = 0; i < transfer.n_experts; i++) {
            transfer.experts[i] = swaps[i].in, transfer.replaced[i] = swaps[i].out;
            page_in_expert(split.shared.pager, &layer.host, swaps[i].in);
        }
        if (transfer.n_experts > 0)
            transfers.send(transfer);
    }
}

} // namespace

void settle_transfer(Device &device) {
    const split_layer &layer = *device.split->transfers[0].layer;
    device.split->transfers.unload_residents();
    write_table(device, layer);
}

split_bytes split_cost(const backend *base, const expert_split *shared) {
    Scratch on_host(nullptr), on_card(nullptr);
    Split(const_cast<Device &>(device_of(base)), const_cast<expert_split &>(*shared), on_host,
          on_card);
    return {on_card.used, on_host.used};
}

gloam_status split_start(backend *base, expert_split *shared, gloam_error *error) {
    Device &device = device_of(base);
    device.int8_ops |= 1U << OP_EXPERTS; /* They round as the CPU does. */
    shared->fixed |= !shared->sides_agree;
    const split_bytes cost = split_cost(base, shared);
    void *host_memory = nullptr, *card_memory = nullptr;
    device.note(cudaMallocHost(&host_memory, cost.host));
    device.note(cudaMalloc(&card_memory, cost.own));
    Scratch on_host(host_memory), on_card(card_memory);
    Split &split = *(device.split = new Split(device, *shared, on_host, on_card));
    split.host_memory = host_memory, split.card_memory = card_memory;
    TRY(device.report(error));
    memset(host_memory, 0, cost.host);
    for (int i = 0; i < split.n_requests; i++)
        std::fill_n(split.requests[i].guess, MAX_EXPERTS_USED, Request::NOT_GUESSED);
    split.card = device.ordinal;
    device.note(cudaStreamCreateWithPriority(&split.side_stream, cudaStreamNonBlocking, -1));
    for (cudaEvent_t *event : {&split.progress, &split.side_done})
        device.note(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
    split.transfers.open();
    for (int i = 0; i < shared->n_layers; i++)
        write_table(device, shared->layers[i]);
    TRY(pool_open(&split.pair, 2, error));
    return device.report(error);
}

void split_stop(Device &device) {
    Split *split = device.split;
    if (!split)
        return;
    split->transfers.close();
    pool_close(split->pair);
    if (split->side_stream)
        cudaStreamDestroy(split->side_stream);
    for (cudaEvent_t event : {split->progress, split->side_done})
        if (event)
            cudaEventDestroy(event);
    cudaFree(split->card_memory);
    cudaFreeHost(split->host_memory);
    delete split;
}

bool has_split_ops(const Device &device, const program &p, pass_kind pass) {
    return device.split && std::any_of(p.ops, p.ops + p.n_ops, [&](const op &o) {
               return o.pass == pass && split_layer_of(device, &o);
           });
}

/* A launch may block until earlier kernels have ended, and those wait for the host. So another
 * thread launches, and the caller's is free to answer. */
void run_with_split(Device &device, const program &p, const std::function<void()> &launch) {
    const bool decodes = has_split_ops(device, p, PASS_DECODE);
    std::atomic<bool> all_launched(false);
    if (decodes)
        device.split->side_by_side([&] { serve_split_decode(device, p, all_launched); },
                                   [&] { launch(), all_launched = true; });
    else
        launch();
    if ((decodes || has_split_ops(device, p, PASS_PREFILL)) && !device.split->shared.fixed)
        follow_use(device);
}

gloam_status split_report(Device &device, gloam_error *error) {
    if (!device.split || !device.split->host_memory || !std::exchange(*device.split->abandoned, 0))
        return GLOAM_OK;
    return FAIL(error, GLOAM_ERROR_DEVICE,
                "the GPU waited a minute for the CPU's experts; was the process suspended?");
}
