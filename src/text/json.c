#include "text/json.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/utf8.h"

/* U+FDD0, a noncharacter that Unicode sets aside for such use. */
#define BIG_INTEGER_MARK "\xEF\xB7\x90"

text_view view_of_json(const json_t *string) {
    if (!json_is_string(string))
        return view_of("");
    return (text_view){json_string_value(string), json_string_length(string)};
}

json_t *json_of_view(text_view text) {
    return json_stringn(text.bytes, text.length);
}

json_t *json_of_any_bytes(text_view bytes) {
    buffer text = {0};
    utf8_stream decoder = {0};
    utf8_stream_add(&text, &decoder, bytes);
    utf8_stream_finish(&text, &decoder);
    json_t *string = text.failed ? NULL : json_of_view(view_of_buffer(&text));
    buffer_free(&text);
    return string;
}

json_t *member_of(const json_t *object, const char *key) {
    json_t *member = json_object_get(object, key);
    return json_is_null(member) ? NULL : member;
}

gloam_status read_switch(bool *on, const json_t *object, const char *key, gloam_error *error) {
    const json_t *value = member_of(object, key);
    if (value && !json_is_boolean(value))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s must be true or false", key);
    if (value)
        *on = json_is_true(value);
    return GLOAM_OK;
}

gloam_status set_member(json_t *object, const char *key, json_t *taken, gloam_error *error) {
    return json_object_set_new(object, key, taken) == 0 ? GLOAM_OK : FAIL_MEMORY(error);
}

gloam_status append_item(json_t *array, json_t *taken, gloam_error *error) {
    return json_array_append_new(array, taken) == 0 ? GLOAM_OK : FAIL_MEMORY(error);
}

bool member_is(const json_t *object, const char *key, const char *text) {
    return view_equals(view_of_json(json_object_get(object, key)), view_of(text));
}

static bool is_big_integer(const char *text, size_t length) {
    const char first_digit = text[text[0] == '-'];
    if (first_digit < '1' || first_digit > '9')
        return false;
    char *end;
    errno = 0;
    (void)strtoll(text, &end, 10);
    return errno == ERANGE && end == text + length;
}

bool python_json_is_text(const json_t *value) {
    const text_view text = view_of_json(value), mark = view_of(BIG_INTEGER_MARK);
    return json_is_string(value) &&
           !(view_starts_with(text, mark) &&
             is_big_integer(text.bytes + mark.length, text.length - mark.length));
}

double python_json_number(const json_t *value) {
    if (json_is_string(value) && !python_json_is_text(value))
        return strtod(json_string_value(value) + strlen(BIG_INTEGER_MARK), NULL);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

/* The length of the string, the number or else the one byte that the text starts with. */
static size_t lexeme_length(text_view text) {
    if (text.bytes[0] != '"') {
        const size_t number = strspn(text.bytes, "+-.0123456789Ee");
        return number > 0 ? number : 1;
    }
    for (size_t at = 1; at < text.length; at += text.bytes[at] == '\\' ? 2 : 1)
        if (text.bytes[at] == '"')
            return at + 1;
    return text.length;
}

typedef enum { NO_SURROGATE, HIGH_SURROGATE, LOW_SURROGATE } surrogate;

enum { ESCAPE_BYTES = sizeof "\\uD83D" - 1 };

/* Which half of a surrogate pair the NUL-terminated text starts with, as an escape. */
static surrogate surrogate_at(const char *text) {
    if (text[0] != '\\' || text[1] != 'u' || tolower((uint8_t)text[2]) != 'd')
        return NO_SURROGATE;
    for (int i = 3; i < ESCAPE_BYTES; i++)
        if (!isxdigit((uint8_t)text[i]))
            return NO_SURROGATE;
    const int digit = tolower((uint8_t)text[3]);
    return digit < '8' ? NO_SURROGATE : digit < 'c' ? HIGH_SURROGATE : LOW_SURROGATE;
}

static void replace_lone_surrogates(char *text) {
    while ((text = strchr(text, '\\')) && text[1]) {
        const surrogate half = surrogate_at(text);
        const bool is_pair =
            half == HIGH_SURROGATE && surrogate_at(text + ESCAPE_BYTES) == LOW_SURROGATE;
        if (half != NO_SURROGATE && !is_pair)
            memmove(text + 2, (const char[]){'F', 'F', 'F', 'D'}, 4);
        text += is_pair ? 2 * ESCAPE_BYTES : 2;
    }
}

/* Rewrites what Python reads and jansson refuses: big integers and lone surrogates. */
static void repair(buffer *repaired, text_view text) {
    buffer terminated = {0};
    buffer_append(&terminated, text.bytes, text.length);
    if (terminated.data)
        replace_lone_surrogates(terminated.data);
    for (text = view_of_buffer(&terminated); text.length > 0;) {
        const size_t length = lexeme_length(text);
        const char *after = text.bytes + length;
        /* In place of a key it must stay a fault. */
        const bool is_big =
            is_big_integer(text.bytes, length) && after[strspn(after, " \t\r\n")] != ':';
        buffer_append_text(repaired, is_big ? "\"" BIG_INTEGER_MARK : "");
        buffer_append(repaired, text.bytes, length);
        buffer_append_text(repaired, is_big ? "\"" : "");
        text = view_from(text, length);
    }
    buffer_free(&terminated);
}

gloam_status python_json_read(json_t **value, text_view text, gloam_error *error) {
    const size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL;
    json_error_t fault;
    *value = json_loadb(text.bytes, text.length, flags, &fault);
    if (!*value && (json_error_code(&fault) == json_error_numeric_overflow ||
                    view_contains(text, "\\ud") || view_contains(text, "\\uD"))) {
        buffer repaired = {0};
        repair(&repaired, text);
        *value = json_loadb(buffer_text(&repaired), repaired.length, flags, &fault);
        buffer_free(&repaired);
    }
    if (!*value)
        return FAIL(error, GLOAM_ERROR_INPUT, "invalid JSON on line %d, around column %d: %s",
                    fault.line, fault.column, fault.text);
    return GLOAM_OK;
}

void json_count_values(json_counts *counts, text_view text) {
    counts->n_values++;
    for (size_t at = 0; at < text.length; at++) {
        const char byte = text.bytes[at];
        if (byte == '"')
            at += lexeme_length(view_from(text, at)) - 1;
        counts->n_containers += byte == '{' || byte == '[';
        counts->n_values += byte == '{' || byte == '[' || byte == ',';
    }
}

void python_json_escape(buffer *out, text_view text) {
    static const char escaped[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    size_t n_written = 0;
    for (size_t i = 0; i < text.length; i++) {
        const uint8_t byte = (uint8_t)text.bytes[i];
        if (byte >= 0x20 && byte != '"' && byte != '\\')
            continue;
        buffer_append(out, text.bytes + n_written, i - n_written);
        n_written = i + 1;
        const char *found = memchr(escaped, byte, sizeof escaped - 1);
        if (found)
            buffer_append(out, (char[]){'\\', letters[found - escaped]}, 2);
        else
            buffer_format(out, "\\u%04x", byte);
    }
    buffer_append(out, text.bytes + n_written, text.length - n_written);
}

static void write_string(buffer *out, text_view text) {
    buffer_append_text(out, "\"");
    python_json_escape(out, text);
    buffer_append_text(out, "\"");
}

/* Whether that many decimals can spell the number. Doubles lie twice as far apart above a power of
 * two as below it, so the nearest spelling may fail where the next one up does not. */
static bool spell(char scientific[static 32], double real, int decimals) {
    snprintf(scientific, 32, "%.*e", decimals, real);
    char *last_digit = strchr(scientific, 'e') - 1;
    if (strtod(scientific, NULL) != real && *last_digit != '9')
        ++*last_digit;
    return strtod(scientific, NULL) == real;
}

/* The fewest digits that read back as `real`, in positional form from 1e-4 up to 1e16. */
static void write_real(buffer *out, double real) {
    char scientific[32];
    int decimals = 0;
    while (!spell(scientific, real, decimals))
        decimals++;
    const int exponent = (int)strtol(strchr(scientific, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        buffer_append_text(out, scientific);
    else
        buffer_format(out, "%.*f", decimals > exponent ? decimals - exponent : 1, real);
}

static void write_array(buffer *out, json_t *array, size_t max_length) {
    buffer_append_text(out, "[");
    for (size_t i = 0; i < json_array_size(array) && out->length <= max_length; i++) {
        buffer_append_text(out, i > 0 ? ", " : "");
        python_json_write_until(out, json_array_get(array, i), max_length);
    }
    buffer_append_text(out, "]");
}

static void write_object(buffer *out, json_t *object, size_t max_length) {
    const char *key, *separator = "";
    json_t *member;
    buffer_append_text(out, "{");
    json_object_foreach(object, key, member) {
        if (out->length > max_length)
            break;
        buffer_append_text(out, separator);
        write_string(out, view_of(key));
        buffer_append_text(out, ": ");
        python_json_write_until(out, member, max_length);
        separator = ", ";
    }
    buffer_append_text(out, "}");
}

void python_json_write_until(buffer *out, json_t *value, size_t max_length) {
    switch (json_typeof(value)) {
    case JSON_OBJECT: write_object(out, value, max_length); break;
    case JSON_ARRAY: write_array(out, value, max_length); break;
    case JSON_STRING:
        if (python_json_is_text(value))
            write_string(out, view_of_json(value));
        else
            buffer_append_text(out, json_string_value(value) + strlen(BIG_INTEGER_MARK));
        break;
    case JSON_INTEGER:
        buffer_format(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
        break;
    case JSON_REAL: write_real(out, json_real_value(value)); break;
    case JSON_TRUE: buffer_append_text(out, "true"); break;
    case JSON_FALSE: buffer_append_text(out, "false"); break;
    case JSON_NULL: buffer_append_text(out, "null"); break;
    }
}

void python_json_write(buffer *out, json_t *value) {
    python_json_write_until(out, value, SIZE_MAX);
}
