/* JPEG, by libjpeg-turbo. */
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

#include "vision/decoders.h"

/* Each scan of a progressive file is a pass over the whole picture. Encoders write about ten. */
enum { MAX_SCANS = 64 };

typedef struct {
    struct jpeg_decompress_struct jpeg; /* It is first, so that it leads back here. */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf failure;
    gloam_error *error;
} jpeg_reader;

static void on_error(j_common_ptr jpeg) {
    jpeg_reader *reader = (jpeg_reader *)jpeg;
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    error_format(reader->error, "the JPEG image is damaged or unsupported: %s", message);
    longjmp(reader->failure, 1);
}

/* The library only warns of lost pixels, and makes them grey. These other warnings are common in
 * sound files from cameras and phones. */
static void on_message(j_common_ptr jpeg, int level) {
    const int code = jpeg->err->msg_code;
    if (level < 0 && code != JWRN_EXTRANEOUS_DATA && code != JWRN_JFIF_MAJOR &&
        code != JWRN_ADOBE_XFORM && code != JWRN_NOT_SEQUENTIAL)
        on_error(jpeg);
}

static void on_progress(j_common_ptr jpeg) {
    jpeg_reader *reader = (jpeg_reader *)jpeg;
    if (reader->jpeg.input_scan_number <= MAX_SCANS)
        return;
    error_format(reader->error, "the JPEG image has more than %d scans", MAX_SCANS);
    longjmp(reader->failure, 1);
}

/* Files store the four inks inverted, as Photoshop does, so 255 is no ink. */
static void convert_inks(bitmap *out) {
    for (size_t i = 0; i < (size_t)out->width * out->height; i++) {
        const unsigned black = out->pixels[RGBA * i + 3];
        for (size_t c = 0; c < RGB; c++)
            out->pixels[RGB * i + c] = (uint8_t)((out->pixels[RGBA * i + c] * black + 127) / 255);
    }
    out->n_channels = RGB;
}

static gloam_status read_jpeg(bitmap *out, buffer *exif, jpeg_reader *reader, const uint8_t *file,
                              size_t size) {
    struct jpeg_decompress_struct *jpeg = &reader->jpeg;
    jpeg_create_decompress(jpeg);
    jpeg->progress = &reader->progress;
    jpeg_mem_src(jpeg, file, size);
    jpeg_save_markers(jpeg, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(jpeg, TRUE);
    for (jpeg_saved_marker_ptr m = jpeg->marker_list; m && exif->length == 0; m = m->next)
        if (m->data_length > 4 && memcmp(m->data, "Exif", 4) == 0)
            buffer_append(exif, m->data, m->data_length);
    const bool has_inks = jpeg->out_color_space == JCS_CMYK;
    jpeg->out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
    TRY(bitmap_create(out, jpeg->image_width, jpeg->image_height, has_inks ? RGBA : RGB,
                      reader->error));
    jpeg_start_decompress(jpeg);
    while (jpeg->output_scanline < jpeg->output_height)
        jpeg_read_scanlines(jpeg, &(JSAMPROW){bitmap_at(out, 0, (int32_t)jpeg->output_scanline)},
                            1);
    if (has_inks)
        convert_inks(out);
    return GLOAM_OK;
}

static gloam_status try_reading(bitmap *out, buffer *exif, jpeg_reader *reader, const uint8_t *file,
                                size_t size) {
    if (setjmp(reader->failure))
        return GLOAM_ERROR_INPUT;
    return read_jpeg(out, exif, reader, file, size);
}

gloam_status decode_jpeg(bitmap *out, buffer *exif, const uint8_t *file, size_t size,
                         gloam_error *error) {
    jpeg_reader reader = {.progress.progress_monitor = on_progress, .error = error};
    reader.jpeg.err = jpeg_std_error(&reader.errors);
    reader.errors.error_exit = on_error;
    reader.errors.emit_message = on_message;
    const gloam_status status = try_reading(out, exif, &reader, file, size);
    jpeg_destroy_decompress(&reader.jpeg);
    return status;
}
