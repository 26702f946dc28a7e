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

    /* A block normalises its row of x. It calls `each` with each column and the four values there,
     * and then `done`, before it rounds the row for the card's experts. */
    template <class Each, class Done>
    DEVICE void take_row(Each each, Done done) const {
        const int width = buffers.normed.width;
        const float *row = x + (size_t)blockIdx.x * width;
        const float factor = block_norm_factor(norm, row, width);
        const auto normed = [&](int i) {
            return norm.weight ? load_4(row + i) * factor * load_4(norm.weight + i)
                               : load_4(row + i);
        };
        for (int i = threadIdx.x * 4; i < width; i += HANDOVER_THREADS * 4)
            each(i, normed(i));
        done();
        for (int i = threadIdx.x * 4; i < ROUND_UP(width, 128); i += HANDOVER_THREADS * 4)
            buffers.normed.store(blockIdx.x, i, normed(min(i, width - 4)));
    }

    /* Writes four values to each of a row's `cpu_rows`. */
    DEVICE void send_to_cpu(const int32_t *cpu_rows, int column, float4 values) const {
        for (int slot = 0; slot < routes.n_slots; slot++)
            if (cpu_rows[slot] >= 0)
                *(float4 *)(cpu_x + (size_t)cpu_rows[slot] * buffers.normed.width + column) =
                    values;
    }
};

/* Adds the shared expert to x, with the kernels of any layer. */
void launch_shared_expert(Device &, const op &);

/* Adds the routed experts' outputs to x, in the order of their slots. */
void launch_pair_sums(Device &, const Handover &, int n_rows);
