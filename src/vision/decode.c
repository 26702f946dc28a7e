/* From a file of any format to an upright, opaque bitmap. */
#include <string.h>

#include "base/sizes.h"
#include "vision/decoders.h"

/* ---- EXIF ---- */

enum { TAG_ORIENTATION = 0x112, TIFF_LONG = 4, ENTRY_BYTES = 12 };

typedef struct {
    const uint8_t *bytes;
    size_t size;
} tiff;

/* It is 0 past the end. */
static uint32_t tiff_number(tiff from, size_t at, size_t n_bytes) {
    uint32_t number = 0;
    for (size_t i = 0; at + n_bytes <= from.size && i < n_bytes; i++)
        number = number << 8 | from.bytes[at + (from.bytes[0] == 'M' ? i : n_bytes - 1 - i)];
    return number;
}

/* EXIF data is a TIFF header and a directory of tags. As viewers do, this takes a picture whose
 * data cannot be read to be upright, which is orientation 1. */
static uint32_t orientation_of(const buffer *exif) {
    tiff data = {(const uint8_t *)exif->data, exif->length};
    if (data.size > 6 && memcmp(data.bytes, "Exif\0", 6) == 0)
        data = (tiff){data.bytes + 6, data.size - 6};
    const size_t directory = tiff_number(data, 4, 4);
    for (size_t i = 0; i < tiff_number(data, directory, 2); i++) {
        const size_t entry = directory + 2 + i * ENTRY_BYTES;
        if (tiff_number(data, entry, 2) != TAG_ORIENTATION)
            continue;
        const size_t n_bytes = tiff_number(data, entry + 2, 2) == TIFF_LONG ? 4 : 2;
        const uint32_t orientation = tiff_number(data, entry + 8, n_bytes);
        return orientation >= 1 && orientation <= 8 ? orientation : 1;
    }
    return 1;
}

static gloam_status turn_upright(bitmap *self, uint32_t orientation, gloam_error *error) {
    if (orientation == 1)
        return GLOAM_OK;
    const bool transposes = orientation >= 5;
    const bool mirrors_x = orientation == 2 || orientation == 3 || orientation >= 7;
    const bool mirrors_y =
        orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    bitmap upright;
    TRY(bitmap_create(&upright, transposes ? self->height : self->width,
                      transposes ? self->width : self->height, RGB, error));
    for (int32_t y = 0; y < self->height; y++)
        for (int32_t x = 0; x < self->width; x++) {
            const int32_t u = mirrors_x ? self->width - 1 - x : x;
            const int32_t v = mirrors_y ? self->height - 1 - y : y;
            memcpy(bitmap_at(&upright, transposes ? v : u, transposes ? u : v),
                   bitmap_at(self, x, y), RGB);
        }
    bitmap_free(self);
    *self = upright;
    return GLOAM_OK;
}

/* ---- Transparency ---- */

static void lay_over_white(bitmap *self) {
    for (size_t i = 0; i < (size_t)self->width * self->height; i++) {
        const unsigned alpha = self->pixels[RGBA * i + 3];
        for (size_t c = 0; c < RGB; c++)
            self->pixels[RGB * i + c] =
                (uint8_t)((self->pixels[RGBA * i + c] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
    self->n_channels = RGB;
}

/* ---- Formats ---- */

static bool has_mark(const uint8_t *file, size_t size, size_t at, const char *mark) {
    return size >= at + strlen(mark) && memcmp(file + at, mark, strlen(mark)) == 0;
}

gloam_status bitmap_refuse_other_formats(const uint8_t *file, size_t size, gloam_error *error) {
    static const struct {
        size_t at;
        const char *mark, *name;
    } formats[] = {
        {0, "GIF8", "a GIF"},       {4, "ftyp", "a HEIC or AVIF"}, {0, "BM", "a BMP"},
        {0, "II*", "a TIFF"},       {0, "MM", "a TIFF"},           {4, "JXL ", "a JPEG XL"},
        {0, "\xFF\n", "a JPEG XL"}, {4, "jP  ", "a JPEG 2000"},    {0, "<svg", "an SVG"},
        {0, "<?xml", "an SVG"},     {0, "%PDF", "a PDF"}};
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (has_mark(file, size, formats[i].at, formats[i].mark))
            return FAIL(error, GLOAM_ERROR_INPUT, "the image is %s file; use PNG, JPEG or WebP",
                        formats[i].name);
    return GLOAM_OK;
}

/* A file's first bytes decide, since clients often state the wrong media type. */
static gloam_status find_decoder(image_decoder **decode, const uint8_t *file, size_t size,
                                 gloam_error *error) {
    *decode = has_mark(file, size, 0, "\x89PNG")        ? decode_png
              : has_mark(file, size, 0, "\xFF\xD8\xFF") ? decode_jpeg
              : has_mark(file, size, 8, "WEBP")         ? decode_webp
                                                        : NULL;
    if (*decode)
        return GLOAM_OK;
    TRY(bitmap_refuse_other_formats(file, size, error));
    return FAIL(error, GLOAM_ERROR_INPUT, "the image is %s; use PNG, JPEG or WebP",
                size == 0 ? "empty" : "in an unknown format");
}

gloam_status bitmap_decode(bitmap *self, const uint8_t *file, size_t size, gloam_error *error) {
    image_decoder *decode;
    TRY(find_decoder(&decode, file, size, error));
    buffer exif = {0};
    gloam_status status = decode(self, &exif, file, size, error);
    if (status == GLOAM_OK)
        status = buffer_status(&exif, error);
    const uint32_t orientation = orientation_of(&exif);
    buffer_free(&exif);
    TRY(status);
    if (self->n_channels == RGBA)
        lay_over_white(self);
    return turn_upright(self, orientation, error);
}
