#version 460
/* Multiplies tiles that stay in shared memory, for the roofline. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    Vec4s results;
    measure_arguments a;
};

#define READS_CACHE
#include "tile.glsl"

void fetch_step(int step) {}
void stage_step(int step) {}

void main() {
    FOR_SHARED_OUT (i, OPERAND_SIZE)
        staged[i] = uvec4(0);
    multiply_tile(a.n_steps);
    vec4 total = vec4(0.0);
    FOR_UNROLLED (slice, N_SLICES) {
        vec4 products[OWN_FOURS];
        take_next_slice(products);
        total += products[0];
    }
    results.at[gl_GlobalInvocationID.x] = total;
}
