#include "runtime/policy.h"

#include <math.h>
#include <stdlib.h>

#include "base/sizes.h"

enum { MOST_WITHOUT_PLAIN = 64 };

static const round_choice plain_round = {SOURCE_LOOKUP, 0}, trial_round = {SOURCE_MTP, 1};

/* Each shape of round is a program to record, so not every count is offered. */
static const int32_t draft_counts[] = {1, 2, 3, 4, 5, 7, 11, 15};

/* Until it is measured, one more draft for every sequence is taken to cost this much of a step. */
static const double guessed_draft_cost[SOURCE_COUNT] = {[SOURCE_LOOKUP] = 0.2, [SOURCE_MTP] = 0.3};

void costs_adapt(round_costs *costs, int32_t n_sequences, int32_t max_rows, int32_t length) {
    enum { SHORT_LENGTH = 1024 }; /* Below this length, a round's time hardly depends on it. */
    length = MAX(length, SHORT_LENGTH);
    if (n_sequences != costs->n_sequences || length > 2 * costs->length ||
        costs->length > 2 * length)
        *costs = (round_costs){.n_sequences = n_sequences, .length = length, .max_rows = max_rows};
}

static double guessed_cost(const round_costs *costs, draft_source source, int32_t n_all_drafts) {
    return 1 + guessed_draft_cost[source] * n_all_drafts / costs->n_sequences;
}

/* Each count has its own bucket, unless a round can have more drafts than there are buckets. */
static int32_t bucket_of(const round_costs *costs, int32_t n_all_drafts) {
    const int32_t n_most = MIN(costs->max_rows - costs->n_sequences,
                               costs->n_sequences * draft_counts[COUNT_OF(draft_counts) - 1]);
    return CEIL_DIV(n_all_drafts, MAX(CEIL_DIV(n_most, N_COST_BUCKETS - 1), 1));
}

/* A busy machine makes rounds slower and never faster, so times fall at once and rise slowly. */
void costs_record(round_costs *costs, draft_source source, int32_t n_all_drafts, double seconds) {
    double *known = &costs->scales[source][bucket_of(costs, n_all_drafts)];
    const double scale = seconds / guessed_cost(costs, source, n_all_drafts);
    costs->n_since_plain = n_all_drafts ? costs->n_since_plain + 1 : 0;
    if (*known == 0 || scale < *known)
        *known = scale;
    else
        *known += (MIN(scale, 1.5 * *known) - *known) / 8;
}

/* The measured time, or else a guess scaled from the most similar round that has one. */
static double expected_cost(const round_costs *costs, draft_source source, int32_t n_all_drafts) {
    const int32_t bucket = bucket_of(costs, n_all_drafts);
    double scale = 1;
    int32_t least_distance = INT32_MAX;
    for (draft_source other = 0; other < SOURCE_COUNT; other++)
        for (int32_t i = 0; i < N_COST_BUCKETS; i++) {
            const int32_t distance = abs(i - bucket) + (other != source) * N_COST_BUCKETS;
            if (costs->scales[other][i] > 0 && distance < least_distance) {
                least_distance = distance;
                scale = costs->scales[other][i];
            }
        }
    return scale * guessed_cost(costs, source, n_all_drafts);
}

/* Tokens per unit of time, or 0 for a round that cannot be run. */
static double expected_rate(const round_costs *costs, const draft_proposal *proposals,
                            round_choice picked) {
    double n_tokens = 0;
    int32_t n_all_drafts = 0;
    for (int32_t i = 0; i < costs->n_sequences; i++) {
        const int32_t n_drafts = MIN(picked.n_drafts, proposals[i].n_most[picked.source]);
        if (picked.source == SOURCE_MTP && n_drafts < picked.n_drafts)
            return 0;
        n_all_drafts += n_drafts;
        double chance = 1;
        for (int32_t d = 0; d <= n_drafts; d++) {
            n_tokens += chance;
            chance *= proposals[i].chance[picked.source];
        }
    }
    if (costs->n_sequences + n_all_drafts > costs->max_rows)
        return 0;
    return n_tokens / expected_cost(costs, picked.source, n_all_drafts);
}

/* While drafts do not pay, one is tried now and then, since nothing else shows whether they have
 * got better. These trials may cost 1 % of the time. */
static bool affords_trial(const round_costs *costs, const draft_proposal *proposals) {
    int32_t n_waited = INT32_MAX;
    for (int32_t i = 0; i < costs->n_sequences; i++)
        n_waited = MIN(n_waited, proposals[i].n_waited);
    const double rate = expected_rate(costs, proposals, trial_round);
    return n_waited > 0 &&
           rate * (1 + 0.01 * n_waited) > expected_rate(costs, proposals, plain_round);
}

round_choice policy_choose(const round_costs *costs, const draft_proposal *proposals) {
    /* Every round is judged against a plain one, so its time must be known, and recent. */
    if (costs->scales[SOURCE_LOOKUP][0] == 0 || costs->n_since_plain >= MOST_WITHOUT_PLAIN)
        return plain_round;
    round_choice best = plain_round;
    double best_rate = expected_rate(costs, proposals, best);
    for (draft_source source = 0; source < SOURCE_COUNT; source++)
        for (size_t i = 0; i < COUNT_OF(draft_counts); i++) {
            const round_choice picked = {source, draft_counts[i]};
            const double rate = expected_rate(costs, proposals, picked);
            if (rate > best_rate) {
                best = picked;
                best_rate = rate;
            }
        }
    return best.n_drafts == 0 && affords_trial(costs, proposals) ? trial_round : best;
}

static const float memory = 0.9F; /* The share of a record that is left after each round. */

void record_round(acceptance_stats *record, int32_t n_drafts, int32_t n_accepted) {
    if (n_drafts == 0) {
        record->n_idle += record->n_idle < INT32_MAX;
        return;
    }
    record->n_right = memory * record->n_right + (float)n_accepted;
    record->n_judged = memory * record->n_judged + (float)MIN(n_accepted + 1, n_drafts);
    record->n_failures = n_accepted ? 0 : record->n_failures + 1;
    record->n_idle = 0;
}

void record_confidence(acceptance_stats *record, const float *confidences, int32_t n_drafts) {
    record->confidence = 0;
    for (int32_t i = 0; i < n_drafts; i++)
        record->confidence += confidences[i] / (float)n_drafts;
    const float kept = record->usual_confidence > 0 ? memory : 0;
    record->usual_confidence = kept * record->usual_confidence + (1 - kept) * record->confidence;
}

/* Easy and hard text come in stretches, so an unusually sure round raises the next one's odds. Only
 * the change counts: a block that is always sure, and wrong, gains nothing by it. */
static float with_confidence(float chance, const acceptance_stats *record) {
    const float change = record->n_idle ? 0 : record->confidence - record->usual_confidence;
    const float right = chance * expf(change);
    return right / (right + 1 - chance);
}

/* `expected` is the chance to assume while little is known. */
static float chance_of(const acceptance_stats *record, float expected) {
    const float weight = 2; /* `expected` counts for this many drafts. */
    return (record->n_right + weight * expected) / (record->n_judged + weight);
}

/* The MTP block starts with one draft, and may make more as they are accepted. The wait for a trial
 * doubles with each failure. */
void propose_mtp(draft_proposal *proposal, const acceptance_stats *record, int32_t n_most) {
    proposal->n_most[SOURCE_MTP] = MIN(n_most, 1 + (int32_t)(2 * record->n_right));
    proposal->chance[SOURCE_MTP] = with_confidence(chance_of(record, 0.7F), record);
    proposal->n_waited = record->n_idle >= 4 << MIN(record->n_failures, 6) ? record->n_idle : 0;
}

void propose_lookup(draft_proposal *proposal, const acceptance_stats *record, int32_t n_most,
                    bool long_match) {
    proposal->n_most[SOURCE_LOOKUP] = n_most;
    proposal->chance[SOURCE_LOOKUP] = chance_of(record, long_match ? 0.85F : 0.4F);
}
