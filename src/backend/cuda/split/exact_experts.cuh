/* Routed experts with the CPU's arithmetic, so that a result has the same bits on either side.
 *
 * Inputs are rounded to bytes in runs of 32. A run's dot product is an exact integer, and the runs
 * are scaled and added one after the other. Every rounding step is that of backend/cpu/kernels, and
 * tests/unit/test_split_bits.c holds the two together. */
#pragma once

#include "backend/cuda/device.cuh"
#include "backend/cuda/split/exact_inputs.cuh"

extern "C" {
#include "backend/split/split.h"
}

/* The working memory of a split `experts`. */
struct PairBuffers {
    ExactInputs normed; /* It is indexed by row. */
    ExactInputs hidden; /* It is indexed by place in the list. */
    float *ups;         /* Only experts whose gate and up take separate launches need it. */
    float *outputs;     /* [pairs, width] */
    int32_t *order;     /* The list: the pair at each place. */
    PairItem *items;
    int32_t *cpu_rows; /* Each pair's row of the CPU's inputs, or -1 if the card computes it. */

    /* Buffers that are used only after the shared expert lie in `spare`, as far as they fit. */
    PairBuffers(const expert_split &, Scratch &own, Scratch spare);
};

/* Some of the items, and the part of the list that they cover. */
struct PairRange {
    int first_item, n_items, first, count;
    bool has_single_pairs; /* No item has more than one pair. */
};

/* Fills in those pairs' outputs. The planes of `experts` are GGUF rows. */
void launch_exact_experts(Device &, const expert_split &, const PairBuffers &, const ffn &experts,
                          int n_slots, PairRange);
