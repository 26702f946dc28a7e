/* utf8proc decomposes and composes. The marks are sorted here in between, because its own sort
 * takes quadratic time, which a request could turn into hours. */
#include "text/tokenizer/normalizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "text/utf8.h"

enum {
    FIRST_MARK = 0x300, /* No character below it changes, or composes with the one before it. */
    /* It composes with nothing, but utf8proc 2.8 drops it after a Hangul syllable. */
    HANGUL_TRAILING_BASE = 0x11A7,
    MAX_DECOMPOSITION = 4
};

/* Marks and the characters that they may compose with. */
typedef struct {
    buffer code_points; /* int32_t, decomposed. */
    buffer sort_keys;   /* uint64_t. */
} combining_run;

static uint64_t combining_class(int32_t code_point) {
    return (uint64_t)utf8proc_get_property(code_point)->combining_class;
}

static int compare_keys(const void *a, const void *b) {
    const uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

/* Sorts by combining class. A key also holds the mark's position, which keeps the sort stable. */
static void sort_marks(int32_t *marks, size_t count, buffer *scratch) {
    buffer_truncate(scratch, 0);
    uint64_t *keys = buffer_extend(scratch, count * sizeof *keys);
    if (!keys)
        return;
    for (size_t i = 0; i < count; i++)
        keys[i] = combining_class(marks[i]) << 56 | (uint64_t)i << 24 | (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & 0xFFFFFF);
}

/* Appends the run, composed, and empties it. */
static void flush(buffer *out, combining_run *pending) {
    int32_t *code_points = (int32_t *)pending->code_points.data;
    const size_t count = pending->code_points.length / sizeof *code_points;
    if (count == 0)
        return;
    for (size_t first = 0, end; first < count; first = end + 1) {
        for (end = first; end < count && combining_class(code_points[end]) > 0;)
            end++;
        if (end - first > 1)
            sort_marks(code_points + first, end - first, &pending->sort_keys);
    }
    const utf8proc_ssize_t n_bytes =
        utf8proc_reencode(code_points, (utf8proc_ssize_t)count, UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    buffer_append(out, code_points, (size_t)n_bytes);
    buffer_truncate(&pending->code_points, 0);
}

static void add_decomposed(combining_run *pending, uint32_t code_point) {
    int32_t parts[MAX_DECOMPOSITION];
    const utf8proc_ssize_t n_parts = utf8proc_decompose_char(
        (int32_t)code_point, parts, MAX_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
    buffer_append(&pending->code_points, parts, (size_t)n_parts * sizeof *parts);
}

/* The length of the ASCII at the text's start, less the last byte if something else follows it. */
static size_t ascii_length(text_view text) {
    size_t length = 0;
    while (length < text.length && (uint8_t)text.bytes[length] < 0x80)
        length++;
    return length - (length > 0 && length < text.length);
}

gloam_status normalizer_append_nfc(buffer *out, text_view text, gloam_error *error) {
    combining_run pending = {0};
    while (text.length > 0) {
        const size_t n_ascii = ascii_length(text);
        const utf8_character next = utf8_read(text.bytes, text.length);
        const size_t length = n_ascii > 0 ? n_ascii : next.length;
        const bool is_copied = n_ascii > 0 || next.state != UTF8_VALID;
        if (is_copied || next.code_point < FIRST_MARK || next.code_point == HANGUL_TRAILING_BASE)
            flush(out, &pending);
        if (is_copied)
            buffer_append(out, text.bytes, length);
        else
            add_decomposed(&pending, next.code_point);
        text = view_from(text, length);
    }
    flush(out, &pending);
    out->failed |= pending.code_points.failed || pending.sort_keys.failed;
    buffer_free(&pending.code_points);
    buffer_free(&pending.sort_keys);
    return buffer_status(out, error);
}
