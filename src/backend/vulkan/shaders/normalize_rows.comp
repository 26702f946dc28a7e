#version 460
/* Gathers rows and applies the RMS norm. Grid: rows. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    ConstVec4s inputs;
    ConstInts sources;
    ConstVec4s weight;
    Vec4s results;
    normalize_arguments a;
};

void main() {
    const int n_fours = a.width / 4, first = entry_or(sources, GROUP.x, GROUP.x, codebooks) * n_fours;
    vec4 squares = vec4(0.0);
    FOR_SHARED_OUT (i, n_fours)
        squares = fma(inputs.at[first + i], inputs.at[first + i], squares);
    const float scale = inversesqrt(group_sum(sum_of(squares)) / float(a.width) + a.eps);
    FOR_SHARED_OUT (i, n_fours) {
        const vec4 x = inputs.at[first + i];
        results.at[GROUP.x * (a.out_stride / 4) + i] = a.has_weight != 0 ? x * scale * weight.at[i] : x;
    }
}
