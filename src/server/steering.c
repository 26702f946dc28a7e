#include "server/steering.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "text/arguments.h"
#include "text/schema.h"

struct token_counts {
    int32_t n_generated, n_in_window;
};

gloam_status steering_allow_bias(steering *self, gloam_error *error) {
    if (!self->bias)
        self->bias = calloc(tokenizer_size(self->tokenizer), sizeof *self->bias);
    return self->bias ? GLOAM_OK : FAIL_MEMORY(error);
}

static bool penalizes_repetition(const steering *self) {
    return self->repetition_penalty > 0 && self->repetition_penalty != 1 &&
           self->repetition_window != 0;
}

static gloam_status add_to_window(steering *self, int32_t token, gloam_error *error) {
    token_list *history = &self->history;
    self->counts[token].n_in_window++;
    if (self->repetition_window < 0)
        return GLOAM_OK;
    if (history->count >= (size_t)self->repetition_window)
        self->counts[history->ids[history->count - self->repetition_window]].n_in_window--;
    return token_list_append(history, &token, 1, error);
}

static gloam_status start_penalties(steering *self, const token_list *prompt, gloam_error *error) {
    if (!penalizes_repetition(self) && self->frequency_penalty == 0 && self->presence_penalty == 0)
        return GLOAM_OK;
    self->counts = calloc(tokenizer_size(self->tokenizer), sizeof *self->counts);
    if (!self->counts)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < prompt->count && penalizes_repetition(self); i++)
        TRY(add_to_window(self, prompt->ids[i], error));
    return GLOAM_OK;
}

/* In the order of llama.cpp and vLLM: the bias, repetition, then frequency and presence. */
static void apply_penalties(float *logits, const steering *self) {
    const int32_t n_logits = tokenizer_n_candidates(self->tokenizer);
    for (int32_t i = 0; self->bias && i < n_logits; i++)
        logits[i] += self->bias[i];
    for (int32_t i = 0; self->counts && i < n_logits; i++) {
        const struct token_counts counts = self->counts[i];
        if (counts.n_in_window > 0)
            logits[i] = logits[i] > 0 ? logits[i] / self->repetition_penalty
                                      : logits[i] * self->repetition_penalty;
        if (counts.n_generated > 0)
            logits[i] -=
                self->presence_penalty + self->frequency_penalty * (float)counts.n_generated;
    }
}

static term tag_term(grammar *g, const tag_tokens *tags, tag which) {
    return tag_token(tags, which) == NO_TOKEN ? grammar_text(g, view_of(tag_spelling(which)))
                                              : grammar_range(g, which, which);
}

static bool is_allowed(const steering *self, text_view name) {
    bool is_listed = !self->allowed_tools;
    for (size_t i = 0; i < json_array_size(self->allowed_tools); i++)
        is_listed |= view_equals(name, view_of_json(json_array_get(self->allowed_tools, i)));
    return is_listed && call_can_name(name);
}

/* The name is held to the allowed tools, and the tags to their order. */
static gloam_status compile_call(steering *self, const transcript *text, gloam_error *error) {
    grammar *g = &self->grammar;
    const tag_tokens *tags = &text->reply.tags;
    if (!self->allowed_tools && json_array_size(text->tools) > MAX_READINGS)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "tool_choice can require a call among at most %d tools", MAX_READINGS);
    term names = TERM_NEVER;
    for (size_t i = 0; i < json_array_size(text->tools); i++)
        if (is_allowed(self, tool_name(json_array_get(text->tools, i))))
            names = grammar_either(g, grammar_text(g, tool_name(json_array_get(text->tools, i))),
                                   names);
    const term layout = grammar_repeat(g, grammar_one_of(g, "\n"), 0, 1);
    const term key = grammar_repeat(g, grammar_range(g, '-', 'z'), 1, UNBOUNDED);
    const term value = grammar_repeat(g, grammar_range(g, 0, FIRST_TAG - 1), 0, UNBOUNDED);
    const term parts[] = {
        tag_term(g, tags, TAG_KEY),   key,   tag_term(g, tags, TAG_KEY_END),   layout,
        tag_term(g, tags, TAG_VALUE), value, tag_term(g, tags, TAG_VALUE_END), layout};
    term argument = TERM_EMPTY;
    for (size_t i = COUNT_OF(parts); i-- > 0;)
        argument = grammar_then(g, parts[i], argument);
    const term rest =
        grammar_then(g, grammar_repeat(g, argument, 0, UNBOUNDED), tag_term(g, tags, TAG_CALL_END));
    self->call = grammar_then(g, names, grammar_then(g, layout, rest));
    return GLOAM_OK;
}

static gloam_status compile_answer(term *answer, steering *self, gloam_error *error) {
    if (self->answer_syntax != GRAMMAR_JSON_SCHEMA)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "only a JSON schema can bind the answer");
    json_t *schema = self->answer_source ? json_incref(self->answer_source)
                                         : json_pack("{ss}", "type", "object");
    const gloam_status status =
        schema ? schema_compile(answer, &self->grammar, schema, error) : FAIL_MEMORY(error);
    json_decref(schema);
    if (status != GLOAM_OK)
        error_prefix(error, "the response's schema");
    return status;
}

/* GLM-4.5 and Qwen3 write <think> themselves, where the answer's grammar would already bind. */
static gloam_status open_reasoning(transcript *text, token_list *prompt, gloam_error *error) {
    if (text->reply.part != REPLY_OPENING)
        return GLOAM_OK;
    const bool reasons = chat_format_rules(text->format)->no_reasoning != NULL;
    text->reply.part = reasons ? REPLY_REASONING : REPLY_ANSWER;
    text->reply.after_tag = reasons;
    if (!reasons)
        return GLOAM_OK;
    const char *opening = text->format == CHAT_QWEN3 ? "<think>\n" : "\n<think>";
    return tokenizer_encode(prompt, text->reply.tokenizer, view_of(opening), error);
}

/* The newlines that the format has between </think> and the answer. */
static text_view layout_before_answer(const transcript *text) {
    if (text->reply.part == REPLY_ANSWER && !text->reply.after_tag)
        return view_of("");
    return view_of(text->format == CHAT_QWEN3 ? "\n\n" : text->format == CHAT_GLM_4_5 ? "\n" : "");
}

static gloam_status start_grammar(steering *self, transcript *text, token_list *prompt,
                                  gloam_error *error) {
    grammar *g = &self->grammar;
    const bool is_required = self->calls == CALLS_REQUIRED;
    self->is_matching = is_required || self->answer_syntax != GRAMMAR_NONE;
    self->binds_calls = json_array_size(text->tools) > 0 && self->calls != CALLS_NONE &&
                        (self->is_matching || self->allowed_tools);
    self->call = TERM_NEVER;
    if (self->binds_calls)
        TRY(compile_call(self, text, error));
    if (!self->is_matching)
        return GLOAM_OK;
    if (is_required && self->call == TERM_NEVER)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "tool_choice requires a call, but there is no tool to call");
    term answer = TERM_NEVER;
    if (!is_required)
        TRY(compile_answer(&answer, self, error));
    TRY(open_reasoning(text, prompt, error));
    const text_view layout = layout_before_answer(text);
    text->reply.max_layout = layout.length;
    const term call = grammar_then(g, tag_term(g, &text->reply.tags, TAG_CALL), self->call);
    return grammar_begin(
        g, grammar_then(g, grammar_text(g, layout), grammar_either(g, answer, call)), error);
}

gloam_status steering_start(steering *self, transcript *text, token_list *prompt,
                            gloam_error *error) {
    text->min_tokens = self->min_tokens;
    TRY(start_grammar(self, text, prompt, error));
    return start_penalties(self, prompt, error);
}

/* A model whose reasoning was cut short tends to close it again. */
static bool reasoning_was_cut(const steering *self) {
    return self->reasoning_budget >= 0 &&
           self->n_taken - self->n_answered >= self->reasoning_budget;
}

/* After a call, the text is free again. */
static bool is_matching(const steering *self, const transcript *so_far) {
    return self->is_matching && so_far->reply.part != REPLY_REASONING &&
           !(so_far->n_calls > 0 && grammar_is_spent(&self->grammar));
}

/* A call in the reasoning has not been held to anything, so the turn may not end with it. */
static bool must_go_on(const steering *self, const transcript *so_far) {
    return self->binds_calls && transcript_holds_call(so_far);
}

static bool is_too_short(const steering *self, const transcript *so_far) {
    return self->n_taken < self->min_tokens &&
           !(is_matching(self, so_far) && grammar_is_spent(&self->grammar));
}

bool steering_needs_logits(const steering *self, const transcript *so_far) {
    if (self->bias || self->counts || self->n_taken < self->min_tokens)
        return true;
    const bool may_bar_call =
        self->calls == CALLS_NONE ||
        (self->binds_calls &&
         (self->call == TERM_NEVER || tag_token(&so_far->reply.tags, TAG_CALL) == NO_TOKEN));
    return so_far->reply.part != REPLY_REASONING &&
           (is_matching(self, so_far) || may_bar_call || reasoning_was_cut(self) ||
            must_go_on(self, so_far));
}

/* One choice of a token. */
typedef struct {
    steering *rules;
    const transcript *so_far;
    float *logits;
    int32_t position, token;
} choosing;

static void draw(choosing *c) {
    c->token = sampling_choose(c->logits, tokenizer_n_candidates(c->rules->tokenizer),
                               &c->rules->how, c->position);
}

static void bar_stop_tokens(choosing *c) {
    const token_list *stops = tokenizer_stops(c->rules->tokenizer);
    for (size_t i = 0; i < stops->count; i++)
        c->logits[stops->ids[i]] = -INFINITY;
}

/* Whether the token is allowed; `takes` also moves the grammar on. */
static bool fits_grammar(choosing *c, int32_t token, bool takes) {
    grammar *g = &c->rules->grammar;
    if (tokenizer_is_stop(c->rules->tokenizer, token))
        return g->is_whole;
    const char which = (char)tag_of_token(&c->so_far->reply.tags, token);
    const text_view text =
        which ? (text_view){&which, 1} : tokenizer_text(c->rules->tokenizer, token);
    if (!which && tagged_find(text, 0) < text.length)
        return false;
    return takes ? grammar_take(g, text) : grammar_allows(g, text);
}

/* A model that wants to end its turn inside a call gets to close it, where the grammar allows. */
static void close_call_instead(choosing *c) {
    static const tag closing[] = {TAG_VALUE_END, TAG_CALL_END};
    for (size_t i = 0; i < COUNT_OF(closing); i++) {
        const int32_t token = tag_token(&c->so_far->reply.tags, closing[i]);
        if (token != NO_TOKEN && fits_grammar(c, token, false))
            c->token = token;
    }
}

static void obey_grammar(choosing *c) {
    if (tokenizer_is_stop(c->rules->tokenizer, c->token))
        close_call_instead(c);
    if (fits_grammar(c, c->token, true))
        return;
    for (int32_t token = 0; token < tokenizer_n_candidates(c->rules->tokenizer); token++)
        if (!fits_grammar(c, token, false))
            c->logits[token] = -INFINITY;
    draw(c);
    if (c->token != TOKEN_NOT_FINITE)
        fits_grammar(c, c->token, true);
}

/* Whether the token completes the opening tag of a call, and if so, what it has after the tag. */
static bool opens_call(text_view *rest, const choosing *c) {
    const reply *so_far = &c->so_far->reply;
    *rest = view_of("");
    if (tag_token(&so_far->tags, TAG_CALL) != NO_TOKEN)
        return c->token == tag_token(&so_far->tags, TAG_CALL);
    const text_view text = tokenizer_text(c->rules->tokenizer, c->token);
    const text_view spelling = view_of(tag_spelling(TAG_CALL));
    for (size_t n = 1; n <= text.length; n++) {
        const size_t n_own = MIN(n, spelling.length), n_earlier = spelling.length - n_own;
        if (view_ends_with((text_view){text.bytes, n}, view_from(spelling, n_earlier)) &&
            view_ends_with(view_of_buffer(&so_far->text), (text_view){spelling.bytes, n_earlier})) {
            *rest = view_from(text, n);
            return true;
        }
    }
    return false;
}

/* Whether the token may come in free text. If it opens a call, the call's grammar takes over. */
static bool fits_free_text(choosing *c) {
    steering *self = c->rules;
    text_view rest;
    if (reasoning_was_cut(self) && c->token == tag_token(&c->so_far->reply.tags, TAG_THINK_END))
        return false;
    if ((!self->binds_calls && self->calls != CALLS_NONE) || !opens_call(&rest, c))
        return true;
    self->is_matching = grammar_begin(&self->grammar, self->call, NULL) == GLOAM_OK &&
                        (rest.length == 0 || grammar_take(&self->grammar, rest));
    return self->is_matching;
}

static void choose_answer(choosing *c) {
    c->rules->is_matching = is_matching(c->rules, c->so_far);
    if (c->rules->is_matching) {
        obey_grammar(c);
        return;
    }
    while (c->token != TOKEN_NOT_FINITE && !fits_free_text(c) && c->logits) {
        c->logits[c->token] = -INFINITY;
        draw(c);
    }
}

static gloam_status choose_reasoning(choosing *c, gloam_error *error) {
    steering *self = c->rules;
    token_list *forced = &self->forced;
    self->n_answered = 0;
    const bool is_spent =
        self->reasoning_budget >= 0 && self->n_taken + 1 >= self->reasoning_budget;
    const bool skips_answer = tokenizer_is_stop(self->tokenizer, c->token) &&
                              (self->is_matching || must_go_on(self, c->so_far));
    if (forced->count == 0 && (is_spent || skips_answer))
        TRY(tokenizer_encode(forced, self->tokenizer, view_of(tag_spelling(TAG_THINK_END)), error));
    if (self->n_forced < forced->count)
        c->token = forced->ids[self->n_forced++];
    return GLOAM_OK;
}

gloam_status steering_choose(int32_t *token, steering *self, const transcript *so_far,
                             float *logits, int32_t position, gloam_error *error) {
    choosing c = {self, so_far, logits, position, *token};
    const bool is_reasoning = so_far->reply.part == REPLY_REASONING;
    const bool bars_stops =
        is_too_short(self, so_far) || (!is_reasoning && must_go_on(self, so_far));
    if (bars_stops)
        bar_stop_tokens(&c);
    apply_penalties(logits, self);
    if (self->bias || self->counts || (bars_stops && tokenizer_is_stop(self->tokenizer, c.token)))
        draw(&c);
    if (c.token != TOKEN_NOT_FINITE && is_reasoning)
        TRY(choose_reasoning(&c, error));
    else if (c.token != TOKEN_NOT_FINITE)
        choose_answer(&c);
    if (c.token == TOKEN_NOT_FINITE)
        return FAIL(error, GLOAM_ERROR_NUMERIC, "no token satisfies the request's constraints");
    *token = c.token;
    self->n_taken++;
    self->n_answered += !is_reasoning;
    if (self->counts)
        self->counts[c.token].n_generated++;
    return penalizes_repetition(self) ? add_to_window(self, c.token, error) : GLOAM_OK;
}

void steering_free(steering *self) {
    grammar_free(&self->grammar);
    token_list_free(&self->history);
    token_list_free(&self->forced);
    free(self->bias);
    free(self->counts);
}
