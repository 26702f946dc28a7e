#include "text/chat/arguments.h"

#include "base/sizes.h"
#include "text/chat/chat.h"
#include "text/grammar/derivative.h"
#include "text/grammar/regex.h"
#include "text/utf8.h"

/* How much of a schema is looked at for one argument. References can form a cycle. */
enum { MAX_VISITS = 1 << 14, MAX_DEPTH = 32 };

text_view tool_name(const json_t *tool) {
    return view_of_json(json_object_get(tool_function(tool), "name"));
}

const json_t *tool_named(const json_t *tools, text_view name) {
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (view_equals(tool_name(json_array_get(tools, i)), name))
            return json_array_get(tools, i);
    return NULL;
}

const json_t *tool_parameters(const json_t *tools, text_view name) {
    return json_object_get(tool_function(tool_named(tools, name)), "parameters");
}

typedef struct {
    const json_t *root;
    text_view key;
    bool takes_unnamed;   /* Whether additionalProperties and its like may answer. */
    const json_t *values; /* The call's other arguments, which rule out alternatives, or NULL. */
    bool is_complete;
    int n_visits, depth;
} search;

/* Throughout, no types means that a schema does not say. */
typedef unsigned type_finder(search *, const json_t *schema);

static unsigned common_types(unsigned a, unsigned b) {
    return a & b ? a & b : a | b;
}

/* Adds to `own` what the subschemas say that apply to the same value. */
static unsigned with_subschemas(search *s, const json_t *schema, unsigned own, type_finder *find) {
    static const char *const unions[] = {"anyOf", "oneOf"};
    if (s->depth == MAX_DEPTH)
        return own;
    s->depth++;
    const json_t *all = json_object_get(schema, "allOf");
    unsigned types = common_types(own, find(s, schema_referred_to(schema, s->root)));
    for (size_t i = 0; i < json_array_size(all) && s->n_visits < MAX_VISITS; i++)
        types = common_types(types, find(s, json_array_get(all, i)));
    for (size_t u = 0; u < COUNT_OF(unions); u++) {
        const json_t *alternatives = json_object_get(schema, unions[u]);
        unsigned any = 0;
        for (size_t i = 0; i < json_array_size(alternatives) && s->n_visits < MAX_VISITS; i++)
            any |= find(s, json_array_get(alternatives, i));
        types = common_types(types, any);
    }
    s->depth--;
    return types;
}

static bool spells(search *s, text_view text, json_t *value) {
    if (python_json_is_text(value))
        return view_equals(text, view_of_json(value));
    s->n_visits += (int)MIN(text.length / 16, MAX_VISITS);
    json_t *read;
    python_json_read(&read, text, NULL);
    const bool is_same =
        json_equal(read, value) || python_json_number(read) == python_json_number(value);
    json_decref(read);
    return is_same;
}

/* Once the argument's text is known, only the listed values that it spells count. */
static unsigned listed_types(search *s, json_t *listed) {
    const json_t *text = json_object_getn(s->values, s->key.bytes, s->key.length);
    return listed && (!text || spells(s, view_of_json(text), listed))
               ? schema_types_of_value(listed)
               : 0;
}

static unsigned value_types(search *s, const json_t *schema) {
    if (++s->n_visits > MAX_VISITS || !json_is_object(schema))
        return 0;
    const json_t *choices = json_object_get(schema, "enum");
    unsigned listed = listed_types(s, json_object_get(schema, "const"));
    for (size_t i = 0; i < json_array_size(choices) && s->n_visits++ < MAX_VISITS; i++)
        listed |= listed_types(s, json_array_get(choices, i));
    unsigned types = common_types(schema_stated_types(schema), listed);
    types = with_subschemas(s, schema, types, value_types);
    if (!types && (member_of(schema, "pattern") || member_of(schema, "minLength") ||
                   member_of(schema, "maxLength")))
        return MAY_BE_STRING;
    return types && json_is_true(member_of(schema, "nullable")) ? types | MAY_BE_NULL : types;
}

/* Whether the text is one of the values that the schema lists, if it lists any. */
static bool is_listed(search *s, text_view text, const json_t *schema) {
    const json_t *target = schema_referred_to(schema, s->root);
    const json_t *choices = json_object_get(target ? target : schema, "enum");
    json_t *only = json_object_get(target ? target : schema, "const");
    for (size_t i = 0; i < json_array_size(choices); i++)
        if (++s->n_visits > MAX_VISITS || spells(s, text, json_array_get(choices, i)))
            return true;
    return only ? spells(s, text, only) : !choices;
}

/* Whether the other arguments leave this object schema possible, as a discriminator decides. */
static bool fits_values(search *s, const json_t *schema) {
    const json_t *properties = json_object_get(schema, "properties"),
                 *required = json_object_get(schema, "required");
    const bool is_closed = json_is_false(json_object_get(schema, "additionalProperties"));
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)s->values, key, value) {
        const json_t *property = json_object_get(properties, key);
        if (++s->n_visits > MAX_VISITS ||
            (property ? !is_listed(s, view_of_json(value), property) : is_closed))
            return false;
    }
    for (size_t i = 0; s->is_complete && i < json_array_size(required); i++)
        if (++s->n_visits > MAX_VISITS ||
            !json_object_get(s->values, view_of_json(json_array_get(required, i)).bytes))
            return false;
    return true;
}

static unsigned declared_types(search *s, const json_t *property) {
    const unsigned types = value_types(s, property);
    return types || !property || json_is_false(property) ? types : MAY_BE_ANY;
}

/* Each step of the grammar's work counts as a visit. */
static bool key_matches(search *s, const char *pattern) {
    grammar g = {.n_steps = s->n_visits, .max_steps = MAX_VISITS};
    const regex_options options = {AS_UTF8, .searches = true};
    term keys;
    const bool matches = regex_compile(&keys, &g, view_of(pattern), options, NULL) == GLOAM_OK &&
                         grammar_matches(&g, keys, s->key);
    s->n_visits = (int)MIN(g.n_steps + 1, MAX_VISITS);
    grammar_free(&g);
    return matches;
}

static unsigned unnamed_types(search *s, const json_t *schema) {
    const char *pattern;
    json_t *property, *others = json_object_get(schema, "additionalProperties");
    json_object_foreach(json_object_get(schema, "patternProperties"), pattern, property) {
        if (s->n_visits >= MAX_VISITS)
            return 0;
        if (key_matches(s, pattern))
            return declared_types(s, property);
    }
    return declared_types(s, others ? others : json_object_get(schema, "unevaluatedProperties"));
}

/* What the schemas say that apply because some argument is there. */
static unsigned dependent_types(search *s, const json_t *schema, type_finder *find) {
    const json_t *dependents = json_object_get(schema, "dependentSchemas");
    unsigned types = 0;
    const char *key;
    json_t *dependent;
    json_object_foreach(
        (json_t *)(dependents ? dependents : json_object_get(schema, "dependencies")), key,
        dependent) {
        if (s->n_visits >= MAX_VISITS)
            break;
        types |= find(s, dependent);
    }
    return types;
}

static unsigned member_types(search *s, const json_t *schema) {
    if (++s->n_visits > MAX_VISITS || !json_is_object(schema) ||
        (s->values && !fits_values(s, schema)))
        return 0;
    const json_t *properties = json_object_get(schema, "properties");
    const json_t *property = json_object_getn(properties, s->key.bytes, s->key.length);
    unsigned types = s->takes_unnamed ? unnamed_types(s, schema) : declared_types(s, property);
    if (json_object_get(schema, "if") && s->depth < MAX_DEPTH) {
        s->depth++;
        const bool is_met = !s->values || fits_values(s, json_object_get(schema, "if"));
        unsigned either = is_met ? member_types(s, json_object_get(schema, "then")) : 0;
        if (!is_met || !s->is_complete)
            either |= member_types(s, json_object_get(schema, "else"));
        types = common_types(types, either);
        s->depth--;
    }
    if (!types && s->depth < MAX_DEPTH) {
        s->depth++;
        types = dependent_types(s, schema, member_types);
        s->depth--;
    }
    return with_subschemas(s, schema, types, member_types);
}

bool argument_is_named(const json_t *parameters, text_view key) {
    return member_types(&(search){parameters, key, .values = NULL}, parameters) != 0;
}

unsigned argument_types(const json_t *parameters, text_view key, const json_t *values,
                        bool is_complete) {
    /* Each search is less exacting than the one before, for calls that break their schema. */
    search searches[] = {{parameters, key, .values = values, .is_complete = is_complete},
                         {parameters, key, .values = values},
                         {parameters, key, .values = NULL},
                         {parameters, key, .takes_unnamed = true}};
    unsigned types = 0;
    for (size_t i = 0; i < COUNT_OF(searches) && !types; i++)
        types = member_types(&searches[i], parameters);
    return types;
}

bool argument_depends_on_others(const json_t *parameters, unsigned types) {
    static const char *const keywords[] = {"anyOf", "oneOf", "allOf", "$ref", "if"};
    bool has_alternatives = false;
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        has_alternatives |= json_object_get(parameters, keywords[i]) != NULL;
    return has_alternatives && (types & MAY_BE_STRING) && types != MAY_BE_STRING;
}

static text_view from_python(text_view value) {
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (view_equals(value, view_of(words[i][0])))
            return view_of(words[i][1]);
    return value;
}

/* None if it is not JSON. It is read one level down, where it will stand, as nesting is limited. */
static unsigned types_spelt_by(text_view json) {
    buffer list = {0};
    buffer_append_text(&list, "[");
    buffer_append(&list, json.bytes, json.length);
    buffer_append_text(&list, "]");
    json_t *items;
    python_json_read(&items, view_of_buffer(&list), NULL);
    const unsigned types =
        json_array_size(items) == 1 ? schema_types_of_value(json_array_get(items, 0)) : 0;
    json_decref(items);
    buffer_free(&list);
    return types;
}

bool argument_is_of_types(text_view value, unsigned types) {
    return types_spelt_by(value) & (types ? types : MAY_BE_ANY) & ~MAY_BE_STRING;
}

void argument_write(buffer *out, text_view value, unsigned types) {
    const bool may_be_text = !types || (types & MAY_BE_STRING);
    const text_view json = may_be_text ? utf8_strip(value) : from_python(utf8_strip(value));
    if (argument_is_of_types(json, types)) {
        buffer_append(out, json.bytes, json.length);
    } else {
        buffer_append_text(out, "\"");
        python_json_escape(out, value);
        buffer_append_text(out, "\"");
    }
}
