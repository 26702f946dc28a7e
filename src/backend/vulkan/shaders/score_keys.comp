#version 460
/* The first step of attention. A tile of queries, of SECOND_TYPE, meets a tile of keys. For each
 * query it leaves exp(score - highest) as F16, with the tile's highest score and total weight.
 * Grid: tiles of queries, tiles of keys, groups. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    uint64_t queries, cache;
    ConstInts lengths, tables, pages, selected;
    Uvec2s weights;
    Vec2s softmaxes;
    attention_arguments a;
};

#define READS_CACHE
#include "attention.glsl"
#include "tile.glsl"

#include "keys.glsl"

Row query_rows[LEFT_ITEMS], key_rows[RIGHT_ITEMS];
Subblock fetched_queries[LEFT_ITEMS], fetched_keys[RIGHT_ITEMS];

void fetch_step(int step) {
    const uint index = step * STEP_SUBBLOCKS + LEFT_SUBBLOCK;
    FOR_UNROLLED (i, RIGHT_ITEMS)
        fetched_keys[i] = load_subblock(TYPE, key_rows[i], index);
    FOR_UNROLLED (i, LEFT_ITEMS)
        fetched_queries[i] = load_floats(SECOND_TYPE, query_rows[i], index);
}

void stage_step(int step) {
    const uint index = step * STEP_SUBBLOCKS + LEFT_SUBBLOCK;
    FOR_UNROLLED (i, LEFT_ITEMS)
        stage_left(i, within_row(halves_of(SECOND_TYPE, fetched_queries[i]), index, a.dims));
    FOR_UNROLLED (i, RIGHT_ITEMS)
        stage_right(i, halves_of(TYPE, fetched_keys[i]));
}

void weigh_scores(QueryTile tile, int slice) {
    const int first_key = GROUP.y * TILE_COLUMNS, query = tile.first + min(RESULT_ROW(slice), tile.count - 1);
    const int n_seen = keys_seen(query) - first_key;
    vec4 scores[OWN_FOURS];
    take_next_slice(scores);
    vec4 own_highest = vec4(NO_SCORE), own_total = vec4(0.0);
    FOR_UNROLLED (i, OWN_FOURS) {
        const bvec4 is_seen = lessThan(RESULT_COLUMN(i) + ivec4(0, 1, 2, 3), ivec4(n_seen));
        scores[i] = mix(vec4(-INFINITY), a.scale * scores[i], is_seen);
        own_highest = max(own_highest, scores[i]);
    }
    own_highest.xy = max(own_highest.xy, own_highest.zw);
    const float highest = lanes_max(max(own_highest.x, own_highest.y), ROW_LANES);
    const bool writes = RESULT_ROW(slice) < tile.count;
    const uint first = uint(GROUP.z * a.n_queries + query) * a.key_stride + first_key;
    FOR_UNROLLED (i, OWN_FOURS) {
        const vec4 own = exp(scores[i] - highest);
        own_total += own;
        if (writes)
            weights.at[(first + RESULT_COLUMN(i)) / 4] = pack_f16(WEIGHT_GAIN * own);
    }
    const float total = lanes_sum(sum_of(own_total), ROW_LANES);
    if (writes && RESULT_COLUMN(0) == 0)
        softmaxes.at[first / TILE_COLUMNS] = vec2(highest, total);
}

void main() {
    const QueryTile tile = query_tile(GROUP.x, TILE_ROWS);
    const int first_key = GROUP.y * TILE_COLUMNS, table = tables.at[row_of(tile.first)];
    if (first_key >= tile.n_keys)
        return;
    const uint query_bytes = a.dims * (SECOND_TYPE == TYPE_F32 ? 4 : 2);
    FOR_UNROLLED (i, LEFT_ITEMS) {
        const uint query = GROUP.z * a.group_queries + tile.first + min(LEFT_ROW(i), tile.count - 1);
        query_rows[i] = Row(queries + uint64_t(query) * query_bytes, a.dims);
    }
    FOR_UNROLLED (i, RIGHT_ITEMS)
        key_rows[i] = cache_row(tile, table, first_key + RIGHT_ROW(i));
    multiply_tile(ceil_div(a.dims, STEP_DEPTH));
    [[dont_unroll]] for (int slice = 0; slice * SLICE_ROWS < tile.count; slice++)
        weigh_scores(tile, slice);
}
