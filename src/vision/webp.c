/* WebP, by libwebp. */
#include <webp/demux.h>

#include "vision/decoders.h"

static gloam_status refuse(gloam_error *error) {
    return FAIL(error, GLOAM_ERROR_INPUT, "the WebP image is damaged");
}

/* An animation's first frame may cover only part of the canvas. The rest stays transparent. */
static gloam_status read_first_frame(bitmap *out, const WebPDemuxer *parts, gloam_error *error) {
    TRY(bitmap_create(out, WebPDemuxGetI(parts, WEBP_FF_CANVAS_WIDTH),
                      WebPDemuxGetI(parts, WEBP_FF_CANVAS_HEIGHT), RGBA, error));
    WebPIterator frame;
    if (!WebPDemuxGetFrame(parts, 1, &frame))
        return refuse(error);
    uint8_t *corner = bitmap_at(out, frame.x_offset, frame.y_offset);
    const bool is_sound =
        WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size, corner,
                           bitmap_at(out, 0, out->height) - corner, out->width * RGBA) != NULL;
    WebPDemuxReleaseIterator(&frame);
    return is_sound ? GLOAM_OK : refuse(error);
}

gloam_status decode_webp(bitmap *out, buffer *exif, const uint8_t *file, size_t size,
                         gloam_error *error) {
    WebPDemuxer *parts = WebPDemux(&(WebPData){file, size});
    if (!parts)
        return refuse(error);
    WebPChunkIterator chunk;
    if (WebPDemuxGetChunk(parts, "EXIF", 1, &chunk)) {
        buffer_append(exif, chunk.chunk.bytes, chunk.chunk.size);
        WebPDemuxReleaseChunkIterator(&chunk);
    }
    const gloam_status status = read_first_frame(out, parts, error);
    WebPDemuxDelete(parts);
    return status;
}
