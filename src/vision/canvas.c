/* The arithmetic is that of transformers' Glm5NextImageProcessor, rounding included. */
#include "vision/canvas.h"

#include <math.h>

#include "base/sizes.h"

static int64_t cover(canvas *self, double height, double width) {
    self->n_rows = (int32_t)ceil(fmax(height, 1) / TOKEN_SIDE);
    self->n_columns = (int32_t)ceil(fmax(width, 1) / TOKEN_SIDE);
    return (int64_t)self->n_rows * self->n_columns;
}

/* Takes the canvas of the greatest height that fits, or else one token. */
static void shrink_to_fit(canvas *self, int32_t max_tokens) {
    const int64_t height = self->picture.height, width = self->picture.width;
    int64_t fitting = 0, too_high = height + 1;
    while (too_high - fitting > 1) {
        const int64_t middle = (fitting + too_high) / 2, across = width * middle / height;
        *(cover(self, (double)middle, (double)across) <= max_tokens ? &fitting : &too_high) =
            middle;
    }
    const int64_t across = width * fitting / height;
    cover(self, (double)fitting, (double)across);
}

gloam_status canvas_open(canvas *self, const image_processor *processor, const uint8_t *file,
                         size_t size, gloam_error *error) {
    *self = (canvas){0};
    TRY(bitmap_decode(&self->picture, file, size, error));
    const double height = self->picture.height, width = self->picture.width;
    const double min_pixels = (double)processor->min_tokens * TOKEN_PIXELS;
    int64_t n_tokens = cover(self, height, width);
    if (n_tokens < processor->min_tokens) {
        const double growth = sqrt(min_pixels / (height * width));
        n_tokens = cover(self, ceil(height * growth), ceil(width * growth));
    }
    if (n_tokens > processor->max_tokens)
        shrink_to_fit(self, processor->max_tokens);
    double scale = fmin(self->n_rows * TOKEN_SIDE / height, self->n_columns * TOKEN_SIDE / width);
    if (height * width >= min_pixels)
        scale = fmin(scale, 1);
    return bitmap_resize(&self->picture, MAX((int32_t)(width * scale), 1),
                         MAX((int32_t)(height * scale), 1), error);
}

patch_place canvas_place_of(const canvas *self, int32_t patch) {
    const int32_t token = patch / TOKEN_PATCHES, within = patch % TOKEN_PATCHES;
    return (patch_place){token / self->n_columns * MERGE_SIDE + within / MERGE_SIDE,
                         token % self->n_columns * MERGE_SIDE + within % MERGE_SIDE};
}

void canvas_read_patch(float *values, const canvas *self, const image_processor *processor,
                       int32_t patch) {
    const bitmap *picture = &self->picture;
    const patch_place place = canvas_place_of(self, patch);
    const int32_t top = place.row * PATCH_SIDE, left = place.column * PATCH_SIDE;
    for (size_t c = 0; c < RGB; c++) {
        const float mean = processor->mean[c], deviation = processor->deviation[c];
        for (int32_t y = top; y < top + PATCH_SIDE; y++)
            for (int32_t x = left; x < left + PATCH_SIDE; x++) {
                const bool is_inside = y < picture->height && x < picture->width;
                const float level = is_inside ? (float)bitmap_at(picture, x, y)[c] / 255 : 0;
                *values++ = (level - mean) / deviation;
            }
    }
}
