/* The requests of Anthropic's /v1/messages and /v1/messages/count_tokens. */
#include "base/sizes.h"
#include "server/content.h"
#include "server/tools.h"

/* Claude Code's first system block changes with every request, and would void the cache. */
#define BILLING_LINE "x-anthropic-billing-header:"

static const field_rule messages_fields[] = {
    {HONOURED, "messages", .key = "input"},
    {HONOURED, .names = "system"},
    {HONOURED, "max_tokens", .type = VALUE_INTEGER, 0, INT32_MAX},
    {HONOURED, "output_config.effort", .type = VALUE_WORD, .words = "low medium high xhigh max"},
    {HONOURED, "output_config.format output_format", .type = VALUE_OBJECT},
    {HONOURED, "context_management.edits", .type = VALUE_LIST},
    {REFUSED, .names = "container compaction thread resumption output_config.task_budget"},
    {IGNORED, .names = "betas speed inference_geo diagnostics user_profile_id workspace_id "
                       "billing_policy fallbacks fallback_credit_token server_timeout_minutes"},
    {0}};

static gloam_status read_function(translation *t, json_t *tool, gloam_error *error) {
    return tools_add_function(t, tool, member_of(tool, "name"), member_of(tool, "input_schema"),
                              error);
}

static const type_rule messages_tools[] = {
    {HONOURED, "custom function", read_function},
    {LEFT_OUT, "web_search* web_fetch* code_execution* advisor* mcp_toolset",
     tools_leave_out_hosted},
    {LEFT_OUT, "tool_search_tool*", tools_leave_out_search},
    {0}};

static gloam_status read_tool_use(translation *t, json_t *block, gloam_error *error) {
    return translation_add_call(t, member_of(block, "id"), member_of(block, "name"),
                                member_of(block, "input"), error);
}

/* A result becomes a message of its own, before whatever else the user's turn holds. */
static gloam_status read_tool_result(translation *t, json_t *block, gloam_error *error) {
    TRY(content_read_result(t, member_of(block, "tool_use_id"), member_of(block, "content"),
                            error));
    /* The formats have no mark for a failure, so only the result's text can tell of it. */
    json_t *result = json_array_get(t->messages, json_array_size(t->messages) - 1);
    const bool has_failed =
        json_is_true(member_of(block, "is_error")) || member_is(block, "status", "failed");
    if (has_failed && member_is(result, "content", ""))
        return set_member(result, "content", json_string("<reminder>This call failed.</reminder>"),
                          error);
    return GLOAM_OK;
}

static gloam_status read_tool_addition(translation *t, json_t *block, gloam_error *error) {
    json_t *tool = member_of(block, "tool"), *definition = member_of(tool, "definition");
    if (json_is_object(definition)) {
        TRY(set_member(definition, "defer_loading", json_true(), error));
        TRY(translate_by_type(t, messages_tools, "tool", "custom", definition, error));
    }
    return translation_add_reference(t, member_of(definition ? definition : tool, "name"), error);
}

static const type_rule messages_blocks[] = {{HONOURED, "tool_use", read_tool_use},
                                            {HONOURED, "tool_result", read_tool_result},
                                            {HONOURED, "tool_addition", read_tool_addition},
                                            {0}};

static gloam_status read_block(translation *t, json_t *block, gloam_error *error) {
    const type_rule *rule =
        type_rule_find(messages_blocks, view_of_json(json_object_get(block, "type")));
    return rule ? rule->read(t, block, error) : content_read_part(t, block, error);
}

/* A system message may hold nothing but settings. */
static gloam_status end_system_message(translation *t, gloam_error *error) {
    const bool is_empty = t->parts.text.length == 0 && !t->parts.references && !t->parts.images;
    return is_empty ? GLOAM_OK : translation_end_message(t, "system", NULL, error);
}

static gloam_status read_message(translation *t, json_t *message, gloam_error *error) {
    const char *role;
    TRY(message_role(&role, message, error));
    TRY(fields_check_message(&t->left_out, message, "role content output_config clear_at", error));
    json_t *effort = member_of(member_of(message, "output_config"), "effort");
    if (effort)
        TRY(set_member(t->request, "output_config.effort", json_incref(effort), error));
    json_t *content = member_of(message, "content");
    const size_t n_before = json_array_size(t->messages);
    TRY(json_is_array(content) ? translate_each(t, "content", content, read_block, error)
                               : content_read(t, content, error));
    const size_t n_results = json_array_size(t->messages) - n_before;
    if (n_results > 0 && n_results == json_array_size(content))
        return GLOAM_OK;
    const bool is_cleared = member_is(message, "clear_at", "next_user_message");
    if (is_cleared) {
        buffer_truncate(&t->parts.text, 0);
        json_decref(t->parts.images);
        t->parts.images = NULL;
    }
    if (strcmp(role, "system") == 0 && (is_cleared || effort))
        return end_system_message(t, error);
    return translation_end_message(t, role, NULL, error);
}

static gloam_status read_system_block(translation *t, json_t *block, gloam_error *error) {
    text_view text = view_of_json(json_is_string(block) ? block : json_object_get(block, "text"));
    if (!view_starts_with(text, view_of(BILLING_LINE)))
        return content_read_part(t, block, error);
    /* A gateway may have joined the line to the text after it. */
    text = view_from(text, MIN(view_find(text, "\n") + 1, text.length));
    buffer_append(&t->parts.text, text.bytes, text.length);
    return GLOAM_OK;
}

static gloam_status read_system(translation *t, json_t *system, gloam_error *error) {
    TRY(json_is_string(system) ? read_system_block(t, system, error)
                               : translate_each(t, "system", system, read_system_block, error));
    return end_system_message(t, error);
}

/* Reasoning can be kept for all turns, which Claude Code asks for, or for the last one. */
static gloam_status read_context_edit(translation *t, json_t *edit, gloam_error *error) {
    const text_view type = view_of_json(json_object_get(edit, "type"));
    const json_t *keep = member_of(edit, "keep");
    if (!view_starts_with(type, view_of("clear_thinking")))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "the edit \"%.64s\" is not supported",
                    type.bytes);
    const bool keeps_all = member_is(edit, "keep", "all") || member_is(keep, "type", "all");
    if (keep && !keeps_all && json_number_value(json_object_get(keep, "value")) != 1)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "keep must be all, or 1 of thinking_turns");
    return set_member(t->request, "clear_thinking", json_boolean(!keeps_all), error);
}

/* Clients that do not ask for thinking expect text first, and set max_tokens for the text alone.
 * They may still give an effort, which here does not turn thinking on. */
static gloam_status read_thinking(translation *t, gloam_error *error) {
    json_t *request = t->request, *effort = member_of(request, "output_config.effort");
    if (!member_of(request, "thinking.type") && !member_of(request, "thinking_budget") &&
        !member_of(request, "reasoning_effort"))
        TRY(set_member(request, "thinking.type", json_string("disabled"), error));
    if (effort && !member_of(request, "reasoning_effort"))
        TRY(set_member(request, "reasoning_effort", json_incref(effort), error));
    return translate_each(t, "context_management.edits",
                          member_of(request, "context_management.edits"), read_context_edit, error);
}

static gloam_status translate(translation *t, gloam_error *error) {
    const json_t *messages = member_of(t->request, "input");
    if (json_array_size(messages) == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "messages must be a list of one message or more");
    TRY(tools_read(t, member_of(t->request, "given_tools"), error));
    TRY(read_system(t, member_of(t->request, "system"), error));
    /* A message that lasts until the user's next is shown if there is none yet. */
    for (size_t i = json_array_size(messages);
         i-- > 0 && !member_is(json_array_get(messages, i), "role", "user");)
        json_object_del(json_array_get(messages, i), "clear_at");
    TRY(translate_each(t, "messages", messages, read_message, error));
    TRY(read_thinking(t, error));
    return tools_finish(t, member_of(t->request, "given_choice"), error);
}

const request_rules messages_rules = {
    {messages_fields, conversation_fields, sampling_fields, foreign_fields},
    .items = messages_blocks,
    .tools = messages_tools,
    .translate = translate};
