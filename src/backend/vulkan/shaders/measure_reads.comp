#version 460
/* Reads memory as fast as it can, for the roofline. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    ConstVec4s inputs;
    Floats results;
    measure_arguments a;
};

void main() {
    const uint first = gl_GlobalInvocationID.x;
    vec4 total = vec4(0.0);
    for (int step = 0; step < a.n_steps; step += 4)
        FOR_UNROLLED (i, 4)
            total += inputs.at[(step + i) * a.n_threads + first];
    results.at[first] = sum_of(total);
}
