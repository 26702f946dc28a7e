#version 460
/* Attention without rounding. A workgroup has one query, and takes THREADS keys at a time: each
 * thread scores one, and then sums one sub-block of all their values. It leaves one split for
 * join_splits. Grid: queries, 1, groups. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    ConstVec4s queries;
    uint64_t cache;
    ConstInts lengths, tables, pages, selected;
    Vec4s partials;
    Vec2s softmaxes;
    attention_arguments a; /* With the next two, this is an f32_attention_arguments. */
    int value_dims;
    uint key_bytes;
};

#define READS_CACHE
#include "attention.glsl"
#include "decoders.glsl"

#include "dot_f32.glsl"
#include "keys.glsl"

shared float weights[THREADS];

void main() {
    const QueryTile tile = QueryTile(GROUP.x, 1, keys_seen(GROUP.x));
    const int table = tables.at[row_of(GROUP.x)];
    const uint query = uint(GROUP.z * a.group_queries + GROUP.x) * (a.dims / 4);
    const uint own_subblock = min(THREAD, ceil_div(value_dims, SUBBLOCK_WEIGHTS) - 1);
    float highest = NO_SCORE, total = 0.0;
    vec4 sums[4] = vec4[](vec4(0.0), vec4(0.0), vec4(0.0), vec4(0.0));
    for (int first = 0; first < tile.n_keys; first += THREADS) {
        const int key = first + int(THREAD), n_keys = min(THREADS, tile.n_keys - first);
        const float product = dot_with_row(queries, query, cache_row(tile, table, key));
        const float score = key < tile.n_keys ? a.scale * product : -INFINITY;
        const float earlier = highest;
        highest = max(highest, group_max(score));
        const float rescale = exp(earlier - highest), weight = exp(score - highest);
        total = rescale * total + group_sum(weight);
        weights[THREAD] = weight;
        barrier();
        FOR_UNROLLED (i, 4)
            sums[i] *= rescale;
        [[dont_unroll]] for (int k = 0; k < n_keys; k++) {
            const Row row = Row(cache_row(tile, table, first + k).address + key_bytes, value_dims);
            const Subblock values = load_subblock(TYPE, row, own_subblock);
            FOR_UNROLLED (i, 4)
                sums[i] += weights[k] * four_values(TYPE, values, i);
        }
        barrier();
    }
    const uint head = output_head(GROUP.x), n_fours = value_dims / 4;
    FOR_UNROLLED (i, 4)
        if (4 * THREAD + i < n_fours)
            partials.at[head * n_fours + 4 * THREAD + i] = sums[i] / total;
    if (THREAD == 0)
        softmaxes.at[head] = vec2(highest, total);
}
