/* The steps of `experts` for many rows, which are grouped by expert. The routed experts may come a
 * few at a time. */
#pragma once

#include "backend/cuda/products/product.cuh"

class GroupedExperts {
    /* What the routed experts, or the shared one, pass from one product to the next. */
    struct Bank {
        int n_pairs, n_hidden;
        float *hidden, *up, *outputs; /* `up` only if unfused */
        HalfRows hidden_halves;

        Bank(Scratch &, const ffn &, int pair_count, int width, bool fused);
    };

    Device &device;
    const op &o;
    Cores cores;
    Scratch scratch;
    HalfRows in;
    Bank routed, shared;
    ExpertRows *blocks;
    int32_t *order;
    bool shared_is_due;

    void multiply_gate_and_up(const ffn *routed_ffn, const Grouping &, int item_rows);
    void multiply_both(const ffn *routed_ffn, const int32_t *planes, Grouping, int item_rows);

  public:
    GroupedExperts(const Device &, const op &, Cores, bool fused);

    size_t scratch_bytes() const {
        return scratch.used;
    }

    /* The first step. From here on x may change. */
    void take_input();

    /* `planes` has one for each slot of each row, or NO_EXPERT. At most n_pairs of them name one,
     * and they name at most n_experts different ones. */
    void multiply_routed(const ffn &, const int32_t *planes, int n_experts, int n_pairs);

    /* x += the weighted outputs of the slots that name a plane here, and the shared expert's. */
    void add_outputs(const int32_t *planes);
};
