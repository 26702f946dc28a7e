/* Routed experts with the CPU's arithmetic, so that a result has the same bits on either side.
 *
 * Inputs are rounded to bytes in runs of 32. A run's dot product is an exact integer, and the runs
 * are scaled and added one after the other. Every rounding step is that of backend/cpu/kernels, and
 * tests/unit/test_split_bits.c holds the two together. */
#pragma once

#include "backend/cuda/device.cuh"

extern "C" {
#include "backend/split/split.h"
}

/* Rows that are multiplied. Matrices of floats read the values, and others the rest. */
struct ExactInputs {
    float *values;
    int8_t *bytes;
    float4
        *runs; /* For each run: its scale, and minus the sums of all its bytes and of each half. */
    int width;

    /* By a warp, whose lanes hold a run of consecutive columns. */
    DEVICE void store(size_t row, int column, float value) const {
        const size_t at = row * width + column;
        if (column < width)
            values[at] = value;
        if (width % 32 != 0)
            return;
        const uint32_t largest_bits = warp_max(__float_as_uint(value) & 0x7FFFFFFF);
        const float largest = __uint_as_float(largest_bits);
        const bool is_finite = largest_bits < 0x7F800000,
                   is_usual = is_finite && largest >= 0x1p-120F;
        const int byte = is_usual ? (int)rintf(value * (127 / largest)) : 0;
        const int own_half = warp_sum<16>(byte),
                  other_half = __shfl_xor_sync(ALL_LANES, own_half, 16);
        bytes[at] = (int8_t)byte;
        if (lane_index() == 0)
            runs[at / 32] = {is_usual    ? largest * (1.0F / 127)
                             : is_finite ? 0
                                         : NAN,
                             (float)-(own_half + other_half), (float)-own_half, (float)-other_half};
    }
};

/* A pair is a row and one of its slots. The card's pairs are listed expert by expert, and an item
 * is a stretch of that list which shares an expert. */
struct PairItem {
    int32_t plane, first, count;
};

/* The working memory of a split `experts`. */
struct PairBuffers {
    ExactInputs normed; /* by row */
    ExactInputs hidden; /* by place in the list; its values start as the gates */
    float *ups;
    float *outputs; /* by pair */
    int32_t *order; /* the list */
    PairItem *items;
    int32_t *cpu_rows; /* for each pair, its row of the CPU's, or -1 */

    /* What can wait until the shared expert is done lies in `spare` as far as it fits. */
    PairBuffers(const expert_split &, Scratch &own, Scratch spare);
};

/* Some of the items, and the part of the list that they cover. */
struct PairRange {
    int first_item, n_items, first, count;
    int most_item_pairs;
};

/* The most pairs that an item may have on this card. */
int item_capacity(const Device &);

/* Fills in those pairs' outputs. The planes of `experts` are GGUF rows. */
void launch_exact_experts(Device &, const expert_split &, const PairBuffers &, const ffn &experts,
                          int n_slots, PairRange);
