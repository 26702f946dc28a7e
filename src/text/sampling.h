/* Choosing a token from logits.
 *
 * The temperature is applied first. A token is then kept if fewer than top_k tokens have a higher
 * logit, if those tokens hold less than top_p of all probability, and if its own probability is at
 * least min_p times the best one's. The choice is the kept token with the highest
 * logit / temperature + sampling_noise(), the lower id among equals. That is an exact draw, and it
 * depends only on the logits, the seed and the position: a draft and its check share their noise.
 */
#ifndef GLOAM_TEXT_SAMPLING_H
#define GLOAM_TEXT_SAMPLING_H

#include <math.h>
#include <stdint.h>

#include "base/random.h"

typedef struct {
    uint64_t seed;
    float temperature; /* 0 is greedy. */
    float top_p;       /* 1 turns it off. */
    float min_p;       /* 0 turns it off. */
    int32_t top_k;     /* 0 turns it off. */
} sampling;

/* In place of a token, when a logit is NaN or +infinity, or all are -infinity. */
enum { TOKEN_NOT_FINITE = -1 };

/* What to tell the user then. With these flags no value passes through F16. */
#define NOT_FINITE_MESSAGE                                                                         \
    "the model produced a NaN or an infinity. Its values may overflow F16, which caches and GPUs " \
    "use: run it with --backend cpu --cache-type f32. If that fails too, its file is damaged"

/* Gumbel noise for `token` as the candidate at `position` of its sequence. */
SHARED_WITH_KERNELS float sampling_noise(uint64_t seed, int32_t position, int32_t token) {
    const uint64_t bits = random_at(random_at(seed, (uint64_t)position), (uint64_t)token);
    /* Large noise comes from small `u`, where a float has precision to spare. */
    const float u = fminf(((float)(uint32_t)(bits >> 32) + 0.5F) * 0x1p-32F, 0x1.fffffep-1F);
    return -logf(-log1pf(-u));
}

/* The token for `position`, or TOKEN_NOT_FINITE. Allocates nothing. */
int32_t sampling_choose(const float *logits, int32_t n_logits, const sampling *how,
                        int32_t position);

#endif
