/* Bicubic resampling, across and then down, with 8-bit results after each. When a picture shrinks,
 * the kernel widens in proportion, which is the antialiasing. */
#include <math.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "vision/bitmap.h"

enum { WEIGHT_BITS = 22 }; /* A sum of weighted bytes then fits 32 bits, overshoot included. */

/* Keys's cubic, with a = -0.5. */
static double cubic(double x) {
    x = fabs(x);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

/* For each output along one axis: its first input, its number of inputs, and their weights. */
typedef struct {
    int32_t *table;
    size_t stride;
} filter;

static filter filter_between(int32_t n_in, int32_t n_out) {
    const double step = (double)n_in / n_out, spread = fmax(step, 1), reach = 2 * spread;
    filter f = {.stride = 2 + 2 * (size_t)ceil(reach) + 1};
    f.table = calloc(n_out * f.stride, sizeof *f.table);
    for (int32_t i = 0; f.table && i < n_out; i++) {
        int32_t *entry = f.table + i * f.stride;
        const double centre = (i + 0.5) * step;
        const int32_t first = entry[0] = MAX((int32_t)floor(centre - reach + 0.5), 0);
        const int32_t count = entry[1] = MIN((int32_t)floor(centre + reach + 0.5), n_in) - first;
        double total = 0;
        for (int32_t k = 0; k < count; k++)
            total += cubic((first + k + 0.5 - centre) / spread);
        for (int32_t k = 0; k < count; k++)
            entry[2 + k] = (int32_t)lround(cubic((first + k + 0.5 - centre) / spread) / total *
                                           (1 << WEIGHT_BITS));
    }
    return f;
}

/* The inputs are pixels that lie `step` bytes apart. */
static void sample(uint8_t *out, const uint8_t *in, size_t step, const int32_t *entry) {
    int32_t sums[RGB] = {0};
    in += entry[0] * step;
    for (int32_t k = 0; k < entry[1]; k++, in += step) {
        sums[0] += in[0] * entry[2 + k];
        sums[1] += in[1] * entry[2 + k];
        sums[2] += in[2] * entry[2 + k];
    }
    for (size_t c = 0; c < RGB; c++)
        out[c] = (uint8_t)MIN(MAX(sums[c] + (1 << (WEIGHT_BITS - 1)), 0) >> WEIGHT_BITS, 255);
}

/* Only one of the two sides may change. */
static gloam_status resize_side(bitmap *self, int32_t width, int32_t height, gloam_error *error) {
    const bool is_across = width != self->width;
    if (!is_across && height == self->height)
        return GLOAM_OK;
    bitmap out;
    TRY(bitmap_create(&out, width, height, RGB, error));
    const filter f =
        is_across ? filter_between(self->width, width) : filter_between(self->height, height);
    for (int32_t y = 0; f.table && y < height; y++)
        for (int32_t x = 0; x < width; x++)
            if (is_across)
                sample(bitmap_at(&out, x, y), bitmap_at(self, 0, y), RGB, f.table + x * f.stride);
            else
                sample(bitmap_at(&out, x, y), bitmap_at(self, x, 0), (size_t)width * RGB,
                       f.table + y * f.stride);
    const gloam_status status = f.table ? GLOAM_OK : FAIL_MEMORY(error);
    free(f.table);
    bitmap_free(self);
    *self = out;
    return status;
}

gloam_status bitmap_resize(bitmap *self, int32_t width, int32_t height, gloam_error *error) {
    TRY(resize_side(self, width, self->height, error));
    return resize_side(self, width, height, error);
}
