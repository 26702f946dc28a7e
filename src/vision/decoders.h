/* One decoder for each file format. */
#ifndef GLOAM_VISION_DECODERS_H
#define GLOAM_VISION_DECODERS_H

#include "base/buffer.h"
#include "vision/bitmap.h"

/* Creates an RGB or RGBA bitmap as the file stores it, and appends the file's EXIF data, if it has
 * any. The caller frees both, after a failure too. */
typedef gloam_status image_decoder(bitmap *, buffer *exif, const uint8_t *file, size_t size,
                                   gloam_error *);

image_decoder decode_png, decode_jpeg, decode_webp;

#endif
