#version 460
/* What follows a product in a vision encoder. A workgroup takes a head, and a thread both
 * dimensions of each of its pairs. Grid: heads, rows. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    Floats x;
    ConstFloats bias, weight, norm_bias;
    ConstVec2s rotations;
    ConstFloats gates, gate_bias;
    epilogue_arguments a;
};

/* GLSL has no error function. This is formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7. */
float gelu(float z) {
    const float t = 1.0 / (1.0 + 0.3275911 * 0.70710678 * abs(z));
    const float series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    const float tail = 0.5 * t * series * exp(-0.5 * z * z);
    return z * (z < 0.0 ? tail : 1.0 - tail);
}

/* Pair `i` of the head that starts at `first`, or zeros if the array is absent. */
vec2 pair_of(ConstFloats array, int first, int i) {
    return IS_PRESENT(array) ? vec2(array.at[first + i], array.at[first + i + a.head_dims / 2]) : vec2(0.0);
}

void main() {
    const int n_pairs = a.head_dims / 2, head = GROUP.x * a.head_dims;
    const int first = GROUP.y * a.n_heads * a.head_dims + head;
#define BIASED(i) (vec2(x.at[first + i], x.at[first + i + n_pairs]) + pair_of(bias, head, i))
    vec2 total = vec2(0.0), squares = vec2(0.0);
    FOR_SHARED_OUT (i, a.has_norm_bias != 0 ? n_pairs : 0)
        total += BIASED(i);
    const float mean = group_sum(total.x + total.y) / float(a.head_dims);
    FOR_SHARED_OUT (i, a.has_norm != 0 ? n_pairs : 0)
        squares += (BIASED(i) - mean) * (BIASED(i) - mean);
    const float scale = inversesqrt(group_sum(squares.x + squares.y) / float(a.head_dims) + a.eps);
    FOR_SHARED_OUT (i, n_pairs) {
        vec2 v = BIASED(i);
        if (a.has_norm != 0)
            v = (v - mean) * scale * pair_of(weight, 0, i) + pair_of(norm_bias, 0, i);
        if (a.has_rotations != 0) {
            const vec2 turn = rotations.at[GROUP.y * n_pairs + i];
            v = vec2(v.x * turn.x - v.y * turn.y, v.x * turn.y + v.y * turn.x);
        }
        if (a.has_gelu != 0)
            v = vec2(gelu(v.x), gelu(v.y));
        if (a.has_gates != 0) {
            const vec2 gate = pair_of(gates, first, i) + pair_of(gate_bias, head, i);
            v = vec2(swiglu(gate.x, v.x, a.limit), swiglu(gate.y, v.y, a.limit));
        }
        x.at[first + i] = v.x;
        x.at[first + i + n_pairs] = v.y;
    }
}
