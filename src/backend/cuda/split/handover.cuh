/* The start and the end of a split `experts`, in both passes.
 *
 * The CPU gets a row for each of its pairs, with the normed input, and adds the expert's output to
 * it. The card's outputs go through the same addition, and then both lose the input again. */
#pragma once

#include "backend/cuda/split/split.cuh"

constexpr int HANDOVER_THREADS = 512;

struct Handover {
    float *x;
    rms_norm norm;
    routing routes;
    PairBuffers buffers;
    float *cpu_x;
    uint32_t *states; /* In decode, those of the request that the CPU answers; else NULL. */
    uint32_t *abandoned;

    Handover(const Device &device, const op &o, uint32_t *request_states)
        : x(o.experts.x), norm(o.experts.norm), routes(o.experts.routes),
          buffers(device.split->buffers(device)), cpu_x(device.split->cpu_x),
          states(request_states), abandoned(device.split->abandoned) {}

    /* By a block, for its row: `sent` is called once the CPU's copies are written. `cpu_rows` are
     * the row's own, which must be visible after a barrier. */
    template <class Sent>
    DEVICE void take_row(const int32_t *cpu_rows, Sent sent) const {
        const int width = buffers.normed.width;
        const float *row = x + (size_t)blockIdx.x * width;
        const float factor = block_norm_factor(norm, row, width);
        const auto normed = [&](int i) {
            return norm.weight ? row[i] * factor * norm.weight[i] : row[i];
        };
        for (int i = threadIdx.x * 4; i < width; i += HANDOVER_THREADS * 4) {
            const float4 values = {normed(i), normed(i + 1), normed(i + 2), normed(i + 3)};
            for (int slot = 0; slot < routes.n_slots; slot++)
                if (cpu_rows[slot] >= 0)
                    *(float4 *)(cpu_x + (size_t)cpu_rows[slot] * width + i) = values;
        }
        sent();
        for (int i = threadIdx.x; i < ROUND_UP(width, 32); i += HANDOVER_THREADS)
            buffers.normed.store(blockIdx.x, i, normed(min(i, width - 1)));
    }
};

/* Adds the shared expert to x, with the kernels of any layer. */
void launch_shared_expert(Device &, const op &);

/* Adds the routed experts' outputs to x, in the order of their slots. */
void launch_pair_sums(Device &, const Handover &, int n_rows);
