/* `experts` in layers that the card holds only in part. The kernels are those of any layer: they
 * are given routes that name planes, and in which the absent experts are switched off. */
#pragma once

#include <atomic>
#include <functional>

#include "backend/cuda/split/transfer_queue.cuh"
#include "base/pool.h"

/* A decode operation's routes, as the card tells them to the host. */
struct Request {
    enum : uint32_t { ANSWERED, ASKED };
    uint32_t states[MOST_DECODE_ROWS]; /* by row */
    int32_t experts[MOST_DECODE_ROWS * MAX_EXPERTS_USED];
    float weights[MOST_DECODE_ROWS * MAX_EXPERTS_USED];
};

struct Split {
    expert_split &shared;
    TransferQueue transfers;

    /* In pinned memory, which kernels reach over the link. */
    Request *requests;    /* one for each split operation of a program */
    uint32_t *abandoned;  /* set if the card has tired of waiting for an answer */
    float *cpu_x;         /* [split_cpu_rows, width] */
    int32_t *cpu_sources; /* the row of a chunk that each of those is */
    routing host_routes;  /* of a chunk */

    /* On the card. */
    plane_table *tables; /* by layer */
    routing routes;      /* that name planes */
    float *asked_x;      /* [MOST_DECODE_ROWS, width], as the CPU got them */
    int32_t *waits;      /* [MOST_DECODE_ROWS]: whether a row has absent experts */

    void *host_memory = nullptr, *card_memory = nullptr;
    thread_pool *pair = nullptr;
    cudaEvent_t rows_sent = nullptr;
    int card = 0;
    int next_layer = 0; /* whose turn it is to swap */

    Split(Device &, expert_split &, Scratch &on_host, Scratch &on_card);

    /* The second starts even if the first blocks. Only one of them may launch kernels. */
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

/* split_prefill.cu: the routed experts of an operation whose input has been taken. */
class GroupedExperts;
void run_split_prefill(Device &, const op &, GroupedExperts &);
