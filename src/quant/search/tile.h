/* The unit of the search: sixteen groups of weights, each with a scale of its own. They lie side by
 * side, so that a vector holds one weight of many groups and no sum crosses its lanes. */
#ifndef GLOAM_QUANT_SEARCH_TILE_H
#define GLOAM_QUANT_SEARCH_TILE_H

#include <stdbool.h>
#include <stdint.h>

enum { TILE_GROUPS = 16, MAX_GROUP_WEIGHTS = 32 };

/* A type as the search sees it: weight = scale * level - offset. */
typedef struct {
    int group_weights, block_groups;
    int lowest, highest; /* levels */
    const int8_t *table; /* the sixteen levels, where they are not the integers */
    bool has_offset;
    /* With several groups to a block, scales and offsets are these multiples of the block's. */
    int lowest_multiple, highest_multiple;
    /* A trial puts a group's extreme weight this many levels inside the outermost one. */
    float first_slack, slack_step;
    int n_slacks;
} search_grid;

typedef struct {
    _Alignas(64) float values[MAX_GROUP_WEIGHTS][TILE_GROUPS];
    float emphasis[MAX_GROUP_WEIGHTS][TILE_GROUPS]; /* of each squared error */
    float scale[TILE_GROUPS], offset[TILE_GROUPS];
    float scale_unit[TILE_GROUPS], offset_unit[TILE_GROUPS]; /* the blocks', exact in F16 */
    int32_t scale_multiple[TILE_GROUPS], offset_multiple[TILE_GROUPS];
    int32_t codes[MAX_GROUP_WEIGHTS][TILE_GROUPS]; /* levels, counted from the lowest */
} search_tile;

typedef struct {
    /* Turns importance into emphasis, and finds the best `scale` and `offset` of any size. */
    void (*fit)(search_tile *, const search_grid *);
    /* Given the units, finds the multiples and the codes. */
    void (*settle)(search_tile *, const search_grid *);
} search_kernels;

extern const search_kernels search_portable, search_avx2, search_avx512;

#endif
