#version 460
/* The router's products for INPUTS rows at a time. The last of their workgroups to finish also
 * chooses their experts, which spares decode a barrier. Grid: rows, experts. */
#include "common.glsl"

layout(buffer_reference, scalar, buffer_reference_align = 4) coherent buffer CoherentFloats {
    float at[];
};

PUSH_CONSTANTS {
    Codebooks codebooks;
    uint64_t router, inputs;
    ConstVec4s norm;
    CoherentFloats products;
    Uints counters;
    ConstFloats biases;
    Ints experts;
    Floats weights;
    route_arguments choice; /* With the next three, this is a routing_arguments. */
    int width, n_rows;
    float eps;
};

#include "choice.glsl"
#include "matvec_rows.glsl"

shared bool is_last;

InputRow input_row(int index) {
    return InputRow(inputs + 4UL * uint(min(GROUP.x * INPUTS + index, n_rows - 1) * width), width);
}

void write_output(int input_index, int expert, vec2 own_products) {
    const int row = GROUP.x * INPUTS + input_index;
    if (row < n_rows)
        products.at[row * choice.n_experts + expert] = own_products.x;
}

void main() {
    const int first_row = GROUP.x * INPUTS, count = min(n_rows - first_row, INPUTS);
    const Plane plane = Plane(router, weights_layout(0UL, 4 * width, 0, width, choice.n_experts));
    /* This prefetches the biases. As `width` is even, it adds nothing to the counter. */
    const uint bias = entry_or(ConstInts(biases), int(min(THREAD, choice.n_experts - 1)), 0, codebooks);
    multiply_rows(plane, plane, norm, eps);
    memoryBarrierBuffer();
    barrier();
    if (THREAD == 0)
        is_last = atomicAdd(counters.at[GROUP.x], 1 + (bias & width & 1)) == gl_NumWorkGroups.y - 1;
    barrier();
    if (!is_last || gl_SubgroupID != 0)
        return;
    memoryBarrierBuffer();
    if (THREAD == 0)
        counters.at[GROUP.x] = 0;
    for (int r = 0; r < count; r++)
        choose_experts(first_row + r);
}
