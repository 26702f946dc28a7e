#version 460
/* The indexer's scores without rounding, as sort keys. A thread has one key. Grid: rows, keys. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    ConstVec4s queries;
    ConstFloats head_weights;
    uint64_t cache;
    ConstInts positions, tables, pages;
    Uints sort_keys;
    index_arguments a;
};

#define READS_CACHE
#include "decoders.glsl"

#include "dot_f32.glsl"

void main() {
    const int n_keys = (positions.at[GROUP.x] + 1) / a.span, key = GROUP.y * THREADS + int(THREAD);
    if (n_keys <= a.max_keys || key >= n_keys)
        return;
    const Row row = Row(cache + cache_offset(pages, tables.at[GROUP.x], key, PAGE_ROWS / a.span, a.row_bytes), a.width);
    float score = 0.0;
    for (int head = GROUP.x * a.n_heads; head < (GROUP.x + 1) * a.n_heads; head++) {
        const float product = dot_with_row(queries, head * (a.width / 4), row);
        score += head_weights.at[head] * (product > 0.0 ? product : 0.0);
    }
    sort_keys.at[GROUP.x * a.score_stride + key] = sort_key(score);
}
