#include "runtime/logprobs.h"

#include <math.h>

#include "base/sizes.h"

token_scores logprobs_score(const float *logits, int32_t n_logits, int32_t chosen, int32_t n_top) {
    token_scores scores = {.chosen = {chosen, logits[chosen]}};
    const int32_t n_kept = MAX(n_top, 1);
    for (int32_t i = 0; i < n_kept; i++)
        scores.top[i].logprob = -INFINITY;
    for (int32_t token = 0; token < n_logits; token++) {
        int32_t place = n_kept;
        for (; place > 0 && logits[token] > scores.top[place - 1].logprob; place--)
            if (place < n_kept)
                scores.top[place] = scores.top[place - 1];
        if (place < n_kept)
            scores.top[place] = (scored_token){token, logits[token]};
    }
    double total = 0;
    for (int32_t token = 0; token < n_logits; token++)
        total += expf(logits[token] - scores.top[0].logprob);
    const float offset = scores.top[0].logprob + (float)log(total);
    scores.chosen.logprob -= offset;
    for (int32_t i = 0; i < n_kept; i++)
        scores.top[i].logprob -= offset;
    return scores;
}
