/* The vision encoder's forward pass. An image's patches go through it in chunks, so that only the
 * residual, the keys and the values need room for all of them. */
#ifndef GLOAM_MODEL_VISION_FORWARD_H
#define GLOAM_MODEL_VISION_FORWARD_H

#include "model/forward.h"

typedef struct {
    int32_t chunk_rows; /* It is whole tokens. */
    float *x;           /* [patches, width] */
    float *rotations;   /* [patches, head_dims], as in epilogue_op */
    cache_rows cache;   /* One block's keys and values. */
    int32_t *numbers;   /* [patches]: 0, 1, 2 and so on, as positions and as the page table */
    int32_t *zeros, *last_positions; /* [chunk_rows] */
    float *work[3];                  /* [chunk_rows, vision_work_width] */
} vision_activations;

int32_t vision_work_width(const vision_config *);

typedef enum {
    VISION_PATCHES, /* Turns a chunk's patches in work[0], as rows of PATCH_INPUTS, into its x. */
    VISION_BLOCKS,  /* Runs all blocks over all chunks. */
    VISION_MERGER   /* Turns a chunk's x into its tokens' embeddings in work[0]. */
} vision_stage;

typedef struct {
    vision_stage stage;
    int32_t n_patches; /* The number of patches in the image. */
    int32_t first;     /* The chunk's first patch. */
} vision_step;

void forward_vision(const forward_pass *, const vision_activations *, vision_step);

#endif
