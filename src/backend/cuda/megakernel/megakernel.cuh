/* The megakernel runs many consecutive operations of a decode step, for a few rows, in one launch.
 *
 * A layer's launches are too small to be bound by memory, and before Hopper each can fetch its
 * weights only once the one before has ended. Here a block stays on each multiprocessor and works
 * through a list of jobs, which pass their results on as soon as they have them, while the weights
 * of later jobs are on their way. The arithmetic is that of the separate kernels, so the bits are
 * the same.
 *
 * Results pass through mailboxes. Attention's splits are too large to have their own: all layers
 * share theirs, and the job that has read one clears it again. A counter orders that, and the
 * cache's new rows, before the next attention. */
#pragma once

#include <vector>

#include "backend/cuda/device.cuh"

struct Step;
struct Job;

struct Megakernel {
    size_t first_op, n_ops; /* Its part of the program. */
    uint8_t *tables;        /* The steps and each block's jobs, on the card. */
    const Step *steps;
    const Job *jobs; /* [n_blocks, list_length] */
    int n_blocks, list_length, shared_bytes;
    size_t mailbox_bytes;
};

/* One for each run of operations that gains from it, in order. The caller frees their tables. */
std::vector<Megakernel> plan_megakernels(Device &, const program &);

void launch_megakernel(Device &, const Megakernel &);
