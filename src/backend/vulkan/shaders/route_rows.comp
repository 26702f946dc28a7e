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
#include "matvec.glsl"

shared bool is_last;

void finish_round(int first_output) {
    const int first_row = GROUP.x * INPUTS, expert = first_output + int(LANE);
    FOR_UNROLLED (r, INPUTS) {
        precise const float product = norm_factors[r] * own_total(totals[r]);
        if (LANE < OUTPUTS && expert < choice.n_experts && first_row + r < n_rows)
            products.at[(first_row + r) * choice.n_experts + expert] = product;
    }
}

void main() {
    const int first_row = GROUP.x * INPUTS, count = min(n_rows - first_row, INPUTS);
    const Plane plane = Plane(router, weights_layout(0UL, 4 * width, 0, width, choice.n_experts));
    multiply_rows(TYPE_F32, plane, plane,
                  InputRows(inputs + 4UL * uint(first_row * width), width, count, norm), eps);
    memoryBarrierBuffer();
    barrier();
    if (THREAD == 0)
        is_last = atomicAdd(counters.at[GROUP.x], 1) == gl_NumWorkGroups.y - 1;
    barrier();
    if (!is_last || gl_SubgroupID != 0)
        return;
    memoryBarrierBuffer();
    if (THREAD == 0)
        counters.at[GROUP.x] = 0;
    for (int r = 0; r < count; r++)
        choose_experts(first_row + r);
}
