/* Decoding and resizing pictures. The results are those of Pillow, which transformers uses. */
#ifndef GLOAM_VISION_BITMAP_H
#define GLOAM_VISION_BITMAP_H

#include "base/error.h"

enum { RGB = 3, RGBA = 4, MAX_IMAGE_PIXELS = 8192 * 8192, MAX_IMAGE_SIDE = 65535 };

/* Rows of 8-bit pixels, from the top, with no gaps. It starts as {0}. */
typedef struct {
    uint8_t *pixels;
    int32_t width, height;
    int32_t n_channels; /* It is RGB everywhere but in the decoders. */
} bitmap;

/* All pixels are zero. A size past the limits is refused. */
gloam_status bitmap_create(bitmap *, int64_t width, int64_t height, int32_t n_channels,
                           gloam_error *);
void bitmap_free(bitmap *);

static inline uint8_t *bitmap_at(const bitmap *self, int32_t x, int32_t y) {
    return self->pixels + ((size_t)y * self->width + x) * self->n_channels;
}

/* Reads a PNG, JPEG or WebP file, or the first frame of an animation. The picture is turned as its
 * EXIF data says, and laid over white. Free it after a failure too. */
gloam_status bitmap_decode(bitmap *, const uint8_t *file, size_t size, gloam_error *);

/* Fails, and names the format, if the file starts as one of a well-known format without a decoder.
 */
gloam_status bitmap_refuse_other_formats(const uint8_t *file, size_t size, gloam_error *);

/* Replaces the pixels by antialiased bicubic samples of them. */
gloam_status bitmap_resize(bitmap *, int32_t width, int32_t height, gloam_error *);

#endif
