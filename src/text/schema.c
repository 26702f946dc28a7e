#include "text/schema.h"

#include <math.h>
#include <stdio.h>

#include "base/sizes.h"

enum {
    MAX_DEPTH = 64,
    MAX_SUBSCHEMAS = 1 << 16,
    MAX_CHOICES = 1000,
    MAX_DIGITS = 15,
    MAX_INDENT = 40
};

/* After a failure every term is TERM_NEVER, so the status is checked once, at the end. */
typedef struct {
    grammar *grammar;
    json_t *root;
    json_t *referred; /* by reference: its term, and n_containers while it is being compiled */
    int depth, n_containers, n_subschemas;
    term space, comma, colon, digit, character, anything;
    gloam_status status;
    gloam_error *error;
} compiler;

static term compile(compiler *, json_t *schema);

static term refuse(compiler *c, const char *what, const char *why) {
    if (c->status == GLOAM_OK)
        c->status = FAIL(c->error, GLOAM_ERROR_INPUT, "%s %s", what, why);
    return TERM_NEVER;
}

static term word(const compiler *c, const char *text) {
    return grammar_text(c->grammar, view_of(text));
}

static term chain(const compiler *c, const term *parts, size_t n_parts) {
    term rest = TERM_EMPTY;
    while (n_parts > 0)
        rest = grammar_then(c->grammar, parts[--n_parts], rest);
    return rest;
}

#define CHAIN(c, ...)                                                                              \
    chain(c, (const term[]){__VA_ARGS__}, sizeof((const term[]){__VA_ARGS__}) / sizeof(term))

static term optional(const compiler *c, term item) {
    return grammar_either(c->grammar, item, TERM_EMPTY);
}

static term literal(const compiler *c, json_t *value) {
    buffer text = {0};
    python_json_write(&text, value);
    const term spelt = text.failed ? TERM_NEVER : grammar_text(c->grammar, view_of_buffer(&text));
    buffer_free(&text);
    return spelt;
}

/* One character of a string: valid UTF-8, or an escape that is no surrogate. */
static term character(const compiler *c) {
    static const uint8_t forms[][5] = {/* ranges of the first and second bytes, and bytes after */
                                       {0xC2, 0xDF, 0x80, 0xBF, 0}, {0xE0, 0xE0, 0xA0, 0xBF, 1},
                                       {0xE1, 0xEC, 0x80, 0xBF, 1}, {0xED, 0xED, 0x80, 0x9F, 1},
                                       {0xEE, 0xEF, 0x80, 0xBF, 1}, {0xF0, 0xF0, 0x90, 0xBF, 2},
                                       {0xF1, 0xF3, 0x80, 0xBF, 2}, {0xF4, 0xF4, 0x80, 0x8F, 2}};
    grammar *g = c->grammar;
    const term hex = grammar_one_of(g, "0123456789abcdefABCDEF");
    const term code =
        CHAIN(c, word(c, "u"), grammar_one_of(g, "0123456789abcefABCEF"), hex, hex, hex);
    term any = CHAIN(c, word(c, "\\"), grammar_either(g, grammar_one_of(g, "\"\\/bfnrt"), code));
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        const uint8_t *form = forms[i];
        const term tail = grammar_repeat(g, grammar_range(g, 0x80, 0xBF), form[4], form[4]);
        any = grammar_either(
            g,
            CHAIN(c, grammar_range(g, form[0], form[1]), grammar_range(g, form[2], form[3]), tail),
            any);
    }
    any = grammar_either(g, grammar_range(g, ']', 0x7F), any);
    any = grammar_either(g, grammar_range(g, '#', '['), any);
    return grammar_either(g, grammar_one_of(g, " !"), any);
}

static double bound(const json_t *schema, const char *key, double otherwise) {
    const double limit = python_json_number(json_object_get(schema, key));
    return isnan(limit) ? otherwise : limit;
}

typedef struct {
    int32_t least, most;
} count_range;

static count_range counts_of(const json_t *schema, const char *least, const char *most) {
    return (count_range){(int32_t)fmin(fmax(ceil(bound(schema, least, 0)), 0), UNBOUNDED),
                         (int32_t)fmin(fmax(floor(bound(schema, most, UNBOUNDED)), -1), UNBOUNDED)};
}

typedef struct {
    double least, above, most, below;
} number_range;

/* Draft 4 and OpenAPI 3.0 make a bound exclusive with a flag. */
static number_range range_of(const json_t *schema) {
    const double least = bound(schema, "minimum", -INFINITY),
                 most = bound(schema, "maximum", INFINITY);
    const bool skips_least = json_is_true(json_object_get(schema, "exclusiveMinimum")),
               skips_most = json_is_true(json_object_get(schema, "exclusiveMaximum"));
    return (number_range){least, bound(schema, "exclusiveMinimum", skips_least ? least : -INFINITY),
                          most, bound(schema, "exclusiveMaximum", skips_most ? most : INFINITY)};
}

static term string(compiler *c, const json_t *schema) {
    const count_range length = counts_of(schema, "minLength", "maxLength");
    const term characters = grammar_repeat(c->grammar, c->character, length.least, length.most);
    return CHAIN(c, word(c, "\""), characters, word(c, "\""));
}

/* Runs of n digits from `low` to `high`. */
static term digits_between(const compiler *c, const char *low, const char *high, int32_t n) {
    grammar *g = c->grammar;
    if (strspn(low, "0") >= (size_t)n && strspn(high, "9") >= (size_t)n)
        return grammar_repeat(g, c->digit, n, n);
    if (*low == *high)
        return grammar_then(g, grammar_range(g, *low, *low),
                            digits_between(c, low + 1, high + 1, n - 1));
    const term first = grammar_then(g, grammar_range(g, *low, *low),
                                    digits_between(c, low + 1, "999999999999999", n - 1));
    const term middle = grammar_then(g, grammar_range(g, *low + 1, *high - 1),
                                     grammar_repeat(g, c->digit, n - 1, n - 1));
    const term last = grammar_then(g, grammar_range(g, *high, *high),
                                   digits_between(c, "000000000000000", high + 1, n - 1));
    return grammar_either(g, first, grammar_either(g, middle, last));
}

/* The whole numbers from `least` to `most` that have no sign. */
static term naturals(const compiler *c, double least, double most) {
    term any = TERM_NEVER;
    for (int32_t n = 1; n <= MAX_DIGITS; n++) {
        const double from = fmax(least, n > 1 ? pow(10, n - 1) : 0),
                     to = fmin(most, pow(10, n) - 1);
        if (from > to)
            continue;
        char low[32], high[32];
        snprintf(low, sizeof low, "%lld", (long long)from);
        snprintf(high, sizeof high, "%lld", (long long)to);
        any = grammar_either(c->grammar, digits_between(c, low, high, n), any);
    }
    return any;
}

/* Magnitudes from `least` to `most` that have this whole part, and up to six decimals. */
static term part_of_unit(const compiler *c, double whole, double least, double most) {
    term fraction = TERM_NEVER;
    for (int32_t n = 1; n <= 6 && whole < 1e9; n++) {
        const double scale = pow(10, n), start = whole * scale;
        double from = fmax(floor(least * scale), start),
               to = fmin(ceil(most * scale), start + scale - 1);
        from += from / scale < least;
        to -= to / scale > most;
        if (from > to)
            continue;
        char low[32], high[32];
        snprintf(low, sizeof low, "%0*lld", n, (long long)(from - start));
        snprintf(high, sizeof high, "%0*lld", n, (long long)(to - start));
        fraction = grammar_either(c->grammar, digits_between(c, low, high, n), fraction);
    }
    return CHAIN(c, naturals(c, whole, whole), word(c, "."), fraction);
}

/* The numbers between a bound and the next whole number, of those from `least` to `most`. */
static term beside_bound(const compiler *c, double limit, double least, double most) {
    if (limit == floor(limit))
        return TERM_NEVER;
    return limit > 0 ? part_of_unit(c, floor(limit), least, most)
                     : CHAIN(c, word(c, "-"), part_of_unit(c, floor(-limit), -most, -least));
}

/* Within bounds there is no exponent. */
static term number(const compiler *c, const json_t *schema, bool is_whole) {
    grammar *g = c->grammar;
    const number_range range = range_of(schema);
    const double least = range.least, above = range.above, most = range.most, below = range.below;
    const double low = ceil(fmax(least, above)), high = floor(fmin(most, below));
    const double first = low + (low == above), last = high - (high == below);
    const term minus = word(c, "-"), point = word(c, ".");
    const term whole = grammar_either(g, naturals(c, first, last),
                                      CHAIN(c, minus, naturals(c, fmax(-last, 1), -first)));
    if (is_whole)
        return whole;
    if (isinf(low) && isinf(high)) {
        const term exponent =
            CHAIN(c, grammar_one_of(g, "eE"), optional(c, grammar_one_of(g, "+-")),
                  grammar_repeat(g, c->digit, 1, 2));
        const term fraction = CHAIN(c, point, grammar_repeat(g, c->digit, 1, MAX_DIGITS));
        return CHAIN(c, optional(c, minus), naturals(c, 0, INFINITY), optional(c, fraction),
                     optional(c, exponent));
    }
    const term start = grammar_either(g, naturals(c, low, high - 1),
                                      CHAIN(c, minus, naturals(c, -high, -low - 1)));
    const double lowest = fmax(least, nextafter(above, INFINITY)),
                 highest = fmin(most, nextafter(below, -INFINITY));
    const term edges = grammar_either(g, beside_bound(c, fmax(least, above), lowest, highest),
                                      beside_bound(c, fmin(most, below), lowest, highest));
    return grammar_either(g, grammar_either(g, whole, edges),
                          CHAIN(c, start, point, grammar_repeat(g, c->digit, 0, MAX_DIGITS - 1),
                                grammar_range(g, '1', '9')));
}

static term inner(compiler *c, json_t *schema) {
    c->n_containers++;
    const term value = compile(c, schema);
    c->n_containers--;
    return value;
}

/* From `least` to `most` items with commas, and the closing bracket. */
static term list(const compiler *c, term item, int32_t least, int32_t most, const char *bracket) {
    grammar *g = c->grammar;
    const term others = grammar_repeat(g, CHAIN(c, c->comma, item), MAX(least - 1, 0), most - 1);
    return grammar_either(g, CHAIN(c, item, others, c->space, word(c, bracket)),
                          least == 0 && most >= 0 ? word(c, bracket) : TERM_NEVER);
}

static term array(compiler *c, const json_t *schema) {
    const json_t *leading = json_object_get(schema, "prefixItems");
    const int32_t n_leading = (int32_t)json_array_size(leading);
    const count_range n_items = counts_of(schema, "minItems", "maxItems");
    const int32_t least = n_items.least, most = n_items.most;
    const term item = inner(c, json_object_get(schema, "items"));
    if (n_leading == 0)
        return CHAIN(c, word(c, "["), c->space, list(c, item, least, most, "]"));
    const term others = grammar_repeat(c->grammar, CHAIN(c, c->comma, item),
                                       MAX(least - n_leading, 0), most - n_leading);
    term rest = CHAIN(c, others, c->space, word(c, "]"));
    for (int32_t i = n_leading - 1; i >= 0; i--)
        rest = CHAIN(c, i > 0 ? c->comma : c->space, inner(c, json_array_get(leading, i)), rest);
    return CHAIN(c, word(c, "["), rest);
}

/* The properties, then what is required beyond them: `names` lists them, and `required` is a set.
 */
static term named_members(compiler *c, const json_t *schema, const json_t *names,
                          const json_t *required) {
    grammar *g = c->grammar;
    const bool has_others =
        json_array_size(names) > json_object_size(json_object_get(schema, "properties"));
    const term other =
        has_others ? inner(c, json_object_get(schema, "additionalProperties")) : TERM_NEVER;
    term first = word(c, "}"), later = CHAIN(c, c->space, first); /* with and without a comma */
    for (size_t i = json_array_size(names); i-- > 0;) {
        json_t *name = json_array_get(names, i);
        json_t *value =
            json_object_get(json_object_get(schema, "properties"), json_string_value(name));
        const term meaning = value ? inner(c, value) : other;
        const term present = CHAIN(c, literal(c, name), c->colon, meaning, later);
        const bool is_required = json_object_get(required, json_string_value(name));
        first = grammar_either(g, present, is_required ? TERM_NEVER : first);
        later = grammar_either(g, CHAIN(c, c->comma, present), is_required ? TERM_NEVER : later);
    }
    return first;
}

static term object(compiler *c, const json_t *schema) {
    json_t *properties = json_object_get(schema, "properties"),
           *listed = json_object_get(schema, "required");
    json_t *names = json_array(), *required = json_object(), *value;
    const char *key;
    bool failed = !names || !required;
    json_object_foreach(properties, key, value) {
        failed |= json_array_append_new(names, json_string(key)) != 0;
    }
    for (size_t i = 0; i < json_array_size(listed); i++) {
        const json_t *name = json_array_get(listed, i);
        key = view_of_json(name).bytes;
        if (!python_json_is_text(name) || strlen(key) < json_string_length(name))
            refuse(c, "required", "must list names, as strings without NUL");
        if (!json_object_get(properties, key) && !json_object_get(required, key))
            failed |= json_array_append_new(names, json_string(key)) != 0;
        failed |= json_object_set(required, key, json_true()) != 0;
    }
    term members;
    if (json_array_size(names) > 0) {
        members = named_members(c, schema, names, required);
    } else {
        const term meaning = inner(c, json_object_get(schema, "additionalProperties"));
        members = list(c, CHAIN(c, string(c, NULL), c->colon, meaning), 0, UNBOUNDED, "}");
    }
    json_decref(names);
    json_decref(required);
    return failed ? refuse(c, "it", "is too large") : CHAIN(c, word(c, "{"), c->space, members);
}

static term of_types(compiler *c, const json_t *schema, unsigned types) {
    grammar *g = c->grammar;
    term any = types & MAY_BE_NULL ? word(c, "null") : TERM_NEVER;
    if (types & MAY_BE_BOOLEAN)
        any = grammar_either(g, grammar_either(g, word(c, "true"), word(c, "false")), any);
    if (types & (MAY_BE_INTEGER | MAY_BE_NUMBER))
        any = grammar_either(g, number(c, schema, !(types & MAY_BE_NUMBER)), any);
    if (types & MAY_BE_STRING)
        any = grammar_either(g, string(c, schema), any);
    if (types & MAY_BE_ARRAY)
        any = grammar_either(g, array(c, schema), any);
    return types & MAY_BE_OBJECT ? grammar_either(g, object(c, schema), any) : any;
}

static bool shapes_containers(const json_t *schema) {
    static const char *const keys[] = {"properties", "required",    "additionalProperties",
                                       "items",      "prefixItems", "minItems",
                                       "maxItems"};
    bool shapes = false;
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        shapes |= json_object_get(schema, keys[i]) != NULL;
    return shapes;
}

/* A listed value, if the schema's other keywords allow it. */
static term choice(compiler *c, json_t *value, const json_t *schema, unsigned types) {
    const number_range range = range_of(schema);
    const count_range length = counts_of(schema, "minLength", "maxLength");
    const double number = python_json_number(value);
    const text_view text = view_of_json(value);
    int32_t n_characters = 0;
    for (size_t i = 0; i < text.length; i++)
        n_characters += (text.bytes[i] & 0xC0) != 0x80;
    if (!(schema_types_of_value(value) & types) || number < range.least || number <= range.above ||
        number > range.most || number >= range.below ||
        (python_json_is_text(value) && (n_characters < length.least || n_characters > length.most)))
        return TERM_NEVER;
    if ((json_is_object(value) || json_is_array(value)) && shapes_containers(schema))
        return refuse(c, "a listed object or array", "cannot be enforced beside other constraints");
    return literal(c, value);
}

static term choices(compiler *c, const json_t *schema, unsigned types) {
    const json_t *values = json_object_get(schema, "enum");
    json_t *only = json_object_get(schema, "const");
    if (json_array_size(values) > MAX_CHOICES)
        return refuse(c, "enum", "has more than 1000 values");
    term any = values ? TERM_NEVER : choice(c, only, schema, types);
    for (size_t i = 0; i < json_array_size(values); i++)
        if (!only || json_equal(only, json_array_get(values, i)))
            any = grammar_either(c->grammar, choice(c, json_array_get(values, i), schema, types),
                                 any);
    return any;
}

static term reference(compiler *c, const json_t *schema) {
    const char *path = view_of_json(json_object_get(schema, "$ref")).bytes;
    json_t *target = schema_referred_to(schema, c->root),
           *known = json_object_get(c->referred, path);
    if (!target)
        return refuse(c, "$ref", "must lead to a member of this schema, as #/$defs/name does");
    const json_t *opened_in = json_array_get(known, 1);
    if (opened_in && json_integer_value(opened_in) == c->n_containers)
        return refuse(c, "$ref", "leads to itself");
    if (known)
        return (term)json_integer_value(json_array_get(known, 0));
    const term declared = grammar_declare(c->grammar);
    known = json_pack("[ii]", declared, c->n_containers);
    if (json_object_set_new(c->referred, path, known) != 0)
        return refuse(c, "it", "is too large");
    const term meaning = compile(c, target);
    grammar_define(c->grammar, declared, meaning);
    json_array_remove(known, 1);
    return meaning == TERM_NEVER ? refuse(c, "$ref", "leads to a schema that nothing matches")
                                 : declared;
}

static const char *first_present(const json_t *schema, const char *const *keys) {
    while (*keys &&
           (!json_object_get(schema, *keys) || json_is_false(json_object_get(schema, *keys))))
        keys++;
    return *keys;
}

/* Whether a "type" beside the member's keyword adds nothing to it. */
static bool keeps_to_type(const compiler *c, const json_t *member, const json_t *schema) {
    const json_t *target = schema_referred_to(member, c->root);
    const unsigned types = schema_stated_types(target ? target : member);
    return !json_object_get(schema, "type") || (types && !(types & ~schema_stated_types(schema)));
}

/* `key` is $ref or a union, which must say all that there is to say. */
static term indirectly(compiler *c, const json_t *schema, const char *key) {
    static const char *const keys[] = {"$ref",
                                       "anyOf",
                                       "oneOf",
                                       "allOf",
                                       "enum",
                                       "const",
                                       "minimum",
                                       "maximum",
                                       "exclusiveMinimum",
                                       "exclusiveMaximum",
                                       "minLength",
                                       "maxLength"};
    const json_t *members = json_object_get(schema, key);
    const bool is_reference = strcmp(key, "$ref") == 0;
    bool is_alone =
        !shapes_containers(schema) && (!is_reference || keeps_to_type(c, schema, schema));
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        is_alone &= strcmp(keys[i], key) == 0 || !json_object_get(schema, keys[i]);
    for (size_t i = 0; i < json_array_size(members); i++)
        is_alone &= keeps_to_type(c, json_array_get(members, i), schema);
    if (!is_alone || (strcmp(key, "allOf") == 0 && json_array_size(members) > 1))
        return refuse(c, key, "cannot be enforced beside other constraints");
    if (is_reference)
        return reference(c, schema);
    term any = TERM_NEVER;
    for (size_t i = json_array_size(members); i-- > 0;)
        any = grammar_either(c->grammar, compile(c, json_array_get(members, i)), any);
    return any;
}

static term keywords(compiler *c, json_t *schema) {
    // clang-format off
    static const char *const unenforced[] = {
        "pattern", "multipleOf", "not", "if", "contains", "uniqueItems", "patternProperties",
        "propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas",
        "dependencies", "$dynamicRef", NULL};
    // clang-format on
    static const char *const indirect[] = {"$ref", "anyOf", "oneOf", "allOf", NULL};
    const char *key = first_present(schema, unenforced);
    if (key)
        return refuse(c, key, "cannot be enforced");
    key = first_present(schema, indirect);
    if (key)
        return indirectly(c, schema, key);
    const unsigned types =
        json_object_get(schema, "type") ? schema_stated_types(schema) : MAY_BE_ANY;
    if (json_object_get(schema, "const") || json_object_get(schema, "enum"))
        return choices(c, schema, types);
    return types ? of_types(c, schema, types) : refuse(c, "type", "names no JSON type");
}

static term compile(compiler *c, json_t *schema) {
    if (c->status != GLOAM_OK || json_is_false(schema))
        return TERM_NEVER;
    if (!schema || json_is_true(schema))
        return c->anything;
    if (!json_is_object(schema))
        return refuse(c, "a schema", "must be an object");
    if (c->depth == MAX_DEPTH || ++c->n_subschemas > MAX_SUBSCHEMAS || c->grammar->terms.failed)
        return refuse(c, "it", "is too large or nested too deeply");
    c->depth++;
    const term value = keywords(c, schema);
    c->depth--;
    return value;
}

gloam_status schema_compile(term *value, grammar *g, json_t *schema, gloam_error *error) {
    compiler c = {.grammar = g, .root = schema, .referred = json_object(), .error = error};
    /* Layout is bounded, or a model could fill its context with it. */
    const term indent = grammar_repeat(g, grammar_one_of(g, " \t"), 0, MAX_INDENT);
    c.space = optional(&c, grammar_either(g, word(&c, " "), CHAIN(&c, word(&c, "\n"), indent)));
    c.comma = CHAIN(&c, word(&c, ","), c.space);
    c.colon = CHAIN(&c, word(&c, ":"), optional(&c, word(&c, " ")));
    c.digit = grammar_range(g, '0', '9');
    c.character = character(&c);
    c.anything = grammar_declare(g);
    grammar_define(g, c.anything, of_types(&c, NULL, MAY_BE_ANY));
    *value = compile(&c, schema);
    json_decref(c.referred);
    TRY(c.status);
    return grammar_begin(g, *value, error);
}
