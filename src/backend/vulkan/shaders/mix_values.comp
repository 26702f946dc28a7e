#version 460
/* The second step of attention. A tile of queries mixes some dimensions of one split of the values
 * by the weights from score_keys, which are brought to one scale as they are staged. Without
 * `split_softmaxes` there is one split, and its result is the output.
 * Grid: tiles of dimensions and of queries, splits, groups. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    ConstUvec4s weights;
    ConstVec2s softmaxes;
    uint64_t cache;
    ConstInts lengths, tables, pages, selected;
    Vec4s results;
    Vec2s split_softmaxes;
    attention_arguments a;
};

#define READS_CACHE
#define RIGHT_BY_DEPTH
#include "attention.glsl"
#include "tile.glsl"

#include "keys.glsl"

/* Each query's highest score in the split, and its total weight. */
shared vec2 row_softmaxes[TILE_ROWS];

QueryTile tile;
int table, first_key, end_key, first_dim;
Row value_rows[RIGHT_ITEMS]; /* They are found a step before they are read. */
Halves fetched_weights[LEFT_ITEMS];
float fetched_highest[LEFT_ITEMS];
Subblock fetched_values[RIGHT_ITEMS];

uint first_weight(int place) {
    return uint(GROUP.z * a.n_queries + tile.first + min(place, tile.count - 1)) * a.key_stride;
}

int key_of(int step) {
    return first_key + step * STEP_DEPTH + SUBBLOCK_WEIGHTS * int(LEFT_SUBBLOCK);
}

void find_values(int step) {
    FOR_UNROLLED (i, RIGHT_ITEMS)
        value_rows[i] = cache_row(tile, table, first_key + step * STEP_DEPTH + RIGHT_ROW(i));
}

void fetch_step(int step) {
    FOR_UNROLLED (i, RIGHT_ITEMS)
        fetched_values[i] = load_subblock(TYPE, value_rows[i], first_dim / SUBBLOCK_WEIGHTS + RIGHT_SUBBLOCK);
    FOR_UNROLLED (i, LEFT_ITEMS) {
        const uint at = first_weight(LEFT_ROW(i)) + key_of(step);
        fetched_weights[i] = Halves(weights.at[at / 8], weights.at[at / 8 + 1]);
        fetched_highest[i] = softmaxes.at[at / TILE_COLUMNS].x;
    }
    find_values(step + 1);
}

uvec4 rescaled(uvec4 bits, float factor) {
    FOR_UNROLLED (i, 4) {
#ifdef COOPERATIVE
        bits[i] = packFloat2x16(unpackFloat2x16(bits[i]) * float16_t(factor));
#else
        bits[i] = packHalf2x16(unpackHalf2x16(bits[i]) * factor);
#endif
    }
    return bits;
}

/* No weights were written past the tile of keys in which the split ends. */
void stage_step(int step) {
    FOR_UNROLLED (i, LEFT_ITEMS) {
        const float factor = exp(fetched_highest[i] - row_softmaxes[min(LEFT_ROW(i), TILE_ROWS - 1)].x);
        const Halves h = Halves(rescaled(fetched_weights[i].first, factor), rescaled(fetched_weights[i].second, factor));
        stage_left(i, STEP_DEPTH > TILE_COLUMNS && key_of(step) >= end_key ? ZEROS : h);
    }
    FOR_UNROLLED (i, RIGHT_ITEMS)
        stage_right(i, halves_of(TYPE, fetched_values[i]));
}

/* Joins the softmaxes of the split's tiles of keys. */
void join_softmaxes(int slice) {
    const uint row = first_weight(RESULT_ROW(slice)) / TILE_COLUMNS;
    vec2 own = vec2(NO_SCORE, 0.0);
    for (uint i = first_key / TILE_COLUMNS + THREAD % ROW_LANES; i * TILE_COLUMNS < end_key; i += ROW_LANES) {
        const vec2 next = softmaxes.at[row + i];
        const float highest = max(own.x, next.x);
        own = vec2(highest, own.y * exp(own.x - highest) + next.y * exp(next.x - highest));
    }
    const float highest = lanes_max(own.x, ROW_LANES);
    const float total = lanes_sum(own.y * exp(own.x - highest), ROW_LANES);
    if (RESULT_COLUMN(0) == 0)
        row_softmaxes[RESULT_ROW(slice)] = vec2(highest, total);
}

void write_slice(int slice) {
    vec4 mixed[OWN_FOURS];
    take_next_slice(mixed);
    if (RESULT_ROW(slice) >= tile.count)
        return;
    const vec2 softmax = row_softmaxes[RESULT_ROW(slice)];
    const uint head = output_head(tile.first + RESULT_ROW(slice)) * gl_NumWorkGroups.y + GROUP.y;
    const float factor = softmax.y == 0.0 ? 0.0 : 1.0 / (WEIGHT_GAIN * softmax.y);
    FOR_UNROLLED (i, OWN_FOURS)
        if (first_dim + RESULT_COLUMN(i) < a.dims)
            results.at[(head * a.dims + first_dim + RESULT_COLUMN(i)) / 4] = mixed[i] * factor;
    if (IS_PRESENT(split_softmaxes) && first_dim + RESULT_COLUMN(0) == 0)
        split_softmaxes.at[head] = softmax;
}

void main() {
    const uint dim_tiles = ceil_div(a.dims, TILE_COLUMNS);
    tile = query_tile(gl_WorkGroupID.x / dim_tiles, TILE_ROWS);
    table = tables.at[row_of(tile.first)];
    first_dim = int(gl_WorkGroupID.x % dim_tiles) * TILE_COLUMNS;
    const int n_split_keys = split_keys(tile.first);
    first_key = GROUP.y * n_split_keys;
    end_key = min(first_key + n_split_keys, tile.n_keys);
    if (first_key >= end_key)
        return;
    find_values(0);
    FOR_UNROLLED (slice, N_SLICES)
        join_softmaxes(slice);
    barrier();
    multiply_tile(ceil_div(end_key - first_key, STEP_DEPTH));
    [[dont_unroll]] for (int slice = 0; slice * SLICE_ROWS < tile.count; slice++)
        write_slice(slice);
}
