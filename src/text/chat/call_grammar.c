#include "text/chat/call_grammar.h"

#include "base/sizes.h"
#include "text/chat/arguments.h"
#include "text/chat/chat.h"
#include "text/grammar/derivative.h"
#include "text/grammar/regex.h"
#include "text/grammar/rules.h"
#include "text/grammar/schema.h"

typedef struct {
    grammar *grammar;
    const call_options *options;
    bool is_json;
    argument_tags tags;
    term before_name, before_arguments, after_arguments;
    term any_arguments;
} call_format;

term grammar_tag(grammar *g, const tag_tokens *tags, tag which) {
    return tag_token(tags, which) == NO_TOKEN ? grammar_word(g, tag_spelling(which))
                                              : grammar_range(g, which, which);
}

static bool is_strict(const json_t *tool) {
    return json_is_true(json_object_get(tool_function(tool), "strict"));
}

bool call_grammar_is_needed(const json_t *tools, const call_options *options) {
    bool is_needed = options->allowed_tools || json_object_size(options->tool_grammars) > 0;
    for (size_t i = 0; i < json_array_size(tools); i++)
        is_needed |= is_strict(json_array_get(tools, i));
    return is_needed;
}

static void describe_json_calls(call_format *f, const tag_tokens *tokens) {
    grammar *g = f->grammar;
    const term newline = grammar_optional(g, grammar_word(g, "\n"));
    f->before_name = CHAIN(g, newline, grammar_word(g, "{\"name\": \""));
    f->before_arguments = grammar_word(g, "\", \"arguments\": ");
    f->after_arguments =
        CHAIN(g, grammar_word(g, "}"), newline, grammar_tag(g, tokens, TAG_CALL_END));
}

/* GLM-4.5 has a newline after the name and after each key and value. */
static void describe_tagged_calls(call_format *f, const tag_tokens *tokens, chat_format format) {
    grammar *g = f->grammar;
    const term newline = grammar_optional(g, grammar_word(g, chat_format_rules(format)->newline));
    const term any = grammar_any_text(g, AS_UTF8);
    f->before_name = TERM_EMPTY;
    f->before_arguments = newline;
    f->after_arguments = grammar_tag(g, tokens, TAG_CALL_END);
    f->tags =
        (argument_tags){.before_key = grammar_tag(g, tokens, TAG_KEY),
                        .before_value = CHAIN(g, grammar_tag(g, tokens, TAG_KEY_END), newline,
                                              grammar_tag(g, tokens, TAG_VALUE)),
                        .after_value = CHAIN(g, grammar_tag(g, tokens, TAG_VALUE_END), newline),
                        .unreadable = TERM_NEVER};
    for (tag which = TAG_KEY; which <= TAG_VALUE_END; which++)
        if (tag_token(tokens, which) == NO_TOKEN)
            f->tags.unreadable = grammar_either(
                g, CHAIN(g, any, grammar_tag(g, tokens, which), any), f->tags.unreadable);
}

static gloam_status compile_input(term *arguments, const call_format *f, const json_t *source,
                                  gloam_error *error) {
    grammar *g = f->grammar;
    const json_t *definition = json_object_get(source, "definition");
    const spelling how = f->is_json ? AS_JSON : AS_UTF8;
    term input;
    if (json_is_string(definition) && member_is(source, "syntax", "lark"))
        TRY(lark_compile(&input, g, view_of_json(definition), how, error));
    else if (json_is_string(definition) && member_is(source, "syntax", "regex"))
        TRY(regex_compile(&input, g, view_of_json(definition), (regex_options){.spelling = how},
                          error));
    else
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "it needs a definition, and the syntax lark or regex");
    TRY(grammar_check(g, input, error));
    *arguments = f->is_json
                     ? CHAIN(g, grammar_word(g, "{\"input\": \""), input, grammar_word(g, "\"}"))
                     : CHAIN(g, f->tags.before_key, grammar_word(g, "input"), f->tags.before_value,
                             input, f->tags.after_value);
    return GLOAM_OK;
}

static gloam_status compile_arguments(term *arguments, const call_format *f, const json_t *tool,
                                      gloam_error *error) {
    const text_view name = tool_name(tool);
    const json_t *source = json_object_getn(f->options->tool_grammars, name.bytes, name.length);
    const json_t *parameters = member_of(tool_function(tool), "parameters");
    gloam_status status = GLOAM_OK;
    *arguments = f->any_arguments;
    if (source)
        status = compile_input(arguments, f, source, error);
    else if (!parameters && is_strict(tool))
        *arguments = grammar_word(f->grammar, f->is_json ? "{}" : "");
    else if (is_strict(tool) || f->options->binds_all)
        status = schema_compile_arguments(arguments, f->grammar, parameters,
                                          f->is_json ? NULL : &f->tags, error);
    if (status != GLOAM_OK && !source && !is_strict(tool) && !f->grammar->failed) {
        *arguments = f->any_arguments;
        return GLOAM_OK;
    }
    if (status != GLOAM_OK)
        error_prefix(error, "the %s of the tool %s", source ? "grammar" : "schema", name.bytes);
    return status;
}

/* The names that may be called, as a set. A name is taken out once its tool is compiled. */
static json_t *callable_names(const json_t *tools, const json_t *allowed) {
    json_t *names = json_object();
    for (size_t i = 0; i < json_array_size(allowed ? allowed : tools); i++) {
        const text_view name = allowed ? view_of_json(json_array_get(allowed, i))
                                       : tool_name(json_array_get(tools, i));
        if (call_can_name(name))
            json_object_setn_new(names, name.bytes, name.length, json_true());
    }
    return names;
}

gloam_status call_grammar_compile(term *call, grammar *g, const transcript *text,
                                  const call_options *options, gloam_error *error) {
    call_format f = {g, options, .is_json = transcript_has_json_calls(text)};
    if (f.is_json)
        describe_json_calls(&f, &text->reply.tags);
    else
        describe_tagged_calls(&f, &text->reply.tags, text->format);
    gloam_status status =
        schema_compile_arguments(&f.any_arguments, g, NULL, f.is_json ? NULL : &f.tags, error);
    json_t *names = callable_names(text->tools, options->allowed_tools);
    const size_t mark = grammar_mark(g);
    for (size_t i = 0; i < json_array_size(text->tools) && status == GLOAM_OK; i++) {
        const json_t *tool = json_array_get(text->tools, i);
        const text_view name = tool_name(tool);
        if (json_object_deln(names, name.bytes, name.length) != 0)
            continue;
        term arguments;
        status = compile_arguments(&arguments, &f, tool, error);
        grammar_push(g, CHAIN(g, grammar_spelled_text(g, name, f.is_json ? AS_JSON : AS_UTF8),
                              f.before_arguments, arguments));
    }
    json_decref(names);
    *call = CHAIN(g, f.before_name, grammar_pop_either(g, mark), f.after_arguments);
    return status;
}
