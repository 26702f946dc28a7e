#version 460
/* The step of the hyper-connections that ends a sublayer. Grid: columns, rows. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    Vec4s streams;
    ConstVec4s x;
    ConstFloats mixing;
    streams_arguments a;
};

float coefficient(int index) {
    return mixing.at[GROUP.y * N_MIXING + index];
}

void main() {
    const int column = GROUP.x * ELEMENTWISE_THREADS + int(THREAD), n_fours = a.width / 4;
    if (THREAD >= ELEMENTWISE_THREADS || column >= n_fours)
        return;
    const int first = GROUP.y * N_STREAMS * n_fours + column;
    const vec4 result = x.at[GROUP.y * n_fours + column];
    if (a.step == STREAMS_START) {
        FOR_UNROLLED (j, N_STREAMS)
            streams.at[first + j * n_fours] = result;
        return;
    }
    vec4 old[N_STREAMS], sublayer_input = vec4(0.0);
    FOR_UNROLLED (i, N_STREAMS) {
        old[i] = streams.at[first + i * n_fours];
        sublayer_input += coefficient(MIXING_PRE + i) * old[i];
    }
    FOR_UNROLLED (j, N_STREAMS) {
        vec4 sum = coefficient(MIXING_POST + j) * (result - sublayer_input);
        FOR_UNROLLED (i, N_STREAMS)
            sum += coefficient(MIXING_C + i * N_STREAMS + j) * old[i];
        streams.at[first + j * n_fours] = sum;
    }
}
