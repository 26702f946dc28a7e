#version 460
/* Chooses a row's experts from the router's products. Grid: rows. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    ConstFloats products, biases;
    Ints experts;
    Floats weights;
    route_arguments choice;
};

#include "choice.glsl"

void main() {
    if (gl_SubgroupID == 0)
        choose_experts(GROUP.x);
}
