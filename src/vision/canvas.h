/* GLM-5.3-Flash's image processor. A picture is laid on a canvas of whole tokens, and that is cut
 * into patches for the vision encoder. */
#ifndef GLOAM_VISION_CANVAS_H
#define GLOAM_VISION_CANVAS_H

#include "vision/bitmap.h"

enum {
    PATCH_SIDE = 14, /* In pixels. */
    PATCH_VALUES = RGB * PATCH_SIDE * PATCH_SIDE,
    MERGE_SIDE = 2, /* A token has this many patches each way. */
    TOKEN_PATCHES = MERGE_SIDE * MERGE_SIDE,
    TOKEN_SIDE = MERGE_SIDE * PATCH_SIDE,
    TOKEN_PIXELS = TOKEN_SIDE * TOKEN_SIDE,
    PATCH_FRAMES = 2, /* The encoder also reads video, so a picture is this many equal frames. */
    DEFAULT_MIN_IMAGE_TOKENS = 16,
    DEFAULT_MAX_IMAGE_TOKENS = 8000,
    MAX_IMAGE_TOKENS = 16000 /* No file may allow an image more than this. */
};

typedef struct {
    int32_t min_tokens, max_tokens;
    float mean[RGB], deviation[RGB];
} image_processor;

/* The picture lies in the top left corner, and the rest is black. */
typedef struct {
    bitmap picture;
    int32_t n_rows, n_columns; /* The canvas's size in tokens. */
} canvas;

/* Decodes a file and resizes it. Free the picture after a failure too. */
gloam_status canvas_open(canvas *, const image_processor *, const uint8_t *file, size_t size,
                         gloam_error *);

/* Patches are numbered token by token, row by row, and likewise within a token. */
typedef struct {
    int32_t row, column;
} patch_place;

patch_place canvas_place_of(const canvas *, int32_t patch);

/* Writes a patch's normalised values, as [RGB, PATCH_SIDE, PATCH_SIDE]. */
void canvas_read_patch(float *values, const canvas *, const image_processor *, int32_t patch);

#endif
