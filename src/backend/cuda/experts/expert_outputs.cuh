/* The last step of `experts` for few rows, for its own kernel and for the megakernel. */
#pragma once

#include "backend/cuda/experts/choice.cuh"
#include "backend/cuda/products/precomputed.cuh"

/* One column of the outputs of a row's experts. */
template <int MOST_SLOTS>
class ExpertOutputs {
    const float *from[MOST_SLOTS + 1]; /* The last is the shared expert's. NULL means none. */
    float weights[MOST_SLOTS];

  public:
    /* A warp calls this, and its lane i has slot i. The slots' outputs lie `stride` apart. */
    DEVICE ExpertOutputs(Slot slot, const float *routed, int stride, const float *shared) {
        const unsigned are_on = __ballot_sync(ALL_LANES, slot.expert != NO_EXPERT);
#pragma unroll
        for (int i = 0; i < MOST_SLOTS; i++) {
            from[i] = precomputed(are_on >> i & 1 ? routed + i * stride : nullptr);
            weights[i] = __shfl_sync(ALL_LANES, slot.weight, i);
        }
        from[MOST_SLOTS] = precomputed(shared);
    }

    /* Returns the slots' outputs, weighted and added in order, plus the shared expert's. */
    template <class Read>
    DEVICE float sum(Read reader) const {
        float values[MOST_SLOTS + 1], total = 0;
        reader([&](auto &&load) {
#pragma unroll
            for (int i = 0; i <= MOST_SLOTS; i++)
                values[i] = from[i] ? load(from[i]) : 0;
        });
#pragma unroll
        for (int i = 0; i < MOST_SLOTS; i++)
            total = fmaf(values[i], weights[i], total);
        return total + values[MOST_SLOTS];
    }
};
