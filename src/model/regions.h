/* What each layer keeps between passes. The cache plans, copies, saves and sends these regions
 * without knowing what they mean. */
#ifndef GLOAM_MODEL_REGIONS_H
#define GLOAM_MODEL_REGIONS_H

#include "model/model.h"

typedef enum {
    /* A row for each position, in pages. */
    REGION_POSITIONS,
    /* A row for each complete group of positions, in pages. A layer that needs the positions of an
     * unfinished group keeps them in a state. */
    REGION_GROUPS,
    /* One row for the sequence, which a pass updates in place: `width` values, and then
     * `undo_width` for each of network.undo_rows positions.
     *
     * The layer starts afresh at position 0. After a prefill segment, it is continued from the
     * segment's end. After a decode segment, it may also be continued from any of the last
     * undo_rows positions of that segment, so the layer must keep what it needs to undo or to
     * replay them. That is how rejected drafts leave no trace. */
    REGION_STATE
} region_kind;

typedef struct region_shape {
    region_kind kind;
    tensor_type type;
    int32_t width;      /* It is 0 if the layer lacks this region. */
    int32_t group_size; /* For REGION_GROUPS. It divides PAGE_ROWS. */
    int32_t undo_width; /* For REGION_STATE. */
    bool rotated;       /* See cache_rows. */
    int32_t part_width; /* For `scrub`, the width of a head or a key. */
    /* Zeroes what a continuation from `position` does not read of a state in the host's memory. It
     * stems from later tokens, or from the sequence that had the state before. May be NULL. */
    void (*scrub)(char *state, const struct region_shape *, int32_t undo_rows, int32_t position);
} region_shape;

/* Indices of a layer's regions. */
enum { ATTENTION_REGION, INDEX_KEY_REGION, STATE_REGION, MAX_LAYER_REGIONS = 4 };

typedef struct {
    region_shape at[MAX_LAYER_REGIONS];
} layer_regions;

typedef layer_regions region_declarer(const model_config *, int32_t layer, tensor_type cache_type,
                                      tensor_type index_cache_type);
region_declarer model_regions;

/* Returns the size of one sequence's states, or one checkpoint's, in all layers and the MTP
 * block. */
size_t model_state_bytes(const model_config *, int32_t undo_rows);

#endif
