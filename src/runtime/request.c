#include "runtime/request.h"

#include <stdlib.h>

#include "base/os/clock.h"
#include "base/sizes.h"
#include "text/json.h"

/* This many tokens can spell the opening of any format's turn. */
enum { N_PROMPT_END_TOKENS = 16 };

void request_init(runtime_request *self) {
    *self = (runtime_request){
        .max_tokens = -1, .n_top_logprobs = NO_LOGPROBS, .constraints.reasoning_budget = -1};
    os_mutex_init(&self->lock);
    os_condition_init(&self->changed);
}

void request_free(runtime_request *self) {
    token_list_free(&self->tokens);
    image_list_free(&self->images);
    token_list_free(&self->primary_checkpoints);
    token_list_free(&self->secondary_checkpoints);
    json_decref(self->stops);
    prefix_chain_free(&self->chain);
    constraints_free(&self->constraints);
    free(self->logits);
    transcript_free(&self->transcript);
    buffer_free(&self->scores);
    os_condition_destroy(&self->changed);
    os_mutex_destroy(&self->lock);
}

static gloam_status read_stops(runtime_request *self, const request_options *options,
                               gloam_error *error) {
    bool is_valid = options->n_stops <= MAX_STOP_STRINGS;
    self->stops = json_array();
    for (size_t i = 0; i < options->n_stops && is_valid; i++) {
        const char *stop = options->stops[i];
        is_valid = stop && stop[0] && strlen(stop) <= MAX_STOP_BYTES &&
                   json_array_append_new(self->stops, json_string(stop)) == 0;
    }
    self->transcript.stops = self->stops;
    return is_valid ? GLOAM_OK
                    : FAIL(error, GLOAM_ERROR_INPUT,
                           "there may be %d stop strings, each 1 to %d bytes of UTF-8",
                           MAX_STOP_STRINGS, MAX_STOP_BYTES);
}

static gloam_status read_grammar(constraints *rules, const request_options *options,
                                 gloam_error *error) {
    if (options->json_schema && options->grammar)
        return FAIL(error, GLOAM_ERROR_INPUT, "give a JSON schema or a grammar, not both");
    if (options->json_schema) {
        rules->answer_syntax = GRAMMAR_JSON_SCHEMA;
        const gloam_status status =
            python_json_read(&rules->answer_source, view_of(options->json_schema), error);
        if (status != GLOAM_OK)
            error_prefix(error, "the schema");
        return status;
    }
    if (!options->grammar)
        return GLOAM_OK;
    rules->answer_syntax = GRAMMAR_GBNF;
    rules->answer_source = json_string(options->grammar);
    return rules->answer_source ? GLOAM_OK
                                : FAIL(error, GLOAM_ERROR_INPUT, "the grammar is not UTF-8 text");
}

gloam_status request_set_up(runtime_request *self, const tokenizer *vocab, chat_format format,
                            const request_options *options, gloam_error *error) {
    TRY(read_stops(self, options, error));
    const token_list *prompt = &self->tokens;
    buffer prompt_end = {0};
    for (size_t i = prompt->count - MIN(prompt->count, N_PROMPT_END_TOKENS);
         i < prompt->count && !options->is_raw; i++) {
        const int32_t token = prompt->ids[i];
        if (token >= 0 && token < tokenizer_size(vocab)) {
            const text_view text = tokenizer_text(vocab, token);
            buffer_append(&prompt_end, text.bytes, text.length);
        }
    }
    transcript_start(&self->transcript, vocab, format, view_of_buffer(&prompt_end));
    gloam_status status = buffer_status(&prompt_end, error);
    buffer_free(&prompt_end);
    self->constraints.tokenizer = vocab;
    if (status == GLOAM_OK)
        status = read_grammar(&self->constraints, options, error);
    if (status == GLOAM_OK)
        status = constraints_start(&self->constraints, &self->transcript, &self->tokens, error);
    json_decref(self->constraints.answer_source);
    self->constraints.answer_source = NULL;
    return status;
}

bool request_next_event(request_event *event, runtime_request *self) {
    const size_t index = self->n_blocks_closed;
    *event = (request_event){EVENT_END, index, view_of("")};
    if (index == self->transcript.n_blocks) {
        const bool is_new = self->is_done && !self->has_given_end;
        self->has_given_end = self->is_done;
        return is_new;
    }
    const block *current = &self->transcript.blocks[index];
    const bool may_grow = index + 1 == self->transcript.n_blocks && !self->is_done &&
                          (current->kind != BLOCK_CALL || current->is_void);
    if (!self->block_is_open) {
        event->kind = EVENT_OPEN;
        self->block_is_open = true;
        self->n_bytes_given = 0;
    } else if (self->n_bytes_given < current->text.length) {
        event->kind = EVENT_TEXT;
        event->text = view_from(view_of_buffer(&current->text), self->n_bytes_given);
        self->n_bytes_given = current->text.length;
    } else if (may_grow) {
        return false;
    } else {
        event->kind = EVENT_CLOSE;
        self->block_is_open = false;
        self->n_blocks_closed++;
    }
    return true;
}

void request_end(runtime_request *self, gloam_status status, const gloam_error *error) {
    os_lock(&self->lock);
    self->status = status;
    if (status != GLOAM_OK && error != &self->error)
        self->error = *error;
    self->is_done = true;
    os_wake_one(&self->changed);
    os_unlock(&self->lock);
}

static bool needs_logits(const runtime_request *self) {
    return self->n_top_logprobs != NO_LOGPROBS ||
           constraints_need_logits(&self->constraints, &self->transcript);
}

static gloam_status reserve_logits(runtime_request *self, gloam_error *error) {
    self->wants_logits = needs_logits(self);
    if (self->logits || !self->wants_logits)
        return GLOAM_OK;
    const size_t n_logits = tokenizer_size(self->constraints.tokenizer);
    self->logits = malloc((MAX_DRAFTS + 2) * n_logits * sizeof *self->logits);
    return self->logits ? GLOAM_OK : FAIL_MEMORY(error);
}

float *request_logits(const runtime_request *self) {
    return self->wants_logits ? self->logits + tokenizer_size(self->constraints.tokenizer) : NULL;
}

static int32_t n_scores(const runtime_request *self) {
    return (int32_t)(self->scores.length / sizeof(token_scores));
}

int32_t request_n_reusable(const runtime_request *self) {
    const bool is_scoring = self->scores_prompt && n_scores(self) < self->n_prompt;
    return is_scoring ? MAX(n_scores(self) - 1, 0) : (int32_t)self->tokens.count - 1;
}

/* A request that was preempted may compute some positions again. */
static void score_prompt(void *user, int32_t position, const float *logits) {
    runtime_request *self = user;
    const int32_t *prompt = self->tokens.ids;
    token_scores added[2];
    size_t n_added = 0;
    if (n_scores(self) == 0)
        added[n_added++] = (token_scores){.chosen.token = prompt[0]};
    if (position + 1 >= n_scores(self) && position + 1 < self->n_prompt)
        added[n_added++] = logprobs_score(logits, tokenizer_size(self->constraints.tokenizer),
                                          prompt[position + 1], self->n_top_logprobs);
    os_lock(&self->lock);
    buffer_append(&self->scores, added, n_added * sizeof *added);
    os_unlock(&self->lock);
}

logits_reader request_prompt_reader(runtime_request *self) {
    const bool is_scoring = self->scores_prompt && self->n_generated == 0;
    return (logits_reader){is_scoring ? score_prompt : NULL, self};
}

gloam_status request_start(runtime_request *self, gloam_error *error) {
    if (self->started_at == 0)
        self->started_at = clock_seconds();
    return reserve_logits(self, error);
}

static bool has_stop_token(const runtime_request *self) {
    return self->n_generated > 0 && !self->ignores_stop_tokens &&
           tokenizer_is_stop(self->constraints.tokenizer, self->tokens.ids[self->tokens.count - 1]);
}

/* Appends the token, or the one that the constraints put in its place. `logits` may be NULL. */
static gloam_status take_token(int32_t *token, runtime_request *self, float *logits,
                               gloam_error *error) {
    const int32_t n_logits = tokenizer_size(self->constraints.tokenizer);
    const bool is_scored = logits && self->n_top_logprobs != NO_LOGPROBS;
    /* The constraints change the logits, and log-probabilities are those of the model itself. */
    float *changeable =
        is_scored ? memcpy(self->logits, logits, n_logits * sizeof *logits) : logits;
    TRY(constraints_choose(token, &self->constraints, &self->transcript, changeable,
                           (int32_t)self->tokens.count, error));
    TRY(token_list_append(&self->tokens, token, 1, error));
    self->n_generated++;
    const bool is_stop = has_stop_token(self);
    if (is_scored && (!is_stop || self->scores_prompt)) {
        const token_scores scores = logprobs_score(logits, n_logits, *token, self->n_top_logprobs);
        buffer_append(&self->scores, &scores, sizeof scores);
    }
    return is_stop ? GLOAM_OK : transcript_add_token(&self->transcript, *token, error);
}

static bool has_ended(const runtime_request *self, int32_t context) {
    return self->transcript.ended || has_stop_token(self) ||
           self->n_generated == self->max_tokens ||
           (self->n_generated > 0 && self->tokens.count >= (size_t)context);
}

static finish_reason finish_of(const runtime_request *self) {
    if (!self->transcript.ended && !has_stop_token(self))
        return self->n_generated == self->max_tokens ? FINISH_LENGTH : FINISH_CONTEXT;
    if (self->transcript.n_calls > 0)
        return FINISH_CALLS;
    return self->transcript.stop ? FINISH_STOP_STRING : FINISH_STOP;
}

/* Each token, drafted or not, is judged by its own row of logits. */
static gloam_status take_tokens(runtime_request *self, const step_output *output,
                                gloam_error *error) {
    float *logits = request_logits(self);
    const size_t n_logits = tokenizer_size(self->constraints.tokenizer);
    for (int32_t i = 0; i < output->n_tokens && !has_ended(self, output->context); i++) {
        if (!logits && needs_logits(self))
            break;
        int32_t token = output->tokens[i];
        TRY(take_token(&token, self, logits ? logits + i * n_logits : NULL, error));
        /* The later tokens follow the one that was replaced, so they are of no use. */
        if (token != output->tokens[i])
            break;
        self->n_accepted += i + 1 < output->n_tokens;
    }
    return buffer_status(&self->scores, error);
}

static gloam_status take_output(bool *is_over, runtime_request *self, const step_output *output,
                                gloam_error *error) {
    self->n_rounds += output->is_decode;
    self->n_proposed += output->n_proposed;
    self->last_token_at = clock_seconds();
    if (self->n_generated == 0) {
        self->first_token_at = self->last_token_at;
        self->n_read = MAX(self->n_read, output->length);
    }
    TRY(take_tokens(self, output, error));
    *is_over = output->n_tokens > 0 && has_ended(self, output->context);
    if (!*is_over)
        return reserve_logits(self, error);
    TRY(transcript_finish(&self->transcript, has_stop_token(self), error));
    self->finish = finish_of(self);
    return GLOAM_OK;
}

step_result request_take_output(runtime_request *self, const step_output *output) {
    const double start = clock_seconds();
    step_result result = {0};
    os_lock(&self->lock);
    const int32_t n_before = self->n_generated;
    result.status = take_output(&result.is_over, self, output, &result.error);
    result.n_generated = self->n_generated - n_before;
    os_unlock(&self->lock);
    result.seconds = clock_seconds() - start;
    return result;
}
