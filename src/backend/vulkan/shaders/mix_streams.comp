#version 460
/* The mix of the hyper-connections that starts a sublayer. `products` are those of the weights with
 * the streams before their norm. Grid: rows. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    Vec4s x;
    ConstVec4s streams;
    ConstFloats products, bias, scales;
    Floats mixing;
    streams_arguments a;
};

/* Four coefficients of one part, before their activation. */
vec4 scores_at(int first, int part, float norm_factor) {
    vec4 scores;
    FOR_UNROLLED (i, N_STREAMS)
        scores[i] = products.at[GROUP.x * N_MIXING + first + i] * norm_factor * scales.at[part] + bias.at[first + i];
    return scores;
}

vec4 sigmoids(vec4 z) {
    return vec4(sigmoid(z.x), sigmoid(z.y), sigmoid(z.z), sigmoid(z.w));
}

void write_mixing(int first, vec4 coefficients) {
    FOR_UNROLLED (i, N_STREAMS)
        mixing.at[GROUP.x * N_MIXING + first + i] = coefficients[i];
}

/* Sinkhorn's iteration, by four lanes that each hold a row of C. */
vec4 balanced(vec4 scores) {
    vec4 c = exp(scores - max(max(scores.x, scores.y), max(scores.z, scores.w)));
    c = c / sum_of(c) + a.eps;
    for (int i = 0; i < a.n_iterations; i++) {
        if (i > 0)
            c /= sum_of(c) + a.eps;
        const vec4 pairs = c + subgroupShuffleXor(c, 1);
        c /= pairs + subgroupShuffleXor(pairs, 2) + a.eps;
    }
    return c;
}

void main() {
    const int n_fours = a.width / 4, first = GROUP.x * N_STREAMS * n_fours;
    vec4 pre = vec4(1.0 / N_STREAMS);
    if (a.has_weights != 0) {
        vec4 squares = vec4(0.0);
        FOR_SHARED_OUT (i, N_STREAMS * n_fours)
            squares = fma(streams.at[first + i], streams.at[first + i], squares);
        const float factor = inversesqrt(group_sum(sum_of(squares)) / float(N_STREAMS * a.width) + a.rms_eps);
        pre = sigmoids(scores_at(MIXING_PRE, 0, factor)) + a.eps;
        if (gl_SubgroupID == 0) {
            const int row = MIXING_C + int(THREAD % N_STREAMS) * N_STREAMS;
            const vec4 c = balanced(scores_at(row, 2, factor));
            if (THREAD < N_STREAMS)
                write_mixing(row, c);
        }
        if (THREAD == 0) {
            write_mixing(MIXING_PRE, pre);
            write_mixing(MIXING_POST, 2.0 * sigmoids(scores_at(MIXING_POST, 1, factor)));
        }
    }
    FOR_SHARED_OUT (column, n_fours) {
        vec4 sum = vec4(0.0);
        FOR_UNROLLED (i, N_STREAMS)
            sum += pre[i] * streams.at[first + i * n_fours + column];
        x.at[GROUP.x * n_fours + column] = sum;
    }
}
