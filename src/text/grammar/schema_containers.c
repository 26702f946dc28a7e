#include "text/grammar/schema_containers.h"

#include <math.h>

#include "base/sizes.h"
#include "text/grammar/derivative.h"
#include "text/grammar/regex.h"

enum {
    MAX_PATTERNS = 6,
    MAX_UNORDERED = 128 /* More arguments than this keep the schema's order. */
};

/* A key between tags that no schema lists, as the reader of calls accepts it. */
#define KEY_EDGE "[^\\s<>\"=\\x00-\\x1f]"
#define UNLISTED_KEY KEY_EDGE "([^<>\"=\\x00-\\x1f]{0,98}" KEY_EDGE ")?"

count_range conjunction_counts(const conjunction *all, const char *least, const char *most) {
    double low = 0, high = UNBOUNDED;
    for (int i = 0; i < all->n_schemas; i++) { /* fmax and fmin pass over the NaN of no keyword. */
        low = fmax(low, ceil(python_json_number(json_object_get(all->schemas[i], least))));
        high = fmin(high, floor(python_json_number(json_object_get(all->schemas[i], most))));
    }
    return (count_range){(int32_t)fmin(low, UNBOUNDED - 1), (int32_t)fmax(high, -1)};
}

static term bracketed(const compiler *c, const char *opening, term items, bool may_be_empty,
                      const char *closing) {
    grammar *g = c->grammar;
    const term inside =
        grammar_either(g, CHAIN(g, items, c->space), may_be_empty ? TERM_EMPTY : TERM_NEVER);
    return CHAIN(g, grammar_word(g, opening), c->space, inside, grammar_word(g, closing));
}

/* Between `least` and `most` items, each after a comma. */
static term further(const compiler *c, term item, int32_t least, int32_t most, int32_t n_before) {
    return grammar_repeat(c->grammar, CHAIN(c->grammar, c->comma, item), MAX(least - n_before, 0),
                          most == UNBOUNDED ? most : most - n_before);
}

/* Before draft 2020, a list in "items" was the prefix, and "additionalItems" had the rest. */
static const json_t *prefix_of(const json_t *schema) {
    const json_t *prefix = member_of(schema, "prefixItems");
    return prefix ? prefix : json_object_get(schema, "items");
}

static term item_at(compiler *c, const conjunction *all, size_t index, unsigned types,
                    value_style style) {
    conjunction item = {types, style, .n_schemas = 0};
    for (int i = 0; i < all->n_schemas; i++) {
        const json_t *schema = all->schemas[i], *own = json_array_get(prefix_of(schema), index);
        const json_t *items = member_of(schema, "items");
        own = own ? own : json_is_array(items) ? member_of(schema, "additionalItems") : items;
        conjoin(c, &item, own);
    }
    for (int i = item.n_schemas ? all->n_schemas : 0; i < all->n_schemas; i++)
        conjoin(c, &item, member_of(all->schemas[i], "unevaluatedItems"));
    return c->compile(c, &item);
}

/* Scalars can be compared by their texts, which containers with their layout cannot. */
static term unique_items(compiler *c, const conjunction *all, count_range counts) {
    const term item = item_at(c, all, SIZE_MAX, MAY_BE_SCALAR, STYLE_CANONICAL);
    if (item == TERM_NEVER && item_at(c, all, SIZE_MAX, MAY_BE_ANY, STYLE_JSON) != TERM_NEVER)
        return compiler_refuse(c, "uniqueItems", "cannot be enforced among arrays or objects");
    return grammar_distinct(c->grammar, item, c->comma, MAX(counts.least, 1), counts.most);
}

/* All of a tuple's items are written, as far as maxItems allows. */
term compile_array(compiler *c, const conjunction *all) {
    grammar *g = c->grammar;
    const count_range counts = conjunction_counts(all, "minItems", "maxItems");
    size_t n_leading = 0;
    bool is_unique = false;
    for (int i = 0; i < all->n_schemas; i++) {
        n_leading = MAX(n_leading, json_array_size(prefix_of(all->schemas[i])));
        is_unique |= json_is_true(json_object_get(all->schemas[i], "uniqueItems"));
        if (member_of(all->schemas[i], "contains"))
            return compiler_refuse(c, "contains", "cannot be enforced");
    }
    if (counts.least > counts.most)
        return TERM_NEVER;
    const bool may_be_empty =
        counts.least == 0 && (n_leading == 0 || counts.most == 0 || c->is_probe);
    const int32_t n_first = (int32_t)MIN(MAX(n_leading, 1), (size_t)counts.most);
    if (is_unique && counts.most > 1 && n_leading > 0)
        return compiler_refuse(c, "uniqueItems", "cannot be enforced on a tuple");
    if (is_unique && counts.most > 1)
        return bracketed(c, "[", unique_items(c, all, counts), may_be_empty, "]");
    const term item = item_at(c, all, SIZE_MAX, MAY_BE_ANY, STYLE_JSON);
    term items = n_first > 0 ? further(c, item, counts.least, counts.most, n_first) : TERM_NEVER;
    for (int32_t i = n_first - 1; i >= 0 && grammar_spend(g, 1); i--) {
        items = CHAIN(g, i > 0 ? c->comma : TERM_EMPTY,
                      item_at(c, all, (size_t)i, MAY_BE_ANY, STYLE_JSON), items);
        if (c->is_probe && i >= MAX(counts.least, 1))
            items = grammar_optional(g, items);
    }
    return bracketed(c, "[", items, may_be_empty, "]");
}

typedef struct {
    const conjunction *all;
    const argument_tags *tags; /* NULL for a JSON object. */
    spelling spelling;         /* How keys are spelt. */
    json_t *names;             /* Whether each property is required, in the schema's order. */
    term keys;                 /* What propertyNames allows, or TERM_EMPTY without it. */
    int n_patterns;
    struct {
        term keys;
        const json_t *owner, *value;
    } patterns[MAX_PATTERNS];
} object_shape;

static term quoted(const compiler *c, const object_shape *o, term key) {
    return o->tags ? key : CHAIN(c->grammar, c->quote, key, c->quote);
}

/* Strings that would be read as a number, an array or an object. */
static term lookalikes(grammar *g, unsigned type) {
    term texts;
    const char *pattern = type == MAY_BE_ARRAY ? "[^\\S]*\\[.*"
                          : type == MAY_BE_OBJECT
                              ? "[^\\S]*\\{.*"
                              : "[^\\S]*-?\\d+(\\.\\d+)?([eE][+-]?\\d+)?[^\\S]*";
    regex_compile(&texts, g, view_of(pattern), (regex_options){.dot_takes_all = true}, NULL);
    return texts;
}

/* An unquoted string may not spell a value of another type that the schema then would not allow. */
static term raw_value(compiler *c, const object_shape *o, conjunction *value) {
    static const unsigned others[] = {MAY_BE_INTEGER | MAY_BE_NUMBER, MAY_BE_ARRAY, MAY_BE_OBJECT};
    grammar *g = c->grammar;
    value->style = STYLE_RAW;
    value->types = MAY_BE_STRING;
    term strings = grammar_without(g, c->compile(c, value), o->tags->unreadable);
    for (size_t i = 0; i < COUNT_OF(others) && strings != TERM_NEVER; i++) {
        value->types = others[i];
        const term allowed = c->compile(c, value);
        if (allowed != TERM_NEVER &&
            allowed != c->compile(c, &(conjunction){others[i], STYLE_RAW, .n_schemas = 0}))
            strings = grammar_without(g, strings, lookalikes(g, others[i]));
    }
    value->types = MAY_BE_ANY & ~MAY_BE_STRING;
    return grammar_either(g, c->compile(c, value), strings);
}

/* A member whose key has this name, if any, and matches the patterns whose bits are set. */
static term member(compiler *c, const object_shape *o, term key, const char *name,
                   unsigned matched) {
    conjunction value = {.types = MAY_BE_ANY};
    for (int i = 0; i < o->all->n_schemas; i++) {
        const json_t *schema = o->all->schemas[i];
        const json_t *own =
            name ? json_object_get(json_object_get(schema, "properties"), name) : NULL;
        bool is_additional = !own;
        conjoin(c, &value, own);
        for (int p = 0; p < o->n_patterns; p++)
            if (o->patterns[p].owner == schema && (matched >> p & 1)) {
                conjoin(c, &value, o->patterns[p].value);
                is_additional = false;
            }
        conjoin(c, &value, is_additional ? member_of(schema, "additionalProperties") : NULL);
    }
    for (int i = value.n_schemas ? o->all->n_schemas : 0; i < o->all->n_schemas; i++)
        conjoin(c, &value, member_of(o->all->schemas[i], "unevaluatedProperties"));
    if (key == TERM_NEVER)
        return key;
    if (!o->tags)
        return CHAIN(c->grammar, key, c->colon, c->compile(c, &value));
    return CHAIN(c->grammar, o->tags->before_key, key, o->tags->before_value,
                 raw_value(c, o, &value), o->tags->after_value);
}

static term narrowed_key(const compiler *c, const object_shape *o, term key) {
    return o->keys == TERM_EMPTY ? key : grammar_both(c->grammar, key, o->keys);
}

static term named_member(compiler *c, const object_shape *o, const char *name) {
    const term key = quoted(c, o, grammar_spelled_text(c->grammar, view_of(name), o->spelling));
    unsigned matched = 0;
    for (int p = 0; p < o->n_patterns; p++)
        matched |= (unsigned)(grammar_both(c->grammar, key, o->patterns[p].keys) != TERM_NEVER)
                   << p;
    return member(c, o, narrowed_key(c, o, key), name, matched);
}

/* An object that lists its properties, or patterns for them, gets others only if its schema asks
 * for them. */
static bool takes_additional(const object_shape *o) {
    bool lists = o->n_patterns > 0, asks = false;
    for (int i = 0; i < o->all->n_schemas; i++) {
        const json_t *properties = member_of(o->all->schemas[i], "properties");
        lists |= o->all->style == STYLE_ARGUMENTS ? properties != NULL
                                                  : json_object_size(properties) > 0;
        const json_t *additional = member_of(o->all->schemas[i], "additionalProperties");
        asks |= additional && !json_is_false(additional);
    }
    return asks || !lists;
}

static term unnamed_member(compiler *c, const object_shape *o) {
    grammar *g = c->grammar;
    const bool is_open = takes_additional(o);
    if (!is_open && o->n_patterns == 0)
        return TERM_NEVER;
    term keys = grammar_any_text(g, AS_JSON);
    if (o->tags)
        regex_compile(&keys, g, view_of(UNLISTED_KEY), (regex_options){0}, NULL);
    const size_t mark = grammar_mark(g);
    const char *name;
    const json_t *is_required;
    json_object_foreach(o->names, name, is_required) {
        grammar_push(g, grammar_spelled_text(g, view_of(name), o->spelling));
    }
    keys = narrowed_key(c, o, quoted(c, o, grammar_without(g, keys, grammar_pop_either(g, mark))));
    term any = TERM_NEVER;
    for (unsigned matched = !is_open; matched < 1U << o->n_patterns; matched++) {
        term key = keys;
        for (int p = 0; p < o->n_patterns; p++)
            key = (matched >> p & 1 ? grammar_both : grammar_without)(g, key, o->patterns[p].keys);
        any = grammar_either(g, member(c, o, key, NULL, matched), any);
    }
    return any;
}

static void add_patterns(compiler *c, object_shape *o, const json_t *schema) {
    const char *pattern;
    const json_t *value;
    json_object_foreach(member_of(schema, "patternProperties"), pattern, value) {
        if (o->n_patterns == MAX_PATTERNS)
            compiler_refuse(c, "patternProperties", "has too many patterns");
        if (c->status != GLOAM_OK)
            return;
        term keys;
        c->status = regex_compile(&keys, c->grammar, view_of(pattern),
                                  (regex_options){o->spelling, .searches = true}, c->error);
        if (c->status != GLOAM_OK)
            error_prefix(c->error, "patternProperties");
        o->patterns[o->n_patterns].keys = quoted(c, o, keys);
        o->patterns[o->n_patterns].owner = schema;
        o->patterns[o->n_patterns++].value = value;
    }
}

static void read_shape(compiler *c, object_shape *o) {
    conjunction keys = {MAY_BE_STRING, o->tags ? STYLE_RAW : STYLE_JSON, .n_schemas = 0};
    for (int i = 0; i < o->all->n_schemas; i++) {
        const char *name;
        const json_t *value;
        json_object_foreach(member_of(o->all->schemas[i], "properties"), name, value) {
            if (grammar_spend(c->grammar, 8))
                c->grammar->failed |= json_object_set(o->names, name, json_false()) != 0;
        }
        add_patterns(c, o, o->all->schemas[i]);
        conjoin(c, &keys, member_of(o->all->schemas[i], "propertyNames"));
    }
    for (int i = 0; i < o->all->n_schemas; i++) {
        const json_t *required = json_object_get(o->all->schemas[i], "required");
        for (size_t r = 0; r < json_array_size(required) && grammar_spend(c->grammar, 8); r++) {
            const json_t *name = json_array_get(required, r);
            if (!python_json_is_text(name) ||
                strlen(json_string_value(name)) < json_string_length(name))
                compiler_refuse(c, "required", "must list names, as strings without NUL");
            else
                c->grammar->failed |=
                    json_object_set(o->names, json_string_value(name), json_true()) != 0;
        }
    }
    o->keys = keys.n_schemas > 0 ? c->compile(c, &keys) : TERM_EMPTY;
}

/* The named members as a list, with the last one first. */
static term list_members(compiler *c, const object_shape *o, int32_t *n_required) {
    term list = TERM_EMPTY;
    const char *name;
    const json_t *is_required;
    json_object_foreach(o->names, name, is_required) {
        if (list != TERM_NEVER && c->status == GLOAM_OK && !c->grammar->failed)
            list =
                grammar_item(c->grammar, named_member(c, o, name), json_is_true(is_required), list);
        *n_required += json_is_true(is_required);
    }
    return list;
}

/* At least one of the members, in their order. The choice of the next one comes after a single
 * separator, so that its spaces are not matched once for each member. */
static term in_order(grammar *g, term list, term separator) {
    term next = TERM_NEVER, end = TERM_EMPTY; /* The members from here on, and leaving them out. */
    for (; list >= 0; list = grammar_node(g, list)->key.second) {
        const node_key cell = grammar_node(g, list)->key;
        const term later = grammar_either(g, grammar_then(g, separator, next), end);
        next =
            grammar_either(g, grammar_then(g, cell.first, later), cell.least ? TERM_NEVER : next);
        end = cell.least ? TERM_NEVER : end;
    }
    return next;
}

/* At least one member. Unnamed ones come last; they may repeat a key, so only one is sure to count.
 */
static term members(compiler *c, const object_shape *o, bool *may_be_empty) {
    grammar *g = c->grammar;
    const count_range counts = conjunction_counts(o->all, "minProperties", "maxProperties");
    int32_t n_required = 0;
    const term list = list_members(c, o, &n_required), separator = o->tags ? TERM_EMPTY : c->comma;
    const int32_t n_named = grammar_node(g, list)->key.most;
    if (list == TERM_NEVER || MAX(counts.least, n_required) > counts.most)
        return TERM_NEVER;
    *may_be_empty = n_required == 0 && counts.least == 0;
    if (counts.least > MAX(n_named, 1))
        return compiler_refuse(c, "minProperties",
                               "above 1 can be enforced only among listed properties");
    if (counts.most < n_named && n_required > 0)
        return compiler_refuse(c, "maxProperties", "cannot be enforced beside required");
    const bool is_counted = counts.least > MAX(n_required, 1) || counts.most < n_named;
    const term named =
        is_counted || (o->all->style == STYLE_ARGUMENTS && n_named <= MAX_UNORDERED)
            ? grammar_any_order(g, list, separator, MAX(counts.least, 1), counts.most)
            : in_order(g, list, separator);
    const int32_t room = counts.most == UNBOUNDED ? UNBOUNDED : counts.most - n_named;
    const term unnamed = room > 0 ? unnamed_member(c, o) : TERM_NEVER;
    const term next = grammar_then(g, separator, unnamed);
    const term only_unnamed = n_required > 0 || counts.least > 1 ? TERM_NEVER : unnamed;
    return grammar_either(
        g, grammar_then(g, named, grammar_repeat(g, next, 0, MAX(room, 0))),
        grammar_then(g, only_unnamed, grammar_repeat(g, next, 0, room - (room != UNBOUNDED))));
}

term compile_object(compiler *c, const conjunction *all) {
    object_shape o = {all, all->style == STYLE_ARGUMENTS ? c->tags : NULL, .names = json_object()};
    o.spelling = o.tags ? AS_UTF8 : AS_JSON;
    read_shape(c, &o);
    bool may_be_empty = false;
    const term some = members(c, &o, &may_be_empty);
    json_decref(o.names);
    if (o.tags)
        return may_be_empty ? grammar_optional(c->grammar, some) : some;
    return bracketed(c, "{", some, may_be_empty, "}");
}
