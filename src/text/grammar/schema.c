/* A schema's references and alternatives are resolved first, into conjunctions of schemas that all
 * apply to one value. Each conjunction is then compiled once, type by type. */
#include "text/grammar/schema.h"

#include <math.h>

#include "base/sizes.h"
#include "text/grammar/derivative.h"
#include "text/grammar/schema_scalars.h"

enum {
    MAX_DEPTH = 96, /* Nested values and nested alternatives both count. */
    MAX_INDENT = 40,
    STEPS_PER_SCHEMA = 32
};

static term compile(compiler *, const conjunction *);

static bool is_sound(const compiler *c) {
    return c->status == GLOAM_OK && !c->grammar->failed;
}

/* Keeps a schema that the compiler wrote for as long as its address may be compared. */
static const json_t *keep(compiler *c, json_t *schema) {
    grammar_spend(c->grammar, 8 * (int64_t)STEPS_PER_SCHEMA);
    c->grammar->failed |= json_array_append_new(c->made, schema) != 0;
    return c->grammar->failed ? NULL : schema;
}

/* Whether the schema has any of the keywords, each of which has a space before and after it. */
static bool has_any(const json_t *schema, const char *keywords) {
    for (size_t length; *++keywords; keywords += length) {
        length = strcspn(keywords, " ");
        if (json_object_getn(schema, keywords, length))
            return true;
    }
    return false;
}

#define TEXT_KEYWORDS " minLength maxLength pattern format "
#define CONTAINER_KEYWORDS                                                                         \
    " properties required additionalProperties patternProperties propertyNames minProperties "     \
    "maxProperties unevaluatedProperties items prefixItems minItems maxItems uniqueItems "         \
    "contains unevaluatedItems "

static bool any_has(const conjunction *all, const char *keywords) {
    for (int i = 0; i < all->n_schemas; i++)
        if (has_any(all->schemas[i], keywords))
            return true;
    return false;
}

/* A string with no pattern may also use the escapes that JSON does not demand, but no surrogate. */
static term any_character(grammar *g) {
    const term hex = grammar_one_of(g, "0123456789abcdefABCDEF");
    const term code =
        CHAIN(g, grammar_word(g, "u"), grammar_one_of(g, "0123456789abcefABCEF"), hex, hex, hex);
    return grammar_either(
        g, CHAIN(g, grammar_word(g, "\\"), grammar_either(g, code, grammar_word(g, "/"))),
        grammar_character_range(g, 0, LAST_CHARACTER, AS_JSON));
}

static bool is_compared(const conjunction *all) {
    return all->n_exclusions > 0 || all->style == STYLE_CANONICAL;
}

static term strings(compiler *c, const conjunction *all) {
    grammar *g = c->grammar;
    const spelling how = all->style == STYLE_RAW ? AS_UTF8 : AS_JSON;
    const count_range length = conjunction_counts(all, "minLength", "maxLength");
    const bool is_free = how == AS_JSON && !is_compared(all) && !any_has(all, " pattern format ");
    const term character =
        is_free ? any_character(g) : grammar_character_range(g, 0, LAST_CHARACTER, how);
    term texts = grammar_repeat(g, character, length.least, length.most);
    for (int i = 0; i < all->n_schemas && is_sound(c); i++)
        c->status = schema_narrow_texts(&texts, g, all->schemas[i], how, c->error);
    return how == AS_JSON ? CHAIN(g, c->quote, texts, c->quote) : texts;
}

static bool constrains_numbers(const conjunction *all) {
    bool constrains = false;
    for (int i = 0; i < all->n_schemas; i++)
        constrains |= schema_constrains_numbers(all->schemas[i]);
    return constrains;
}

static term numbers(compiler *c, const conjunction *all) {
    const number_form form = !(all->types & MAY_BE_NUMBER) ? NUMBERS_WHOLE
                             : is_compared(all)            ? NUMBERS_SHORTEST
                             : constrains_numbers(all)     ? NUMBERS_DECIMAL
                                                           : NUMBERS_ANY;
    term allowed = schema_numbers(c->grammar, form);
    for (int i = 0; i < all->n_schemas && is_sound(c); i++)
        c->status = schema_narrow_numbers(&allowed, c->grammar, all->schemas[i], c->error);
    return allowed;
}

static term scalars(compiler *c, const conjunction *all) {
    grammar *g = c->grammar;
    const size_t mark = grammar_mark(g);
    if (all->types & MAY_BE_NULL)
        grammar_push(g, grammar_word(g, "null"));
    if (all->types & MAY_BE_BOOLEAN)
        grammar_push(g, grammar_either(g, grammar_word(g, "true"), grammar_word(g, "false")));
    if (all->types & MAY_BE_INTEGER)
        grammar_push(g, numbers(c, all));
    if (all->types & MAY_BE_STRING)
        grammar_push(g, strings(c, all));
    return grammar_pop_either(g, mark);
}

/* A listed value, if the other keywords allow it. `allowed` has the strings and numbers that do. */
static term literal(compiler *c, const conjunction *all, json_t *value, term allowed) {
    const unsigned type = schema_types_of_value(value);
    if (!(type & all->types))
        return TERM_NEVER;
    if (!(type & MAY_BE_SCALAR) &&
        (any_has(all, CONTAINER_KEYWORDS) || (c->tags && all->style == STYLE_ARGUMENTS)))
        return compiler_refuse(c, "enum or const",
                               "cannot list an object or array beside other constraints");
    buffer text = {0};
    if (type == MAY_BE_STRING && all->style == STYLE_RAW)
        buffer_append(&text, json_string_value(value), json_string_length(value));
    else if (type == MAY_BE_INTEGER && json_is_real(value) && fabs(json_real_value(value)) < 1e20)
        buffer_format(&text, "%.0f", json_real_value(value) + 0.0);
    else
        python_json_write(&text, value);
    c->grammar->failed |= text.failed;
    const bool is_checked = type == MAY_BE_STRING ? any_has(all, TEXT_KEYWORDS)
                                                  : (type & (MAY_BE_INTEGER | MAY_BE_NUMBER)) &&
                                                        constrains_numbers(all);
    const bool fits = !is_checked || grammar_matches(c->grammar, allowed, view_of_buffer(&text));
    const term spelled = fits ? grammar_text(c->grammar, view_of_buffer(&text)) : TERM_NEVER;
    buffer_free(&text);
    return spelled;
}

/* The values that every enum and const lists. */
static term literals(compiler *c, const conjunction *all) {
    grammar *g = c->grammar;
    const bool is_checked = any_has(all, TEXT_KEYWORDS) || constrains_numbers(all);
    const term allowed = is_checked ? scalars(c, all) : TERM_NEVER;
    term common = TERM_NEVER;
    for (int i = 0, n_lists = 0; i < 2 * all->n_schemas; i++) {
        json_t *listed = json_object_get(all->schemas[i / 2], i % 2 ? "const" : "enum");
        if (!listed)
            continue;
        const size_t mark = grammar_mark(g);
        for (size_t v = 0; v < (i % 2 ? 1 : json_array_size(listed)) && grammar_spend(g, 8); v++)
            grammar_push(g, literal(c, all, i % 2 ? listed : json_array_get(listed, v), allowed));
        const term own = grammar_pop_either(g, mark);
        common = n_lists++ ? grammar_both(g, common, own) : own;
    }
    return common;
}

/* The term of a conjunction without its exclusions, and with up to two more schemas. */
static term trial(compiler *c, const conjunction *all, const json_t *one, const json_t *other) {
    conjunction tried = *all;
    tried.n_exclusions = 0;
    conjoin(c, &tried, one);
    conjoin(c, &tried, other);
    return compile(c, &tried);
}

/* The same, with all the values that matter for an overlap. */
static term probe(compiler *c, const conjunction *all, const json_t *one, const json_t *other) {
    const bool was_probe = c->is_probe;
    c->is_probe = true;
    const term values = trial(c, all, one, other);
    c->is_probe = was_probe;
    return values;
}

static bool separates(compiler *c, const conjunction *all, const json_t *added,
                      const json_t *excluded) {
    return is_sound(c) && probe(c, all, added, excluded) == TERM_NEVER &&
           trial(c, all, added, NULL) != TERM_NEVER;
}

static bool lists_property(const conjunction *all, const char *name) {
    for (int i = 0; i < all->n_schemas; i++)
        if (json_object_get(json_object_get(all->schemas[i], "properties"), name))
            return true;
    return false;
}

/* A further constraint that keeps containers from satisfying the excluded schema, or NULL. In turn
 * it tries a property that tells them apart, a property to leave out, and a value to avoid. */
static const json_t *separator(compiler *c, const conjunction *all, const json_t *excluded) {
    const json_t *target = schema_referred_to(excluded, c->root), *added;
    const json_t *required = json_object_get(target ? target : excluded, "required");
    json_t *properties = json_object_get(target ? target : excluded, "properties"), *value;
    const char *name;
    if (all->types == MAY_BE_ARRAY) {
        added = keep(c, json_pack("{si}", "minItems", 1));
        return separates(c, all, added, excluded) ? added : NULL;
    }
    json_object_foreach(properties, name, value) {
        if (lists_property(all, name) &&
            separates(c, all, added = keep(c, json_pack("{s[s]}", "required", name)), excluded))
            return added;
    }
    for (size_t i = 0; i < json_array_size(required) && is_sound(c); i++) {
        name = view_of_json(json_array_get(required, i)).bytes;
        added = keep(c, json_pack("{s{sb}}", "properties", name, false));
        if (separates(c, all, added, excluded))
            return added;
    }
    json_object_foreach(properties, name, value) {
        if (!lists_property(all, name) || !is_sound(c))
            continue;
        added = keep(
            c, json_pack("{s[s] s{s{sO}}}", "required", name, "properties", name, "not", value));
        if (separates(c, all, added, excluded))
            return added;
    }
    return NULL;
}

/* Makes the conjunction, and its term, leave out what satisfies one excluded schema. Scalars and
 * listed values have one spelling each, so there the difference of the texts is exact. */
static term exclude(compiler *c, conjunction *all, term kept, const json_t *excluded,
                    const char *keyword) {
    const term overlap = probe(c, all, excluded, NULL);
    if (overlap == TERM_NEVER)
        return kept;
    if ((all->types & MAY_BE_SCALAR) || any_has(all, " enum const "))
        return grammar_without(c->grammar, kept, overlap);
    if (overlap == probe(c, all, NULL, NULL))
        return TERM_NEVER;
    const json_t *added = separator(c, all, excluded);
    if (!added)
        return compiler_refuse(c, keyword, "cannot be enforced: its schemas cannot be told apart");
    conjoin(c, all, added);
    all->n_resolved = all->n_schemas;
    return trial(c, all, NULL, NULL);
}

static bool plainly_differ(const json_t *a, const json_t *b) {
    const json_t *one = json_object_get(a, "const"), *other = json_object_get(b, "const");
    return json_is_string(one) && json_is_string(other) && !json_equal(one, other);
}

/* The values of some types: all scalars together, or one kind of container. */
static term of_types(compiler *c, const conjunction *whole, unsigned types) {
    conjunction all = *whole;
    all.types &= types;
    if (!all.types)
        return TERM_NEVER;
    term kept = any_has(&all, " enum const ") ? literals(c, &all)
                : types == MAY_BE_ARRAY       ? compile_array(c, &all)
                : types == MAY_BE_OBJECT      ? compile_object(c, &all)
                                              : scalars(c, &all);
    for (const exclusion *e = whole->exclusions; e < whole->exclusions + whole->n_exclusions; e++)
        for (size_t i = 0; i < (e->chosen ? json_array_size(e->schemas) : 1); i++) {
            const json_t *excluded = e->chosen ? json_array_get(e->schemas, i) : e->schemas;
            if (kept == TERM_NEVER || !grammar_spend(c->grammar, 1))
                return TERM_NEVER;
            if (excluded != e->chosen && !plainly_differ(excluded, e->chosen))
                kept = exclude(c, &all, kept, excluded, e->keyword);
        }
    return kept;
}

static void check_keywords(compiler *c, const json_t *schema) {
    static const struct {
        unsigned types;
        const char *keywords[12];
    } kinds[] = {
        {MAY_BE_INTEGER | MAY_BE_NUMBER,
         {"minimum", "maximum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems",
          "minProperties", "maxProperties"}},
        {MAY_BE_INTEGER | MAY_BE_NUMBER | MAY_BE_BOOLEAN, {"exclusiveMinimum", "exclusiveMaximum"}},
        {MAY_BE_STRING, {"pattern", "format", "$ref"}},
        {MAY_BE_ARRAY, {"enum", "anyOf", "oneOf", "allOf", "prefixItems"}},
        {MAY_BE_ARRAY | MAY_BE_BOOLEAN, {"required"}},
        {MAY_BE_OBJECT, {"properties", "patternProperties"}},
        {0, {"$dynamicRef", "$recursiveRef"}}};
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        for (const char *const *keyword = kinds[i].keywords; *keyword; keyword++) {
            const json_t *value = member_of(schema, *keyword);
            if (value && !(schema_types_of_value(value) & kinds[i].types))
                compiler_refuse(c, *keyword,
                                kinds[i].types ? "has a value of the wrong type"
                                               : "cannot be enforced");
        }
    if (member_of(schema, "type") && !schema_stated_types(schema))
        compiler_refuse(c, "type", "names no JSON type");
}

/* Compiles a conjunction whose references and alternatives are resolved. One that is met again
 * while it is open is recursive, and becomes a rule. */
static term compile_resolved(compiler *c, const conjunction *resolved) {
    grammar *g = c->grammar;
    conjunction all;
    memset(&all, 0, sizeof all); /* Its bytes are a key. */
    all.types = resolved->types;
    all.style = resolved->style;
    all.is_probe = c->is_probe;
    for (int i = 0; i < resolved->n_schemas; i++)
        if (has_any(resolved->schemas[i], " enum const" TEXT_KEYWORDS) ||
            has_any(resolved->schemas[i], CONTAINER_KEYWORDS) ||
            schema_constrains_numbers(resolved->schemas[i]))
            conjoin(c, &all, resolved->schemas[i]);
    all.n_resolved = all.n_schemas;
    all.n_exclusions = resolved->n_exclusions;
    memcpy(all.exclusions, resolved->exclusions, (size_t)all.n_exclusions * sizeof(exclusion));
    const size_t key_bytes = all.n_exclusions ? sizeof all
                                              : offsetof(conjunction, schemas) +
                                                    (size_t)all.n_schemas * sizeof(json_t *);
    json_t *known = json_object_getn(c->known, (const char *)&all, key_bytes);
    if (known && json_integer_value(known) == MAX_TERMS)
        json_integer_set(known, grammar_declare(g));
    if (known)
        return (term)json_integer_value(known);
    known = json_integer(MAX_TERMS);
    g->failed |= json_object_setn_new_nocheck(c->known, (const char *)&all, key_bytes, known) != 0;
    if (!grammar_spend(g, STEPS_PER_SCHEMA))
        return TERM_NEVER;
    term value = of_types(c, &all, MAY_BE_SCALAR);
    value = grammar_either(g, of_types(c, &all, MAY_BE_ARRAY), value);
    value = grammar_either(g, of_types(c, &all, MAY_BE_OBJECT), value);
    if (json_integer_value(known) != MAX_TERMS)
        grammar_define(g, (term)json_integer_value(known), value);
    json_integer_set(known, value);
    return value;
}

/* Adds a subschema of the schema at `parent`. One that leads to itself matches nothing. */
static void add_subschema(compiler *c, conjunction *all, int parent, const json_t *schema) {
    const uint32_t ancestors = all->ancestors[parent] | 1U << parent;
    const int index = all->n_schemas;
    for (int i = 0; i < index; i++)
        if (all->schemas[i] == schema && (ancestors >> i & 1)) {
            c->has_cycle = true;
            all->types = 0;
        }
    conjoin(c, all, schema);
    if (all->n_schemas > index)
        all->ancestors[index] = ancestors;
}

static void add_exclusion(compiler *c, conjunction *all, exclusion added) {
    if (all->n_exclusions == MAX_EXCLUSIONS)
        compiler_refuse(c, added.keyword, "is used too often for one value");
    else
        all->exclusions[all->n_exclusions++] = added;
}

/* Either a property is absent, or what depends on it holds. */
static void add_dependencies(compiler *c, conjunction *all, int index, const char *keyword) {
    const char *name;
    json_t *needs;
    json_object_foreach(member_of(all->schemas[index], keyword), name, needs) {
        if (!is_sound(c))
            return;
        json_t *present =
            json_is_array(needs) ? json_pack("{sO}", "required", needs) : json_incref(needs);
        add_subschema(
            c, all, index,
            keep(c, json_pack("{s[{s{sb}} o]}", "anyOf", "properties", name, false, present)));
    }
}

/* Applies all of a schema's keywords that refer to the same value and offer no choice. */
static void apply(compiler *c, conjunction *all, int index) {
    const json_t *schema = all->schemas[index], *parts = json_object_get(schema, "allOf");
    if (!json_is_object(schema) && !json_is_boolean(schema))
        compiler_refuse(c, "a schema", "must be an object");
    check_keywords(c, schema);
    if (json_is_false(schema))
        all->types = 0;
    if (member_of(schema, "type"))
        all->types &= schema_stated_types(schema) |
                      (json_is_true(member_of(schema, "nullable")) ? MAY_BE_NULL : 0);
    const json_t *target = schema_referred_to(schema, c->root);
    if (member_of(schema, "$ref") && !target)
        compiler_refuse(c, "$ref", "must lead to a member of this schema, as #/$defs/name does");
    add_subschema(c, all, index, target);
    for (size_t i = 0; i < json_array_size(parts) && grammar_spend(c->grammar, 1); i++)
        add_subschema(c, all, index, json_array_get(parts, i));
    if (member_of(schema, "not"))
        add_exclusion(c, all, (exclusion){member_of(schema, "not"), NULL, "not"});
    add_dependencies(c, all, index, "dependentRequired");
    add_dependencies(c, all, index, "dependentSchemas");
    add_dependencies(c, all, index, "dependencies");
}

/* The steps of resolving one schema. */
enum { STEP_APPLY, STEP_ANY_OF, STEP_ONE_OF, STEP_IF, N_STEPS };

static term resolve(compiler *, conjunction *, int step);

static term resolve_alternatives(compiler *c, const conjunction *all, int step,
                                 const json_t *list) {
    const int index = step / N_STEPS;
    const json_t *schema = all->schemas[index];
    const size_t mark = grammar_mark(c->grammar);
    const size_t n_alternatives = step % N_STEPS == STEP_IF ? 2 : json_array_size(list);
    for (size_t i = 0; i < n_alternatives && is_sound(c); i++) {
        conjunction chosen = *all;
        if (step % N_STEPS != STEP_IF) {
            add_subschema(c, &chosen, index, json_array_get(list, i));
        } else if (i == 0) {
            add_subschema(c, &chosen, index, list);
            add_subschema(c, &chosen, index, member_of(schema, "then"));
        } else {
            add_exclusion(c, &chosen, (exclusion){list, NULL, "if"});
            add_subschema(c, &chosen, index, member_of(schema, "else"));
        }
        if (step % N_STEPS == STEP_ONE_OF && n_alternatives > 1)
            add_exclusion(c, &chosen, (exclusion){list, json_array_get(list, i), "oneOf"});
        grammar_push(c->grammar, resolve(c, &chosen, step + 1));
    }
    return grammar_pop_either(c->grammar, mark);
}

/* Goes on from a step, which counts through the steps of all the schemas in turn. */
static term resolve(compiler *c, conjunction *all, int step) {
    static const char *const keywords[] = {
        [STEP_ANY_OF] = "anyOf", [STEP_ONE_OF] = "oneOf", [STEP_IF] = "if"};
    if (c->depth == MAX_DEPTH)
        return compiler_refuse(c, "it", "is nested too deeply");
    const json_t *list = NULL;
    for (; step < N_STEPS * all->n_schemas && all->types; step++) {
        if (step % N_STEPS == STEP_APPLY && grammar_spend(c->grammar, STEPS_PER_SCHEMA))
            apply(c, all, step / N_STEPS);
        else if (step % N_STEPS != STEP_APPLY)
            list = member_of(all->schemas[step / N_STEPS], keywords[step % N_STEPS]);
        if (list)
            break;
    }
    if (!all->types || !is_sound(c))
        return TERM_NEVER;
    c->depth++;
    const term value = list ? resolve_alternatives(c, all, step, list) : compile_resolved(c, all);
    c->depth--;
    return value;
}

static term compile(compiler *c, const conjunction *given) {
    conjunction all = *given;
    return resolve(c, &all, N_STEPS * given->n_resolved);
}

static gloam_status compile_root(term *value, compiler *c, conjunction *all) {
    grammar *g = c->grammar;
    c->compile = compile;
    c->known = json_object();
    c->made = json_array();
    /* Layout is bounded, or a model could fill its context with it. */
    const term blank = grammar_word(g, " ");
    const term indent = grammar_repeat(g, grammar_one_of(g, " \t"), 0, MAX_INDENT);
    c->space =
        grammar_optional(g, grammar_either(g, blank, CHAIN(g, grammar_word(g, "\n"), indent)));
    c->comma = CHAIN(g, grammar_word(g, ","), c->space);
    c->colon = CHAIN(g, grammar_word(g, ":"), grammar_optional(g, blank));
    c->quote = grammar_word(g, "\"");
    conjoin(c, all, c->root);
    *value = compile(c, all);
    json_decref(c->known);
    json_decref(c->made);
    TRY(c->status);
    TRY(grammar_finish(g, c->error));
    if (grammar_node(g, *value)->distance == UNBOUNDED)
        compiler_refuse(c, c->has_cycle ? "$ref leads to itself, and nothing" : "nothing",
                        "matches it");
    return c->status;
}

gloam_status schema_compile(term *value, grammar *g, const json_t *schema, gloam_error *error) {
    return compile_root(value, &(compiler){g, schema, .error = error},
                        &(conjunction){.types = schema ? MAY_BE_ANY : MAY_BE_OBJECT});
}

gloam_status schema_compile_arguments(term *value, grammar *g, const json_t *parameters,
                                      const argument_tags *tags, gloam_error *error) {
    return compile_root(value, &(compiler){g, parameters, tags, .error = error},
                        &(conjunction){MAY_BE_OBJECT, STYLE_ARGUMENTS, .n_schemas = 0});
}
