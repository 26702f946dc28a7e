/* What a request asks of its tokens beyond sampling: penalties, bounds on its length and its
 * reasoning, tool calls, and grammars. The engine's choice stands wherever it obeys them. */
#ifndef GLOAM_RUNTIME_CONSTRAINTS_H
#define GLOAM_RUNTIME_CONSTRAINTS_H

#include "text/chat/transcript.h"
#include "text/grammar/matcher.h"
#include "text/sampling.h"

typedef enum { CALLS_AUTO, CALLS_NONE, CALLS_REQUIRED } call_rule;

typedef enum {
    GRAMMAR_NONE,
    GRAMMAR_JSON_SCHEMA, /* The source is a schema, or NULL for any object. */
    GRAMMAR_CHOICE,      /* The source is an array of strings. */
    GRAMMAR_REGEX,       /* For this and the rest, it is a string. */
    GRAMMAR_GBNF,
    GRAMMAR_LARK
} grammar_syntax;

/* Starts as {0} with the settings, and then constraints_start. The JSON is borrowed until then. */
typedef struct {
    const tokenizer *tokenizer;
    sampling how;
    float *bias; /* [vocabulary], added to the logits; NULL before constraints_allow_bias. */
    /* These two count the generated tokens. */
    float frequency_penalty, presence_penalty;
    /* Divides the positive logits of recent tokens, and multiplies their negative ones. 0 and 1 are
     * off. The window is the last tokens of the prompt and the output, or all if it is negative. */
    float repetition_penalty;
    int32_t repetition_window;
    int32_t min_tokens;       /* No stop token or stop string ends the output before this many. */
    int32_t reasoning_budget; /* Tokens, with the closing tag. Negative for no bound. */

    /* A call is held to its tool's schema if it is required, or if the tool is "strict". */
    call_rule calls;
    const json_t *allowed_tools; /* The names of the tools that may be called, or NULL for all. */
    /* {name: {"syntax": "lark" or "regex", "definition": text}} binds a tool's argument "input". */
    const json_t *tool_grammars;

    grammar_syntax answer_syntax; /* Binds the answer, unless that is a call. */
    json_t *answer_source;

    int32_t n_taken, n_answered; /* Tokens so far, and those of them that follow the reasoning. */

    struct token_counts *counts; /* [vocabulary], with any penalty. */
    token_list history;          /* The prompt and the output, with a repetition penalty. */
    token_list forced;           /* The tokens of </think>, once the reasoning has to end. */
    size_t n_forced;
    matcher matcher;
    term call;        /* What follows a call's opening tag, if `binds_calls`. */
    bool binds_calls; /* Even one that starts in free text. */
    bool is_matching; /* The answer's tokens are being held to the grammar. */
} constraints;

/* Allocates `bias`, once. */
gloam_status constraints_allow_bias(constraints *, gloam_error *);

/* Compiles the settings, and refuses what cannot be enforced. The transcript has been started. If
 * a grammar would keep the model from opening its reasoning, that is opened in the prompt. */
gloam_status constraints_start(constraints *, transcript *, token_list *prompt, gloam_error *);

/* Whether constraints_choose needs logits for the token that follows this transcript. */
bool constraints_need_logits(const constraints *, const transcript *);

/* Whether that token is held to a grammar. It then needs logits too. */
bool constraints_need_mask(const constraints *, const transcript *);

/* Takes the token for `position`, given the engine's choice and, if needed, the logits, which it
 * may change. */
gloam_status constraints_choose(int32_t *token, constraints *, const transcript *, float *logits,
                                int32_t position, gloam_error *);

void constraints_free(constraints *);

#endif
