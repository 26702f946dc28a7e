#include "cli/arguments/value.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

static gloam_status parse_integer(int64_t *integer, const flag *f, text_view text,
                                  gloam_error *error) {
    if (view_equals(text, view_of("auto")) && strstr(f->value, "auto")) {
        *integer = -1;
        return GLOAM_OK;
    }
    char *end;
    errno = 0;
    *integer = strtoll(text.bytes, &end, 10);
    if (text.length == 0 || end != text.bytes + text.length || errno != 0 ||
        (double)*integer < f->min || (double)*integer > f->max)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "%s needs a whole number from %.0f to %.0f, not '%.*s'", f->name, f->min,
                    f->max, (int)text.length, text.bytes);
    return GLOAM_OK;
}

static gloam_status parse_real(float *real, const flag *f, const char *text, gloam_error *error) {
    char *end;
    *real = strtof(text, &end);
    if (end == text || *end || !(*real >= f->min && *real <= f->max))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s needs a number from %g to %g, not '%s'", f->name,
                    f->min, f->max, text);
    return GLOAM_OK;
}

static gloam_status parse_size(size_t *bytes, const flag *f, const char *text, double kilo,
                               gloam_error *error) {
    static const char units[] = "KMGT";
    char *unit;
    const double number = strtod(text, &unit);
    const char *found = *unit ? strchr(units, toupper((unsigned char)*unit)) : NULL;
    const bool has_unit =
        found && (!unit[1] || strcasecmp(unit + 1, "B") == 0 || strcasecmp(unit + 1, "iB") == 0);
    const double size = has_unit ? number * pow(kilo, (double)(found - units + 1)) : 0;
    if (!(size >= 1 && size < 1e18))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s needs a size such as 500M or 14G, not '%s'",
                    f->name, text);
    *bytes = (size_t)size;
    return GLOAM_OK;
}

static gloam_status check_room(size_t count, const flag *f, gloam_error *error) {
    if (count == MAX_LIST_ITEMS)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s takes at most %d values", f->name,
                    MAX_LIST_ITEMS);
    return GLOAM_OK;
}

static gloam_status parse_numbers(number_list *list, const flag *f, const char *text,
                                  gloam_error *error) {
    do {
        const text_view item = {text, strcspn(text, ",")};
        int64_t number;
        TRY(check_room(list->count, f, error));
        TRY(parse_integer(&number, f, item, error));
        list->items[list->count++] = (int32_t)number;
        text += item.length;
    } while (*text++);
    return GLOAM_OK;
}

bool value_is_among(text_view text, const char *words, bool any_case) {
    int (*compare)(const char *, const char *, size_t) = any_case ? strncasecmp : strncmp;
    do {
        const size_t length = strcspn(words, "|");
        if (length == text.length && compare(words, text.bytes, length) == 0)
            return true;
        words += length;
    } while (*words++);
    return false;
}

static gloam_status check_choice(const flag *f, const char *text, gloam_error *error) {
    if (value_is_among(view_of(text), f->value, f->any_case))
        return GLOAM_OK;
    return FAIL(error, GLOAM_ERROR_INPUT, "%s needs one of %s, not '%s'", f->name, f->value, text);
}

gloam_status value_store(options *into, const flag *f, const char *text, gloam_error *error) {
    void *field = (char *)into + f->offset;
    text_list *texts = field;
    int64_t integer;
    switch (f->kind) {
    case FLAG_SWITCH: *(bool *)field = true; break;
    case FLAG_TEXT: *(const char **)field = text; break;
    case FLAG_CHOICE: *(const char **)field = text; return check_choice(f, text, error);
    case FLAG_TEXTS:
        TRY(check_room(texts->count, f, error));
        texts->items[texts->count++] = text;
        break;
    case FLAG_INTEGER:
        TRY(parse_integer(&integer, f, view_of(text), error));
        *(int32_t *)field = (int32_t)integer;
        break;
    case FLAG_LONG: return parse_integer(field, f, view_of(text), error);
    case FLAG_REAL: return parse_real(field, f, text, error);
    case FLAG_MEMORY: return parse_size(field, f, text, 1024, error);
    case FLAG_STORAGE: return parse_size(field, f, text, strchr(text, 'i') ? 1024 : 1000, error);
    case FLAG_NUMBERS: return parse_numbers(field, f, text, error);
    }
    return GLOAM_OK;
}
