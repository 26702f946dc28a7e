/* The tables of fields have checked the type and range of most values that are read here. */
#include "server/parameters.h"

#include <sodium.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "server/images.h"
#include "server/translation.h"

enum {
    MAX_CHOICES = 1024,
    MAX_GRAMMAR_SHARES = 16,
    COMPLETION_TOKENS = 16, /* OpenAI's default for /v1/completions. */
    REPEAT_LAST_N = 64      /* llama.cpp's default for its repeat_penalty. */
};

static float real_or(const json_t *body, const char *key, float fallback) {
    const json_t *value = json_object_get(body, key);
    return value ? (float)json_number_value(value) : fallback;
}

static int32_t count_or(const json_t *body, const char *key, int32_t fallback) {
    const json_t *value = json_object_get(body, key);
    return value ? (int32_t)fmin(json_number_value(value), INT32_MAX) : fallback;
}

static choice choice_or(const json_t *body, const char *key, choice fallback) {
    const json_t *value = json_object_get(body, key);
    return !value ? fallback : json_is_true(value) ? CHOICE_ON : CHOICE_OFF;
}

static bool is_on(const json_t *body, const char *key) {
    return json_is_true(json_object_get(body, key));
}

typedef struct {
    const char *field; /* NULL if the request has none. */
    grammar_syntax syntax;
    json_t *source;
} constraint;

/* Reads the forms that have a "type": OpenAI's two, Anthropic's and llama.cpp's. */
static gloam_status read_format(constraint *found, gloam_error *error) {
    const json_t *format = found->source;
    json_t *schema = member_of(member_of(format, "json_schema"), "schema");
    found->source = schema ? schema : member_of(format, "schema");
    const bool needs_schema =
        member_is(format, "type", "json_schema") || member_of(format, "json_schema");
    if ((member_is(format, "type", "json_object") || member_is(format, "type", "json_schema")) &&
        (found->source || !needs_schema))
        return GLOAM_OK;
    return FAIL(error, GLOAM_ERROR_INPUT,
                "%s must be text, json_object, or json_schema with a schema", found->field);
}

/* vLLM also takes a schema as JSON in a string. */
static gloam_status parse_schema(constraint *found, json_t *body, gloam_error *error) {
    json_counts counts = {0};
    json_t *schema = NULL;
    const gloam_status status = body_parse(&schema, &counts, view_of_json(found->source), NULL);
    json_object_set_new(body, found->field, found->source = schema);
    return status == GLOAM_OK
               ? GLOAM_OK
               : FAIL(error, GLOAM_ERROR_INPUT, "%s must be a JSON schema", found->field);
}

static gloam_status find_constraint(constraint *found, json_t *body, gloam_error *error) {
    static const struct {
        const char *field;
        grammar_syntax syntax;
        bool is_format;
    } fields[] = {
        {"response_format", GRAMMAR_JSON_SCHEMA, .is_format = true},
        {"text.format", GRAMMAR_JSON_SCHEMA, .is_format = true},
        {"output_config.format", GRAMMAR_JSON_SCHEMA, .is_format = true},
        {"output_format", GRAMMAR_JSON_SCHEMA, .is_format = true},
        {"json_schema", .syntax = GRAMMAR_JSON_SCHEMA},
        {"guided_json", .syntax = GRAMMAR_JSON_SCHEMA},
        {"structured_outputs.json", .syntax = GRAMMAR_JSON_SCHEMA},
        {"structured_outputs.json_object", .syntax = GRAMMAR_JSON_SCHEMA},
        {"guided_choice", .syntax = GRAMMAR_CHOICE},
        {"structured_outputs.choice", .syntax = GRAMMAR_CHOICE},
        {"regex", .syntax = GRAMMAR_REGEX},
        {"guided_regex", .syntax = GRAMMAR_REGEX},
        {"structured_outputs.regex", .syntax = GRAMMAR_REGEX},
        {"grammar", .syntax = GRAMMAR_GBNF},
        {"guided_grammar", .syntax = GRAMMAR_GBNF},
        {"structured_outputs.grammar", .syntax = GRAMMAR_GBNF},
        {"ebnf", .syntax = GRAMMAR_GBNF},
    };
    *found = (constraint){.syntax = GRAMMAR_NONE};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        json_t *value = json_object_get(body, fields[i].field);
        if (!value || (fields[i].is_format && member_is(value, "type", "text")))
            continue;
        if (found->field)
            return FAIL(error, GLOAM_ERROR_INPUT, "%s and %s both constrain the answer: give one",
                        found->field, fields[i].field);
        *found = (constraint){fields[i].field, fields[i].syntax, value};
        if (fields[i].is_format)
            TRY(read_format(found, error));
        else if (found->syntax == GRAMMAR_JSON_SCHEMA && json_is_string(value))
            TRY(parse_schema(found, body, error));
        else if (json_is_true(value))
            found->source = NULL; /* Any object. */
        else if (found->syntax == GRAMMAR_GBNF && !view_contains(view_of_json(value), "::="))
            found->syntax = GRAMMAR_LARK; /* vLLM and llama.cpp take both in these fields. */
    }
    return GLOAM_OK;
}

static bool has_annotations(json_t *schema) {
    bool has_any = json_is_string(json_object_get(schema, "description")) ||
                   json_is_string(json_object_get(schema, "format")) ||
                   json_is_array(json_object_get(schema, "examples"));
    for (size_t i = 0; i < json_array_size(schema) && !has_any; i++)
        has_any = has_annotations(json_array_get(schema, i));
    const char *key;
    json_t *member;
    json_object_foreach(schema, key, member) {
        has_any = has_any || has_annotations(member);
    }
    return has_any;
}

/* A schema binds the answer's form, but the model has to read what it says about the meaning. */
static void describe_schema(buffer *text, const json_t *body, const constraint *bound) {
    if (bound->syntax != GRAMMAR_JSON_SCHEMA || !bound->source)
        return;
    const json_t *format = json_object_get(body, bound->field),
                 *named = member_of(format, "json_schema");
    const text_view about = view_of_json(json_object_get(named ? named : format, "description"));
    if (about.length == 0 && !has_annotations(bound->source))
        return;
    buffer_append_text(text, "Answer in JSON that follows this schema:\n");
    python_json_write(text, bound->source);
    buffer_append_text(text, "\n");
    buffer_append(text, about.bytes, format != bound->source ? about.length : 0);
}

/* Adds a system message, after the client's own, for the fields that only words can convey. */
static gloam_status add_instructions(json_t *messages, json_t *body, gloam_error *error) {
    constraint bound;
    TRY(find_constraint(&bound, body, error));
    buffer text = {0};
    if (member_is(body, "verbosity", "low"))
        buffer_append_text(&text, "Keep your answers short.\n");
    if (member_is(body, "verbosity", "high"))
        buffer_append_text(&text, "Give full and detailed answers.\n");
    describe_schema(&text, body, &bound);
    size_t place = 0;
    while (member_is(json_array_get(messages, place), "role", "system"))
        place++;
    if (text.length > 0)
        text.failed |= json_array_insert_new(messages, place,
                                             json_pack("{ss so}", "role", "system", "content",
                                                       json_of_view(view_of_buffer(&text)))) != 0;
    const gloam_status status = buffer_status(&text, error);
    buffer_free(&text);
    return status;
}

gloam_status parameters_read_conversation(conversation *chat, json_t *body, gloam_error *error) {
    const json_t *effort = json_object_get(body, "reasoning_effort");
    chat->messages = json_copy(json_object_get(body, "messages"));
    chat->tools = json_incref(json_object_get(body, "tools"));
    if (!chat->messages)
        return FAIL_MEMORY(error);
    if (json_object_get(body, "thinking.type") || count_or(body, "thinking_budget", 0) > 0)
        chat->thinking = CHOICE_ON;
    if (effort && !conversation_set_effort(chat, view_of_json(effort)))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "the effort must be none, minimal, low, medium, high, xhigh or max");
    if (member_is(body, "thinking.type", "disabled"))
        chat->thinking = CHOICE_OFF;
    chat->thinking = choice_or(body, "enable_thinking", chat->thinking);
    chat->clear_thinking = choice_or(body, "clear_thinking", chat->clear_thinking);
    chat->generation_prompt = is_on(body, "continue_final_message")
                                  ? CHOICE_OFF
                                  : choice_or(body, "add_generation_prompt", CHOICE_DEFAULT);
    return add_instructions(chat->messages, body, error);
}

/* A list of token ids is one prompt, and any other list has a prompt in each item. */
static bool is_list_of_prompts(const json_t *prompt) {
    return json_array_size(prompt) > 0 && !json_is_integer(json_array_get(prompt, 0));
}

size_t parameters_choices_per_prompt(const json_t *body) {
    return (size_t)count_or(body, "n", 1);
}

const json_t *parameters_prompt_of(const json_t *body, size_t choice_index) {
    const json_t *prompt = json_object_get(body, "prompt");
    return is_list_of_prompts(prompt)
               ? json_array_get(prompt, choice_index / parameters_choices_per_prompt(body))
               : prompt;
}

static size_t count_choices(const json_t *body) {
    const json_t *prompt = json_object_get(body, "prompt");
    return parameters_choices_per_prompt(body) *
           (is_list_of_prompts(prompt) ? json_array_size(prompt) : 1);
}

gloam_status parameters_count_choices(size_t *n_choices, const json_t *body, gloam_error *error) {
    *n_choices = count_choices(body);
    if (*n_choices > MAX_CHOICES)
        return FAIL(error, GLOAM_ERROR_INPUT, "n times the number of prompts must be at most %d",
                    MAX_CHOICES);
    return GLOAM_OK;
}

static gloam_status read_sampling(sampling *how, const json_t *body,
                                  const parameter_defaults *defaults, gloam_error *error) {
    const json_t *seed = json_object_get(body, "seed");
    if (seed && !json_is_integer(seed))
        return FAIL(error, GLOAM_ERROR_INPUT, "seed must be a whole number of 64 bits");
    *how = defaults->how;
    if (seed)
        how->seed = (uint64_t)json_integer_value(seed);
    else if (!defaults->has_seed)
        randombytes_buf(&how->seed, sizeof how->seed);
    how->temperature = real_or(body, "temperature", how->temperature);
    if (json_is_false(json_object_get(body, "do_sample")))
        how->temperature = 0;
    how->top_p = real_or(body, "top_p", how->top_p);
    how->min_p = real_or(body, "min_p", how->min_p);
    how->top_k = MAX(count_or(body, "top_k", how->top_k), 0);
    return GLOAM_OK;
}

static gloam_status read_penalties(constraints *rules, const json_t *body, gloam_error *error) {
    const bool is_vllms = json_object_get(body, "repetition_penalty") != NULL;
    rules->repetition_penalty =
        real_or(body, is_vllms ? "repetition_penalty" : "repeat_penalty", 1);
    if (real_or(body, "repeat_penalty", rules->repetition_penalty) != rules->repetition_penalty)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "repetition_penalty and repeat_penalty differ: give one");
    rules->repetition_window = count_or(body, "repeat_last_n", is_vllms ? -1 : REPEAT_LAST_N);
    rules->frequency_penalty = real_or(body, "frequency_penalty", 0);
    rules->presence_penalty = real_or(body, "presence_penalty", 0);
    json_t *biases = json_object_get(body, "logit_bias"), *value;
    if (json_object_size(biases) > 0)
        TRY(constraints_allow_bias(rules, error));
    const char *key;
    json_object_foreach(biases, key, value) {
        char *end;
        const long token = strtol(key, &end, 10);
        if (end == key || *end || token < 0 || token >= tokenizer_size(rules->tokenizer) ||
            !json_is_number(value) || fabs(json_number_value(value)) > 100)
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "logit_bias must map token ids to numbers from -100 to 100");
        rules->bias[token] = (float)json_number_value(value);
    }
    return GLOAM_OK;
}

static gloam_status read_stops(transcript *text, json_t *body, gloam_error *error) {
    json_t *stops = json_object_get(body, "stop");
    if (stops && !json_is_array(stops))
        TRY(set_member(body, "stop", stops = json_pack("[O]", stops), error));
    bool is_valid = json_array_size(stops) <= MAX_STOP_STRINGS;
    for (size_t i = 0; i < json_array_size(stops); i++) {
        const size_t length = json_string_length(json_array_get(stops, i));
        is_valid &= length > 0 && length <= MAX_STOP_BYTES;
    }
    if (!is_valid)
        return FAIL(error, GLOAM_ERROR_INPUT, "stop takes up to %d strings of 1 to %d bytes",
                    MAX_STOP_STRINGS, MAX_STOP_BYTES);
    text->stops = stops;
    return GLOAM_OK;
}

static gloam_status read_common(runtime_request *request, json_t *body, size_t choice_index,
                                const parameter_defaults *defaults, gloam_error *error) {
    constraints *rules = &request->constraints;
    const text_view salt = view_of_json(json_object_get(body, "cache_salt"));
    if (salt.length > 0)
        request->scope = digest_extend(request->scope, salt.bytes, salt.length);
    request->max_tokens = count_or(body, "max_tokens", request->max_tokens);
    request->is_streamed = is_on(body, "stream");
    request->ignores_stop_tokens = is_on(body, "ignore_eos");
    rules->tokenizer = defaults->tokenizer;
    rules->reasoning_budget = count_or(body, "thinking_budget", defaults->reasoning_budget);
    rules->min_tokens = count_or(body, "min_tokens", 0);
    TRY(read_sampling(&rules->how, body, defaults, error));
    rules->how.seed += choice_index % parameters_choices_per_prompt(body);
    TRY(read_penalties(rules, body, error));
    return read_stops(&request->transcript, body, error);
}

static void read_tool_choice(runtime_request *request, const json_t *body) {
    constraints *rules = &request->constraints;
    const json_t *tools = json_object_get(body, "tools");
    request->transcript.one_call = json_is_false(json_object_get(body, "parallel_tool_calls"));
    if (member_is(body, "tool_choice", "none")) {
        rules->calls = json_array_size(tools) > 0 ? CALLS_NONE : CALLS_AUTO;
        return;
    }
    request->transcript.tools = tools;
    rules->calls = member_is(body, "tool_choice", "required") ? CALLS_REQUIRED : CALLS_AUTO;
    rules->allowed_tools = json_object_get(body, "allowed_tools");
    rules->tool_grammars = json_object_get(body, "tool_grammars");
}

/* Once the prompt has been encoded, compiles the request's constraints. */
static gloam_status start_answer(runtime_request *request, json_t *body, gloam_error *error) {
    constraint bound;
    TRY(find_constraint(&bound, body, error));
    request->constraints.answer_syntax = bound.syntax;
    request->constraints.answer_source = bound.source;
    /* Each choice compiles and follows the grammar by itself, so they share the limit on work. */
    const size_t n_choices = count_choices(body);
    grammar *g = &request->constraints.matcher.grammar;
    g->max_steps = MAX_GRAMMAR_STEPS / (int64_t)MIN(n_choices, MAX_GRAMMAR_SHARES);
    const gloam_status status =
        constraints_start(&request->constraints, &request->transcript, &request->tokens, error);
    if (status != GLOAM_OK && g->failed && n_choices > 1)
        error_prefix(error, "for %zu choices", n_choices);
    if (status != GLOAM_OK && bound.field)
        error_prefix(error, "with %s", bound.field);
    request->n_prompt = (int32_t)request->tokens.count;
    return status;
}

gloam_status parameters_read_chat(runtime_request *request, json_t *body, size_t choice_index,
                                  const parameter_defaults *defaults, prompt_encoder *encoder,
                                  gloam_error *error) {
    TRY(read_common(request, body, choice_index, defaults, error));
    read_tool_choice(request, body);
    const int32_t n_top = count_or(body, "top_logprobs", 0);
    if (choice_or(body, "logprobs", n_top > 0 ? CHOICE_ON : CHOICE_OFF) == CHOICE_ON)
        request->n_top_logprobs = n_top;
    conversation chat = {.thinking = defaults->thinking,
                         .clear_thinking = defaults->clear_thinking,
                         .effort = defaults->effort};
    chat_prompt prompt = {0};
    encoder->scope = request->scope;
    TRY(images_read(body, encoder, error));
    chat.images = encoder->images->count > 0 ? encoder->images : NULL;
    gloam_status status = parameters_read_conversation(&chat, body, error);
    if (status == GLOAM_OK)
        status =
            prompt_encode_chat(&request->tokens, &prompt, encoder, defaults->format, &chat, error);
    if (status == GLOAM_OK)
        status = image_list_place(&request->images, encoder->images, request->tokens.ids,
                                  request->tokens.count, error);
    if (status == GLOAM_OK) {
        transcript_start(&request->transcript, defaults->tokenizer, defaults->format,
                         view_of_buffer(&prompt.text));
        status = start_answer(request, body, error);
    }
    chat_prompt_free(&prompt);
    conversation_free(&chat);
    return status;
}

static gloam_status encode_raw(token_list *tokens, const prompt_encoder *encoder,
                               const json_t *prompt, bool adds_bos, gloam_error *error) {
    if (json_is_string(prompt)) {
        TRY(prompt_encode_text(tokens, encoder, view_of_json(prompt), error));
        return adds_bos ? tokenizer_add_bos(tokens, encoder->tokenizer, error) : GLOAM_OK;
    }
    for (size_t i = 0; i < json_array_size(prompt); i++) {
        const json_t *item = json_array_get(prompt, i);
        const json_int_t id = json_integer_value(item);
        if (!json_is_integer(item) || id < 0 || id >= tokenizer_size(encoder->tokenizer))
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "a prompt must be a text, or a list of token ids below %d",
                        tokenizer_size(encoder->tokenizer));
        TRY(token_list_append(tokens, &(int32_t){(int32_t)id}, 1, error));
    }
    return GLOAM_OK;
}

/* A whole response is built in memory, and an echo can make it far larger than its request. */
static gloam_status read_echo(runtime_request *request, const json_t *body, gloam_error *error) {
    enum { MAX_ECHOED_VALUES = 4000000 };
    if (!is_on(body, "echo"))
        return GLOAM_OK;
    request->scores_prompt = request->n_top_logprobs != NO_LOGPROBS;
    const size_t n_per_token = request->scores_prompt ? 4 + request->n_top_logprobs : 1;
    if (request->tokens.count * count_choices(body) * n_per_token > MAX_ECHOED_VALUES)
        return FAIL(
            error, GLOAM_ERROR_INPUT,
            "the echo could have over %d values: ask for fewer prompts, choices or logprobs",
            MAX_ECHOED_VALUES);
    return GLOAM_OK;
}

gloam_status parameters_read_completion(runtime_request *request, json_t *body, size_t choice_index,
                                        const parameter_defaults *defaults, prompt_encoder *encoder,
                                        gloam_error *error) {
    request->max_tokens = COMPLETION_TOKENS;
    request->n_top_logprobs = count_or(body, "logprobs", NO_LOGPROBS);
    TRY(read_common(request, body, choice_index, defaults, error));
    TRY(encode_raw(&request->tokens, encoder, parameters_prompt_of(body, choice_index),
                   !json_is_false(json_object_get(body, "add_special_tokens")), error));
    if (request->tokens.count == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "prompt is missing or empty");
    TRY(read_echo(request, body, error));
    transcript_start(&request->transcript, defaults->tokenizer, defaults->format, view_of(""));
    return start_answer(request, body, error);
}
