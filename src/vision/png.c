/* PNG, by libpng. Samples are used as they are stored, without gamma or a colour profile. */
#include <png.h>
#include <string.h>

#include "vision/decoders.h"

typedef struct {
    const uint8_t *next, *end;
    gloam_error *error;
} png_source;

static void read_bytes(png_structp png, png_bytep to, size_t size) {
    png_source *source = png_get_io_ptr(png);
    if (size > (size_t)(source->end - source->next))
        png_error(png, "it is cut off");
    memcpy(to, source->next, size);
    source->next += size;
}

static void on_error(png_structp png, png_const_charp message) {
    error_format(((png_source *)png_get_error_ptr(png))->error, "the PNG image is damaged: %s",
                 message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, png_const_charp message) {
    (void)png, (void)message;
}

static gloam_status read_png(bitmap *out, buffer *exif, png_structp png, png_infop info,
                             gloam_error *error) {
    if (setjmp(png_jmpbuf(png)))
        return GLOAM_ERROR_INPUT;
    /* These chunks are of no use here, and could unpack to any size. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, (png_const_bytep) "iCCP\0iTXt\0zTXt",
                                3);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* bitmap_create has the limits. */
    png_read_info(png, info);
    TRY(bitmap_create(out, png_get_image_width(png, info), png_get_image_height(png, info), RGBA,
                      error));
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    png_set_add_alpha(png, 0xFF, PNG_FILLER_AFTER);
    const int n_passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    for (int pass = 0; pass < n_passes; pass++)
        for (int32_t y = 0; y < out->height; y++)
            png_read_row(png, bitmap_at(out, 0, y), NULL);
    png_read_end(png, info);
    png_bytep data;
    png_uint_32 size;
    if (png_get_eXIf_1(png, info, &size, &data))
        buffer_append(exif, data, size);
    return GLOAM_OK;
}

gloam_status decode_png(bitmap *out, buffer *exif, const uint8_t *file, size_t size,
                        gloam_error *error) {
    png_source source = {file, file + size, error};
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &source, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    png_set_read_fn(png, &source, read_bytes);
    const gloam_status status = info ? read_png(out, exif, png, info, error) : FAIL_MEMORY(error);
    png_destroy_read_struct(&png, &info, NULL);
    return status;
}
