#include "text/grammar/schema_types.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "base/sizes.h"

enum { N_TYPES = 7 };

static unsigned type_named(const json_t *name) {
    static const char *const names[N_TYPES] = {"null",   "boolean", "integer", "number",
                                               "string", "array",   "object"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcasecmp(view_of_json(name).bytes, names[i]) == 0) /* Gemini's are in capitals. */
            return 1U << i;
    return 0;
}

unsigned schema_stated_types(const json_t *schema) {
    const json_t *type = json_object_get(schema, "type");
    unsigned types = type_named(type);
    for (size_t i = 0; i < MIN(json_array_size(type), N_TYPES); i++)
        types |= type_named(json_array_get(type, i));
    return types & MAY_BE_NUMBER ? types | MAY_BE_INTEGER : types;
}

unsigned schema_types_of_value(const json_t *value) {
    switch (json_typeof(value)) {
    case JSON_OBJECT: return MAY_BE_OBJECT;
    case JSON_ARRAY: return MAY_BE_ARRAY;
    case JSON_TRUE:
    case JSON_FALSE: return MAY_BE_BOOLEAN;
    case JSON_NULL: return MAY_BE_NULL;
    default: break;
    }
    if (python_json_is_text(value))
        return MAY_BE_STRING;
    const double real = json_real_value(value);
    return real == floor(real) ? MAY_BE_INTEGER : MAY_BE_NUMBER;
}

/* One step of a JSON Pointer in a URI's fragment, with its escapes: %24, ~0 and ~1. */
static json_t *follow_step(const json_t *from, text_view step) {
    buffer name = {0};
    for (size_t i = 0; i < step.length; i++) {
        const char *at = step.bytes + i;
        char byte = *at;
        if (byte == '%' && i + 2 < step.length && isxdigit((uint8_t)at[1]) &&
            isxdigit((uint8_t)at[2])) {
            byte = (char)strtol((char[]){at[1], at[2], 0}, NULL, 16);
            i += 2;
        } else if (byte == '~' && i + 1 < step.length && (at[1] == '0' || at[1] == '1')) {
            byte = step.bytes[++i] == '0' ? '~' : '/';
        }
        buffer_append(&name, &byte, 1);
    }
    const char *text = buffer_text(&name);
    const bool is_index = name.length > 0 && strspn(text, "0123456789") == name.length;
    json_t *found = json_is_array(from) && is_index ? json_array_get(from, strtoul(text, NULL, 10))
                                                    : json_object_getn(from, text, name.length);
    buffer_free(&name);
    return found;
}

json_t *schema_referred_to(const json_t *schema, const json_t *root) {
    text_view path = view_of_json(json_object_get(schema, "$ref"));
    if (!view_starts_with(path, view_of("#")))
        return NULL;
    json_t *found = (json_t *)root;
    for (path = view_from(path, 1); found && view_starts_with(path, view_of("/"));) {
        path = view_from(path, 1);
        const size_t length = view_find(path, "/");
        found = follow_step(found, (text_view){path.bytes, length});
        path = view_from(path, length);
    }
    return path.length == 0 ? found : NULL;
}
