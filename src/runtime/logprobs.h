/* Log-probabilities of the model's own distribution, before any temperature or constraint. */
#ifndef GLOAM_RUNTIME_LOGPROBS_H
#define GLOAM_RUNTIME_LOGPROBS_H

#include <stdint.h>

enum { MAX_TOP_LOGPROBS = 20, NO_LOGPROBS = -1 };

typedef struct {
    int32_t token;
    float logprob;
} scored_token;

typedef struct {
    scored_token chosen, top[MAX_TOP_LOGPROBS];
} token_scores;

/* Scores the chosen token and the n_top likeliest ones. */
token_scores logprobs_score(const float *logits, int32_t n_logits, int32_t chosen, int32_t n_top);

#endif
