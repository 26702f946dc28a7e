#include "server/order.h"

#include <sodium.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "text/arguments.h"
#include "text/request.h"

enum { MAX_STOP_BYTES = 1024, COMPLETION_TOKENS = 16 };

/* These two leave the output as it is if the member is absent or null. */

static gloam_status read_real(float *real, const json_t *object, const char *key, double least,
                              double most, gloam_error *error) {
    const json_t *value = member_of(object, key);
    if (value && (!json_is_number(value) || json_number_value(value) < least ||
                  json_number_value(value) > most))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s must be a number from %g to %g", key, least,
                    most);
    if (value)
        *real = (float)json_number_value(value);
    return GLOAM_OK;
}

static gloam_status read_count(int32_t *count, const json_t *object, const char *key, int32_t least,
                               int32_t most, gloam_error *error) {
    const json_t *value = member_of(object, key);
    if (!value)
        return GLOAM_OK;
    const double number = fmin(json_number_value(value), INT32_MAX);
    if (!json_is_number(value) || number != floor(number) || number < least || number > most)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s must be a whole number from %d to %d", key, least,
                    most);
    *count = (int32_t)number;
    return GLOAM_OK;
}

static gloam_status read_sampling(sampling *how, const json_t *body, const order_defaults *defaults,
                                  gloam_error *error) {
    const json_t *seed = member_of(body, "seed");
    if (seed && !json_is_integer(seed))
        return FAIL(error, GLOAM_ERROR_INPUT, "seed must be a whole number of 64 bits");
    *how = defaults->how;
    if (seed && json_integer_value(seed) != -1)
        how->seed = (uint64_t)json_integer_value(seed);
    else if (!defaults->has_seed)
        randombytes_buf(&how->seed, sizeof how->seed);
    TRY(read_real(&how->temperature, body, "temperature", 0, 1000, error));
    TRY(read_real(&how->top_p, body, "top_p", 0, 1, error));
    TRY(read_real(&how->min_p, body, "min_p", 0, 1, error));
    TRY(read_count(&how->top_k, body, "top_k", -1, INT32_MAX, error));
    how->top_k = MAX(how->top_k, 0);
    return GLOAM_OK;
}

static gloam_status read_biases(steering *rules, const json_t *body, gloam_error *error) {
    json_t *biases = member_of(body, "logit_bias"), *value;
    TRY(read_real(&rules->frequency_penalty, body, "frequency_penalty", -2, 2, error));
    TRY(read_real(&rules->presence_penalty, body, "presence_penalty", -2, 2, error));
    if (biases && !json_is_object(biases))
        return FAIL(error, GLOAM_ERROR_INPUT, "logit_bias must be an object");
    if (json_object_size(biases) > 0)
        TRY(steering_allow_bias(rules, error));
    const char *key;
    json_object_foreach(biases, key, value) {
        char *end;
        const long token = strtol(key, &end, 10);
        if (end == key || *end || token < 0 || token >= tokenizer_size(rules->tokenizer) ||
            read_real(&rules->bias[token], biases, key, -100, 100, NULL) != GLOAM_OK)
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "logit_bias must map token ids to numbers from -100 to 100");
    }
    return GLOAM_OK;
}

static gloam_status read_stops(transcript *text, json_t *body, gloam_error *error) {
    json_t *stops = member_of(body, "stop");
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

static gloam_status read_format(steering *rules, const json_t *format, gloam_error *error) {
    if (!format || member_is(format, "type", "text"))
        return GLOAM_OK;
    json_t *schema = member_of(member_of(format, "json_schema"), "schema");
    if (!member_is(format, "type", "json_object") &&
        !(member_is(format, "type", "json_schema") && schema))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "the response format must be text, json_object, or json_schema with a schema");
    rules->answer_syntax = GRAMMAR_JSON_SCHEMA;
    rules->answer_source = schema;
    return GLOAM_OK;
}

static gloam_status read_common(job *order, json_t *body, const order_defaults *defaults,
                                gloam_error *error) {
    order->steering.tokenizer = defaults->tokenizer;
    order->steering.reasoning_budget = defaults->reasoning_budget;
    TRY(read_count(&(int32_t){1}, body, "n", 1, 1, error));
    TRY(read_count(&order->max_tokens, body, "max_tokens", 1, INT32_MAX, error));
    TRY(read_count(&order->max_tokens, body, "max_completion_tokens", 1, INT32_MAX, error));
    TRY(read_switch(&order->is_streamed, body, "stream", error));
    TRY(read_switch(&order->ignores_stop_tokens, body, "ignore_eos", error));
    TRY(read_sampling(&order->steering.how, body, defaults, error));
    TRY(read_biases(&order->steering, body, error));
    return read_stops(&order->transcript, body, error);
}

static gloam_status read_tool_choice(job *order, json_t *body, gloam_error *error) {
    const json_t *tools = member_of(body, "tools"), *chosen = member_of(body, "tool_choice");
    bool in_parallel = true;
    TRY(read_switch(&in_parallel, body, "parallel_tool_calls", error));
    order->transcript.one_call = !in_parallel || json_is_object(chosen);
    order->transcript.tools = tools;
    if (json_is_object(chosen)) {
        const json_t *only = tool_named(tools, tool_name(chosen));
        if (!only)
            return FAIL(error, GLOAM_ERROR_INPUT, "tool_choice names none of the tools");
        TRY(set_member(body, "allowed_names", json_pack("[o]", json_of_view(tool_name(only))),
                       error));
        order->steering.allowed_tools = member_of(body, "allowed_names");
    }
    if (json_is_object(chosen) || member_is(body, "tool_choice", "required")) {
        order->steering.calls = CALLS_REQUIRED;
        return GLOAM_OK;
    }
    if (member_is(body, "tool_choice", "none")) {
        order->steering.calls = json_array_size(tools) > 0 ? CALLS_NONE : CALLS_AUTO;
        order->transcript.tools = NULL;
    } else if (chosen && !member_is(body, "tool_choice", "auto")) {
        return FAIL(error, GLOAM_ERROR_INPUT, "tool_choice must be none, auto, required or a tool");
    }
    return read_format(&order->steering, member_of(body, "response_format"), error);
}

static gloam_status encode_chat(job *order, chat_format format, const chat_prompt *prompt,
                                gloam_error *error) {
    const steering *rules = &order->steering;
    TRY(chat_encode(&order->tokens, rules->tokenizer, prompt, error));
    transcript_start(&order->transcript, rules->tokenizer, format, view_of_buffer(&prompt->text));
    TRY(steering_start(&order->steering, &order->transcript, &order->tokens, error));
    order->n_prompt = (int32_t)order->tokens.count;
    return GLOAM_OK;
}

static gloam_status read_chat_settings(job *order, json_t *body, gloam_error *error) {
    int32_t *budget = &order->steering.reasoning_budget, n_top = 0;
    bool wants_logprobs = false;
    TRY(read_count(budget, body, "thinking_budget", -1, INT32_MAX, error));
    TRY(read_count(budget, member_of(body, "thinking"), "budget_tokens", -1, INT32_MAX, error));
    TRY(read_switch(&wants_logprobs, body, "logprobs", error));
    TRY(read_count(&n_top, body, "top_logprobs", 0, MAX_TOP_LOGPROBS, error));
    order->n_top_logprobs = wants_logprobs ? n_top : NO_LOGPROBS;
    return read_tool_choice(order, body, error);
}

gloam_status order_read_chat(job *order, json_t *body, const order_defaults *defaults,
                             gloam_error *error) {
    conversation talk = {.effort = defaults->effort, .clear_thinking = defaults->clear_thinking};
    chat_prompt prompt = {0};
    gloam_status status = request_read_chat(&talk, body, error);
    if (status == GLOAM_OK)
        status = read_common(order, body, defaults, error);
    if (status == GLOAM_OK)
        status = read_chat_settings(order, body, error);
    if (status == GLOAM_OK)
        status = chat_render(&prompt, defaults->format, &talk, error);
    if (status == GLOAM_OK)
        status = encode_chat(order, defaults->format, &prompt, error);
    chat_prompt_free(&prompt);
    conversation_free(&talk);
    return status;
}

static gloam_status encode_raw(token_list *tokens, const tokenizer *words, const json_t *prompt,
                               gloam_error *error) {
    if (json_array_size(prompt) == 1 && !json_is_integer(json_array_get(prompt, 0)))
        prompt = json_array_get(prompt, 0); /* a batch of one */
    if (json_is_string(prompt))
        return tokenizer_encode(tokens, words, view_of_json(prompt), error);
    for (size_t i = 0; i < json_array_size(prompt); i++) {
        const json_t *item = json_array_get(prompt, i);
        const json_int_t id = json_integer_value(item);
        if (!json_is_integer(item) || id < 0 || id >= tokenizer_size(words))
            return FAIL(error, GLOAM_ERROR_INPUT,
                        "prompt must be one text, or a list of token ids below %d",
                        tokenizer_size(words));
        TRY(token_list_append(tokens, &(int32_t){(int32_t)id}, 1, error));
    }
    return GLOAM_OK;
}

gloam_status order_read_completion(job *order, json_t *body, const order_defaults *defaults,
                                   gloam_error *error) {
    if (json_is_true(json_object_get(body, "echo")) ||
        json_string_length(json_object_get(body, "suffix")) > 0)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "echo and suffix are not supported");
    order->max_tokens = COMPLETION_TOKENS;
    TRY(read_common(order, body, defaults, error));
    TRY(read_count(&order->n_top_logprobs, body, "logprobs", 0, MAX_TOP_LOGPROBS, error));
    TRY(read_format(&order->steering, member_of(body, "response_format"), error));
    TRY(encode_raw(&order->tokens, defaults->tokenizer, member_of(body, "prompt"), error));
    transcript_start(&order->transcript, defaults->tokenizer, defaults->format, view_of(""));
    TRY(steering_start(&order->steering, &order->transcript, &order->tokens, error));
    order->n_prompt = (int32_t)order->tokens.count;
    return order->n_prompt > 0 ? GLOAM_OK
                               : FAIL(error, GLOAM_ERROR_INPUT, "prompt is missing or empty");
}
