#version 460
/* The indexer's scores, as sort keys. A tile of keys meets a row's heads. Grid: rows, keys. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    uint64_t queries;
    ConstFloats head_weights;
    uint64_t cache;
    ConstInts positions, tables, pages;
    Uints sort_keys;
    index_arguments a;
};

#define READS_CACHE
#include "tile.glsl"

Row key_rows[LEFT_ITEMS], query_rows[RIGHT_ITEMS];
Subblock fetched_keys[LEFT_ITEMS], fetched_queries[RIGHT_ITEMS];

void fetch_step(int step) {
    const uint index = step * STEP_SUBBLOCKS + LEFT_SUBBLOCK;
    FOR_UNROLLED (i, LEFT_ITEMS)
        fetched_keys[i] = load_subblock(TYPE, key_rows[i], index);
    FOR_UNROLLED (i, RIGHT_ITEMS)
        fetched_queries[i] = load_floats(TYPE_F32, query_rows[i], index);
}

void stage_step(int step) {
    const uint index = step * STEP_SUBBLOCKS + LEFT_SUBBLOCK;
    FOR_UNROLLED (i, LEFT_ITEMS)
        stage_left(i, halves_of(TYPE, fetched_keys[i]));
    FOR_UNROLLED (i, RIGHT_ITEMS)
        stage_right(i, within_row(halves_of(TYPE_F32, fetched_queries[i]), index, a.width));
}

/* This thread's part of a key's score. The comparison turns a NaN into 0, as fmax does. */
float weighted_sum(int first_head) {
    vec4 products[OWN_FOURS];
    take_next_slice(products);
    float sum = 0.0;
    FOR_UNROLLED (i, 4 * OWN_FOURS) {
        const int head = first_head + RESULT_COLUMN(i / 4) + i % 4;
        const float weight = head_weights.at[GROUP.x * a.n_heads + min(head, a.n_heads - 1)];
        const float product = products[i / 4][i % 4];
        sum += head < a.n_heads ? weight * (product > 0.0 ? product : 0.0) : 0.0;
    }
    return sum;
}

void main() {
    const int n_keys = (positions.at[GROUP.x] + 1) / a.span, first_key = GROUP.y * TILE_ROWS;
    if (n_keys <= a.max_keys || first_key >= n_keys)
        return;
    FOR_UNROLLED (i, LEFT_ITEMS) {
        const uint key = min(first_key + LEFT_ROW(i), n_keys - 1);
        key_rows[i] = Row(cache + cache_offset(pages, tables.at[GROUP.x], key, PAGE_ROWS / a.span, a.row_bytes), a.width);
    }
    float scores[N_SLICES];
    FOR_UNROLLED (slice, N_SLICES)
        scores[slice] = 0.0;
    for (int first_head = 0; first_head < a.n_heads; first_head += TILE_COLUMNS) {
        FOR_UNROLLED (i, RIGHT_ITEMS) {
            const uint head = GROUP.x * a.n_heads + min(first_head + RIGHT_ROW(i), a.n_heads - 1);
            query_rows[i] = Row(queries + uint64_t(head) * uint(4 * a.width), a.width);
        }
        multiply_tile(ceil_div(a.width, STEP_DEPTH));
        FOR_UNROLLED (slice, N_SLICES)
            scores[slice] += weighted_sum(first_head);
    }
    FOR_UNROLLED (slice, N_SLICES) {
        const int key = first_key + RESULT_ROW(slice);
        const float score = lanes_sum(scores[slice], ROW_LANES);
        if (key < n_keys && RESULT_COLUMN(0) == 0)
            sort_keys.at[GROUP.x * a.score_stride + key] = sort_key(score);
    }
}
