/* The drafter chooses each round's drafts: none, the MTP block's, or those found by look-up. */
#ifndef GLOAM_RUNTIME_DRAFTER_H
#define GLOAM_RUNTIME_DRAFTER_H

#include "executor/batch.h"
#include "runtime/lookup.h"
#include "runtime/policy.h"

typedef struct drafter {
    const engine_plan *plan;
    lookup_table *lookups; /* One for each slot, if the plan lets drafts be chosen. */
    int32_t n_lookups;
    round_costs *costs; /* Indexed by the number of sequences in a round. */
    /* The MTP block's record in the text that decoded last. A new request starts from it, so that
     * each need not find out again that drafts do not pay, or how many do. */
    acceptance_stats latest;

    /* The round that is being put together. */
    draft_proposal *proposals;
    int32_t n_proposals, length;
    int32_t n_recent; /* How many of the sequences' last tokens were looked at. */
    int32_t n_rare;   /* How many of those lie outside the drafts' shorter vocabulary. */
} drafter;

/* How drafts have fared in one text. Starts as {0}. */
typedef struct {
    acceptance_stats mtp, lookups[2]; /* The second of `lookups` is for long matches. */
    /* For its next round: the newest token and look-up's drafts, and the length of their match. */
    int32_t tokens[MAX_DRAFTS + 1];
    int32_t n_matched;
} draft_history;

/* Close it after a failure too. */
gloam_status drafter_open(drafter *, const engine_plan *, gloam_error *);
void drafter_close(drafter *);

/* Adds a sequence to the next round. `next` is its newest token, which it does not hold yet. Its
 * drafts are then proposals[i], where i sequences were added before it. */
void drafter_propose(drafter *, draft_history *, sequence *, int32_t next);

/* Chooses that round's drafts, and begins another. `current` is the empty batch that will run it.
 */
round_choice drafter_choose(drafter *, batch *current);

/* Learns from a finished segment of such a round. */
void drafter_record_acceptance(drafter *, draft_history *, const batch *, const segment *);

/* Learns from the time that a finished batch took. */
void drafter_record_time(drafter *, const batch *, double seconds);

/* Starts the history of a request, and forgets the tokens that its sequence had before. */
void drafter_reset(drafter *, draft_history *, const sequence *);

#endif
