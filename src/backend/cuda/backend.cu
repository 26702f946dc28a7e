/* The CUDA back end: one stream on one card, on which replayed programs become graphs. */
#include <stdio.h>
#include <string.h>

#include <atomic>
#include <vector>

#include "backend/cuda/attention/decode_jobs.cuh"
#include "backend/cuda/copies.cuh"
#include "backend/cuda/megakernel/megakernel.cuh"
#include "backend/cuda/operations.cuh"
#include "backend/cuda/split/split.cuh"
#include "backend/cuda/weights/codebooks.cuh"
#include "backend/cuda/weights/upload.cuh"

extern "C" {
#include "base/os/memory.h"
}

namespace {

std::atomic<int> n_open_devices;

struct QueuingDevice : Device {
    CopyQueue copies;

    QueuingDevice() : Device() {
        shares_card = n_open_devices++ > 0;
    }
    ~QueuingDevice() {
        n_open_devices--;
    }
};

struct Recording {
    cudaGraphExec_t graph;
    size_t scratch_bytes; /* Once the scratch memory grows, the graph's addresses are stale. */
    std::vector<Megakernel> megakernels;
};

__global__ void stamp(uint64_t *time) {
    follow_previous_kernel();
    *time = clock_nanoseconds();
}

/* What the code that the driver chose for this card can do. */
struct Features {
    bool overlaps, has_wgmma, has_bf16;
};

__global__ void probe(Features *features) {
    *features = {CAN_OVERLAP, HAS_WGMMA, HAS_BF16};
}

size_t free_bytes(backend *base) {
    /* It needs room for kernels, graphs and mailboxes. */
    constexpr size_t FOR_THE_DRIVER = 384 << 20;
    size_t n_free = 0, n_total = 0;
    if (base->most_allocation_bytes)
        n_free = os_free_bytes(); /* The driver would count the page cache as used. */
    else
        device_of(base).note(cudaMemGetInfo(&n_free, &n_total));
    n_free = std::min(n_free, os_gpu_budget_bytes(device_of(base).luid));
    return n_free - MIN(n_free, FOR_THE_DRIVER);
}

gloam_status allocate(backend *base, void **address, size_t bytes, gloam_error *error) {
    Device &device = device_of(base);
    *address = nullptr;
    TRY(device.report(error));
    device.note(cudaMalloc(address, MAX(bytes, 1)));
    const gloam_status status = device.report(error);
    if (status != GLOAM_OK)
        error_prefix(error, "cannot take %.1f MB on the %s", (double)bytes / 1e6, base->device);
    return status;
}

void release(backend *base, void *address) {
    device_of(base).note(cudaFree(address));
}

gloam_status reserve(backend *base, size_t bytes, gloam_error *error) {
    Device &device = device_of(base);
    if (bytes <= device.scratch_bytes)
        return GLOAM_OK;
    release(base, device.scratch);
    device.scratch_bytes = 0;
    TRY(allocate(base, (void **)&device.scratch, bytes, error));
    device.scratch_bytes = bytes;
    return GLOAM_OK;
}

/* A copy from ordinary host memory returns once the driver has taken the bytes. */
void copy(backend *base, void *to, const void *from, size_t bytes) {
    Device &device = device_of(base);
    device.note(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, device.stream));
}

gloam_status finish(backend *base, gloam_error *error) {
    Device &device = device_of(base);
    device.note(cudaStreamSynchronize(device.stream));
    TRY(split_report(device, error));
    return device.report(error);
}

gloam_status read_back(backend *base, void *to, const void *address, size_t bytes,
                       gloam_error *error) {
    copy(base, to, address, bytes);
    return finish(base, error);
}

gloam_status read_concurrently(backend *base, void *to, const void *address, size_t bytes,
                               gloam_error *error) {
    Device &device = device_of(base);
    device.note(cudaMemcpyAsync(to, address, bytes, cudaMemcpyDefault, device.read_stream));
    device.note(cudaStreamSynchronize(device.read_stream));
    return device.report(error);
}

/* With `times`, [n_ops + 1], the card notes its clock around each operation. */
void launch_all(Device &device, const program &p, uint64_t *times,
                const std::vector<Megakernel> &megakernels = {}) {
    auto fused = megakernels.begin();
    int n_split = 0;
    device.end = p.ops + p.n_ops, device.launched_until = p.ops;
    device.jobs_owner = device.guessed_route = nullptr;
    for (size_t i = 0; i <= p.n_ops; i++) {
        if (times)
            device.launch(stamp, 1, 1, 0, times + i);
        if (i == p.n_ops || &p.ops[i] < device.launched_until)
            continue;
        device.previous = i > 0 ? &p.ops[i - 1] : nullptr;
        if (fused != megakernels.end() && fused->first_op == i) {
            launch_megakernel(device, *fused);
            i += fused++->n_ops - 1;
        } else if (!split_layer_of(device, &p.ops[i])) {
            p.ops[i].variant->run(&device, &p.ops[i]);
        } else if (p.ops[i].pass == PASS_DECODE) {
            launch_split_decode(device, p.ops[i], n_split++);
        } else {
            run_split_prefill(device, p.ops[i]);
        }
    }
}

cudaGraphExec_t record(Device &device, const program &p, uint64_t *times,
                       const std::vector<Megakernel> &megakernels = {}) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    device.note(cudaStreamBeginCapture(device.stream, cudaStreamCaptureModeRelaxed));
    launch_all(device, p, times, megakernels);
    device.note(cudaStreamEndCapture(device.stream, &graph));
    if (graph) {
        device.note(cudaGraphInstantiate(&runnable, graph, 0));
        device.note(cudaGraphDestroy(graph));
    }
    return runnable;
}

void launch_directly(Device &device, const program &p, uint64_t *times) {
    run_with_split(device, p, [&] { launch_all(device, p, times); });
}

void replay(Device &device, const program &p, cudaGraphExec_t graph) {
    run_with_split(device, p, [&] { device.note(cudaGraphLaunch(graph, device.stream)); });
}

/* It runs the program as a graph, so that the times are the card's and not those of launching. A
 * split prefill cannot be recorded, since what it launches depends on its routes. */
void run_timed(Device &device, const program &p, double *seconds) {
    std::vector<uint64_t> times(p.n_ops + 1);
    uint64_t *stamps = nullptr;
    device.note(cudaMalloc((void **)&stamps, times.size() * sizeof *stamps));
    const bool records = stamps && !has_split_ops(device, p, PASS_PREFILL);
    const cudaGraphExec_t graph = records ? record(device, p, stamps) : nullptr;
    if (graph) {
        device.note(cudaGraphUpload(graph, device.stream));
        replay(device, p, graph);
    } else if (stamps && !records) {
        launch_directly(device, p, stamps);
    }
    if (stamps) {
        copy(&device, times.data(), stamps, times.size() * sizeof *stamps);
        device.note(cudaStreamSynchronize(device.stream));
    }
    if (graph)
        device.note(cudaGraphExecDestroy(graph));
    release(&device, stamps);
    for (size_t i = 0; i < p.n_ops; i++)
        seconds[i] = (double)(times[i + 1] - times[i]) * 1e-9;
}

void forget(backend *base, program *p) {
    auto *recording = (Recording *)p->recording;
    if (!recording)
        return;
    if (recording->graph)
        device_of(base).note(cudaGraphExecDestroy(recording->graph));
    for (const Megakernel &m : recording->megakernels) {
        release(base, m.tables);
    }
    delete recording;
    p->recording = nullptr;
}

void prepare_program(backend *base, program *p) {
    if (!p->replayed)
        return;
    Device &device = device_of(base);
    const auto *recording = (const Recording *)p->recording;
    if (recording && recording->scratch_bytes == device.scratch_bytes)
        return;
    forget(base, p);
    const std::vector<Megakernel> megakernels = plan_megakernels(device, *p);
    const cudaGraphExec_t graph = record(device, *p, nullptr, megakernels);
    p->recording = new Recording{graph, device.scratch_bytes, megakernels};
    if (graph)
        device.note(cudaGraphUpload(graph, device.stream));
}

void run(backend *base, program *p, double *seconds) {
    Device &device = device_of(base);
    if (device.uploading)
        device.note(cudaStreamSynchronize(device.stream));
    device.uploading = false;
    if (seconds)
        return run_timed(device, *p, seconds);
    if (!p->replayed)
        return launch_directly(device, *p, nullptr);
    prepare_program(base, p);
    replay(device, *p, ((const Recording *)p->recording)->graph);
}

void close_device(backend *base) {
    Device *device = &device_of(base);
    if (device->stream)
        cudaSetDevice(device->ordinal);
    split_stop(*device);
    uploader_close(*device);
    if (device->scratch)
        cudaFree(device->scratch);
    if (device->decode_jobs)
        cudaFree(device->decode_jobs);
    if (device->guesses)
        cudaFree(device->guesses);
    if (device->mailboxes)
        cudaFree(device->mailboxes);
    if (device->stream)
        cudaStreamDestroy(device->stream);
    if (device->read_stream)
        cudaStreamDestroy(device->read_stream);
    delete static_cast<QueuingDevice *>(device);
}

/* The runtime gives the same error for a driver that is too old as for none at all. */
gloam_status count_cards(int *n_cards, int *driver, gloam_error *error) {
    const cudaError_t found = cudaGetDeviceCount(n_cards);
    cudaDriverGetVersion(driver);
    if (*driver == 0 || found == cudaErrorStubLibrary)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "no NVIDIA driver is installed");
    if (found == cudaErrorNoDevice)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "no NVIDIA card is visible");
    if (found == cudaErrorInsufficientDriver)
        return FAIL(error, GLOAM_ERROR_DEVICE,
                    "the NVIDIA driver supports CUDA %d.%d, and this gloam needs one for CUDA %d",
                    *driver / 1000, *driver % 1000 / 10, CUDART_VERSION / 1000);
    if (found != cudaSuccess)
        return FAIL(error, GLOAM_ERROR_DEVICE, "the NVIDIA driver does not start: %s",
                    cudaGetErrorString(found));
    return GLOAM_OK;
}

/* The first allocation and the first kernel show whether the card has room, and code in this build.
 */
gloam_status try_card(Device &device, const cudaDeviceProp &card, gloam_error *error) {
    device.note(cudaSetDevice(device.ordinal));
    /* The default stack of 1 KB a thread takes 200 MB more of an H100. The driver enlarges it for a
     * kernel that needs more. A program that has asked for a larger one keeps it. */
    size_t stack_bytes = 0;
    device.note(cudaDeviceGetLimit(&stack_bytes, cudaLimitStackSize));
    if (stack_bytes == 1024)
        device.note(cudaDeviceSetLimit(cudaLimitStackSize, 256));
    device.note(cudaStreamCreateWithFlags(&device.stream, cudaStreamNonBlocking));
    device.note(cudaStreamCreateWithFlags(&device.read_stream, cudaStreamNonBlocking));
    if (device.fault == cudaErrorMemoryAllocation)
        return FAIL(error, GLOAM_ERROR_MEMORY, "other programs have filled the %s", card.name);
    TRY(reserve(&device, sizeof(Features), error));
    device.launch(probe, 1, 1, 0, (Features *)device.scratch);
    if (device.fault == cudaErrorNoKernelImageForDevice ||
        device.fault == cudaErrorUnsupportedPtxVersion)
        return FAIL(error, GLOAM_ERROR_DEVICE,
                    "this gloam has no code that the driver can run on the %s; build it with "
                    "sm_%d%d in GLOAM_CUDA_TARGETS",
                    card.name, card.major, card.minor);
    Features features = {};
    TRY(read_back(&device, &features, device.scratch, sizeof features, error));
    device.overlaps = features.overlaps, device.has_wgmma = features.has_wgmma;
    device.has_bf16 = features.has_bf16;
    return GLOAM_OK;
}

gloam_status start(Device &device, const backend_options &options, gloam_error *error) {
    cudaDeviceProp card = {};
    int n_cards = 0, driver = 0;
    TRY(count_cards(&n_cards, &driver, error));
    device.ordinal = options.gpu % n_cards;
    device.n_devices = n_cards;
    device.note(cudaGetDeviceProperties(&card, device.ordinal));
    TRY(device.report(error));
    snprintf(device.device, sizeof device.device, "%.127s", card.name);
    snprintf(device.driver, sizeof device.driver,
             "CUDA %d.%d, compute capability %d.%d, %d multiprocessors", driver / 1000,
             driver % 1000 / 10, card.major, card.minor, card.multiProcessorCount);
    if (card.major * 10 + card.minor < 75)
        return FAIL(error, GLOAM_ERROR_DEVICE, "the %s is older than Turing", card.name);
    memcpy(device.card, card.uuid.bytes, sizeof device.card);
    memcpy(device.luid, card.luid, sizeof device.luid);
    device.self_test_key = random_hash(driver, GLOAM_CUDA_BUILD);
    device.n_multiprocessors = card.multiProcessorCount;
    device.shared_limit = device.card_shared_limit = (int)card.sharedMemPerBlockOptin;
    device.cooperates = card.cooperativeLaunch, device.l2_bytes = card.l2CacheSize;
#if CUDART_VERSION >= 13000
    device.shares_card |= card.mpsEnabled;
#else
    device.shares_card = true; /* Older toolkits' properties do not say. */
#endif
    /* Part of a context is the stacks of all the threads that the card can run at once. */
    device.driver_bytes = ((size_t)400 << 20) + device.n_multiprocessors * ((size_t)1 << 20);
    /* Where the card's memory is the host's, leaving experts to the CPU would gain none. */
    if (card.integrated)
        device.most_allocation_bytes = card.totalGlobalMem, device.start_split = nullptr;

    TRY(try_card(device, card, error));
    if (device.has_wgmma)
        device.note(cudaMalloc((void **)&device.decode_jobs, sizeof(DecodeJobs)));
    device.note(cudaMalloc((void **)&device.guesses, MAX_EXPERTS_USED * sizeof(uint32_t)));
    upload_codebooks(device);
    return uploader_open(device, options.n_threads, error);
}

/* Each thread has its own current card, so every call into the back end selects this one. It also
 * starts the copies that are queued, which keeps the calls in order. */
template <auto CALL, class... Arguments>
auto on_card(backend *base, Arguments... arguments) {
    device_of(base).note(cudaSetDevice(device_of(base).ordinal));
    static_cast<QueuingDevice *>(base)->copies.flush(device_of(base));
    return CALL(base, arguments...);
}

void queue_copy(backend *base, void *to, const void *from, size_t bytes) {
    QueuingDevice &device = *static_cast<QueuingDevice *>(base);
    device.note(cudaSetDevice(device.ordinal));
    device.copies.add(device, to, from, bytes);
}

} // namespace

gloam_status cuda_open(backend **opened, const backend_options *options, gloam_error *error) {
    Device *device = new QueuingDevice();
    device->name = "cuda";
    device->prefill_rows = 4096;
    device->decode_rows = MOST_DECODE_ROWS;
    device->mixes_passes = true;
    list_variants(*device);
    device->close = close_device;
    device->free_bytes = on_card<free_bytes>;
    device->allocate = on_card<allocate>;
    device->release = on_card<release>;
    device->upload = on_card<upload_matrix>;
    device->discard = on_card<discard_matrix>;
    device->upload_bytes = upload_bytes;
    device->reserve = on_card<reserve>;
    device->write = on_card<copy>;
    device->copy = queue_copy;
    device->run = on_card<run>;
    device->prepare = on_card<prepare_program>;
    device->read = on_card<read_back>;
    device->finish = on_card<finish>;
    device->read_concurrently = on_card<read_concurrently>;
    device->forget = on_card<forget>;
    device->measure_peak = on_card<measure_peak>;
    device->split_cost = split_cost;
    device->start_split = on_card<split_start>;
    const gloam_status status = start(*device, *options, error);
    if (status == GLOAM_OK)
        *opened = device;
    else
        close_device(device);
    return status;
}
