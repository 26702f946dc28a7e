/* Bytes that someone else owns. They need not end in NUL, and may hold one. */
#ifndef GLOAM_TEXT_VIEW_H
#define GLOAM_TEXT_VIEW_H

#include <string.h>

#include "base/buffer.h"

typedef struct {
    const char *bytes; /* It is never NULL. */
    size_t length;
} text_view;

/* The bytes start..end-1 of a text. */
typedef struct {
    size_t start, end;
} text_span;

static inline text_view view_of(const char *text) {
    return (text_view){text, strlen(text)};
}

static inline text_view view_of_buffer(const buffer *text) {
    return (text_view){buffer_text(text), text->length};
}

static inline text_view view_from(text_view text, size_t start) {
    return (text_view){text.bytes + start, text.length - start};
}

static inline bool view_equals(text_view a, text_view b) {
    return a.length == b.length && memcmp(a.bytes, b.bytes, a.length) == 0;
}

static inline bool view_starts_with(text_view text, text_view start) {
    return text.length >= start.length && memcmp(text.bytes, start.bytes, start.length) == 0;
}

static inline bool view_ends_with(text_view text, text_view end) {
    return text.length >= end.length && view_equals(view_from(text, text.length - end.length), end);
}

/* Where `sought` first starts, or the text's length. */
static inline size_t view_find(text_view text, const char *sought) {
    const char *found = memmem(text.bytes, text.length, sought, strlen(sought));
    return found ? (size_t)(found - text.bytes) : text.length;
}

/* Where the text goes on after the last `sought`, or 0. */
static inline size_t view_after_last(text_view text, char sought) {
    while (text.length > 0 && text.bytes[text.length - 1] != sought)
        text.length--;
    return text.length;
}

static inline bool view_contains(text_view text, const char *sought) {
    return view_find(text, sought) < text.length;
}

#endif
