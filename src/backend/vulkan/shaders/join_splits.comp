#version 460
/* The last step of attention averages a query's splits by their total weights, and rotates the
 * result back if the cache is rotated. A single split keeps its bits. JOIN_LANES threads lie along
 * the dimensions, and the others share out the splits. Grid: queries, dimensions, groups. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    ConstVec4s partials;
    ConstVec2s softmaxes;
    ConstInts lengths;
    Vec4s results;
    attention_arguments a; /* With the next two, this is a joining_arguments. */
    int n_splits, is_rotated;
};

#include "attention.glsl"
#include "hadamard.glsl"

const int N_PARTS = THREADS / JOIN_LANES, PART_SPLITS = MAX_SPLITS / N_PARTS;

shared vec4 part_sums[THREADS];

void main() {
    const uint head = output_head(GROUP.x), first = head * n_splits, n_fours = a.dims / 4;
    const uint n_used = ceil_div(keys_seen(GROUP.x), split_keys(GROUP.x));
    const uint four = GROUP.y * JOIN_LANES + THREAD % JOIN_LANES;
    vec2 own_softmaxes[PART_SPLITS];
    vec4 own_partials[PART_SPLITS];
    float highest = NO_SCORE;
    FOR_UNROLLED (i, PART_SPLITS) {
        const uint split = first + min(i * N_PARTS + THREAD / JOIN_LANES, n_used - 1);
        own_softmaxes[i] = softmaxes.at[split];
        own_partials[i] = partials.at[split * n_fours + min(four, n_fours - 1)];
        highest = max(highest, own_softmaxes[i].x);
    }
    highest = group_max(highest);
    float total = 0.0;
    vec4 sum = vec4(0.0);
    FOR_UNROLLED (i, PART_SPLITS)
        if (i * N_PARTS + THREAD / JOIN_LANES < n_used) {
            const float share = own_softmaxes[i].y * exp(own_softmaxes[i].x - highest);
            total += share;
            sum += share * own_partials[i];
        }
    total = group_sum(THREAD % JOIN_LANES == 0 ? total : 0.0);
    part_sums[THREAD] = sum;
    barrier();
    sum = vec4(0.0);
    FOR_UNROLLED (part, N_PARTS)
        sum += part_sums[part * JOIN_LANES + THREAD % JOIN_LANES];
    sum = n_used == 1 ? own_partials[0] : sum / total;
    if (is_rotated != 0)
        sum = hadamard(sum);
    if (THREAD < JOIN_LANES && four < n_fours)
        results.at[head * n_fours + four] = sum;
}
