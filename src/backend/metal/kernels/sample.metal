/* This kernel samples tokens as text/sampling.c does. Token ids are exact as floats. */

INLINE ulong random_at(ulong key, ulong index) {
    ulong z = key + (index + 1UL) * 0x9E3779B97F4A7C15UL;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9UL;
    z = (z ^ z >> 27) * 0x94D049BB133111EBUL;
    return z ^ z >> 31;
}

/* Metal has no log1p; dividing by the rounded u cancels the error of rounding 1 - u. */
INLINE float gumbel_noise(ulong key, int token) {
    const float bits = float(uint(random_at(key, ulong(token)) >> 32));
    const float u = fmin((bits + 0.5F) / 4294967296.0F, as_type<float>(0x3F7FFFFFU));
    const float rest = 1.0F - u;
    return -precise::log(rest == 1.0F ? u : precise::log(rest) * u / (rest - 1.0F));
}

struct Draw {
    device const float *logits;
    int n_logits;
    float highest, temperature;
    ulong key;
};

struct Candidate {
    float score;
    int token;
};

/* Returns the highest score of all threads. A tie goes to the lower token. */
INLINE Candidate best_candidate(thread const Threads &threads, Candidate own) {
    const float score = threadgroup_max(threads, own.score);
    return Candidate{
        score, int(-threadgroup_max(threads, own.score == score ? -float(own.token) : -INFINITY))};
}

/* A NaN counts as +infinity. */
INLINE Candidate highest_logit(thread const Threads &threads, device const float *logits, int n) {
    Candidate own = {-INFINITY, 0};
    for (int token = threads.tid; token < n; token += threads.n_threads) {
        const float logit = isnan(logits[token]) ? INFINITY : logits[token];
        if (logit > own.score)
            own = Candidate{logit, token};
    }
    return best_candidate(threads, own);
}

INLINE float log_ratio(thread const Draw &draw, int token) {
    return (draw.logits[token] - draw.highest) / draw.temperature;
}

/* Draws by the Gumbel-max trick among the tokens whose logit is above `bar`, as `best`'s is. */
INLINE int noisy_best(thread const Threads &threads, thread const Draw &draw, int best, float bar) {
    const float most_noise = 23.0F;
    Candidate own = {gumbel_noise(draw.key, best), best};
    for (int token = threads.tid; token < draw.n_logits; token += threads.n_threads) {
        const float ratio = log_ratio(draw, token);
        if (draw.logits[token] <= bar || own.score - ratio > most_noise)
            continue;
        const float score = ratio + gumbel_noise(draw.key, token);
        if (score > own.score || (score == own.score && token < own.token))
            own = Candidate{score, token};
    }
    return best_candidate(threads, own).token;
}

/* This sums the tokens above some logit. Masses are in units of the best token's probability. */
struct Tally {
    float count, mass, total_mass;
};

INLINE Tally tally_above(thread const Threads &threads, thread const Draw &draw, float bar) {
    Tally own = {0.0F, 0.0F, 0.0F};
    for (int token = threads.tid; token < draw.n_logits; token += threads.n_threads) {
        const float mass = precise::exp(log_ratio(draw, token));
        own.count += draw.logits[token] > bar ? 1.0F : 0.0F;
        own.mass += draw.logits[token] > bar ? mass : 0.0F;
        own.total_mass += mass;
    }
    own.count = threadgroup_sum(threads, own.count);
    own.mass = threadgroup_sum(threads, own.mass);
    own.total_mass = threadgroup_sum(threads, own.total_mass);
    return own;
}

INLINE bool is_kept(thread const Threads &threads, thread const Draw &draw,
                    device const sampling &how, int token) {
    if (draw.logits[token] == draw.highest)
        return true;
    if (precise::exp(log_ratio(draw, token)) < how.min_p)
        return false;
    if (how.top_k <= 0 && how.top_p >= 1.0F)
        return true;
    const Tally above = tally_above(threads, draw, draw.logits[token]);
    return (how.top_k <= 0 || above.count < float(how.top_k)) &&
           (how.top_p >= 1.0F || above.mass < how.top_p * above.total_mass);
}

/* Every thread takes every branch alike. Grid: rows. */
[[max_total_threads_per_threadgroup(LARGE_GROUP)]] kernel void
choose_tokens(constant sample_arguments &a, device const float *logits, device const sampling *hows,
              device const int *positions, device int *tokens, device float *probabilities,
              threadgroup float *simd_values [[threadgroup(0)]], THREAD_PLACE) {
    const Threads threads = {simd_values, a.n_threads, tid, simd, lane};
    device const sampling &how = hows[group.x];
    logits += ulong(group.x) * ulong(a.stride);
    const Candidate best = highest_logit(threads, logits, a.n_candidates);
    const bool is_sound = !isinf(best.score);
    Draw draw = {logits, a.n_candidates, best.score, how.temperature,
                 random_at(how.seed, ulong(positions[group.x]))};

    int token = is_sound ? best.token : int(TOKEN_NOT_FINITE);
    if (is_sound && how.temperature > 0.0F) {
        float bar = -INFINITY;
        do {
            token = noisy_best(threads, draw, best.token, bar);
            bar = logits[token];
        } while (!is_kept(threads, draw, how, token));
    }
    float probability = 0.0F;
    if (is_sound && a.wants_probabilities) {
        draw.temperature = 1.0F;
        probability =
            precise::exp(log_ratio(draw, token)) / tally_above(threads, draw, INFINITY).total_mass;
    }
    if (tid == 0)
        tokens[group.x] = token;
    if (tid == 0 && a.wants_probabilities)
        probabilities[group.x] = probability;
}
