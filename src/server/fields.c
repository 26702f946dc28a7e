#include "server/fields.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>

#include "base/sizes.h"

enum { MAX_NAME_BYTES = 64, MAX_LEFT_OUT_BYTES = 256 };

bool names_next(text_view *name, const char **names) {
    *name = (text_view){*names, strcspn(*names, " ")};
    *names += name->length + strspn(*names + name->length, " ");
    return name->length > 0;
}

static bool names_include(const char *names, text_view sought) {
    for (text_view name; names_next(&name, &names);) {
        const bool is_prefix = view_ends_with(name, view_of("*"));
        name.length -= is_prefix;
        if (is_prefix ? view_starts_with(sought, name) : view_equals(sought, name))
            return true;
    }
    return false;
}

const type_rule *type_rule_find(const type_rule *table, text_view type) {
    for (; table && table->names; table++)
        if (names_include(table->names, type))
            return table;
    return NULL;
}

void left_out_add(buffer *left_out, const char *prefix, text_view name) {
    if (left_out->length > MAX_LEFT_OUT_BYTES)
        return;
    char entry[2 * MAX_NAME_BYTES];
    snprintf(entry, sizeof entry, "%s%.*s", prefix, (int)MIN(name.length, MAX_NAME_BYTES),
             name.bytes);
    for (char *at = entry; *at; at++)
        if ((uint8_t)*at > 'z' || (!isalnum((uint8_t)*at) && !strchr("_.-:", *at)))
            *at = '?';
    if (entry[0] && !names_include(buffer_text(left_out), view_of(entry)))
        buffer_format(left_out, "%s%s", left_out->length > 0 ? " " : "", entry);
    if (left_out->length > MAX_LEFT_OUT_BYTES)
        buffer_append_text(left_out, " ...");
}

gloam_status fields_check_message(buffer *left_out, json_t *message, const char *known,
                                  gloam_error *error) {
    const char *key;
    json_t *value;
    json_object_foreach(message, key, value) {
        const bool is_empty = json_is_null(value) || json_is_false(value) ||
                              (json_is_string(value) && json_string_length(value) == 0) ||
                              (json_is_array(value) && json_array_size(value) == 0);
        if (is_empty || names_include(known, view_of(key)))
            continue;
        if (names_include("tools tool_calls function_call images audio attachments", view_of(key)))
            return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "%s is not supported in a message", key);
        left_out_add(left_out, "message.", view_of(key));
    }
    return GLOAM_OK;
}

static bool is_neutral(const field_rule *rule, const json_t *value) {
    if (!rule->neutral)
        return false;
    json_t *text = json_sprintf("[%s]", rule->neutral), *values;
    python_json_read(&values, view_of_json(text), NULL);
    bool is_among = false;
    for (size_t i = 0; i < json_array_size(values); i++) {
        const json_t *neutral = json_array_get(values, i);
        is_among |=
            json_equal(value, neutral) || python_json_number(value) == python_json_number(neutral);
    }
    json_decref(values);
    json_decref(text);
    return is_among;
}

static gloam_status check_number(const field_rule *rule, const char *name, const json_t *value,
                                 gloam_error *error) {
    const bool is_whole = rule->type == VALUE_INTEGER;
    /* A count past 32 bits is read as the largest that fits. */
    const double number = fmin(json_number_value(value), INT32_MAX);
    if (json_is_number(value) && number >= rule->least && number <= rule->most &&
        (!is_whole || number == floor(number)))
        return GLOAM_OK;
    return FAIL(error, GLOAM_ERROR_INPUT, "%s must be a %snumber from %.10g to %.10g", name,
                is_whole ? "whole " : "", rule->least, rule->most);
}

static gloam_status check_value(const field_rule *rule, const char *name, const json_t *value,
                                gloam_error *error) {
    const char *wanted = NULL;
    switch (rule->type) {
    case VALUE_ANY: break;
    case VALUE_BOOLEAN: wanted = json_is_boolean(value) ? NULL : "true or false"; break;
    case VALUE_STRING: wanted = json_is_string(value) ? NULL : "a string"; break;
    case VALUE_LIST: wanted = json_is_array(value) ? NULL : "a list"; break;
    case VALUE_OBJECT: wanted = json_is_object(value) ? NULL : "an object"; break;
    case VALUE_NUMBER:
    case VALUE_INTEGER: return check_number(rule, name, value, error);
    case VALUE_WORD:
        if (!names_include(rule->words, view_of_json(value)))
            return FAIL(error, GLOAM_ERROR_INPUT, "%s must be one of: %s", name, rule->words);
    }
    return wanted ? FAIL(error, GLOAM_ERROR_INPUT, "%s must be %s", name, wanted) : GLOAM_OK;
}

static gloam_status refuse(const field_rule *rule, const char *name, gloam_error *error) {
    const char *joint = rule->hint ? ": " : "", *hint = rule->hint ? rule->hint : "";
    if (!rule->neutral)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "%s is not supported%s%s", name, joint, hint);
    return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                "%s must be left out or neutral (%s), since other values are not supported%s%s",
                name, rule->neutral, joint, hint);
}

typedef struct {
    json_t *request, *body;
    buffer *left_out;
    /* The fields that a row has named: true for a whole one, and for an object that the rows take
     * member by member, an object with those members. */
    json_t *known;
} field_reader;

/* Finds a field and marks it as known. `value` is NULL if it is absent, or was taken before. */
static gloam_status take_field(json_t **value, field_reader *self, const field_rule *rule,
                               const char *name, gloam_error *error) {
    json_t *object = self->body, *known = self->known;
    const char *dot = strchr(name, '.');
    *value = NULL;
    if (dot) {
        const size_t length = (size_t)(dot - name);
        object = json_object_getn(self->body, name, length);
        if (object && !json_is_null(object) && !json_is_object(object) &&
            rule->handling == HONOURED)
            return FAIL(error, GLOAM_ERROR_INPUT, "%.*s must be an object", (int)length, name);
        if (!json_is_object(object))
            return GLOAM_OK;
        if (!json_object_getn(known, name, length) &&
            json_object_setn_new(known, name, length, json_object()) != 0)
            return FAIL_MEMORY(error);
        known = json_object_getn(known, name, length);
        name = dot + 1;
    }
    if (!json_is_object(known) || json_object_get(known, name) || !member_of(object, name))
        return GLOAM_OK;
    *value = member_of(object, name);
    return set_member(known, name, json_true(), error);
}

static gloam_status read_field(field_reader *self, const field_rule *rule, const char *name,
                               gloam_error *error) {
    json_t *value;
    TRY(take_field(&value, self, rule, name, error));
    if (!value || rule->handling == IGNORED || is_neutral(rule, value))
        return GLOAM_OK;
    if (rule->handling != HONOURED)
        return refuse(rule, name, error);
    TRY(check_value(rule, name, value, error));
    const char *key = rule->key ? rule->key : name;
    const json_t *earlier = json_object_get(self->request, key);
    if (earlier && !json_equal(earlier, value))
        left_out_add(self->left_out, "", view_of(name));
    return earlier ? GLOAM_OK : set_member(self->request, key, json_incref(value), error);
}

static gloam_status read_table(field_reader *self, const field_rule *table, gloam_error *error) {
    for (const field_rule *rule = table; rule && rule->names; rule++) {
        const char *names = rule->names;
        for (text_view next; names_next(&next, &names);) {
            char name[MAX_NAME_BYTES];
            snprintf(name, sizeof name, "%.*s", (int)next.length, next.bytes);
            TRY(read_field(self, rule, name, error));
        }
    }
    return GLOAM_OK;
}

static void list_unknown(buffer *left_out, const char *prefix, json_t *object,
                         const json_t *known) {
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        const json_t *entry = json_object_get(known, key);
        if (json_is_object(entry)) {
            char parent[MAX_NAME_BYTES];
            snprintf(parent, sizeof parent, "%s.", key);
            list_unknown(left_out, parent, value, entry);
        } else if (!entry && !json_is_null(value)) {
            left_out_add(left_out, prefix, view_of(key));
        }
    }
}

gloam_status fields_read(json_t *request, buffer *left_out, const request_rules *rules,
                         json_t *body, gloam_error *error) {
    field_reader self = {request, body, left_out, json_object()};
    gloam_status status = self.known ? GLOAM_OK : FAIL_MEMORY(error);
    for (size_t i = 0; i < MAX_FIELD_TABLES && status == GLOAM_OK; i++)
        status = read_table(&self, rules->fields[i], error);
    if (status == GLOAM_OK)
        list_unknown(left_out, "", body, self.known);
    json_decref(self.known);
    return status;
}
