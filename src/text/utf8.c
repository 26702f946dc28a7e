#include "text/utf8.h"

#include <string.h>

#define REPLACEMENT "\xEF\xBF\xBD"

utf8_character utf8_read(const char *bytes, size_t length) {
    const uint8_t lead = (uint8_t)bytes[0];
    if (lead < 0x80)
        return (utf8_character){UTF8_VALID, 1, lead};
    if (lead < 0xC2 || lead > 0xF4)
        return (utf8_character){UTF8_INVALID, 1, 0};
    const size_t needed = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and what is past U+10FFFF. */
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    uint32_t code_point = lead & (0x7FU >> needed);
    for (size_t i = 1; i < needed; i++) {
        if (i == length)
            return (utf8_character){UTF8_CUT_OFF, i, 0};
        const uint8_t byte = (uint8_t)bytes[i];
        if (byte < low || byte > high)
            return (utf8_character){UTF8_INVALID, i, 0};
        code_point = code_point << 6 | (byte & 0x3F);
        low = 0x80;
        high = 0xBF;
    }
    return (utf8_character){UTF8_VALID, needed, code_point};
}

bool utf8_is_valid(text_view text) {
    while (text.length > 0) {
        const utf8_character next = utf8_read(text.bytes, text.length);
        if (next.state != UTF8_VALID)
            return false;
        text = view_from(text, next.length);
    }
    return true;
}

static bool is_python_space(uint32_t c) {
    return (c >= 0x09 && c <= 0x0D) || (c >= 0x1C && c <= 0x20) || c == 0x85 || c == 0xA0 ||
           c == 0x1680 || (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 ||
           c == 0x202F || c == 0x205F || c == 0x3000;
}

text_view utf8_strip(text_view text) {
    size_t start = 0, end = 0;
    for (size_t at = 0; at < text.length;) {
        const utf8_character next = utf8_read(text.bytes + at, text.length - at);
        if (!is_python_space(next.code_point)) {
            start = end ? start : at;
            end = at + next.length;
        }
        at += next.length;
    }
    return (text_view){end ? text.bytes + start : "", end - start};
}

void utf8_stream_add(buffer *text, utf8_stream *stream, text_view bytes) {
    for (size_t i = 0; i < bytes.length; i++) {
        stream->held[stream->n_held++] = bytes.bytes[i];
        while (stream->n_held > 0) {
            const utf8_character next = utf8_read(stream->held, stream->n_held);
            if (next.state == UTF8_CUT_OFF)
                break;
            if (next.state == UTF8_VALID)
                buffer_append(text, stream->held, next.length);
            else
                buffer_append_text(text, REPLACEMENT);
            stream->n_held -= next.length;
            memmove(stream->held, stream->held + next.length, stream->n_held);
        }
    }
}

void utf8_stream_finish(buffer *text, utf8_stream *stream) {
    if (stream->n_held > 0)
        buffer_append_text(text, REPLACEMENT);
    stream->n_held = 0;
}
