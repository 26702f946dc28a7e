#include "server/steering.h"

#include <stdlib.h>

gloam_status steering_allow_bias(steering *self, gloam_error *error) {
    if (!self->bias) {
        self->bias = calloc(tokenizer_size(self->tokenizer), sizeof *self->bias);
        self->seen = calloc(tokenizer_size(self->tokenizer), sizeof *self->seen);
    }
    return self->bias && self->seen ? GLOAM_OK : FAIL_MEMORY(error);
}

/* A model whose reasoning was cut short tends to close it again. */
static bool reasoning_was_cut(const steering *self) {
    return self->reasoning_budget >= 0 &&
           self->n_taken - self->n_answered >= self->reasoning_budget;
}

bool steering_needs_logits(const steering *self, const transcript *so_far) {
    const bool is_bound = self->has_grammar || self->calls == CALLS_NONE || reasoning_was_cut(self);
    return self->bias || (is_bound && so_far->reply.part != REPLY_REASONING);
}

static int32_t draw(const steering *self, const float *logits, int32_t position) {
    return sampling_choose(logits, tokenizer_n_candidates(self->tokenizer), &self->how, position);
}

static gloam_status force(int32_t *token, const steering *self, const char *tag,
                          gloam_error *error) {
    *token = tokenizer_find_added(self->tokenizer, tag);
    if (*token == NO_TOKEN)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "this model has no token for %s", tag);
    return GLOAM_OK;
}

static bool fits_grammar(steering *self, int32_t token) {
    if (tokenizer_is_stop(self->tokenizer, token))
        return self->grammar.is_whole;
    return grammar_allows(&self->grammar, tokenizer_text(self->tokenizer, token));
}

/* Most tokens fail at their first byte, which is judged once for all of them. */
static void rule_out_misfits(float *logits, steering *self) {
    bool may_start[UINT8_MAX + 1];
    for (int byte = 0; byte <= UINT8_MAX; byte++)
        may_start[byte] = grammar_allows(&self->grammar, (text_view){&(char){(char)byte}, 1});
    for (int32_t token = 0; token < tokenizer_n_candidates(self->tokenizer); token++) {
        const text_view text = tokenizer_text(self->tokenizer, token);
        const bool has_chance = (text.length > 0 && may_start[(uint8_t)text.bytes[0]]) ||
                                tokenizer_is_stop(self->tokenizer, token);
        if (!has_chance || !fits_grammar(self, token))
            logits[token] = -INFINITY;
    }
}

static void obey_grammar(int32_t *token, steering *self, float *logits, int32_t position) {
    if (!fits_grammar(self, *token)) {
        rule_out_misfits(logits, self);
        *token = draw(self, logits, position);
    }
    if (*token != TOKEN_NOT_FINITE && !tokenizer_is_stop(self->tokenizer, *token))
        grammar_take(&self->grammar, tokenizer_text(self->tokenizer, *token));
    if (self->calls == CALLS_REQUIRED && grammar_is_spent(&self->grammar))
        self->has_grammar = false; /* the arguments are the model's own */
}

static gloam_status steer_answer(int32_t *token, steering *self, const transcript *so_far,
                                 float *logits, int32_t position, gloam_error *error) {
    if (reasoning_was_cut(self) && *token == tokenizer_find_added(self->tokenizer, "</think>")) {
        logits[*token] = -INFINITY;
        *token = draw(self, logits, position);
        if (*token == TOKEN_NOT_FINITE)
            return GLOAM_OK;
    }
    const bool is_first = self->n_answered++ == 0;
    if (is_first && self->calls == CALLS_REQUIRED)
        return force(token, self, CALL_TAG, error);
    if (self->calls == CALLS_REQUIRED && !self->has_grammar && so_far->n_calls == 0 &&
        tokenizer_is_stop(self->tokenizer, *token))
        return force(token, self, transcript_closing_tag(so_far), error);
    const bool calls = view_equals(tokenizer_text(self->tokenizer, *token), view_of(CALL_TAG));
    if (calls && self->calls == CALLS_NONE) {
        logits[*token] = -INFINITY;
        *token = draw(self, logits, position);
    } else if (calls && is_first && json_array_size(so_far->tools) > 0) {
        self->has_grammar =
            false; /* the format is for the answer that follows the tools' results */
    }
    if (self->has_grammar && *token != TOKEN_NOT_FINITE)
        obey_grammar(token, self, logits, position);
    return GLOAM_OK;
}

static gloam_status steer_reasoning(int32_t *token, const steering *self, gloam_error *error) {
    const bool is_spent =
        self->reasoning_budget >= 0 && self->n_taken + 1 >= self->reasoning_budget;
    const bool skips_answer = self->has_grammar && tokenizer_is_stop(self->tokenizer, *token);
    return is_spent || skips_answer ? force(token, self, "</think>", error) : GLOAM_OK;
}

gloam_status steering_choose(int32_t *token, steering *self, const transcript *so_far,
                             float *logits, int32_t position, gloam_error *error) {
    if (self->bias) {
        for (int32_t i = tokenizer_n_candidates(self->tokenizer) - 1; i >= 0; i--)
            logits[i] += self->bias[i];
        *token = draw(self, logits, position);
    }
    if (*token != TOKEN_NOT_FINITE)
        TRY(so_far->reply.part == REPLY_REASONING
                ? steer_reasoning(token, self, error)
                : steer_answer(token, self, so_far, logits, position, error));
    if (*token == TOKEN_NOT_FINITE)
        return FAIL(error, GLOAM_ERROR_NUMERIC, "no token satisfies the request's constraints");
    if (self->bias) {
        self->bias[*token] -=
            self->frequency_penalty + (self->seen[*token] ? 0 : self->presence_penalty);
        self->seen[*token] = true;
    }
    self->n_taken++;
    return GLOAM_OK;
}

void steering_free(steering *self) {
    grammar_free(&self->grammar);
    free(self->bias);
    free(self->seen);
}
