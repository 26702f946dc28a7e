#include "server/translation.h"

#include "base/sizes.h"
#include "text/file.h"
#include "text/utf8.h"

/* Parsed, a value takes up to about 150 bytes, and an object 250. */
enum { MAX_JSON_VALUES = 2000000, MAX_JSON_CONTAINERS = 400000 };

static gloam_status count_values(json_counts *counts, text_view text, gloam_error *error) {
    json_count_values(counts, text);
    if (counts->n_values > MAX_JSON_VALUES)
        return FAIL(error, GLOAM_ERROR_INPUT, "the request has more than %d JSON values",
                    MAX_JSON_VALUES);
    if (counts->n_containers > MAX_JSON_CONTAINERS)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "the request has more than %d JSON values that are objects or lists",
                    MAX_JSON_CONTAINERS);
    return GLOAM_OK;
}

gloam_status body_parse(json_t **body, json_counts *counts, text_view text, gloam_error *error) {
    if (view_starts_with(text, view_of(UTF8_BYTE_ORDER_MARK)))
        text = view_from(text, strlen(UTF8_BYTE_ORDER_MARK));
    if (text.length == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "the request has no body: send a JSON object");
    TRY(text_check_utf8(text, "the request", error));
    TRY(count_values(counts, text, error));
    TRY(python_json_read(body, text, error));
    if (!json_is_object(*body))
        return FAIL(error, GLOAM_ERROR_INPUT, "the request must be a JSON object");
    return GLOAM_OK;
}

gloam_status translate_each(translation *t, const char *name, const json_t *list,
                            gloam_status (*read)(translation *, json_t *, gloam_error *),
                            gloam_error *error) {
    if (list && !json_is_array(list))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s must be a list", name);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const gloam_status status = read(t, json_array_get(list, i), error);
        if (status != GLOAM_OK) {
            error_prefix(error, "%s[%zu]", name, i);
            return status;
        }
    }
    return GLOAM_OK;
}

gloam_status translate_by_type(translation *t, const type_rule *table, const char *what,
                               const char *fallback, json_t *value, gloam_error *error) {
    const json_t *given = member_of(value, "type");
    if (!json_is_object(value) || (given && !json_is_string(given)))
        return FAIL(error, GLOAM_ERROR_INPUT, "each %s must be an object with a type", what);
    const text_view type = given ? view_of_json(given) : view_of(fallback);
    const type_rule *rule = type_rule_find(table, type);
    if (!rule || rule->handling == REFUSED)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "the %s type \"%.64s\" is not supported", what,
                    type.bytes);
    if (rule->handling == LEFT_OUT)
        left_out_add(&t->left_out, "", type);
    return rule->read ? rule->read(t, value, error) : GLOAM_OK;
}

static gloam_status append_to(json_t **list, json_t *taken, gloam_error *error) {
    if (!*list)
        *list = json_array();
    return append_item(*list, taken, error);
}

gloam_status translation_add_call(translation *t, json_t *id, json_t *name, json_t *arguments,
                                  gloam_error *error) {
    if (!json_is_string(name))
        return FAIL(error, GLOAM_ERROR_INPUT, "a call has no name (or function.name)");
    json_t *object = json_incref(arguments);
    if (json_is_string(arguments)) {
        json_decref(object);
        TRY(count_values(&t->counts, view_of_json(arguments), error));
        python_json_read(&object, view_of_json(arguments), NULL);
    }
    /* A broken call in the history must not fail every later turn. */
    if (!json_is_object(object)) {
        if (json_string_length(arguments) > 0)
            left_out_add(&t->left_out, "", view_of("unreadable_arguments"));
        json_decref(object);
        object = json_object();
    }
    return append_to(&t->parts.calls,
                     json_pack("{sO* sO so}", "id", id, "name", name, "arguments", object), error);
}

gloam_status translation_add_reference(translation *t, json_t *name, gloam_error *error) {
    if (!json_is_string(name))
        return FAIL(error, GLOAM_ERROR_INPUT, "a tool_reference has no name");
    return append_to(&t->parts.references, json_incref(name), error);
}

gloam_status translation_add_image(translation *t, json_t *type, json_t *source,
                                   gloam_error *error) {
    return append_to(&t->parts.images,
                     json_pack("{sI sO sO}", "offset", (json_int_t)t->parts.text.length, "type",
                               type, "source", source),
                     error);
}

void message_parts_free(message_parts *parts) {
    buffer_free(&parts->text);
    buffer_free(&parts->reasoning);
    json_decref(parts->calls);
    json_decref(parts->references);
    json_decref(parts->images);
    *parts = (message_parts){0};
}

gloam_status translation_end_message(translation *t, const char *role, json_t *call_id,
                                     gloam_error *error) {
    message_parts *parts = &t->parts;
    TRY(buffer_status(&parts->text, error));
    TRY(buffer_status(&parts->reasoning, error));
    const bool is_assistant = strcmp(role, "assistant") == 0;
    if (!is_assistant && (parts->calls || parts->reasoning.length > 0))
        return FAIL(error, GLOAM_ERROR_INPUT, "only the assistant can think or call tools");
    if (is_assistant && parts->references)
        return FAIL(error, GLOAM_ERROR_INPUT, "the assistant's message cannot add a tool");
    if (is_assistant && parts->images)
        return FAIL(error, GLOAM_ERROR_INPUT, "the assistant's message cannot hold an image");
    json_t *message =
        json_pack("{ss so sO* sO* sO* sO*}", "role", role, "content",
                  json_of_view(view_of_buffer(&parts->text)), "tool_call_id", call_id, "tool_calls",
                  parts->calls, "tool_references", parts->references, "images", parts->images);
    TRY(append_item(t->messages, message, error));
    if (parts->reasoning.length > 0)
        TRY(set_member(message, "reasoning_content",
                       json_of_view(view_of_buffer(&parts->reasoning)), error));
    message_parts_free(parts);
    return GLOAM_OK;
}

gloam_status message_role(const char **role, const json_t *message, gloam_error *error) {
    static const char *const roles[][2] = {{"system", "system"}, {"developer", "system"},
                                           {"user", "user"},     {"assistant", "assistant"},
                                           {"tool", "tool"},     {"function", "tool"}};
    if (member_is(message, "role", "user") && !json_object_get(message, "content"))
        return FAIL(error, GLOAM_ERROR_INPUT, "a user's message needs content");
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (member_is(message, "role", roles[i][0])) {
            *role = roles[i][1];
            return GLOAM_OK;
        }
    return FAIL(error, GLOAM_ERROR_INPUT,
                "role must be system, developer, user, assistant or tool");
}

static const char *id_of(const json_t *object, const char *key) {
    return view_of_json(json_object_get(object, key)).bytes;
}

/* Ids never reach the prompt, so order is all that ties a result to its call. The results from
 * `first` on are put in the calls' order if they answer exactly those calls. */
static gloam_status sort_results(json_t *messages, size_t first, const json_t *calls,
                                 gloam_error *error) {
    json_t *by_id = json_object(), *sorted = json_array();
    bool failed = !by_id || !sorted;
    size_t end = first;
    for (json_t *result; member_is(result = json_array_get(messages, end), "role", "tool"); end++)
        failed |= json_object_set(by_id, id_of(result, "tool_call_id"), result) != 0;
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const char *id = id_of(json_array_get(calls, i), "id");
        json_t *result = json_object_get(by_id, id);
        failed |= result && json_array_append(sorted, result) != 0;
        json_object_del(by_id, id);
    }
    const size_t n_results = end - first;
    if (n_results == json_array_size(calls) && n_results == json_array_size(sorted))
        for (size_t i = 0; i < n_results; i++)
            json_array_set(messages, first + i, json_array_get(sorted, i));
    json_decref(by_id);
    json_decref(sorted);
    return failed ? FAIL_MEMORY(error) : GLOAM_OK;
}

static gloam_status translate_body(translation *t, json_t *body, gloam_error *error) {
    TRY(set_member(t->request, "messages", t->messages = json_array(), error));
    TRY(set_member(t->request, "tools", t->tools = json_array(), error));
    TRY(set_member(t->request, "declared_tools", t->declared_tools = json_object(), error));
    TRY(set_member(t->request, "tool_grammars", json_object(), error));
    TRY(fields_read(t->request, &t->left_out, t->rules, body, error));
    if (t->rules->translate)
        TRY(t->rules->translate(t, error));
    json_object_del(t->request, "input");
    for (size_t i = 0; i < json_array_size(t->messages); i++) {
        const json_t *calls = json_object_get(json_array_get(t->messages, i), "tool_calls");
        if (json_array_size(calls) > 1)
            TRY(sort_results(t->messages, i + 1, calls, error));
    }
    TRY(buffer_status(&t->left_out, error));
    if (t->left_out.length == 0)
        return GLOAM_OK;
    return set_member(t->request, "left_out", json_of_view(view_of_buffer(&t->left_out)), error);
}

gloam_status request_translate(json_t **request, const request_rules *rules, text_view text,
                               gloam_error *error) {
    translation t = {.rules = rules, .request = *request = json_object()};
    json_t *body = NULL;
    gloam_status status = body_parse(&body, &t.counts, text, error);
    if (status == GLOAM_OK)
        status = translate_body(&t, body, error);
    message_parts_free(&t.parts);
    buffer_free(&t.left_out);
    json_decref(body);
    return status;
}
