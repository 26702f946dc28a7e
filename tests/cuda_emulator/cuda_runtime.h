/* As much of the CUDA runtime as the back end uses, over the emulator. Every call is synchronous.
 */
#pragma once

#include <stdlib.h>

#include <vector>

#include "emulator.h"

#define CUDART_VERSION 13000
#define GLOAM_CUDA_BUILD "emulated"
#define __builtin_assume(condition) ((condition) ? (void)0 : abort())

enum cudaError_t {
    cudaSuccess,
    cudaErrorMemoryAllocation,
    cudaErrorNotReady,
    cudaErrorInvalidConfiguration,
    cudaErrorStubLibrary,
    cudaErrorNoDevice,
    cudaErrorInsufficientDriver,
    cudaErrorSystemDriverMismatch,
    cudaErrorNoKernelImageForDevice,
    cudaErrorUnsupportedPtxVersion
};
enum {
    cudaMemcpyDefault,
    cudaMemcpyHostToDevice,
    cudaMemcpySrcAccessOrderStream,
    cudaMemcpyFlagPreferOverlapWithCompute,
    cudaLimitStackSize,
    cudaEventDefault,
    cudaEventDisableTiming,
    cudaHostRegisterReadOnly,
    cudaStreamNonBlocking,
    cudaStreamCaptureModeRelaxed,
    cudaFuncAttributeMaxDynamicSharedMemorySize,
    cudaFuncAttributePreferredSharedMemoryCarveout,
    cudaLaunchAttributeCooperative,
    cudaLaunchAttributeProgrammaticStreamSerialization
};

using Launches = std::vector<std::function<void()>>;
using cudaGraph_t = Launches *;
using cudaGraphExec_t = Launches *;
using cudaEvent_t = void *;
struct Stream {
    Launches *capture;
};
using cudaStream_t = Stream *;

struct cudaDeviceProp {
    char name[256];
    int major, minor, multiProcessorCount;
    size_t sharedMemPerBlockOptin;
    struct {
        char bytes[16];
    } uuid;
    int integrated;
    size_t totalGlobalMem;
    int cooperativeLaunch = 1, l2CacheSize = 4 << 20, mpsEnabled = 0;
    char luid[8] = {};
};
struct cudaFuncAttributes {
    size_t sharedSizeBytes;
};
struct cudaLaunchAttribute {
    int id;
    struct {
        int cooperative, programmaticStreamSerializationAllowed;
    } val;
};
struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

namespace emulator {

/* What the runtime finds, which a test may change. The card has few multiprocessors, so that small
 * cases reach the kernels meant for large ones. */
struct Machine {
    cudaDeviceProp card = {"emulated Hopper", 9, 0, 6, SHARED_LIMIT, {"emulated"}, 0, 4UL << 30};
    int n_cards = 1, driver = CUDART_VERSION;
    cudaError_t on_counting = cudaSuccess, on_selecting = cudaSuccess, on_launch = cudaSuccess;
    bool runs_kernels = true; /* otherwise a launch is only checked against the card */
};

inline Machine machine;
inline thread_local int current_card;

} // namespace emulator

inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int) {
    *card = emulator::machine.card;
    return cudaSuccess;
}
inline cudaError_t cudaGetDeviceCount(int *count) {
    *count = emulator::machine.n_cards;
    return emulator::machine.on_counting;
}
inline cudaError_t cudaDriverGetVersion(int *version) {
    *version = emulator::machine.driver;
    return cudaSuccess;
}
inline cudaError_t cudaSetDevice(int card) {
    emulator::current_card = card;
    return emulator::machine.on_selecting;
}
inline const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "an emulated fault";
}
inline cudaError_t cudaMemGetInfo(size_t *n_free, size_t *n_total) {
    *n_free = *n_total = (size_t)4 << 30;
    return cudaSuccess;
}
inline cudaError_t cudaMalloc(void **address, size_t bytes) {
    if (posix_memalign(address, 256, bytes) != 0)
        return cudaErrorMemoryAllocation;
    memset(*address, 0xFF, bytes);
    return cudaSuccess;
}
inline cudaError_t cudaFree(void *address) {
    free(address);
    return cudaSuccess;
}
#define cudaGetSymbolAddress(address, symbol) (*(address) = (symbol), cudaSuccess)
#define cudaMallocHost cudaMalloc
#define cudaFreeHost cudaFree
#define cudaMemcpyAsync(to, from, bytes, kind, stream) (memcpy(to, from, bytes), cudaSuccess)

struct cudaMemcpyAttributes {
    int srcAccessOrder, flags;
};
inline cudaError_t cudaMemcpyBatchAsync(void *const *to, const void *const *from,
                                        const size_t *bytes, size_t count, cudaMemcpyAttributes *,
                                        size_t *, size_t, cudaStream_t) {
    for (size_t i = 0; i < count; i++)
        memcpy(to[i], from[i], bytes[i]);
    return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
    const auto fill = [=] { memset(to, byte, bytes); };
    stream->capture ? stream->capture->push_back(fill) : (void)fill();
    return cudaSuccess;
}

template <class... Arguments>
cudaError_t nothing_to_do(Arguments...) {
    return cudaSuccess;
}
#define cudaGetLastError nothing_to_do
#define cudaDeviceGetLimit nothing_to_do
#define cudaDeviceSetLimit nothing_to_do
#define cudaFuncGetAttributes nothing_to_do
#define cudaFuncSetAttribute nothing_to_do
#define cudaEventCreateWithFlags nothing_to_do
#define cudaEventRecord nothing_to_do
#define cudaEventSynchronize nothing_to_do
#define cudaEventDestroy nothing_to_do
#define cudaStreamSynchronize nothing_to_do
#define cudaGraphUpload nothing_to_do
#define cudaEventQuery nothing_to_do
#define cudaStreamQuery nothing_to_do
#define cudaStreamWaitEvent nothing_to_do
#define cudaHostRegister nothing_to_do
#define cudaHostUnregister nothing_to_do
#define cudaEventElapsedTime(milliseconds, start, end) (*(milliseconds) = 0.01F, cudaSuccess)

#define cudaStreamCreateWithFlags(stream, flags) (*(stream) = new Stream(), cudaSuccess)
#define cudaStreamCreateWithPriority(stream, flags, priority)                                      \
    cudaStreamCreateWithFlags(stream, flags)
#define cudaStreamDestroy(stream) delete (stream)
#define cudaStreamBeginCapture(stream, mode) ((stream)->capture = new Launches(), cudaSuccess)
#define cudaStreamEndCapture(stream, graph)                                                        \
    (*(graph) = (stream)->capture, (stream)->capture = nullptr, cudaSuccess)
#define cudaGraphInstantiate(runnable, graph, flags)                                               \
    (*(runnable) = new Launches(*(graph)), cudaSuccess)
#define cudaGraphDestroy(graph) (delete (graph), cudaSuccess)
#define cudaGraphExecDestroy cudaGraphDestroy

inline cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
    for (const auto &launch : *graph)
        launch();
    return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
    if (emulator::machine.on_launch != cudaSuccess)
        return emulator::machine.on_launch;
    const dim3 grid = config->gridDim;
    if (config->dynamicSmemBytes > emulator::machine.card.sharedMemPerBlockOptin ||
        config->blockDim.x > 1024 || grid.x * grid.y * grid.z == 0 || max(grid.y, grid.z) > 65535)
        return cudaErrorInvalidConfiguration;
    if (!emulator::machine.runs_kernels)
        return cudaSuccess;
    const auto launch = [=, c = *config] {
        emulator::run_grid(c.gridDim, c.blockDim.x, c.dynamicSmemBytes,
                           [&] { kernel(arguments...); });
    };
    if (config->stream->capture)
        config->stream->capture->push_back(launch);
    else
        launch();
    return cudaSuccess;
}
