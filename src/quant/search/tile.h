/* The search works on tiles of sixteen groups of weights. A group is a sub-block, with a scale of
 * its own. The groups lie side by side, so that each vector lane works on one group and no sum
 * crosses lanes. */
#ifndef GLOAM_QUANT_SEARCH_TILE_H
#define GLOAM_QUANT_SEARCH_TILE_H

#include <stdbool.h>
#include <stdint.h>

enum { TILE_GROUPS = 16, MAX_GROUP_WEIGHTS = 32 };

/* A type as the search sees it: weight = scale * level - offset. */
typedef struct {
    int group_weights, block_groups;
    int lowest, highest; /* The range of the levels. */
    const int8_t *table; /* The sixteen levels of a non-linear type, or NULL. */
    bool has_offset;
    /* In a K type, each group's scale and offset are integer codes in this range, times the block's
     * super-scale and super-offset. */
    int lowest_scale_code, highest_scale_code;
    /* Each candidate scale puts a group's largest weight some margin inside the outermost level.
     * Margins are counted in levels. */
    float first_margin, margin_step;
    int n_margins;
} search_grid;

typedef struct {
    _Alignas(64) float values[MAX_GROUP_WEIGHTS][TILE_GROUPS];
    float importance[MAX_GROUP_WEIGHTS][TILE_GROUPS]; /* The weight of each squared error. */
    float scale[TILE_GROUPS], offset[TILE_GROUPS];
    float super_scale[TILE_GROUPS], super_offset[TILE_GROUPS]; /* Exact in F16. */
    int32_t scale_code[TILE_GROUPS], offset_code[TILE_GROUPS];
    int32_t codes[MAX_GROUP_WEIGHTS][TILE_GROUPS]; /* Levels, counted from the lowest. */
} search_tile;

typedef struct {
    /* Finds each group's best `scale` and `offset` as real numbers. */
    void (*fit)(search_tile *, const search_grid *);
    /* Given the super-scales, finds the codes of the scales, the offsets and the weights. */
    void (*quantize)(search_tile *, const search_grid *);
} search_kernels;

extern const search_kernels search_portable, search_avx2, search_avx512;

#endif
