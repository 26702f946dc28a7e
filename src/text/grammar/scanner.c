#include "text/grammar/scanner.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/sizes.h"
#include "text/utf8.h"

enum { MAX_DEPTH = 128, MAX_QUOTED_BYTES = 20 };

term scanner_fail(scanner *s, const char *format, ...) {
    if (s->status != GLOAM_OK || s->grammar->failed)
        return TERM_NEVER;
    char what[160];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    const text_view rest = view_from(s->text, s->at);
    size_t length = MIN(view_find(rest, "\n"), MAX_QUOTED_BYTES);
    while (length > 0 && length < rest.length && (rest.bytes[length] & 0xC0) == 0x80)
        length--;
    s->status = length > 0 ? FAIL(s->error, GLOAM_ERROR_INPUT, "%s, at byte %zu (\"%.*s\")", what,
                                  s->at, (int)length, rest.bytes)
                           : FAIL(s->error, GLOAM_ERROR_INPUT, "%s, at byte %zu", what, s->at);
    s->at = s->text.length;
    return TERM_NEVER;
}

gloam_status scanner_status(const scanner *s) {
    return s->status != GLOAM_OK ? s->status : grammar_status(s->grammar, s->error);
}

int scanner_peek(const scanner *s) {
    const bool has_more = s->at < s->text.length && !s->grammar->failed && s->status == GLOAM_OK;
    return has_more ? (uint8_t)s->text.bytes[s->at] : -1;
}

bool scanner_sees(const scanner *s, const char *word) {
    return scanner_peek(s) == (uint8_t)word[0] &&
           view_starts_with(view_from(s->text, s->at), view_of(word));
}

bool scanner_takes(scanner *s, const char *word) {
    const bool sees = scanner_sees(s, word);
    s->at += sees ? strlen(word) : 0;
    return sees;
}

void scanner_expect(scanner *s, const char *word) {
    if (!scanner_takes(s, word))
        scanner_fail(s, "%s is missing", word);
}

text_view scanner_word(scanner *s, const char *others) {
    const size_t start = s->at;
    while (scanner_peek(s) > 0 && (isalnum(scanner_peek(s)) || strchr(others, scanner_peek(s))))
        s->at++;
    return (text_view){s->text.bytes + start, s->at - start};
}

uint32_t scanner_character(scanner *s) {
    if (scanner_peek(s) < 0) {
        scanner_fail(s, "it ends too early");
        return 0;
    }
    const utf8_character next = utf8_read(s->text.bytes + s->at, s->text.length - s->at);
    s->at += next.length;
    grammar_spend(s->grammar, 1);
    return next.code_point;
}

static uint32_t read_hex(scanner *s, int least, int most) {
    uint32_t value = 0;
    int n = 0;
    for (; n < most && isxdigit(scanner_peek(s)); n++, s->at++)
        value = 16 * value + (isdigit(scanner_peek(s)) ? 0 : 9) + (scanner_peek(s) & 15);
    if (n < least || value > LAST_CHARACTER)
        scanner_fail(s, "an escape names no character");
    return MIN(value, LAST_CHARACTER);
}

uint32_t scanner_escape(scanner *s) {
    static const char letters[] = "nrtfva0", meanings[] = "\n\r\t\f\v\a";
    if (scanner_takes(s, "u{") || scanner_takes(s, "x{")) {
        const uint32_t value = read_hex(s, 1, 6);
        scanner_expect(s, "}");
        return value;
    }
    const uint32_t c = scanner_character(s);
    if (c == 'x' || c == 'U')
        return c == 'x' ? read_hex(s, 2, 2) : read_hex(s, 8, 8);
    if (c == 'u') {
        const uint32_t unit = read_hex(s, 4, 4);
        if (unit >> 10 != 0xD800 >> 10 || !(scanner_sees(s, "\\ud") || scanner_sees(s, "\\uD")))
            return unit;
        s->at += strlen("\\u");
        return 0x10000 + ((unit & 0x3FF) << 10 | (read_hex(s, 4, 4) & 0x3FF));
    }
    if (c > 0x7F || !isalnum((int)c))
        return c;
    const char *letter = strchr(letters, (int)c);
    if (letter && !(c == '0' && isdigit(scanner_peek(s))))
        return (uint8_t)meanings[letter - letters];
    scanner_fail(s, "\\%c cannot be enforced", (int)c);
    return 0;
}

int32_t scanner_count(scanner *s) {
    int64_t count = -1;
    for (; isdigit(scanner_peek(s)); s->at++)
        count = MIN(10 * MAX(count, 0) + scanner_peek(s) - '0', UNBOUNDED - 1);
    return (int32_t)count;
}

static int32_t spaced_count(scanner *s) {
    scanner_takes(s, " ");
    const int32_t count = scanner_count(s);
    scanner_takes(s, " ");
    return count;
}

bool scanner_quantifier(count_range *counts, scanner *s) {
    const int sign = scanner_peek(s);
    *counts = (count_range){sign == '+', sign == '?' ? 1 : UNBOUNDED};
    if (scanner_takes(s, "?") || scanner_takes(s, "*") || scanner_takes(s, "+"))
        return true;
    const size_t start = s->at;
    if (!scanner_takes(s, "{"))
        return false;
    const int32_t least = spaced_count(s), most = scanner_takes(s, ",") ? spaced_count(s) : least;
    if ((least < 0 && most < 0) || !scanner_takes(s, "}")) {
        s->at = start;
        return false;
    }
    *counts = (count_range){MAX(least, 0), most < 0 ? UNBOUNDED : most};
    if (counts->least > counts->most)
        scanner_fail(s, "a repetition's bounds are out of order");
    return true;
}

void scanner_descend(scanner *s) {
    if (++s->depth > MAX_DEPTH)
        scanner_fail(s, "it is nested more than %d deep", MAX_DEPTH);
}
