#include "server/tools.h"

#include "base/sizes.h"
#include "text/chat/chat.h"

static gloam_status read_tool(translation *t, json_t *tool, gloam_error *error) {
    return translate_by_type(t, t->rules->tools, "tool", "function", tool, error);
}

gloam_status tools_read(translation *t, const json_t *list, gloam_error *error) {
    return translate_each(t, "tools", list, read_tool, error);
}

gloam_status tools_add_function(translation *t, const json_t *tool, json_t *name,
                                json_t *parameters, gloam_error *error) {
    static const char *const switches[] = {"strict", "defer_loading"};
    if (!json_is_string(name))
        return FAIL(error, GLOAM_ERROR_INPUT, "the tool has no name");
    json_t *function = json_pack("{sO sO* sO* sO* sO*}", "name", name, "description",
                                 member_of(tool, "description"), "parameters", parameters,
                                 "input_examples", member_of(tool, "input_examples"),
                                 "output_schema", member_of(tool, "output_schema"));
    TRY(append_item(t->tools, json_pack("{ss so}", "type", "function", "function", function),
                    error));
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        bool is_on = false;
        TRY(read_switch(&is_on, tool, switches[i], error));
        if (is_on)
            TRY(set_member(function, switches[i], json_true(), error));
    }
    return GLOAM_OK;
}

gloam_status tools_leave_out_hosted(translation *t, json_t *tool, gloam_error *error) {
    (void)error;
    t->hosted_tool = json_object_get(tool, "type");
    return GLOAM_OK;
}

gloam_status tools_leave_out_search(translation *t, json_t *tool, gloam_error *error) {
    t->shows_deferred_tools = true;
    return tools_leave_out_hosted(t, tool, error);
}

json_t *tool_flat_name(const json_t *namespace_name, const json_t *name) {
    const text_view prefix = view_of_json(namespace_name);
    const bool needs_joint = prefix.length > 0 && !view_ends_with(prefix, view_of("__"));
    if (!json_is_string(name))
        return NULL;
    return json_sprintf("%s%s%s", prefix.bytes, needs_joint ? "__" : "", json_string_value(name));
}

/* Adds to "allowed_tools" the tool that a choice, or an entry in its list, names. */
static gloam_status allow_tool(translation *t, json_t *entry, gloam_error *error) {
    const json_t *name = member_of(tool_function(entry), "name");
    json_t *flat = tool_flat_name(json_object_get(entry, "namespace"),
                                  name ? name : json_object_get(entry, "type"));
    const char *text = view_of_json(flat).bytes;
    const gloam_status status =
        json_object_get(t->declared_tools, text)
            ? append_item(json_object_get(t->request, "allowed_tools"), json_incref(flat), error)
            : FAIL(error, GLOAM_ERROR_INPUT,
                   "tool_choice names none of the tools that can be called here: \"%.64s\"", text);
    json_decref(flat);
    return status;
}

static gloam_status allow_unless_hosted(translation *t, json_t *entry, gloam_error *error) {
    const type_rule *rule =
        type_rule_find(t->rules->tools, view_of_json(json_object_get(entry, "type")));
    return rule && rule->handling == LEFT_OUT ? GLOAM_OK : allow_tool(t, entry, error);
}

static gloam_status set_mode(translation *t, text_view word, gloam_error *error) {
    static const char *const modes[][2] = {
        {"auto", "auto"}, {"none", "none"}, {"required", "required"}, {"any", "required"}};
    for (size_t i = 0; i < COUNT_OF(modes); i++)
        if (view_equals(word, view_of(modes[i][0])))
            return set_member(t->request, "tool_choice", json_string(modes[i][1]), error);
    return FAIL(error, GLOAM_ERROR_INPUT,
                "tool_choice must be none, auto, required (or any), allowed_tools or a tool");
}

static gloam_status read_allowed_tools(translation *t, const json_t *chosen, gloam_error *error) {
    const json_t *nested = member_of(chosen, "allowed_tools"), *allowed = nested ? nested : chosen;
    TRY(set_member(t->request, "allowed_tools", json_array(), error));
    TRY(translate_each(t, "tool_choice.tools", member_of(allowed, "tools"), allow_unless_hosted,
                       error));
    if (member_is(allowed, "mode", "required"))
        return set_mode(t, view_of("required"), error);
    if (member_of(allowed, "mode") && !member_is(allowed, "mode", "auto"))
        return FAIL(error, GLOAM_ERROR_INPUT, "the mode of tool_choice must be auto or required");
    const bool has_any = json_array_size(json_object_get(t->request, "allowed_tools")) > 0;
    return set_mode(t, view_of(has_any ? "auto" : "none"), error);
}

static gloam_status read_choice(translation *t, json_t *chosen, gloam_error *error) {
    if (!json_is_object(chosen))
        return set_mode(t, chosen ? view_of_json(chosen) : view_of("auto"), error);
    if (json_is_true(json_object_get(chosen, "disable_parallel_tool_use")))
        TRY(set_member(t->request, "parallel_tool_calls", json_false(), error));
    if (member_is(chosen, "type", "allowed_tools"))
        return read_allowed_tools(t, chosen, error);
    if (set_mode(t, view_of_json(json_object_get(chosen, "type")), NULL) == GLOAM_OK)
        return GLOAM_OK;
    TRY(set_member(t->request, "allowed_tools", json_array(), error));
    TRY(allow_tool(t, chosen, error));
    TRY(set_member(t->request, "parallel_tool_calls", json_false(), error));
    return set_mode(t, view_of("required"), error);
}

gloam_status tools_finish(translation *t, json_t *chosen, gloam_error *error) {
    if (t->hosted_tool && json_array_size(t->tools) == 0)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "the hosted tool \"%.64s\" is not supported, and the request has no other",
                    json_string_value(t->hosted_tool));
    for (size_t i = 0; i < json_array_size(t->tools); i++) {
        json_t *function = tool_function(json_array_get(t->tools, i));
        const char *name = view_of_json(json_object_get(function, "name")).bytes;
        if (!json_object_get(t->declared_tools, name))
            TRY(set_member(t->declared_tools, name, json_null(), error));
        if (t->shows_deferred_tools)
            json_object_del(function, "defer_loading");
    }
    return read_choice(t, chosen, error);
}
