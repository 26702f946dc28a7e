#version 460
/* Stores the key of the pool that a row completes, as TYPE. Grid: rows. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    uint64_t cache, keys, gates;
    ConstFloats gate_bias, weight, shift;
    uint64_t state;
    ConstInts positions, tables, pages;
    pool_arguments a;
};

#include "encoders.glsl"
#include "pools.glsl"

/* The mean of a key, and the factor that normalises it. */
vec2 moments(ConstFloats key) {
    float total = 0.0, squares = 0.0;
    FOR_SHARED_OUT (i, a.width)
        total += key.at[i];
    const float mean = group_sum(total) / float(a.width);
    FOR_SHARED_OUT (i, a.width)
        squares += (key.at[i] - mean) * (key.at[i] - mean);
    return vec2(mean, inversesqrt(group_sum(squares) / float(a.width) + a.eps));
}

void main() {
    const int row = GROUP.x, position = positions.at[row], table = tables.at[row];
    if (position % POOL_SIZE != POOL_SIZE - 1)
        return;
    ConstFloats key_of[POOL_SIZE], gate_of[POOL_SIZE];
    vec2 moments_of[POOL_SIZE];
    bool is_in_pass = true;
    FOR_UNROLLED (back, POOL_SIZE) {
        const int t = POOL_SIZE - 1 - back;
        const uint64_t kept = state + 4 * ring_offset(a, table, position - back);
        const uint offset = 4 * (row - back) * a.width;
        key_of[t] = ConstFloats(is_in_pass ? keys + offset : kept);
        gate_of[t] = ConstFloats(is_in_pass ? gates + offset : kept + 4 * a.width);
        is_in_pass = is_in_pass && !starts_segment(positions, tables, row - back);
        moments_of[t] = moments(key_of[t]);
    }
    FOR_SHARED_OUT (i, a.width) {
        float scores[POOL_SIZE], highest = -INFINITY, total = 0.0, sum = 0.0;
        FOR_UNROLLED (t, POOL_SIZE) {
            scores[t] = gate_of[t].at[i] + gate_bias.at[t * a.width + i];
            highest = max(highest, scores[t]);
        }
        FOR_UNROLLED (t, POOL_SIZE) {
            const float share = exp(scores[t] - highest);
            total += share;
            sum += share * ((key_of[t].at[i] - moments_of[t].x) * moments_of[t].y * weight.at[i] + shift.at[i]);
        }
        values[i] = sum / total;
    }
    barrier();
    encode_row(cache + cache_offset(pages, table, position / POOL_SIZE, PAGE_ROWS / POOL_SIZE, a.row_bytes), a.width);
}
