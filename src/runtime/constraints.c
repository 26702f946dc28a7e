#include "runtime/constraints.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "text/chat/call_grammar.h"
#include "text/grammar/derivative.h"
#include "text/grammar/regex.h"
#include "text/grammar/rules.h"
#include "text/grammar/schema.h"

enum { STEPS_PER_DRAW = 1024 }; /* What drawing a token again costs of the grammar's allowance. */

struct token_counts {
    int32_t n_generated, n_in_window;
};

gloam_status constraints_allow_bias(constraints *self, gloam_error *error) {
    if (!self->bias)
        self->bias = calloc(tokenizer_size(self->tokenizer), sizeof *self->bias);
    return self->bias ? GLOAM_OK : FAIL_MEMORY(error);
}

static bool penalizes_repetition(const constraints *self) {
    return self->repetition_penalty > 0 && self->repetition_penalty != 1 &&
           self->repetition_window != 0;
}

static gloam_status add_to_window(constraints *self, int32_t token, gloam_error *error) {
    token_list *history = &self->history;
    self->counts[token].n_in_window++;
    if (self->repetition_window < 0)
        return GLOAM_OK;
    if (history->count >= (size_t)self->repetition_window)
        self->counts[history->ids[history->count - self->repetition_window]].n_in_window--;
    return token_list_append(history, &token, 1, error);
}

static gloam_status start_penalties(constraints *self, const token_list *prompt,
                                    gloam_error *error) {
    if (!penalizes_repetition(self) && self->frequency_penalty == 0 && self->presence_penalty == 0)
        return GLOAM_OK;
    self->counts = calloc(tokenizer_size(self->tokenizer), sizeof *self->counts);
    if (!self->counts)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < prompt->count && penalizes_repetition(self); i++)
        if (prompt->ids[i] >= 0) /* An image's ids are no tokens. */
            TRY(add_to_window(self, prompt->ids[i], error));
    return GLOAM_OK;
}

/* In the order of llama.cpp and vLLM: the bias, repetition, then frequency and presence. */
static void apply_penalties(float *logits, const constraints *self) {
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

static gloam_status compile_choice(term *answer, grammar *g, const json_t *choices,
                                   gloam_error *error) {
    const size_t mark = grammar_mark(g);
    bool are_texts = json_array_size(choices) > 0;
    for (size_t i = 0; i < json_array_size(choices); i++) {
        are_texts &= python_json_is_text(json_array_get(choices, i));
        grammar_push(g, grammar_text(g, view_of_json(json_array_get(choices, i))));
    }
    *answer = grammar_pop_either(g, mark);
    return are_texts ? GLOAM_OK : FAIL(error, GLOAM_ERROR_INPUT, "it must be a list of strings");
}

static gloam_status compile_source(term *answer, grammar *g, grammar_syntax syntax,
                                   const json_t *source, gloam_error *error) {
    const text_view text = view_of_json(source);
    switch (syntax) {
    case GRAMMAR_CHOICE: return compile_choice(answer, g, source, error);
    case GRAMMAR_REGEX: return regex_compile(answer, g, text, (regex_options){0}, error);
    case GRAMMAR_GBNF: return gbnf_compile(answer, g, text, error);
    case GRAMMAR_LARK: return lark_compile(answer, g, text, AS_UTF8, error);
    default: return schema_compile(answer, g, source, error);
    }
}

static gloam_status compile_answer(term *answer, constraints *self, gloam_error *error) {
    static const char *const names[] = {[GRAMMAR_JSON_SCHEMA] = "schema",
                                        [GRAMMAR_CHOICE] = "choice",
                                        [GRAMMAR_REGEX] = "regex",
                                        [GRAMMAR_GBNF] = "grammar, in GBNF",
                                        [GRAMMAR_LARK] = "grammar, in Lark"};
    grammar *g = &self->matcher.grammar;
    gloam_status status =
        compile_source(answer, g, self->answer_syntax, self->answer_source, error);
    if (status == GLOAM_OK)
        status = grammar_check(g, *answer, error);
    if (status != GLOAM_OK)
        error_prefix(error, "the response's %s", names[self->answer_syntax]);
    return status;
}

/* GLM-4.5 and Qwen3 write <think> themselves, where the answer's grammar would already bind. */
static gloam_status open_reasoning(transcript *text, token_list *prompt, gloam_error *error) {
    if (text->reply.part != REPLY_OPENING)
        return GLOAM_OK;
    const format_rules *rules = chat_format_rules(text->format);
    const bool reasons = rules->no_reasoning != NULL;
    text->reply.part = reasons ? REPLY_REASONING : REPLY_ANSWER;
    text->reply.after_tag = reasons;
    if (!reasons)
        return GLOAM_OK;
    const char *opening = rules->own_thinking ? rules->own_thinking : rules->open_thinking;
    return tokenizer_encode(prompt, text->reply.tokenizer, view_of(opening), error);
}

/* The newlines that the format has between </think> and the answer. */
static text_view layout_before_answer(const transcript *text) {
    const char *layout = chat_format_rules(text->format)->before_answer;
    const bool is_past = text->reply.part == REPLY_ANSWER && !text->reply.after_tag;
    return view_of(layout && !is_past ? layout : "");
}

static gloam_status start_grammar(constraints *self, transcript *text, token_list *prompt,
                                  gloam_error *error) {
    grammar *g = &self->matcher.grammar;
    const bool is_required = self->calls == CALLS_REQUIRED;
    const call_options options = {self->allowed_tools, self->tool_grammars, is_required};
    self->is_matching = is_required || self->answer_syntax != GRAMMAR_NONE;
    self->binds_calls = json_array_size(text->tools) > 0 && self->calls != CALLS_NONE &&
                        (self->is_matching || call_grammar_is_needed(text->tools, &options));
    self->call = TERM_NEVER;
    if (self->binds_calls)
        TRY(call_grammar_compile(&self->call, g, text, &options, error));
    if (!self->is_matching)
        return self->binds_calls ? matcher_start(&self->matcher, self->tokenizer, error) : GLOAM_OK;
    if (is_required && self->call == TERM_NEVER && !g->failed)
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "tool_choice requires a call, but there is no tool to call");
    term answer = TERM_NEVER;
    if (!is_required)
        TRY(compile_answer(&answer, self, error));
    TRY(open_reasoning(text, prompt, error));
    const text_view layout = layout_before_answer(text);
    text->reply.max_layout = layout.length;
    const term call = grammar_then(g, grammar_tag(g, &text->reply.tags, TAG_CALL), self->call);
    self->matcher.rest = grammar_then(g, grammar_text(g, layout), grammar_either(g, answer, call));
    return matcher_start(&self->matcher, self->tokenizer, error);
}

gloam_status constraints_start(constraints *self, transcript *text, token_list *prompt,
                               gloam_error *error) {
    text->min_tokens = self->min_tokens;
    TRY(start_grammar(self, text, prompt, error));
    return start_penalties(self, prompt, error);
}

/* A model whose reasoning was cut short tends to close it again. */
static bool reasoning_was_cut(const constraints *self) {
    return self->reasoning_budget >= 0 &&
           self->n_taken - self->n_answered >= self->reasoning_budget;
}

/* After a call, the text is free again. */
static bool is_matching(const constraints *self, const transcript *so_far) {
    return self->is_matching && so_far->reply.part != REPLY_REASONING &&
           !(so_far->n_calls > 0 && matcher_is_spent(&self->matcher));
}

/* A call in the reasoning has not been held to anything, so the turn may not end with it. */
static bool must_go_on(const constraints *self, const transcript *so_far) {
    return self->binds_calls && transcript_holds_call(so_far);
}

static bool is_too_short(const constraints *self, const transcript *so_far) {
    return self->n_taken < self->min_tokens &&
           !(is_matching(self, so_far) && matcher_is_spent(&self->matcher));
}

bool constraints_need_logits(const constraints *self, const transcript *so_far) {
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

bool constraints_need_mask(const constraints *self, const transcript *so_far) {
    return is_matching(self, so_far);
}

/* One choice of a token. */
typedef struct {
    constraints *rules;
    const transcript *so_far;
    float *logits;
    int32_t position, token;
} token_choice;

static void draw(token_choice *c) {
    c->token = sampling_choose(c->logits, tokenizer_n_candidates(c->rules->tokenizer),
                               &c->rules->how, c->position);
}

static void bar_stop_tokens(token_choice *c) {
    const token_list *stops = tokenizer_stops(c->rules->tokenizer);
    for (size_t i = 0; i < stops->count; i++)
        c->logits[stops->ids[i]] = -INFINITY;
}

/* A model that wants to end its turn inside a call gets to close it, where the grammar allows. */
static void close_call_instead(token_choice *c) {
    static const tag closing[] = {TAG_VALUE_END, TAG_CALL_END};
    for (size_t i = 0; i < COUNT_OF(closing); i++) {
        const int32_t token = tag_token(&c->so_far->reply.tags, closing[i]);
        if (token != NO_TOKEN && matcher_allows(&c->rules->matcher, token))
            c->token = token;
    }
}

/* A mask is needed only where the engine's choice breaks the grammar. */
static gloam_status obey_grammar(token_choice *c, gloam_error *error) {
    matcher *m = &c->rules->matcher;
    if (tokenizer_is_stop(c->rules->tokenizer, c->token))
        close_call_instead(c);
    if (!matcher_allows(m, c->token)) {
        matcher_mask_logits(c->logits, m);
        draw(c);
    }
    while (c->token != TOKEN_NOT_FINITE && !matcher_allows(m, c->token) &&
           grammar_spend(&m->grammar, STEPS_PER_DRAW)) {
        c->logits[c->token] = -INFINITY;
        draw(c);
    }
    const gloam_status status = c->token == TOKEN_NOT_FINITE ? grammar_status(&m->grammar, error)
                                                             : matcher_take(m, c->token, error);
    if (status != GLOAM_OK)
        error_prefix(error, "the request's grammar");
    return status;
}

/* Whether the token completes the opening tag of a call, and if so, what it has after the tag. */
static bool opens_call(text_view *rest, const token_choice *c) {
    const reply *so_far = &c->so_far->reply;
    *rest = view_of("");
    if (tag_token(&so_far->tags, TAG_CALL) != NO_TOKEN)
        return c->token == tag_token(&so_far->tags, TAG_CALL);
    const text_view text = tokenizer_text(c->rules->tokenizer, c->token);
    const text_view opening = view_of(tag_spelling(TAG_CALL));
    for (size_t n = 1; n <= text.length; n++) {
        const size_t n_own = MIN(n, opening.length), n_earlier = opening.length - n_own;
        if (view_ends_with((text_view){text.bytes, n}, view_from(opening, n_earlier)) &&
            view_ends_with(view_of_buffer(&so_far->text), (text_view){opening.bytes, n_earlier})) {
            *rest = view_from(text, n);
            return true;
        }
    }
    return false;
}

/* Whether the token may come in free text. If it opens a call, the call's grammar takes over. */
static bool fits_free_text(token_choice *c) {
    constraints *self = c->rules;
    text_view rest;
    if (reasoning_was_cut(self) && c->token == tag_token(&c->so_far->reply.tags, TAG_THINK_END))
        return false;
    if ((!self->binds_calls && self->calls != CALLS_NONE) || !opens_call(&rest, c))
        return true;
    self->matcher.rest = grammar_derive_text(&self->matcher.grammar, self->call, rest);
    self->is_matching = self->matcher.rest != TERM_NEVER;
    return self->is_matching;
}

static gloam_status choose_answer(token_choice *c, gloam_error *error) {
    c->rules->is_matching = is_matching(c->rules, c->so_far);
    if (c->rules->is_matching)
        return obey_grammar(c, error);
    while (c->token != TOKEN_NOT_FINITE && !fits_free_text(c) && c->logits) {
        c->logits[c->token] = -INFINITY;
        draw(c);
    }
    return GLOAM_OK;
}

static gloam_status choose_reasoning(token_choice *c, gloam_error *error) {
    constraints *self = c->rules;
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

gloam_status constraints_choose(int32_t *token, constraints *self, const transcript *so_far,
                                float *logits, int32_t position, gloam_error *error) {
    token_choice c = {self, so_far, logits, position, *token};
    const bool is_reasoning = so_far->reply.part == REPLY_REASONING;
    const bool bars_stops =
        is_too_short(self, so_far) || (!is_reasoning && must_go_on(self, so_far));
    if (bars_stops)
        bar_stop_tokens(&c);
    apply_penalties(logits, self);
    if (self->bias || self->counts || (bars_stops && tokenizer_is_stop(self->tokenizer, c.token)))
        draw(&c);
    if (c.token != TOKEN_NOT_FINITE)
        TRY(is_reasoning ? choose_reasoning(&c, error) : choose_answer(&c, error));
    if (c.token == TOKEN_NOT_FINITE)
        return FAIL(error, GLOAM_ERROR_NUMERIC, "no token satisfies the request's constraints");
    *token = c.token;
    self->n_taken++;
    self->n_answered += !is_reasoning;
    if (self->counts)
        self->counts[c.token].n_generated++;
    return penalizes_repetition(self) ? add_to_window(self, c.token, error) : GLOAM_OK;
}

void constraints_free(constraints *self) {
    matcher_free(&self->matcher);
    token_list_free(&self->history);
    token_list_free(&self->forced);
    free(self->bias);
    free(self->counts);
}
