#include "text/file.h"

#include <errno.h>

#include "base/os/file.h"
#include "text/utf8.h"

gloam_status text_read_stream(buffer *text, FILE *stream, const char *name, int max_bytes,
                              gloam_error *error) {
    char block[1 << 16];
    while (!feof(stream)) {
        const size_t length = fread(block, 1, sizeof block, stream);
        if (ferror(stream))
            return FAIL(error, GLOAM_ERROR_IO, "cannot read %s: %s", name, strerror(errno));
        if (text->length + length > (size_t)max_bytes)
            return FAIL(error, GLOAM_ERROR_INPUT, "%s is larger than the limit of %d MiB", name,
                        max_bytes >> 20);
        buffer_append(text, block, length);
        TRY(buffer_status(text, error));
    }
    return GLOAM_OK;
}

gloam_status text_check_utf8(text_view text, const char *name, gloam_error *error) {
    const bool has_half_a_character = text.length >= 2 && !text.bytes[0] != !text.bytes[1];
    if (view_starts_with(text, view_of("\xFF\xFE")) ||
        view_starts_with(text, view_of("\xFE\xFF")) || has_half_a_character)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is UTF-16: save it as UTF-8", name);
    for (size_t i = 0, line = 1; i < text.length;) {
        const utf8_character next = utf8_read(text.bytes + i, text.length - i);
        if (next.state != UTF8_VALID)
            return FAIL(error, GLOAM_ERROR_INPUT, "line %zu of %s is not UTF-8: save it as UTF-8",
                        line, name);
        line += next.code_point == '\n';
        i += next.length;
    }
    return GLOAM_OK;
}

static gloam_status clean(buffer *text, const char *name, gloam_error *error) {
    const text_view saved = view_of_buffer(text), mark = view_of(UTF8_BYTE_ORDER_MARK);
    TRY(text_check_utf8(saved, name, error));
    const bool has_line_feeds = view_contains(saved, "\n");
    size_t kept = 0;
    for (size_t i = view_starts_with(saved, mark) ? mark.length : 0; i < text->length; i++)
        if (text->data[i] == '\r' && !has_line_feeds)
            text->data[kept++] = '\n';
        else if (text->data[i] != '\r' || text->data[i + 1] != '\n')
            text->data[kept++] = text->data[i];
    buffer_truncate(text, kept);
    return GLOAM_OK;
}

gloam_status text_read_file(buffer *text, const char *path, int max_bytes, gloam_error *error) {
    const bool is_standard = strcmp(path, "-") == 0;
    const char *name = is_standard ? "standard input" : path;
    FILE *stream = stdin;
    if (!is_standard)
        TRY(os_open_stream(&stream, path, error));
    const gloam_status status = text_read_stream(text, stream, name, max_bytes, error);
    if (!is_standard)
        fclose(stream);
    return status == GLOAM_OK ? clean(text, name, error) : status;
}
