/* `experts` in layers that the card holds only in part. A routed expert gives the same bits on the
 * card as on the CPU, so where it runs, and whether it moves, changes no answer. */
#pragma once

#include <atomic>
#include <functional>

#include "backend/cuda/split/exact_experts.cuh"
#include "backend/cuda/split/transfer_queue.cuh"
#include "base/pool.h"

/* The card posts a decode operation's routes to the host in one of these. */
struct Request {
    enum : uint32_t { ANSWERED, ASKED };
    uint32_t states[MOST_DECODE_ROWS]; /* Each row has one. */
    int32_t experts[MOST_DECODE_ROWS * MAX_EXPERTS_USED];

    /* A layer earlier, the card guesses the first row's routes. It may be late, or wrong. */
    static constexpr int32_t NOT_GUESSED = NO_EXPERT - 1;
    alignas(64) int32_t guess[MAX_EXPERTS_USED];
};

/* In prefill, the host builds these lists of PairBuffers. */
struct PairLists {
    int32_t *order, *cpu_rows;
    PairItem *items;
    int n_items;
};

struct Split {
    expert_split &shared;
    TransferQueue transfers;

    /* These are in pinned memory, which kernels reach over the link. */
    int n_requests;
    Request *requests;   /* Each split operation of a program has one. */
    uint32_t *abandoned; /* The card sets it if its wait for the CPU times out. */
    int n_cpu_rows;
    float *cpu_x;        /* [n_cpu_rows, width], a row for each pair that the CPU computes. */
    routing host_routes; /* A chunk's routes, without their weights. */
    PairLists lists;

    /* These are on the card. */
    plane_table *tables;    /* [n_layers] */
    float *guessed_weights; /* A router must write weights, but nothing reads them. */
    const void *own_buffers;

    void *host_memory = nullptr, *card_memory = nullptr;
    thread_pool *pair = nullptr;
    cudaStream_t side_stream = nullptr; /* In prefill, it multiplies the experts that are sent. */
    cudaEvent_t progress = nullptr;     /* It marks how far the main stream has come. */
    cudaEvent_t side_done = nullptr;
    int card = 0;
    int next_layer = 0; /* The layer whose turn it is to swap. */

    Split(Device &, expert_split &, Scratch &on_host, Scratch &on_card);

    PairBuffers buffers(const Device &) const;

    /* Runs the two on different threads. Only one of them may launch kernels. */
    void side_by_side(const std::function<void()> &first, const std::function<void()> &second);
};

/* The back end's `split_cost` and `start_split`. */
split_bytes split_cost(const backend *, const expert_split *);
gloam_status split_start(backend *, expert_split *, gloam_error *);
void split_stop(Device &);

/* The operation's layer if it is a split `experts`, else NULL. Accepts NULL. */
inline split_layer *split_layer_of(const Device &device, const op *o) {
    return device.split ? split_layer_of(&device.split->shared, o) : nullptr;
}

bool has_split_ops(const Device &, const program &, pass_kind);

/* Calls `launch`, which starts the program, and does the host's part in it. */
void run_with_split(Device &, const program &, const std::function<void()> &launch);

/* Fails if the card has gone on without the CPU's share. */
gloam_status split_report(Device &, gloam_error *);

/* split.cu: makes the first transfer's experts resident. */
void settle_transfer(Device &);

/* split_decode.cu. `index` counts the program's split operations. */
void launch_split_decode(Device &, const op &, int index);
void serve_split_decode(Device &, const program &, const std::atomic<bool> &all_launched);

/* split_prefill.cu. */
void run_split_prefill(Device &, const op &);
