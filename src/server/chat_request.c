/* The requests of OpenAI's /v1/chat/completions and /v1/completions, and of /tokenize and
 * /detokenize. */
#include "runtime/request.h"
#include "server/content.h"
#include "server/tools.h"
#include "text/chat/chat.h"

static const field_rule chat_fields[] = {
    {HONOURED, "messages", .key = "input"},
    {HONOURED, "n n_cmpl", .type = VALUE_INTEGER, 1, 128, .key = "n"},
    {HONOURED, "functions", .type = VALUE_LIST, .neutral = "[]"},
    {HONOURED, "function_call", .key = "given_choice"},
    {HONOURED, "logprobs stream_options.include_usage timings_per_token", .type = VALUE_BOOLEAN},
    {HONOURED, "top_logprobs", .type = VALUE_INTEGER, 0, MAX_TOP_LOGPROBS},
    {0}};

static const field_rule completion_fields[] = {
    {HONOURED, .names = "prompt"},
    {HONOURED, "n n_cmpl", .type = VALUE_INTEGER, 1, 128, .key = "n"},
    {HONOURED, "max_tokens n_predict", .type = VALUE_INTEGER, -1, INT32_MAX, .key = "max_tokens"},
    {HONOURED, "logprobs", .type = VALUE_INTEGER, 0, MAX_TOP_LOGPROBS, .neutral = "false"},
    {HONOURED, "echo add_special_tokens stream_options.include_usage timings_per_token",
     .type = VALUE_BOOLEAN},
    {0}};

static const field_rule tokenize_fields[] = {
    {HONOURED, "content prompt", .type = VALUE_STRING, .key = "prompt"},
    {HONOURED, "parse_special with_pieces", .type = VALUE_BOOLEAN},
    {HONOURED, "add_special add_special_tokens", .type = VALUE_BOOLEAN, .key = "add_special"},
    {REFUSED, "return_token_strs", .neutral = "false", .hint = "use with_pieces"},
    {0}};

static const field_rule detokenize_fields[] = {{HONOURED, .names = "tokens model"}, {0}};

/* The templates print a tool as it came. */
static gloam_status read_function(translation *t, json_t *tool, gloam_error *error) {
    json_t *function = tool_function(tool), *deferred = member_of(tool, "defer_loading");
    if (!json_is_object(function))
        return FAIL(error, GLOAM_ERROR_INPUT, "function must be an object");
    if (!json_is_string(member_of(function, "name")))
        return FAIL(error, GLOAM_ERROR_INPUT, "the tool has no name");
    if (deferred && !member_of(function, "defer_loading"))
        TRY(set_member(function, "defer_loading", json_incref(deferred), error));
    return append_item(t->tools, json_incref(tool), error);
}

static const type_rule chat_tools[] = {
    {HONOURED, "function", read_function},
    {LEFT_OUT, "web_search* retrieval code_interpreter mcp", tools_leave_out_hosted},
    {0}};

static gloam_status read_legacy_function(translation *t, json_t *function, gloam_error *error) {
    return tools_add_function(t, function, member_of(function, "name"),
                              member_of(function, "parameters"), error);
}

static gloam_status add_call(translation *t, json_t *id, const json_t *function,
                             gloam_error *error) {
    return translation_add_call(t, id, member_of(function, "name"),
                                member_of(function, "arguments"), error);
}

static gloam_status read_call(translation *t, json_t *call, gloam_error *error) {
    return add_call(t, member_of(call, "id"), member_of(call, "function"), error);
}

static gloam_status read_assistant(translation *t, const json_t *message, gloam_error *error) {
    const char *keys = "reasoning_content reasoning thinking";
    for (text_view key; t->parts.reasoning.length == 0 && names_next(&key, &keys);) {
        const text_view text = view_of_json(json_object_getn(message, key.bytes, key.length));
        buffer_append(&t->parts.reasoning, text.bytes, text.length);
    }
    if (t->parts.reasoning.length == 0) /* This is OpenRouter's name for it. */
        content_read_reasoning(t, member_of(message, "reasoning_details"));
    TRY(content_read(t, member_of(message, "refusal"), error));
    if (member_of(message, "function_call"))
        TRY(add_call(t, NULL, member_of(message, "function_call"), error));
    return GLOAM_OK;
}

static gloam_status read_message(translation *t, json_t *message, gloam_error *error) {
    const char *role;
    TRY(message_role(&role, message, error));
    json_t *content = member_of(message, "content");
    if (strcmp(role, "tool") == 0)
        return content_read_result(t, member_of(message, "tool_call_id"), content, error);
    /* Other members, such as "name", have no place in any chat format. */
    TRY(fields_check_message(
        &t->left_out, message,
        "role content tool_calls function_call reasoning reasoning_content reasoning_details "
        "thinking refusal parsed cache_control",
        error));
    TRY(content_read(t, content, error));
    if (strcmp(role, "assistant") == 0)
        TRY(read_assistant(t, message, error));
    TRY(translate_each(t, "tool_calls", member_of(message, "tool_calls"), read_call, error));
    return translation_end_message(t, role, NULL, error);
}

static gloam_status translate_chat(translation *t, gloam_error *error) {
    const json_t *messages = member_of(t->request, "input"),
                 *functions = member_of(t->request, "functions");
    if (json_array_size(messages) == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "messages must be a list of one message or more");
    TRY(translate_each(t, "messages", messages, read_message, error));
    TRY(tools_read(t, member_of(t->request, "given_tools"), error));
    if (functions && json_array_size(t->tools) > 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "give tools or functions, and not both");
    TRY(translate_each(t, "functions", functions, read_legacy_function, error));
    if (functions) /* The reply's function_call holds only one. */
        TRY(set_member(t->request, "parallel_tool_calls", json_false(), error));
    return tools_finish(t, member_of(t->request, "given_choice"), error);
}

static gloam_status translate_tokenize(translation *t, gloam_error *error) {
    if (member_of(t->request, "prompt"))
        return GLOAM_OK;
    if (member_of(t->request, "input"))
        return translate_chat(t, error);
    return FAIL(error, GLOAM_ERROR_INPUT, "give a text as content or as prompt, or give messages");
}

const request_rules chat_rules = {
    {chat_fields, conversation_fields, sampling_fields, foreign_fields},
    .tools = chat_tools,
    .translate = translate_chat};

const request_rules completion_rules = {
    .fields = {completion_fields, sampling_fields, foreign_fields}};

const request_rules tokenize_rules = {
    {tokenize_fields, chat_fields, conversation_fields, sampling_fields},
    .tools = chat_tools,
    .translate = translate_tokenize};

const request_rules detokenize_rules = {.fields = {detokenize_fields}};
