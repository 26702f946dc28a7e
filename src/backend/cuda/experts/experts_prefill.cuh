/* The steps of `experts` in prefill. The routed experts may come a few at a time. */
#pragma once

#include "backend/cuda/operations.cuh"

class ExpertsPrefill {
    Device &device;
    const op &o;
    Cores cores;
    bool fused;

  public:
    /* Takes the input, so that x may change from here on. */
    ExpertsPrefill(Device &, const op &, Cores, bool fused);

    /* `planes` has one for each slot of each row, or NO_EXPERT. At most n_pairs of them name one,
     * and they name at most n_experts different ones. */
    void multiply_routed(const ffn &, const int32_t *planes, int n_experts, int n_pairs);

    /* x += the weighted outputs of the slots that name a plane here. */
    void add_routed(const int32_t *planes);
    void add_shared();
};
