#version 460
/* x += the weighted outputs of its slots, in order. Grid: columns, rows. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    ConstInts experts;
    ConstFloats weights;
    ConstVec4s outputs;
    Vec4s x;
    slots_arguments a;
};

void main() {
    const int column = GROUP.x * ELEMENTWISE_THREADS + int(THREAD), n_fours = a.width / 4;
    if (THREAD >= ELEMENTWISE_THREADS || column >= n_fours)
        return;
    vec4 total = vec4(0.0);
    for (int slot = GROUP.y * a.n_slots; slot < (GROUP.y + 1) * a.n_slots; slot++)
        if (experts.at[slot] != NO_EXPERT)
            total += weights.at[slot] * outputs.at[slot * n_fours + column];
    x.at[GROUP.y * n_fours + column] += total;
}
