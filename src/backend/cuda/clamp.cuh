/* The activation of a network that may have a limit, as in ffn. */
#pragma once

#include "backend/cuda/warp.cuh"

/* The comparisons keep a NaN, which fminf would not. */
DEVICE float swiglu(float gate, float up, float limit) {
    const float most = limit > 0 ? limit : INFINITY;
    return swiglu(gate > most ? most : gate, up > most ? most : up < -most ? -most : up);
}

DEVICE float4 swiglu(float4 gate, float4 up, float limit) {
    return {swiglu(gate.x, up.x, limit), swiglu(gate.y, up.y, limit), swiglu(gate.z, up.z, limit),
            swiglu(gate.w, up.w, limit)};
}
