#version 460
/* Rounds rows to F16 for the tiled products, after their norm, or with `ups` after SwiGLU. With
 * `scales`, a power of two first brings each row into F16's range, and the row's scale undoes
 * that. Rows are padded with zeros to `out_stride`. Grid: rows, planes. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    uint64_t inputs, ups;
    ConstVec4s norm;
    uint64_t results;
    Floats scales;
    rounding_arguments a;
};

vec4 four_at(uint64_t offset, int i, inout vec4 squares) {
    vec4 x = ConstVec4s(inputs + offset).at[i];
    squares = fma(x, x, squares);
    if (ups != 0) {
        const vec4 up = ConstVec4s(ups + offset).at[i];
        FOR_UNROLLED (k, 4)
            x[k] = swiglu(x[k], up[k], a.limit);
    }
    return IS_PRESENT(norm) ? x * norm.at[i] : x;
}

void main() {
    const uint64_t offset = 4 * (uint64_t(GROUP.x) * uint(a.in_stride) + uint(GROUP.y * a.in_plane_stride));
    const uint row = gl_WorkGroupID.x * gl_NumWorkGroups.y + gl_WorkGroupID.y;
    vec4 squares = vec4(0.0);
    float factor = 1.0;
    if (IS_PRESENT(scales)) {
        uint largest = 0;
        FOR_SHARED_OUT (i, a.width / 4)
            largest = max(largest, magnitude_bits(four_at(offset, i, squares)));
        largest = group_max(largest);
        /* The largest value comes to lie between 2^13 and 2^14. A NaN spoils the whole row. */
        const uint exponent = clamp(largest >> 23, 32, 254) - 13;
        factor = uintBitsToFloat((254 - exponent) << 23);
        float scale = uintBitsToFloat(largest >= 0x7F800000U ? 0x7FC00000U : exponent << 23);
        if (IS_PRESENT(norm))
            scale *= inversesqrt(group_sum(sum_of(squares)) / float(a.width) + a.eps);
        if (THREAD == 0)
            scales.at[row] = scale;
    }
    Uvec2s to = Uvec2s(results + uint64_t(row) * uint(2 * a.out_stride));
    FOR_SHARED_OUT (i, a.out_stride / 4) {
        vec4 x = i < a.width / 4 ? factor * four_at(offset, i, squares) : vec4(0.0);
        x = magnitude_bits(x) < 0x7F800000U ? rounded_for_f16(x) : x;
        to.at[i] = pack_f16(a.interleaves != 0 ? x.xzyw : x);
    }
}
