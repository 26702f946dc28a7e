#include "text/chat/chat.h"

#include "base/os/clock.h"
#include "base/sizes.h"
#include "text/json.h"
#include "text/utf8.h"

void conversation_free(conversation *chat) {
    json_decref(chat->messages);
    json_decref(chat->tools);
    *chat = (conversation){0};
}

bool conversation_set_effort(conversation *chat, text_view word) {
    static const struct {
        const char *word;
        choice thinking;
        reasoning_effort effort;
    } efforts[] = {
        {"none", CHOICE_OFF, EFFORT_LOW}, {"minimal", CHOICE_OFF, EFFORT_LOW},
        {"low", CHOICE_ON, EFFORT_LOW},   {"medium", CHOICE_ON, EFFORT_HIGH},
        {"high", CHOICE_ON, EFFORT_HIGH}, {"xhigh", CHOICE_ON, EFFORT_MAX},
        {"max", CHOICE_ON, EFFORT_MAX},
    };
    for (size_t i = 0; i < COUNT_OF(efforts); i++)
        if (view_equals(word, view_of(efforts[i].word))) {
            chat->thinking = efforts[i].thinking;
            chat->effort = efforts[i].effort;
            return true;
        }
    return false;
}

gloam_status message_add_image(json_t *message, size_t offset, size_t index, gloam_error *error) {
    if (!json_object_get(message, "images"))
        TRY(set_member(message, "images", json_array(), error));
    return append_item(
        json_object_get(message, "images"),
        json_pack("{sI sI}", "offset", (json_int_t)offset, "index", (json_int_t)index), error);
}

typedef struct {
    chat_prompt *prompt;
    const format_rules *rules;
    const conversation *chat;
    json_t *tools_by_name;
    size_t max_bytes;
    bool thinking, clear_thinking, defers_tools, opens_turn;
    size_t last_turn; /* The index after the last user message. */
    bool turn_has_reasoning;
} rendering;

static bool is_full(const rendering *r) {
    return r->prompt->text.length > r->max_bytes;
}

static void put_text(rendering *r, text_view text) {
    if (!is_full(r))
        buffer_append(&r->prompt->text, text.bytes,
                      MIN(text.length, r->max_bytes + 1 - r->prompt->text.length));
}

static void put_markup(rendering *r, const char *markup) {
    text_span span = {.start = r->prompt->text.length};
    put_text(r, view_of(markup));
    span.end = r->prompt->text.length;
    if (span.end > span.start)
        buffer_append(&r->prompt->markup, &span, sizeof span);
}

static void put_json(rendering *r, json_t *value) {
    if (!is_full(r))
        python_json_write_until(&r->prompt->text, value, r->max_bytes);
}

static void put_newline(rendering *r) {
    put_text(r, view_of(r->rules->newline));
}

static void put_line(rendering *r, const char *markup) {
    put_markup(r, markup);
    put_newline(r);
}

/* The one added token that people may type is /nothink. */
static void put_typed_text(rendering *r, text_view text) {
    for (size_t at; (at = view_find(text, NO_THINK)) < text.length;) {
        put_text(r, (text_view){text.bytes, at});
        put_markup(r, NO_THINK);
        text = view_from(text, at + strlen(NO_THINK));
    }
    put_text(r, text);
}

static void put_image(rendering *r, const json_t *entry) {
    const json_t *index = json_object_get(entry, "index");
    if (!r->chat->images) {
        put_text(r, view_of("<reminder>You are unable to process this image because you don't have "
                            "multi-modal input ability. Try different methods.</reminder>"));
        return;
    }
    put_markup(r, IMAGE_START);
    const size_t start = r->prompt->text.length;
    put_markup(r, IMAGE_PLACEHOLDER);
    if (index && !is_full(r))
        buffer_append(&r->prompt->images,
                      &(chat_image){start, r->chat->images->at[json_integer_value(index)].image},
                      sizeof(chat_image));
    put_markup(r, IMAGE_END);
}

/* Writes a message's images, and with `put` the text around them. */
static void put_content(rendering *r, const json_t *message, void (*put)(rendering *, text_view)) {
    const text_view text = view_of_json(json_object_get(message, "content"));
    const json_t *images = json_object_get(message, "images");
    size_t n_done = 0;
    for (size_t i = 0; i < json_array_size(images); i++) {
        const json_t *entry = json_array_get(images, i);
        const size_t offset = (size_t)json_integer_value(json_object_get(entry, "offset"));
        put(r, (text_view){text.bytes + n_done, offset - n_done});
        put_image(r, entry);
        n_done = offset;
    }
    put(r, view_from(text, n_done));
}

json_t *tool_function(const json_t *tool) {
    json_t *function = json_object_get(tool, "function");
    return function ? function : (json_t *)tool;
}

/* The newer templates print a tool's function alone, and the older ones print it as it came. */
static void put_tool(rendering *r, json_t *tool) {
    if (is_full(r))
        return;
    json_t *function = json_copy(tool_function(tool));
    const bool is_bare = r->rules->bare_tools || tool_function(tool) == tool;
    json_t *shown = is_bare ? json_incref(function) : json_copy(tool);
    if (r->rules->bare_tools)
        json_object_del(function, "strict");
    if (r->defers_tools)
        json_object_del(function, "defer_loading");
    if (shown && (is_bare || json_object_set(shown, "function", function) == 0))
        put_json(r, shown);
    else
        r->prompt->text.failed = true;
    put_text(r, view_of("\n"));
    json_decref(shown);
    json_decref(function);
}

static void put_tool_list(rendering *r) {
    put_markup(r, "# Tools\n\n"
                  "You may call one or more functions to assist with the user query.\n\n"
                  "You are provided with function signatures within <tools></tools> XML tags:\n"
                  "<tools>\n");
    for (size_t i = 0; i < json_array_size(r->chat->tools); i++) {
        json_t *tool = json_array_get(r->chat->tools, i);
        if (!r->defers_tools ||
            !json_is_true(json_object_get(tool_function(tool), "defer_loading")))
            put_tool(r, tool);
    }
    put_markup(r, "</tools>\n\nFor each function call, ");
}

static void put_tools(rendering *r) {
    put_markup(r, "<|system|>\n");
    put_tool_list(r);
    put_markup(r, "output the function name and arguments within the following XML format:\n");
    put_line(r, "<tool_call>{function-name}");
    put_line(r, "<arg_key>{arg-key-1}</arg_key>");
    put_line(r, "<arg_value>{arg-value-1}</arg_value>");
    put_line(r, "<arg_key>{arg-key-2}</arg_key>");
    put_line(r, "<arg_value>{arg-value-2}</arg_value>");
    put_line(r, "...");
    put_markup(r, "</tool_call>");
}

static void put_call(rendering *r, const json_t *call) {
    put_newline(r);
    put_markup(r, "<tool_call>");
    put_text(r, view_of_json(json_object_get(call, "name")));
    put_newline(r);
    const char *key;
    json_t *value, *arguments = json_object_get(call, "arguments");
    json_object_foreach(arguments, key, value) {
        put_markup(r, "<arg_key>");
        put_text(r, view_of(key));
        put_line(r, "</arg_key>");
        put_markup(r, "<arg_value>");
        if (python_json_is_text(value))
            put_text(r, view_of_json(value));
        else
            put_json(r, value);
        put_line(r, "</arg_value>");
    }
    put_markup(r, "</tool_call>");
}

/* What follows the last `tag`; all of the text if it has none. */
static text_view after_last(text_view text, const char *tag) {
    for (size_t at; (at = view_find(text, tag)) < text.length;)
        text = view_from(text, at + strlen(tag));
    return text;
}

/* Takes a message's reasoning from its own field, or else out of its text. False if it has none. */
static bool take_reasoning(text_view *reasoning, text_view *text, const rendering *r,
                           const json_t *message) {
    const format_rules *rules = r->rules;
    const json_t *given = json_object_get(message, "reasoning_content");
    *reasoning = view_of_json(given);
    if (given)
        return reasoning->length > 0 || !rules->strips_reasoning;
    const size_t end = view_find(*text, "</think>");
    /* The templates also cut an answer at a tag that it only mentions. */
    const bool is_exact = !r->chat->follows_template;
    if (end == text->length ||
        (is_exact && !view_starts_with(utf8_strip(*text), view_of("<think>"))))
        return false;
    *reasoning = after_last((text_view){text->bytes, end}, "<think>");
    *text = is_exact ? view_from(*text, end + strlen("</think>")) : after_last(*text, "</think>");
    return !rules->strips_reasoning || strspn(reasoning->bytes, "\n") < reasoning->length;
}

static void record_turn(rendering *r, chat_turn turn) {
    turn.span.end = r->prompt->text.length;
    if (json_array_size(turn.calls) > 0)
        buffer_append(&r->prompt->turns, &turn, sizeof turn);
}

static void put_assistant(rendering *r, size_t index, text_view text) {
    const json_t *message = json_array_get(r->chat->messages, index);
    const bool in_last_turn = index >= r->last_turn;
    text_view reasoning;
    bool has_reasoning = take_reasoning(&reasoning, &text, r, message);
    if (r->rules->fills_reasoning)
        has_reasoning |= in_last_turn ? r->thinking : r->turn_has_reasoning;

    put_markup(r, "<|assistant|>");
    const size_t start = r->prompt->text.length;
    if (has_reasoning && (in_last_turn || !r->clear_thinking)) {
        put_newline(r);
        put_markup(r, "<think>");
        put_text(r, r->rules->strips_reasoning ? utf8_strip(reasoning) : reasoning);
        put_markup(r, "</think>");
    } else {
        put_markup(r, r->rules->no_reasoning);
        reasoning = view_of("");
    }
    text = utf8_strip(text);
    if (text.length > 0)
        put_newline(r);
    put_text(r, text);
    const json_t *calls = json_object_get(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++)
        put_call(r, json_array_get(calls, i));
    if (r->opens_turn || index + 1 < json_array_size(r->chat->messages))
        record_turn(r, (chat_turn){{.start = start}, reasoning, text, calls});
}

static gloam_status index_tools(rendering *r, gloam_error *error) {
    r->tools_by_name = json_object();
    for (size_t i = 0; i < json_array_size(r->chat->tools); i++) {
        json_t *tool = json_array_get(r->chat->tools, i);
        const text_view name = view_of_json(json_object_get(tool_function(tool), "name"));
        if (json_object_set(r->tools_by_name, name.bytes, tool) != 0)
            return FAIL_MEMORY(error);
    }
    r->defers_tools = r->rules->bare_tools || !r->chat->follows_template;
    for (size_t i = 0; i < json_array_size(r->chat->messages); i++)
        if (json_object_get(json_array_get(r->chat->messages, i), "tool_references"))
            r->defers_tools = true;
    return GLOAM_OK;
}

static void put_referenced_tools(rendering *r, const json_t *message) {
    const json_t *names = json_object_get(message, "tool_references");
    if (!names)
        return;
    put_markup(r, "<tools>\n");
    for (size_t i = 0; i < json_array_size(names); i++) {
        const text_view name = view_of_json(json_array_get(names, i));
        json_t *tool = json_object_get(r->tools_by_name, name.bytes);
        if (tool)
            put_tool(r, tool);
    }
    put_markup(r, "</tools>");
}

static void put_tool_result(rendering *r, const json_t *message, bool is_first) {
    if (is_first)
        put_markup(r, "<|observation|>");
    put_newline(r);
    put_line(r, "<tool_response>");
    put_referenced_tools(r, message);
    put_content(r, message, put_text);
    put_newline(r);
    put_markup(r, "</tool_response>");
}

static bool has_role(const rendering *r, size_t index, const char *role) {
    return member_is(json_array_get(r->chat->messages, index), "role", role);
}

/* Whether a message from `first` up to the next user's has a field for its reasoning. */
static bool turn_has_reasoning(const rendering *r, size_t first) {
    for (size_t i = first; i < json_array_size(r->chat->messages) && !has_role(r, i, "user"); i++)
        if (json_object_get(json_array_get(r->chat->messages, i), "reasoning_content"))
            return true;
    return false;
}

static void put_message(rendering *r, size_t index) {
    const json_t *message = json_array_get(r->chat->messages, index);
    const text_view text = view_of_json(json_object_get(message, "content"));
    if (has_role(r, index, "user")) {
        put_line(r, "<|user|>");
        put_referenced_tools(r, message);
        put_content(r, message, put_typed_text);
        if (r->rules->says_no_think && !r->thinking && !view_ends_with(text, view_of(NO_THINK)))
            put_markup(r, NO_THINK);
        r->turn_has_reasoning = turn_has_reasoning(r, index + 1);
    } else if (has_role(r, index, "assistant")) {
        put_assistant(r, index, text);
    } else if (has_role(r, index, "tool")) {
        put_tool_result(r, message, index == 0 || !has_role(r, index - 1, "tool"));
    } else {
        put_line(r, "<|system|>");
        put_referenced_tools(r, message);
        put_content(r, message, put_typed_text);
    }
}

/* Enters each item under its id, as its index. False if one has no id, or that of another. */
static bool index_by_id(json_t *indices, const json_t *items, const char *key, size_t first,
                        size_t end) {
    for (size_t i = first; i < end; i++) {
        const text_view id = view_of_json(json_object_get(json_array_get(items, i), key));
        if (id.length == 0 || json_object_getn(indices, id.bytes, id.length) ||
            json_object_setn_new(indices, id.bytes, id.length, json_integer((json_int_t)i)) != 0)
            return false;
    }
    return true;
}

/* Puts the tools' results that start at `first`, in the order of the calls before them if each
 * answers one of those. Returns where they end. */
static size_t put_sorted_results(rendering *r, size_t first) {
    const json_t *messages = r->chat->messages;
    const json_t *calls = json_object_get(json_array_get(messages, first - 1), "tool_calls");
    size_t end = first, n_answered = 0;
    while (has_role(r, end, "tool"))
        end++;
    json_t *results = json_object(), *by_call = json_object(), *index;
    const bool has_ids = index_by_id(results, messages, "tool_call_id", first, end) &&
                         index_by_id(by_call, calls, "id", 0, json_array_size(calls));
    const char *id;
    size_t id_length;
    json_object_keylen_foreach(by_call, id, id_length, index) {
        n_answered += json_object_getn(results, id, id_length) != NULL;
    }
    size_t next = first;
    json_object_keylen_foreach(has_ids && n_answered == end - first ? by_call : NULL, id, id_length,
                               index) {
        const json_t *place = json_object_getn(results, id, id_length);
        const json_t *result = json_array_get(messages, (size_t)json_integer_value(place));
        if (place)
            put_tool_result(r, result, next++ == first);
    }
    while (next < end)
        put_message(r, next++);
    json_decref(results);
    json_decref(by_call);
    return end;
}

static gloam_status put_glm_conversation(rendering *r, gloam_error *error) {
    const size_t n_messages = json_array_size(r->chat->messages);
    const char *effort = r->rules->efforts[r->chat->effort];
    TRY(index_tools(r, error));
    put_markup(r, "[gMASK]<sop>");
    if ((r->thinking || r->rules->always_thinks) && effort) {
        put_markup(r, "<|system|>Reasoning Effort: ");
        put_markup(r, effort);
    }
    if (json_array_size(r->chat->tools) > 0)
        put_tools(r);
    for (size_t i = 0; i < n_messages;)
        if (r->rules->sorts_results && i > 0 && has_role(r, i, "tool"))
            i = put_sorted_results(r, i);
        else
            put_message(r, i++);
    if (r->opens_turn) {
        put_markup(r, "<|assistant|>");
        r->prompt->next_turn_start = r->prompt->text.length;
        put_markup(r, r->thinking ? r->rules->open_thinking : r->rules->no_reasoning);
    }
    return GLOAM_OK;
}

static text_view without_leading_newlines(text_view text) {
    while (text.length > 0 && text.bytes[0] == '\n')
        text = view_from(text, 1);
    return text;
}

/* Takes the reasoning out of the turn's text. The template keeps only the last turn's. Where all is
 * kept, a turn without any looks as it did when it was generated with thinking off. */
static void put_chatml_reasoning(rendering *r, size_t index, chat_turn *turn) {
    const json_t *message = json_array_get(r->chat->messages, index);
    const size_t whole_length = turn->text.length;
    text_view reasoning;
    take_reasoning(&reasoning, &turn->text, r, message);
    reasoning = without_leading_newlines(reasoning);
    while (view_ends_with(reasoning, view_of("\n")))
        reasoning.length--;
    const bool is_last = index + 1 == json_array_size(r->chat->messages);
    const bool is_kept = (!r->clear_thinking && (reasoning.length > 0 || !r->thinking)) ||
                         (index >= r->last_turn && (is_last || reasoning.length > 0));
    if (is_kept || turn->text.length < whole_length)
        turn->text = without_leading_newlines(turn->text);
    if (!is_kept)
        return;
    put_markup(r, "<think>\n");
    put_text(r, reasoning);
    put_markup(r, "\n</think>\n\n");
    turn->reasoning = reasoning;
}

static void put_chatml_role(rendering *r, const char *role) {
    put_markup(r, r->rules->role_start);
    put_markup(r, role);
    put_markup(r, r->rules->role_end);
}

static bool uses_tools(const rendering *r) {
    for (size_t i = 0; i < json_array_size(r->chat->messages); i++)
        if (has_role(r, i, "tool") || json_array_size(json_object_get(
                                          json_array_get(r->chat->messages, i), "tool_calls")) > 0)
            return true;
    return json_array_size(r->chat->tools) > 0;
}

static void put_chatml_assistant(rendering *r, size_t index, text_view text) {
    const json_t *calls = json_object_get(json_array_get(r->chat->messages, index), "tool_calls");
    const size_t start = r->prompt->text.length + strlen(r->rules->role_start);
    chat_turn turn = {{.start = start}, view_of(""), text, calls};
    put_chatml_role(r, "assistant");
    if (r->rules->no_reasoning)
        put_chatml_reasoning(r, index, &turn);
    put_text(r, turn.text);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        put_text(r, view_of(i > 0 || turn.text.length > 0 ? "\n" : ""));
        put_markup(r, "<tool_call>\n{\"name\": ");
        put_json(r, json_object_get(json_array_get(calls, i), "name"));
        put_text(r, view_of(", \"arguments\": "));
        put_json(r, json_object_get(json_array_get(calls, i), "arguments"));
        put_markup(r, "}\n</tool_call>");
    }
    if (r->opens_turn || index + 1 < json_array_size(r->chat->messages)) {
        record_turn(r, turn);
        put_markup(r, r->rules->turn_end);
    }
}

/* The results of one turn's calls share a user's message. */
static void put_chatml_message(rendering *r, size_t index) {
    const json_t *message = json_array_get(r->chat->messages, index);
    const text_view text = view_of_json(json_object_get(message, "content"));
    if (has_role(r, index, "assistant")) {
        put_chatml_assistant(r, index, text);
        return;
    }
    const bool is_result = has_role(r, index, "tool");
    if (!is_result || index == 0 || !has_role(r, index - 1, "tool"))
        put_chatml_role(r, has_role(r, index, "system") ? "system" : "user");
    put_markup(r, is_result ? "<tool_response>\n" : "");
    put_referenced_tools(r, message);
    put_content(r, message, put_text);
    put_markup(r, is_result ? "\n</tool_response>" : "");
    put_markup(r, is_result && has_role(r, index + 1, "tool") ? "\n" : r->rules->turn_end);
}

/* The tools end the first system message, or the default one. Returns the messages that it used. */
static size_t put_chatml_system(rendering *r) {
    const bool has_tools = json_array_size(r->chat->tools) > 0, is_given = has_role(r, 0, "system");
    if (!has_tools && (is_given || !r->rules->default_system))
        return 0;
    put_chatml_role(r, "system");
    if (is_given) {
        put_content(r, json_array_get(r->chat->messages, 0), put_text);
    } else if (r->rules->default_system) {
        char dated[256];
        clock_format_date(dated, sizeof dated, r->rules->default_system);
        put_markup(r, dated);
    }
    if (has_tools) {
        put_markup(r, is_given || r->rules->default_system ? "\n\n" : "");
        put_tool_list(r);
        put_markup(r,
                   "return a json object with function name and arguments within "
                   "<tool_call></tool_call> XML tags:\n<tool_call>\n"
                   "{\"name\": <function-name>, \"arguments\": <args-json-object>}\n</tool_call>");
    }
    put_markup(r, r->rules->turn_end);
    return is_given;
}

static gloam_status put_chatml_conversation(rendering *r, gloam_error *error) {
    if (r->rules->lacks_tools && uses_tools(r))
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "tools are not supported in the %s chat format",
                    r->rules->name);
    TRY(index_tools(r, error));
    for (size_t i = put_chatml_system(r); i < json_array_size(r->chat->messages); i++)
        put_chatml_message(r, i);
    if (!r->opens_turn)
        return GLOAM_OK;
    if (!r->rules->lacks_tools)
        r->prompt->next_turn_start = r->prompt->text.length + strlen(r->rules->role_start);
    put_chatml_role(r, "assistant");
    if (!r->thinking && r->rules->no_reasoning)
        put_markup(r, r->rules->no_reasoning);
    return GLOAM_OK;
}

static gloam_status put_conversation(rendering *r, bool is_chatml, gloam_error *error) {
    TRY(is_chatml ? put_chatml_conversation(r, error) : put_glm_conversation(r, error));
    if (r->prompt->text.length > MAX_TEXT_BYTES)
        return FAIL(error, GLOAM_ERROR_INPUT, "the prompt is larger than the limit of %d MiB",
                    MAX_TEXT_BYTES >> 20);
    r->prompt->is_cut = is_full(r);
    buffer_truncate(&r->prompt->text, r->max_bytes + 1);
    TRY(buffer_status(&r->prompt->text, error));
    TRY(buffer_status(&r->prompt->turns, error));
    TRY(buffer_status(&r->prompt->images, error));
    return buffer_status(&r->prompt->markup, error);
}

gloam_status chat_render(chat_prompt *prompt, chat_format format, const conversation *chat,
                         gloam_error *error) {
    const format_rules *rules = chat_format_rules(format);
    const size_t n_messages = json_array_size(chat->messages);
    rendering r = {prompt, rules, chat, .last_turn = n_messages};
    r.max_bytes = prompt->max_bytes ? MIN(prompt->max_bytes, MAX_TEXT_BYTES) : MAX_TEXT_BYTES;
    r.thinking = chat->thinking != CHOICE_OFF || (rules->always_thinks && chat->follows_template);
    r.clear_thinking = chat->clear_thinking == CHOICE_ON ||
                       (chat->clear_thinking == CHOICE_DEFAULT && !rules->keeps_by_default) ||
                       (rules->always_clears && chat->follows_template);
    r.opens_turn = chat->generation_prompt == CHOICE_DEFAULT
                       ? n_messages == 0 || !has_role(&r, n_messages - 1, "assistant")
                       : chat->generation_prompt == CHOICE_ON;
    while (r.last_turn > 0 && !has_role(&r, r.last_turn - 1, "user"))
        r.last_turn--;
    const gloam_status status = put_conversation(&r, format >= CHAT_CHATML, error);
    json_decref(r.tools_by_name);
    return status;
}

static gloam_status encode_text(token_list *tokens, const tokenizer *t, const chat_prompt *prompt,
                                text_span span, gloam_error *error) {
    const text_span *markup = (const text_span *)(const void *)prompt->markup.data;
    const size_t n_markup = prompt->markup.length / sizeof *markup;
    size_t first = 0;
    for (size_t end = n_markup; first < end;) {
        const size_t middle = first + (end - first) / 2;
        if (markup[middle].start < span.start)
            first = middle + 1;
        else
            end = middle;
    }
    buffer within = {0};
    for (size_t i = first; i < n_markup && markup[i].end <= span.end; i++)
        buffer_append(&within,
                      &(text_span){markup[i].start - span.start, markup[i].end - span.start},
                      sizeof *markup);
    const text_view text = {buffer_text(&prompt->text) + span.start, span.end - span.start};
    const gloam_status status =
        within.failed
            ? FAIL_MEMORY(error)
            : tokenizer_encode_marked(tokens, t, text, (const text_span *)(void *)within.data,
                                      within.length / sizeof *markup, error);
    buffer_free(&within);
    return status;
}

gloam_status chat_encode_span(token_list *tokens, const tokenizer *t, const chat_prompt *prompt,
                              text_span span, gloam_error *error) {
    const chat_image *images = (const chat_image *)(const void *)prompt->images.data;
    for (size_t i = 0; i < prompt->images.length / sizeof *images && images[i].start < span.end;
         i++) {
        if (images[i].start < span.start)
            continue;
        TRY(encode_text(tokens, t, prompt, (text_span){span.start, images[i].start}, error));
        for (int32_t n = 0; n < images[i].image->summary.n_tokens; n++)
            TRY(token_list_append(tokens, &(int32_t){image_token(images[i].image, n)}, 1, error));
        span.start = images[i].start + strlen(IMAGE_PLACEHOLDER);
    }
    return encode_text(tokens, t, prompt, span, error);
}

gloam_status chat_encode(token_list *tokens, const tokenizer *t, const chat_prompt *prompt,
                         gloam_error *error) {
    return chat_encode_span(tokens, t, prompt, (text_span){0, prompt->text.length}, error);
}

void chat_prompt_free(chat_prompt *prompt) {
    buffer_free(&prompt->text);
    buffer_free(&prompt->markup);
    buffer_free(&prompt->turns);
    buffer_free(&prompt->images);
    *prompt = (chat_prompt){0};
}
