/* UTF-8, in text that may not be valid. */
#ifndef GLOAM_TEXT_UTF8_H
#define GLOAM_TEXT_UTF8_H

#include "base/buffer.h"
#include "text/view.h"

#define UTF8_BYTE_ORDER_MARK "\xEF\xBB\xBF"

typedef enum { UTF8_VALID, UTF8_INVALID, UTF8_CUT_OFF } utf8_state;

typedef struct {
    utf8_state state;
    /* The character's length or, if it is invalid, that of its longest valid start. */
    size_t length;
    uint32_t code_point; /* It is set only if the character is valid. */
} utf8_character;

/* The first character of `length` > 0 bytes. */
utf8_character utf8_read(const char *bytes, size_t length);

bool utf8_is_valid(text_view);

/* The text without the whitespace at its ends, as by Python's str.strip(). */
text_view utf8_strip(text_view);

/* Turns bytes that arrive in pieces into valid text. Starts as {0}. */
typedef struct {
    char held[4];
    size_t n_held;
} utf8_stream;

/* Appends whole characters, with U+FFFD for what proves invalid, and holds an unfinished one. */
void utf8_stream_add(buffer *text, utf8_stream *, text_view bytes);
void utf8_stream_finish(buffer *text, utf8_stream *);

#endif
