/* The requests of OpenAI's /v1/responses, with every input item that Codex sends. */
#include "runtime/request.h"
#include "server/content.h"
#include "server/tools.h"
#include "text/chat/chat.h"

#define NOT_STORED "responses are not stored, so send the whole conversation as input"
#define COMPACTION_PROMPT                                                                          \
    "Summarise this conversation, so that the work can go on from your summary alone. Keep the "   \
    "goal, the constraints, what has been done and learnt, and what is left to do."

enum { MAX_NAMESPACE_BYTES = 256 }; /* Each of its tools repeats it. */

static const field_rule responses_fields[] = {
    {HONOURED, .names = "input"},
    {HONOURED, "instructions", .neutral = "\"\""},
    {HONOURED, "text.format", .type = VALUE_OBJECT, .neutral = "{\"type\": \"text\"}"},
    {HONOURED, "include", .type = VALUE_LIST},
    {HONOURED, "top_logprobs", .type = VALUE_INTEGER, 0, MAX_TOP_LOGPROBS},
    {HONOURED, "reasoning.context", .type = VALUE_WORD, .words = "auto current_turn all_turns",
     .neutral = "\"auto\""},
    {REFUSED, "previous_response_id conversation prompt.id", .neutral = "\"\"", .hint = NOT_STORED},
    {REFUSED, "background", .neutral = "false"},
    {REFUSED, "context_management", .neutral = "[]"},
    {REFUSED, "reasoning.mode", .neutral = "\"standard\""},
    {IGNORED, .names = "max_tool_calls client_metadata access_programs storage_routing image "
                       "background_options stream_options"},
    {0}};

/* Adds a tool under its name in the prompt, and keeps the client's name for its calls. */
static gloam_status add_tool(translation *t, json_t *tool, json_t *own_name, json_t *parameters,
                             gloam_error *error) {
    json_t *namespace_name = json_object_get(t->tool_namespace, "name");
    json_t *name = tool_flat_name(namespace_name, own_name), *format = member_of(tool, "format");
    gloam_status status = tools_add_function(t, tool, name, parameters, error);
    if (status == GLOAM_OK)
        status = set_member(t->declared_tools, json_string_value(name),
                            json_pack("{sO sO* sO*}", "name", own_name, "namespace", namespace_name,
                                      "type", member_of(tool, "type")),
                            error);
    /* Free text is bound too, since a call has no place for any argument but "input". */
    if (status == GLOAM_OK && member_is(tool, "type", "custom"))
        status =
            set_member(json_object_get(t->request, "tool_grammars"), json_string_value(name),
                       member_is(format, "type", "grammar")
                           ? json_incref(format)
                           : json_pack("{ss ss}", "syntax", "regex", "definition", "[\\s\\S]*"),
                       error);
    json_decref(name);
    return status;
}

static gloam_status read_function(translation *t, json_t *tool, gloam_error *error) {
    return add_tool(t, tool, member_of(tool, "name"), member_of(tool, "parameters"), error);
}

/* A custom tool takes free text, which the model gives as the argument "input". */
static gloam_status read_custom(translation *t, json_t *tool, gloam_error *error) {
    const json_t *format = member_of(tool, "format");
    const char *syntax = json_string_value(json_object_get(format, "syntax")),
               *definition = json_string_value(json_object_get(format, "definition"));
    const bool has_grammar = member_is(format, "type", "grammar") && syntax && definition;
    if (format && !has_grammar && !member_is(format, "type", "text"))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "format must be text, or a grammar with a syntax and a definition");
    json_t *parameters = json_pack(
        "{ss s{s{ss so*}} s[s]}", "type", "object", "properties", "input", "type", "string",
        "description",
        has_grammar ? json_sprintf("Text in this %s grammar:\n%s", syntax, definition) : NULL,
        "required", "input");
    const gloam_status status = parameters
                                    ? add_tool(t, tool, member_of(tool, "name"), parameters, error)
                                    : FAIL_MEMORY(error);
    json_decref(parameters);
    return status;
}

/* The prompt has no place for a namespace, so its description goes before its first tool's. */
static gloam_status read_namespace(translation *t, json_t *space, gloam_error *error) {
    if (t->tool_namespace ||
        json_string_length(json_object_get(space, "name")) > MAX_NAMESPACE_BYTES)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "a namespace cannot be within another, nor its name longer than %d bytes",
                    MAX_NAMESPACE_BYTES);
    json_t *members = member_of(space, "tools"), *first = json_array_get(members, 0);
    const text_view about = view_of_json(json_object_get(space, "description"));
    if (about.length > 0 && json_is_object(first))
        TRY(set_member(first, "description",
                       json_sprintf("%s\n\n%s", about.bytes,
                                    view_of_json(json_object_get(first, "description")).bytes),
                       error));
    t->tool_namespace = space;
    const gloam_status status = tools_read(t, members, error);
    t->tool_namespace = NULL;
    return status;
}

static gloam_status read_tool_search(translation *t, json_t *tool, gloam_error *error) {
    if (member_is(tool, "execution", "client"))
        return add_tool(t, tool, member_of(tool, "type"), member_of(tool, "parameters"), error);
    left_out_add(&t->left_out, "", view_of("tool_search"));
    return tools_leave_out_search(t, tool, error);
}

static const type_rule responses_tools[] = {
    {HONOURED, "function", read_function},
    {HONOURED, "custom", read_custom},
    {HONOURED, "namespace", read_namespace},
    {HONOURED, "tool_search", read_tool_search},
    {LEFT_OUT, "web_search* file_search code_interpreter image_generation mcp",
     tools_leave_out_hosted},
    {0}};

/* Adjacent items of the assistant's make one message, which any other item ends. */
static gloam_status end_assistant_turn(translation *t, gloam_error *error) {
    const message_parts *parts = &t->parts;
    if (!parts->calls && parts->text.length == 0 && parts->reasoning.length == 0)
        return GLOAM_OK;
    return translation_end_message(t, "assistant", NULL, error);
}

static gloam_status read_message(translation *t, json_t *item, gloam_error *error) {
    const char *role;
    TRY(message_role(&role, item, error));
    TRY(fields_check_message(&t->left_out, item, "type id status phase role content internal_*",
                             error));
    if (strcmp(role, "assistant") == 0)
        return content_read(t, member_of(item, "content"), error);
    TRY(end_assistant_turn(t, error));
    TRY(content_read(t, member_of(item, "content"), error));
    return translation_end_message(t, role, NULL, error);
}

/* A message from another of Codex's agents. */
static gloam_status read_agent_message(translation *t, json_t *item, gloam_error *error) {
    TRY(end_assistant_turn(t, error));
    buffer_format(&t->parts.text, "From agent %s to %s:\n",
                  view_of_json(json_object_get(item, "author")).bytes,
                  view_of_json(json_object_get(item, "recipient")).bytes);
    TRY(content_read(t, member_of(item, "content"), error));
    return translation_end_message(t, "user", NULL, error);
}

static gloam_status read_reasoning(translation *t, json_t *item, gloam_error *error) {
    (void)error;
    const json_t *parts = json_object_get(item, "content");
    if (json_array_size(parts) == 0)
        parts = json_object_get(item, "summary");
    if (json_array_size(parts) == 0 && member_of(item, "encrypted_content"))
        left_out_add(&t->left_out, "reasoning.", view_of("encrypted_content"));
    content_read_reasoning(t, parts);
    return GLOAM_OK;
}

/* Takes over the name and the arguments. */
static gloam_status add_call(translation *t, const json_t *item, json_t *name, json_t *arguments,
                             gloam_error *error) {
    const gloam_status status =
        translation_add_call(t, member_of(item, "call_id"), name, arguments, error);
    json_decref(name);
    json_decref(arguments);
    return status;
}

static gloam_status read_call(translation *t, json_t *item, gloam_error *error) {
    json_t *arguments = member_is(item, "type", "custom_tool_call")
                            ? json_pack("{sO*}", "input", member_of(item, "input"))
                            : json_incref(member_of(item, "arguments"));
    return add_call(t, item, tool_flat_name(member_of(item, "namespace"), member_of(item, "name")),
                    arguments, error);
}

/* The call of a built-in tool, whose name is the item's type without "_call". */
static gloam_status read_built_in_call(translation *t, json_t *item, gloam_error *error) {
    const text_view type = view_of_json(json_object_get(item, "type"));
    json_t *action = member_of(item, member_of(item, "action") ? "action" : "arguments");
    if (member_of(item, "revised_prompt"))
        action = json_pack("{sO}", "prompt", member_of(item, "revised_prompt"));
    else
        json_incref(action);
    return add_call(t, item, json_stringn(type.bytes, type.length - strlen("_call")), action,
                    error);
}

/* A call that another provider ran, from a conversation that began there. */
static gloam_status read_hosted_call(translation *t, json_t *item, gloam_error *error) {
    TRY(read_built_in_call(t, item, error));
    TRY(end_assistant_turn(t, error));
    buffer_append_text(&t->parts.text,
                       "<reminder>The result of this call is no longer available.</reminder>");
    return translation_end_message(t, "tool", NULL, error);
}

static gloam_status read_output(translation *t, json_t *item, gloam_error *error) {
    TRY(end_assistant_turn(t, error));
    return content_read_result(t, member_of(item, "call_id"), member_of(item, "output"), error);
}

/* Tools that come after the conversation has begun are shown there, so that the prefix holds. */
static gloam_status read_late_tools(translation *t, json_t *item, const char *role,
                                    gloam_error *error) {
    const size_t first = json_array_size(t->tools);
    TRY(tools_read(t, member_of(item, "tools"), error));
    for (size_t i = first; i < json_array_size(t->tools); i++) {
        json_t *function = tool_function(json_array_get(t->tools, i));
        TRY(set_member(function, "defer_loading", json_true(), error));
        TRY(translation_add_reference(t, member_of(function, "name"), error));
    }
    if (!t->parts.references)
        buffer_append_text(&t->parts.text, "There are no further tools.");
    return translation_end_message(t, role, member_of(item, "call_id"), error);
}

static gloam_status read_tool_search_output(translation *t, json_t *item, gloam_error *error) {
    TRY(end_assistant_turn(t, error));
    return read_late_tools(t, item, "tool", error);
}

static gloam_status read_additional_tools(translation *t, json_t *item, gloam_error *error) {
    TRY(end_assistant_turn(t, error));
    const size_t n_instructions = member_of(t->request, "instructions") ? 1 : 0;
    if (json_array_size(t->messages) > n_instructions)
        return read_late_tools(t, item, "system", error);
    return tools_read(t, member_of(item, "tools"), error);
}

static gloam_status read_compaction(translation *t, json_t *item, gloam_error *error) {
    if (json_string_length(json_object_get(item, "encrypted_content")) == 0)
        return GLOAM_OK;
    TRY(end_assistant_turn(t, error));
    buffer_append_text(&t->parts.text, "A summary of the conversation so far:\n");
    TRY(content_read_encrypted(t, item, error));
    return translation_end_message(t, "user", NULL, error);
}

/* Asks for a summary, which the reply gives as a compaction item. */
static gloam_status read_compaction_trigger(translation *t, json_t *item, gloam_error *error) {
    (void)item;
    TRY(end_assistant_turn(t, error));
    TRY(set_member(t->request, "is_compaction", json_true(), error));
    TRY(set_member(t->request, "given_choice", json_string("none"), error));
    buffer_append_text(&t->parts.text, COMPACTION_PROMPT);
    return translation_end_message(t, "user", NULL, error);
}

static gloam_status read_configuration(translation *t, json_t *item, gloam_error *error) {
    json_t *effort = member_of(member_of(item, "reasoning"), "effort");
    json_t *format = member_of(member_of(item, "text"), "format");
    if (member_of(item, "tools"))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "tools in a configuration_update are not supported: use additional_tools");
    if (effort)
        TRY(set_member(t->request, "reasoning_effort", json_incref(effort), error));
    return format ? set_member(t->request, "text.format", json_incref(format), error) : GLOAM_OK;
}

static const type_rule responses_items[] = {
    {HONOURED, "message", read_message},
    {HONOURED, "agent_message", read_agent_message},
    {HONOURED, "reasoning", read_reasoning},
    {HONOURED, "function_call custom_tool_call", read_call},
    {HONOURED, "tool_search_call local_shell_call", read_built_in_call},
    {HONOURED, "web_search_call image_generation_call", read_hosted_call},
    {HONOURED, "function_call_output custom_tool_call_output local_shell_call_output", read_output},
    {HONOURED, "tool_search_output", read_tool_search_output},
    {HONOURED, "additional_tools", read_additional_tools},
    {HONOURED, "compaction compaction_summary context_compaction", read_compaction},
    {HONOURED, "compaction_trigger", read_compaction_trigger},
    {HONOURED, "configuration_update", read_configuration},
    {IGNORED, .names = "ghost_snapshot"},
    {0}};

static gloam_status read_item(translation *t, json_t *item, gloam_error *error) {
    if (member_is(item, "type", "item_reference"))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "an item_reference is not supported, since items are not stored: send them "
                    "whole, with store set to false");
    return translate_by_type(t, responses_items, "item", "message", item, error);
}

static gloam_status read_options(translation *t, gloam_error *error) {
    json_t *request = t->request;
    const json_t *include = member_of(request, "include");
    for (size_t i = 0; i < json_array_size(include); i++)
        if (view_equals(view_of_json(json_array_get(include, i)),
                        view_of("message.output_text.logprobs")))
            TRY(set_member(request, "logprobs", json_true(), error));
    if (member_of(request, "reasoning.context"))
        TRY(set_member(request, "clear_thinking",
                       json_boolean(member_is(request, "reasoning.context", "current_turn")),
                       error));
    return GLOAM_OK;
}

static gloam_status add_message(translation *t, const char *role, json_t *content,
                                gloam_error *error) {
    TRY(content_read(t, content, error));
    return translation_end_message(t, role, NULL, error);
}

static gloam_status translate(translation *t, gloam_error *error) {
    json_t *input = member_of(t->request, "input"),
           *instructions = member_of(t->request, "instructions");
    if (!json_is_string(input) && json_array_size(input) == 0)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "input must be a string, or a list of one item or more");
    TRY(tools_read(t, member_of(t->request, "given_tools"), error));
    if (instructions)
        TRY(add_message(t, "system", instructions, error));
    TRY(json_is_string(input) ? add_message(t, "user", input, error)
                              : translate_each(t, "input", input, read_item, error));
    TRY(end_assistant_turn(t, error));
    TRY(read_options(t, error));
    return tools_finish(t, member_of(t->request, "given_choice"), error);
}

const request_rules responses_rules = {
    {responses_fields, conversation_fields, sampling_fields, foreign_fields},
    .items = responses_items,
    .tools = responses_tools,
    .translate = translate};
