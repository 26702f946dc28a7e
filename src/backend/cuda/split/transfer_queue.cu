#include "backend/cuda/split/transfer_queue.cuh"

#include "backend/cuda/weights/upload.cuh"

extern "C" {
#include "base/os/clock.h"
}

namespace {

/* Large enough to fill the card with one launch, and small beside a layer. */
constexpr size_t TRANSFER_BYTES = 32 << 20;
constexpr size_t ALIGNMENT = 256;

using Part = matrix ffn::*;
constexpr Part PARTS[] = {&ffn::gate, &ffn::up, &ffn::down};

/* The layer's experts with room for n_experts in one piece of memory: all gates, all ups, and then
 * all downs. Returns its size. */
size_t lay_out(ffn &planes, uintptr_t base, int n_experts) {
    size_t used = 0;
    for (const auto part : PARTS) {
        matrix &m = planes.*part;
        m.plane_bytes = travelling_plane_bytes(m), m.n_planes = n_experts;
        m.data = (const void *)(base + used);
        used += ROUND_UP(n_experts * m.plane_bytes, ALIGNMENT);
    }
    return used;
}

ffn planes_at(const uint8_t *base, const Transfer &transfer) {
    ffn planes = transfer.layer->host;
    lay_out(planes, (uintptr_t)base, transfer.n_experts);
    return planes;
}

uint8_t *plane_of(const matrix &m, int plane) {
    return (uint8_t *)matrix_plane(&m, plane).data;
}

/* How many of the experts from `first` on follow each other in the file. */
int n_neighbours(const Transfer &transfer, int first) {
    int end = first + 1;
    while (end < transfer.n_experts && transfer.experts[end] == transfer.experts[end - 1] + 1)
        end++;
    return end - first;
}

/* A transfer's copies. As one batch they follow each other without gaps, which makes the link a
 * tenth faster. */
struct Copies {
    void *targets[3 * MOST_TRANSFER_EXPERTS];
    const void *sources[3 * MOST_TRANSFER_EXPERTS];
    size_t sizes[3 * MOST_TRANSFER_EXPERTS], count = 0;

    void add(void *to, const void *from, size_t bytes) {
        targets[count] = to, sources[count] = from, sizes[count++] = bytes;
    }
    void start(Device &device, cudaStream_t stream) const {
#if CUDART_VERSION >= 13000
        cudaMemcpyAttributes attributes = {};
        attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
        attributes.flags = cudaMemcpyFlagPreferOverlapWithCompute;
        size_t first = 0;
        device.note(
            cudaMemcpyBatchAsync(targets, sources, sizes, count, &attributes, &first, 1, stream));
#else
        for (size_t i = 0; i < count; i++)
            device.note(
                cudaMemcpyAsync(targets[i], sources[i], sizes[i], cudaMemcpyDefault, stream));
#endif
    }
};

} // namespace

TransferSizes::TransferSizes(const expert_split &split) {
    const auto largest = [&](int n_experts) {
        size_t bytes = 0;
        for (int i = 0; i < split.n_layers; i++)
            if (ffn planes = split.layers[i].host; planes.gate.data)
                bytes = std::max(bytes, lay_out(planes, 0, n_experts));
        return bytes;
    };
    int n_experts = 0;
    for (int i = 0; i < split.n_layers; i++)
        n_experts = MAX(n_experts, split.layers[i].host.gate.n_planes);
    transfer_experts = MIN(transfer_experts, CEIL_DIV(n_experts, 2 * N_TRANSFERS));
    while (transfer_experts > 1 && largest(transfer_experts) > TRANSFER_BYTES)
        transfer_experts--;
    landing_bytes = largest(transfer_experts);
}

TransferQueue::TransferQueue(Device &card, expert_split &shared, Scratch &on_host, Scratch &on_card)
    : sizes(shared), device(card), split(shared) {
    for (Place &p : places) {
        p.staged = on_host.take<uint8_t>(sizes.landing_bytes);
        p.landed = on_card.take<uint8_t>(sizes.landing_bytes);
    }
}

void TransferQueue::open() {
    device.note(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    for (Place &p : places) {
        device.note(cudaEventCreateWithFlags(&p.left, cudaEventDefault));
        device.note(cudaEventCreateWithFlags(&p.arrived, cudaEventDefault));
        device.note(cudaEventCreateWithFlags(&p.unloaded, cudaEventDisableTiming));
    }
    /* Where the driver or the file system refuses, experts pass through the staging memory. */
    for (; n_locked < split.n_files; n_locked++) {
        const mapped_file &file = split.files[n_locked];
        touch_pages(device, file);
        if (cudaHostRegister((void *)file.bytes, file.size, cudaHostRegisterReadOnly) !=
            cudaSuccess)
            break;
    }
    cudaGetLastError();
}

void TransferQueue::close() {
    if (stream) {
        cudaStreamSynchronize(stream);
        cudaStreamDestroy(stream);
    }
    for (const Place &p : places)
        for (cudaEvent_t event : {p.left, p.arrived, p.unloaded})
            if (event)
                cudaEventDestroy(event);
    for (size_t i = 0; i < n_locked; i++)
        cudaHostUnregister((void *)split.files[i].bytes);
}

bool TransferQueue::has_arrived(int index) const {
    return cudaEventQuery(place(index).arrived) != cudaErrorNotReady;
}

bool TransferQueue::can_send_directly(const matrix &m) const {
    return travels_unchanged(m) &&
           std::any_of(split.files, split.files + n_locked,
                       [&](const mapped_file &file) { return os_mapping_contains(&file, m.data); });
}

/* Staging a transfer overlaps the trip of the one before, so the slower sets the pace. */
void TransferQueue::learn_pace(Place &p) {
    float milliseconds = 0;
    if (split.fixed || !p.untimed_bytes || cudaEventQuery(p.arrived) != cudaSuccess)
        return;
    device.note(cudaEventElapsedTime(&milliseconds, p.left, p.arrived));
    pace_follow(&split.pace.sending, MAX(milliseconds * 1e-3, p.staging_seconds) / p.untimed_bytes);
    p.untimed_bytes = 0;
}

void TransferQueue::send(const Transfer &transfer) {
    for (Place &p : places)
        learn_pace(p);
    Place &p = places[n_sent++ % N_TRANSFERS];
    p.transfer = transfer;
    const ffn &host = transfer.layer->host;
    const ffn staged = planes_at(p.staged, transfer);
    const ffn landed = planes_at(p.landed, transfer);
    const bool direct =
        can_send_directly(host.gate) && can_send_directly(host.up) && can_send_directly(host.down);
    p.staging_seconds = 0;
    if (!direct) {
        device.note(cudaEventSynchronize(p.arrived));
        const double start = clock_seconds();
        for (const auto part : PARTS)
            gather_planes(device, plane_of(staged.*part, 0), host.*part, transfer.experts,
                          transfer.n_experts);
        p.staging_seconds = clock_seconds() - start;
    }
    device.note(cudaStreamWaitEvent(stream, p.unloaded, 0));
    device.note(cudaEventRecord(p.left, stream));
    Copies copies;
    for (const auto part : PARTS)
        for (int i = 0, n_planes; i < transfer.n_experts; i += n_planes) {
            n_planes = direct ? n_neighbours(transfer, i) : transfer.n_experts;
            copies.add(plane_of(landed.*part, i),
                       direct ? plane_of(host.*part, transfer.experts[i])
                              : plane_of(staged.*part, i),
                       n_planes * (landed.*part).plane_bytes);
        }
    copies.start(device, stream);
    device.note(cudaEventRecord(p.arrived, stream));
    p.untimed_bytes = transfer.n_experts * split_expert_bytes(transfer.layer);
}

ffn TransferQueue::await_first() {
    device.note(cudaStreamWaitEvent(device.stream, place(0).arrived, 0));
    return planes_at(place(0).landed, place(0).transfer);
}

void TransferQueue::unload_residents() {
    const Transfer &transfer = place(0).transfer;
    residency &residents = transfer.layer->residents;
    const ffn landed = await_first();
    for (int i = 0; i < transfer.n_experts; i++) {
        residency_swap(&residents, {transfer.experts[i], transfer.replaced[i]});
        const int plane = residents.planes.of[transfer.experts[i]];
        for (const auto part : PARTS)
            device.note(cudaMemcpyAsync(plane_of(transfer.layer->held->*part, plane),
                                        plane_of(landed.*part, i), (landed.*part).plane_bytes,
                                        cudaMemcpyDefault, device.stream));
    }
    split.counts.n_swaps += transfer.n_experts;
    drop();
}

void TransferQueue::drop() {
    device.note(cudaEventRecord(place(0).unloaded, device.stream));
    n_unloaded++;
}
