/* Making and freeing bitmaps. */
#include "vision/bitmap.h"

#include <inttypes.h>
#include <stdlib.h>

gloam_status bitmap_create(bitmap *self, int64_t width, int64_t height, int32_t n_channels,
                           gloam_error *error) {
    if (width < 1 || height < 1 || width > MAX_IMAGE_SIDE || height > MAX_IMAGE_SIDE ||
        width * height > MAX_IMAGE_PIXELS)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "the image has %" PRId64 " x %" PRId64
                    " pixels, and the limit is %d in all and %d a side",
                    width, height, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE);
    *self =
        (bitmap){calloc(width * height, n_channels), (int32_t)width, (int32_t)height, n_channels};
    return self->pixels ? GLOAM_OK : FAIL_MEMORY(error);
}

void bitmap_free(bitmap *self) {
    free(self->pixels);
    *self = (bitmap){0};
}
