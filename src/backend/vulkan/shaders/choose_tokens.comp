#version 460
/* Samples a token from each row of logits; text/sampling.c is the definition. Every thread takes
 * every branch alike. Grid: rows. */
#include "common.glsl"

ARRAY_TYPES(Samplings, sampling, 8)

PUSH_CONSTANTS {
    Codebooks codebooks;
    ConstFloats logits;
    ConstSamplings samplings;
    ConstInts positions;
    Ints tokens;
    Floats probabilities;
    sample_arguments a;
};

/* A thread asks for this many logits at once, so that it waits for memory less often. */
const int BATCH = 8;

/* Runs the statement that follows for each of a thread's tokens, with its `logit`. */
#define FOR_OWN_TOKENS(statement)                                                                  \
    for (int first = int(THREAD); first < a.n_candidates; first += BATCH * THREADS) {              \
        float batch[BATCH];                                                                        \
        FOR_UNROLLED (i, BATCH)                                                                    \
            batch[i] = logit_of(min(first + i * THREADS, a.n_candidates - 1));                     \
        FOR_UNROLLED (i, BATCH) {                                                                  \
            const int token = first + i * THREADS;                                                 \
            const float logit = batch[i];                                                          \
            if (token < a.n_candidates)                                                            \
                statement;                                                                         \
        }                                                                                          \
    }

float highest, temperature;
uint64_t noise_key;

float logit_of(int token) {
    return logits.at[GROUP.x * a.stride + token];
}

float log_ratio(float logit) {
    return (logit - highest) / temperature;
}

uint64_t random_at(uint64_t key, uint64_t index) {
    uint64_t z = key + (index + 1) * 0x9E3779B97F4A7C15UL;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9UL;
    z = (z ^ z >> 27) * 0x94D049BB133111EBUL;
    return z ^ z >> 31;
}

/* Near 1, Vulkan's log has only an absolute accuracy, so -log(1 - u) is summed as a series there. */
float gumbel_noise(int token) {
    const float bits = float(uint(random_at(noise_key, uint64_t(token)) >> 32));
    const float u = min((bits + 0.5) * (1.0 / 4294967296.0), uintBitsToFloat(0x3F7FFFFFU));
    const float t = u / (2.0 - u), y = t * t;
    const float series = 1.0 + y * (1.0 / 3.0 + y * (0.2 + y * (1.0 / 7.0 + y * (1.0 / 9.0 + y / 11.0))));
    return -log(u < 0.4 ? 2.0 * t * series : -log(1.0 - u));
}

struct Candidate {
    float score;
    int token;
};

void keep_better(inout Candidate best, float score, int token) {
    if (score > best.score || (score == best.score && token < best.token))
        best = Candidate(score, token);
}

Candidate best_of_group(Candidate own) {
    const float score = group_max(own.score);
    return Candidate(score, int(group_min(own.score == score ? uint(own.token) : ~0U)));
}

/* A NaN counts as +infinity. */
Candidate highest_logit() {
    Candidate own = Candidate(-INFINITY, 0);
    FOR_OWN_TOKENS(keep_better(own, is_nan(logit) ? INFINITY : logit, token))
    return best_of_group(own);
}

/* It chooses among the tokens whose logit is above `bar`, as that of `best` is. */
int noisy_best(int best, float bar) {
    const float max_noise = 23.0;
    Candidate own = Candidate(gumbel_noise(best), best);
    FOR_OWN_TOKENS(if (logit > bar && own.score - log_ratio(logit) <= max_noise)
                       keep_better(own, log_ratio(logit) + gumbel_noise(token), token))
    return best_of_group(own).token;
}

/* The count and the mass of the tokens above a logit, and the mass of all. The best has mass 1. */
vec3 tally_above(float bar) {
    vec3 own = vec3(0.0);
    FOR_OWN_TOKENS(own += vec3(logit > bar, logit > bar, 1.0) * vec3(1.0, vec2(exp(log_ratio(logit)))))
    return vec3(group_sum(own.x), group_sum(own.y), group_sum(own.z));
}

bool is_kept(sampling how, float logit) {
    if (logit == highest)
        return true;
    if (exp(log_ratio(logit)) < how.min_p)
        return false;
    if (how.top_k <= 0 && how.top_p >= 1.0)
        return true;
    const vec3 above = tally_above(logit);
    return (how.top_k <= 0 || above.x < float(how.top_k)) && (how.top_p >= 1.0 || above.y < how.top_p * above.z);
}

void main() {
    const sampling how = samplings.at[GROUP.x];
    const Candidate best = highest_logit();
    const bool is_finite = abs(best.score) < INFINITY;
    highest = best.score;
    temperature = how.temperature;
    noise_key = random_at(how.seed, uint64_t(positions.at[GROUP.x]));

    int token = is_finite ? best.token : TOKEN_NOT_FINITE;
    if (is_finite && temperature > 0.0) {
        float bar = -INFINITY;
        do {
            token = noisy_best(best.token, bar);
            bar = logit_of(token);
        } while (!is_kept(how, bar));
    }
    float probability = 0.0;
    temperature = 1.0;
    if (is_finite && a.wants_probabilities != 0)
        probability = exp(log_ratio(logit_of(token))) / tally_above(INFINITY).z;
    if (THREAD == 0)
        tokens.at[GROUP.x] = token;
    if (THREAD == 0 && a.wants_probabilities != 0)
        probabilities.at[GROUP.x] = probability;
}
