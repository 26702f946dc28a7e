/* What a request asks of its tokens beyond sampling: penalties, a bound on reasoning, a call, or a
 * grammar. The engine's choice stands wherever it obeys them. */
#ifndef GLOAM_SERVER_STEERING_H
#define GLOAM_SERVER_STEERING_H

#include "text/grammar.h"
#include "text/sampling.h"
#include "text/tokenizer.h"
#include "text/transcript.h"

typedef enum { CALLS_AUTO, CALLS_NONE, CALLS_REQUIRED } call_rule;

typedef struct {
    const tokenizer *tokenizer;
    sampling how;
    int32_t reasoning_budget; /* tokens, with the closing tag; negative: none */
    call_rule calls;
    /* Of the answer, while `has_grammar`; with CALLS_REQUIRED, of what follows the opening tag. */
    grammar grammar;
    bool has_grammar;
    float frequency_penalty, presence_penalty;
    float *bias; /* [vocabulary], added to the logits; NULL without penalties or biases */
    bool *seen;  /* [vocabulary], with `bias` */

    int32_t n_taken, n_answered; /* tokens */
} steering;

/* Allocates `bias` and `seen`, once. */
gloam_status steering_allow_bias(steering *, gloam_error *);

/* Whether steering_choose needs logits for the token that follows this transcript. */
bool steering_needs_logits(const steering *, const transcript *);

/* Takes the token for `position`, given the engine's choice and, if needed, the logits, which it
 * may change. */
gloam_status steering_choose(int32_t *token, steering *, const transcript *, float *logits,
                             int32_t position, gloam_error *);

void steering_free(steering *);

#endif
