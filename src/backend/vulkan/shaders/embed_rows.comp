#version 460
/* Decodes each token's row of the table. Grid: runs of SIMD_LANES sub-blocks, rows. */
#include "common.glsl"

PUSH_CONSTANTS {
    Codebooks codebooks;
    uint64_t table;
    ConstInts tokens;
    Vec4s results;
    embed_arguments a;
};

#include "decoders.glsl"

void main() {
    const int index = GROUP.x * SIMD_LANES + int(THREAD), n_fours = a.table.n_in / 4;
    if (THREAD >= SIMD_LANES || 4 * index >= n_fours)
        return;
    const Subblock s = load_subblock(TYPE, weight_row(table, a.table, max(tokens.at[GROUP.y], 0)), index);
    FOR_UNROLLED (i, 4)
        if (4 * index + i < n_fours)
            results.at[GROUP.y * n_fours + 4 * index + i] = four_values(TYPE, s, i) * a.scale;
}
