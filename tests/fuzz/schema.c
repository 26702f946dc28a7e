/* An input is a JSON schema. Random sentences of its grammar satisfy it, by a separate judge. */
#include "text/grammar/schema.h"

#include "fuzz/support.h"
#include "text/grammar/derivative.h"

enum { N_SENTENCES = 4, MAX_SENTENCE_BYTES = 160, MAX_JUDGED = 2000 };

typedef struct {
    const json_t *root;
    int n_steps;
} judge;

static bool satisfies(judge *, json_t *value, json_t *schema);

static bool is_between(double number, json_t *schema, const char *least, const char *most) {
    const double low = python_json_number(json_object_get(schema, least)),
                 high = python_json_number(json_object_get(schema, most));
    const bool is_open = least[0] == 'e';
    return !(number < low || number > high || (is_open && (number == low || number == high)));
}

static bool members_satisfy(judge *j, json_t *object, json_t *schema) {
    const json_t *required = json_object_get(schema, "required");
    const char *key;
    json_t *member;
    json_object_foreach(object, key, member) {
        json_t *own = json_object_get(json_object_get(schema, "properties"), key);
        if (!own && json_object_get(schema, "patternProperties"))
            continue;
        if (!satisfies(j, member, own ? own : json_object_get(schema, "additionalProperties")))
            return false;
    }
    for (size_t i = 0; i < json_array_size(required); i++) {
        const char *name = json_string_value(json_array_get(required, i));
        if (name && !json_object_get(object, name))
            return false;
    }
    return true;
}

static bool items_satisfy(judge *j, json_t *array, json_t *schema) {
    for (size_t i = 0; i < json_array_size(array); i++) {
        json_t *own = json_array_get(json_object_get(schema, "prefixItems"), i);
        if (!satisfies(j, json_array_get(array, i), own ? own : json_object_get(schema, "items")))
            return false;
    }
    return is_between((double)json_array_size(array), schema, "minItems", "maxItems");
}

static bool satisfies_own_kind(judge *j, json_t *value, json_t *schema) {
    if (json_is_object(value))
        return members_satisfy(j, value, schema);
    if (json_is_array(value))
        return items_satisfy(j, value, schema);
    if (schema_types_of_value(value) & MAY_BE_NUMBER)
        return is_between(python_json_number(value), schema, "minimum", "maximum") &&
               is_between(python_json_number(value), schema, "exclusiveMinimum",
                          "exclusiveMaximum");
    const text_view text = view_of_json(value);
    double n_characters = 0;
    for (size_t i = 0; i < text.length; i++)
        n_characters += (text.bytes[i] & 0xC0) != 0x80;
    return !json_is_string(value) || is_between(n_characters, schema, "minLength", "maxLength");
}

static bool satisfies_any(judge *j, json_t *value, const json_t *schemas) {
    for (size_t i = 0; i < json_array_size(schemas); i++)
        if (satisfies(j, value, json_array_get(schemas, i)))
            return true;
    return !json_is_array(schemas);
}

static bool satisfies_all(judge *j, json_t *value, const json_t *schemas) {
    for (size_t i = 0; i < json_array_size(schemas); i++)
        if (!satisfies(j, value, json_array_get(schemas, i)))
            return false;
    return true;
}

static bool is_same(const json_t *a, const json_t *b) {
    return json_equal(a, b) || python_json_number(a) == python_json_number(b);
}

static bool is_listed(const json_t *value, const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (is_same(value, json_array_get(list, i)))
            return true;
    return !json_is_array(list);
}

/* Where references go in circles, it gives the benefit of the doubt. */
static bool satisfies(judge *j, json_t *value, json_t *schema) {
    if (!json_is_object(schema) || ++j->n_steps > MAX_JUDGED)
        return !json_is_false(schema);
    const json_t *only = json_object_get(schema, "const");
    const bool is_null = json_is_null(value) && json_is_true(json_object_get(schema, "nullable"));
    const unsigned types = is_null ? 0 : schema_stated_types(schema);
    return (!types || (types & schema_types_of_value(value))) && (!only || is_same(value, only)) &&
           is_listed(value, json_object_get(schema, "enum")) &&
           satisfies_own_kind(j, value, schema) &&
           satisfies_any(j, value, json_object_get(schema, "anyOf")) &&
           satisfies_any(j, value, json_object_get(schema, "oneOf")) &&
           satisfies_all(j, value, json_object_get(schema, "allOf")) &&
           satisfies(j, value, schema_referred_to(schema, j->root));
}

/* False if no byte can follow. It leans towards those that close something. */
static bool take_a_byte(buffer *text, grammar *g, term *rest, uint64_t *random) {
    static const char likely[] = "\"\"]},:09-.[{";
    const uint64_t start = random_next(random);
    for (uint64_t i = 0; i < 4 + UINT8_MAX + 1; i++) {
        const char byte = i < 4 ? likely[random_next(random) % (sizeof likely - 1)]
                                : (char)((start + i * 37) & UINT8_MAX);
        const term next = grammar_derive(g, *rest, (uint8_t)byte);
        if (next != TERM_NEVER) {
            *rest = next;
            buffer_append(text, &byte, 1);
            return true;
        }
    }
    return false;
}

static void check_a_sentence(grammar *g, term rest, json_t *schema, uint64_t random) {
    buffer text = {0};
    while (text.length < MAX_SENTENCE_BYTES &&
           !(grammar_node(g, rest)->is_nullable && random_next(&random) % 4 == 0) &&
           take_a_byte(&text, g, &rest, &random))
        continue;
    /* No start is a dead end. */
    REQUIRE(grammar_node(g, rest)->is_nullable || text.length == MAX_SENTENCE_BYTES || g->failed);
    json_t *value = NULL;
    if (grammar_node(g, rest)->is_nullable && !view_contains(view_of_buffer(&text), "\\u0000")) {
        const bool is_right = python_json_read(&value, view_of_buffer(&text), NULL) == GLOAM_OK &&
                              satisfies(&(judge){.root = schema}, value, schema);
        if (!is_right)
            fprintf(stderr, "the grammar allows %s\n", text.data);
        REQUIRE(is_right);
    }
    json_decref(value);
    buffer_free(&text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    json_t *schema;
    if (python_json_read(&schema, (text_view){(const char *)data, size}, NULL) != GLOAM_OK)
        return 0;
    grammar g = {0};
    term value;
    if (schema_compile(&value, &g, schema, NULL) == GLOAM_OK)
        for (uint64_t i = 0; i < N_SENTENCES; i++)
            check_a_sentence(&g, value, schema, random_at(size, i));
    grammar_free(&g);
    json_decref(schema);
    return 0;
}
