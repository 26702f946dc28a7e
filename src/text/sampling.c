#include "text/sampling.h"

#include <stdbool.h>

/* sampling_noise() never exceeds -log(2^-33), which is below this. */
#define NOISE_LIMIT 23.0F

typedef struct {
    const float *logits;
    int32_t n_logits;
    const sampling *how;
    int32_t position;
    int32_t best; /* The token with the highest logit. */
} draw;

enum { SCAN_BLOCK = 128, LINE_FLOATS = 16, SCAN_AHEAD_BYTES = 4096 };

/* It has no branch, so that the compiler makes vector code of it. A NaN counts as above. */
static bool any_above(const float block[SCAN_BLOCK], float floor) {
    /* The logits lie in the caches of the cores that computed them. */
    for (int i = 0; i < SCAN_BLOCK; i += LINE_FLOATS)
        __builtin_prefetch((const void *)((uintptr_t)(block + i) + SCAN_AHEAD_BYTES));
    int32_t n_below = 0;
    for (int i = 0; i < SCAN_BLOCK; i++)
        n_below += block[i] <= floor;
    return n_below < SCAN_BLOCK;
}

static int32_t highest_logit(const float *logits, int32_t n_logits) {
    int32_t best = 0;
    float highest = -INFINITY;
    for (int32_t token = 0; token < n_logits; token++) {
        while (token % SCAN_BLOCK == 0 && token + SCAN_BLOCK < n_logits &&
               !any_above(logits + token, highest))
            token += SCAN_BLOCK;
        if (logits[token] <= highest)
            continue;
        if (!isfinite(logits[token]))
            return TOKEN_NOT_FINITE;
        highest = logits[token];
        best = token;
    }
    return highest == -INFINITY ? TOKEN_NOT_FINITE : best;
}

/* The log of a token's probability over the best one's. Subtracting first keeps a tiny temperature
 * from overflowing. */
static float log_ratio(const draw *d, int32_t token) {
    return (d->logits[token] - d->logits[d->best]) / d->how->temperature;
}

/* Whether a token's noise may reach `needed`, judged without a logarithm: the noise is below
 * -log(u), and u is at least its bits times 2^-32. */
static bool noise_may_reach(uint64_t key, int32_t token, float needed) {
    const int leading_zeros = __builtin_clzll(random_at(key, (uint64_t)token) | 1);
    return (float)(leading_zeros + 1) * 0.7F >= needed;
}

/* The highest noisy score among the tokens whose logit is above `floor`, the best one included. */
static int32_t noisy_best(const draw *d, float floor) {
    const uint64_t key = random_at(d->how->seed, (uint64_t)d->position);
    int32_t winner = d->best;
    float record = sampling_noise(d->how->seed, d->position, winner);
    for (int32_t token = 0; token < d->n_logits; token++) {
        if (d->logits[token] <= floor)
            continue;
        const float ratio = log_ratio(d, token);
        const float needed = record - ratio;
        if (needed > NOISE_LIMIT || !noise_may_reach(key, token, needed))
            continue;
        const float score = ratio + sampling_noise(d->how->seed, d->position, token);
        if (score > record || (score == record && token < winner)) {
            record = score;
            winner = token;
        }
    }
    return winner;
}

static int32_t count_above(const draw *d, float floor) {
    int32_t count = 0;
    for (int32_t token = 0; token < d->n_logits; token++)
        count += d->logits[token] > floor;
    return count;
}

/* In units of the best token's probability. */
static double mass_above(const draw *d, float floor) {
    double mass = 0;
    for (int32_t token = 0; token < d->n_logits; token++)
        if (d->logits[token] > floor)
            mass += expf(log_ratio(d, token));
    return mass;
}

/* `total_mass` is 0 until it is first needed. */
static bool is_kept(const draw *d, int32_t token, double *total_mass) {
    const sampling *how = d->how;
    const float logit = d->logits[token];
    if (logit == d->logits[d->best])
        return true;
    if (expf(log_ratio(d, token)) < how->min_p)
        return false;
    if (how->top_k > 0 && count_above(d, logit) >= how->top_k)
        return false;
    if (how->top_p >= 1)
        return true;
    /* The tokens near this one usually settle it, which spares an exponential for all the rest. */
    const double above = mass_above(d, logit);
    if (*total_mass == 0 && above < how->top_p * mass_above(d, logit - 2 * how->temperature))
        return true;
    if (*total_mass == 0)
        *total_mass = mass_above(d, -INFINITY);
    return above < how->top_p * *total_mass;
}

/* The kept tokens are those above some logit, so a winner that is not kept rules out itself and all
 * below it. Each retry halves, on average, the probability that is left: no sort is needed. */
int32_t sampling_choose(const float *logits, int32_t n_logits, const sampling *how,
                        int32_t position) {
    const draw d = {logits, n_logits, how, position, highest_logit(logits, n_logits)};
    if (d.best == TOKEN_NOT_FINITE || how->temperature <= 0)
        return d.best;
    double total_mass = 0;
    int32_t token = noisy_best(&d, -INFINITY);
    while (!is_kept(&d, token, &total_mass))
        token = noisy_best(&d, logits[token]);
    return token;
}
