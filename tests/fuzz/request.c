/* An input is a request's body, and goes to each API. Its members "format" and "output" choose the
 * chat format and stand in for the model, so that constraints and the answer's events run too. */
#include <stdlib.h>

#include "base/sizes.h"
#include "fuzz/support.h"
#include "server/protocol.h"
#include "server/translation.h"

enum { MAX_OUTPUT_TOKENS = 96 };

/* Takes over the value. What is written of it reads back, and is then written the same. */
static void check_json(json_t *value) {
    buffer texts[2] = {{0}, {0}};
    json_t *again;
    REQUIRE(value);
    python_json_write(&texts[0], value);
    REQUIRE_OK(python_json_read(&again, view_of_buffer(&texts[0]), NULL));
    python_json_write(&texts[1], again);
    REQUIRE(view_equals(view_of_buffer(&texts[0]), view_of_buffer(&texts[1])));
    buffer_free(&texts[0]);
    buffer_free(&texts[1]);
    json_decref(again);
    json_decref(value);
}

/* No text can break out of its event. */
static void check_events(text_view rest) {
    while (rest.length > 0) {
        const text_view line = {rest.bytes, view_find(rest, "\n")};
        REQUIRE(line.length < rest.length && !view_contains(line, "\r"));
        REQUIRE(
            line.length == 0 || view_starts_with(line, view_of("event: ")) ||
            (view_starts_with(line, view_of("data: {")) && view_ends_with(line, view_of("}"))) ||
            view_equals(line, view_of("data: [DONE]")) || line.bytes[0] == ':');
        REQUIRE(utf8_is_valid(line));
        rest = view_from(rest, line.length + 1);
    }
}

/* False once the answer is over. */
static bool take_token(runtime_request *request, int32_t token, float *logits, int32_t position) {
    const tokenizer *words = request->constraints.tokenizer;
    memset(logits, 0, tokenizer_size(words) * sizeof *logits);
    logits[token] = 20;
    float *given =
        constraints_need_logits(&request->constraints, &request->transcript) ? logits : NULL;
    request->status = constraints_choose(&token, &request->constraints, &request->transcript, given,
                                         position, &request->error);
    if (request->status != GLOAM_OK || tokenizer_is_stop(words, token))
        return false;
    REQUIRE_OK(transcript_add_token(&request->transcript, token, NULL));
    return !request->transcript.ended;
}

static void answer(response *r, runtime_request *request, text_view output) {
    const tokenizer *words = request->constraints.tokenizer;
    token_list tokens = {0};
    float *logits = malloc(tokenizer_size(words) * sizeof *logits);
    REQUIRE(logits && tokenizer_encode(&tokens, words, output, NULL) == GLOAM_OK);
    const size_t n_tokens = MIN(tokens.count, MAX_OUTPUT_TOKENS);
    size_t n = 0;
    for (; n < n_tokens && take_token(request, tokens.ids[n], logits, (int32_t)n); n++)
        response_update(r);
    REQUIRE_OK(transcript_finish(&request->transcript, n < n_tokens, NULL));
    request->finish = n < n_tokens ? FINISH_STOP : FINISH_LENGTH;
    request->is_done = true;
    response_update(r);
    REQUIRE(r->has_ended && !r->events.failed);
    check_events(view_of_buffer(&r->events));
    check_json(r->protocol->whole(r));
    token_list_free(&tokens);
    free(logits);
}

static void serve(const protocol *api, text_view text, const json_t *body) {
    const uint64_t format = json_integer_value(json_object_get(body, "format"));
    const parameter_defaults defaults = {fuzz_model()->tokenizer, format % CHAT_FORMAT_COUNT,
                                         .how.top_p = 1, .has_seed = true, .reasoning_budget = -1};
    prompt_encoder encoder = {defaults.tokenizer, .context = 1 << 16, .model = fuzz_model(),
                              .images = &(image_list){0}};
    runtime_request request;
    request_init(&request);
    response r = {.protocol = api, .request = &request, .model = json_string("m")};
    gloam_error error;
    gloam_status status = request_translate(&r.body, api->rules, text, &error);
    if (status == GLOAM_OK)
        status = api->read(&request, r.body, 0, &defaults, &encoder, &error);
    if (status == GLOAM_OK) {
        REQUIRE(request.n_prompt > 0);
        answer(&r, &request, view_of_json(json_object_get(body, "output")));
    } else {
        REQUIRE(failure_of(status, &error).http_status == 400);
        check_json(api->refusal(failure_of(status, &error)));
    }
    request_free(&request);
    json_decref(r.body);
    json_decref(r.model);
    json_decref(r.choices);
    buffer_free(&r.events);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const protocol *const apis[] = {&chat_protocol, &completion_protocol, &messages_protocol,
                                           &responses_protocol, NULL};
    const text_view text = {(const char *)data, size};
    json_t *body;
    python_json_read(&body, text, NULL);
    for (size_t i = 0; apis[i] && (body || i == 0); i++)
        serve(apis[i], text, body);
    if (body)
        check_json(body);
    return 0;
}
