/* The back end's state, and how its operations launch kernels and share scratch memory. */
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <unordered_set>

#include "backend/cuda/warp.cuh"

extern "C" {
#include "backend/backend.h"
}

constexpr int MOST_DECODE_ROWS = 256;

struct DecodeJobs;
struct Split;
struct Uploader;

struct Device : backend {
    int ordinal;                      /* The runtime's number for the card. */
    char luid[8];                     /* Windows' number for it. */
    cudaStream_t stream, read_stream; /* The second is for backend.read_concurrently. */
    int n_multiprocessors;
    int shared_limit; /* The bytes of shared memory that a block may have. */
    bool overlaps;    /* A kernel can start while its predecessor runs. */
    bool has_wgmma;   /* The card is a Hopper, and the build has code for it. */
    bool has_bf16;
    bool cooperates;  /* It can promise that all blocks of a launch run at once. */
    bool shares_card; /* When it was opened, another back end or a client of MPS could run on it. */
    int l2_bytes;
    cudaError_t fault; /* The first one is kept until it is reported. */

    uint8_t *scratch;
    size_t scratch_bytes;
    uint8_t *mailboxes;       /* The megakernel's, or NULL until one is planned. */
    const op *previous;       /* The operation before the one that is being launched, or NULL. */
    const op *end;            /* The end of its program. */
    const op *launched_until; /* Operations before this one were launched with an earlier one. */
    DecodeJobs *decode_jobs;  /* They are in the card's memory, and serve all layers of a step. */
    const op *jobs_owner;     /* This operation of the program listed them, if any has. */
    uint32_t *guesses;        /* On the card: the experts that a later router may choose. */
    const op *guessed_route;  /* That router, or NULL. */
    Split *split;             /* NULL if the card holds all experts */
    Uploader *uploader;
    bool uploading; /* Weights may still be on their way, and kernels read them before they wait. */
    std::unordered_set<const void *> uploads, prepared_kernels;
    int card_shared_limit; /* It equals shared_limit, except while `mma` imitates an older card. */

    void note(cudaError_t result) {
        if (fault == cudaSuccess)
            fault = result;
    }

    template <class... Parameters, class... Arguments>
    void launch(void (*kernel)(Parameters...), dim3 grid, int n_threads, size_t shared_bytes,
                Arguments... arguments) {
        cudaLaunchAttribute overlap = {};
        overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        overlap.val.programmaticStreamSerializationAllowed = 1;
        launch_as({grid, dim3(n_threads), shared_bytes, stream, &overlap, overlaps ? 1U : 0U},
                  kernel, arguments...);
    }

    /* For a block on each multiprocessor, if they wait for each other. Two such launches could each
     * get a part of the card and wait for ever. A cooperative launch rules that out, but takes 0.7
     * us more, so the card's only user does without. */
    template <class... Parameters, class... Arguments>
    void launch_together(void (*kernel)(Parameters...), dim3 grid, int n_threads,
                         size_t shared_bytes, Arguments... arguments) {
        if (!shares_card)
            return launch(kernel, grid, n_threads, shared_bytes, arguments...);
        cudaLaunchAttribute how[2] = {};
        how[0].id = cudaLaunchAttributeCooperative, how[0].val.cooperative = 1;
        how[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        how[1].val.programmaticStreamSerializationAllowed = 1;
        launch_as({grid, dim3(n_threads), shared_bytes, stream, how, overlaps ? 2U : 1U}, kernel,
                  arguments...);
    }

    template <class... Parameters, class... Arguments>
    void launch_as(const cudaLaunchConfig_t &config, void (*kernel)(Parameters...),
                   Arguments... arguments) {
        if (prepared_kernels.insert((const void *)kernel).second)
            configure((const void *)kernel);
        note(cudaLaunchKernelEx(&config, kernel, arguments...));
    }

    /* For a kernel that needs the L1 cache, and little shared memory. */
    void keep_l1_cache(const void *kernel) {
        prepared_kernels.insert(kernel);
    }

    /* Turns the first fault since the last report into an error. */
    gloam_status report(gloam_error *error);

  private:
    void configure(const void *kernel);
};

/* So that what a newer card measures for the `mma` variants holds for an RTX 3090's memory too. */
inline int older_shared_limit(const Device &device) {
    return device.overlaps ? MIN(device.shared_limit, 99 << 10) : device.shared_limit;
}

inline Device &device_of(backend *base) {
    return *static_cast<Device *>(base);
}
inline const Device &device_of(const backend *base) {
    return *static_cast<const Device *>(base);
}

/* Hands out consecutive pieces of the scratch memory. An operation lays its buffers out in one
 * place, which also serves to count their bytes. */
struct Scratch {
    uintptr_t base;
    size_t used = 0;

    explicit Scratch(const void *memory) : base((uintptr_t)memory) {}
    explicit Scratch(const Device &device) : Scratch(device.scratch) {}

    template <class T>
    T *take(size_t count) {
        T *piece = (T *)(base + used);
        used += ROUND_UP(count * sizeof(T), 256);
        return piece;
    }
};

/* A variant's scratch_bytes, for a struct that takes its buffers in its constructor. */
template <class Buffers>
size_t bytes_of(const backend *base, const op *o) {
    Scratch scratch(device_of(base));
    Buffers(scratch, *o);
    return scratch.used;
}
