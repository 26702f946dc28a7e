#include "runtime/drafter.h"

#include <stdlib.h>

enum { LONG_MATCH = 8, RECENT_TOKENS = 64 };

gloam_status drafter_open(drafter *self, const engine_plan *plan, gloam_error *error) {
    *self = (drafter){.plan = plan};
    self->lookups = calloc(plan->n_sequences, sizeof *self->lookups);
    self->costs = calloc(plan->decode_rows + 1, sizeof *self->costs);
    self->proposals = calloc(plan->decode_rows, sizeof *self->proposals);
    bool allocated = self->lookups && self->costs && self->proposals;
    while (allocated && plan->chooses_drafts && self->n_lookups < plan->n_sequences)
        allocated = lookup_create(&self->lookups[self->n_lookups++], plan->context);
    return allocated ? GLOAM_OK : FAIL_MEMORY(error);
}

void drafter_close(drafter *self) {
    for (int32_t i = 0; i < self->n_lookups; i++)
        lookup_free(&self->lookups[i]);
    free(self->lookups);
    free(self->costs);
    free(self->proposals);
    *self = (drafter){0};
}

void drafter_propose(drafter *self, draft_history *history, sequence *seq, int32_t next) {
    const int32_t length = seq->length;
    const int32_t n_most = MIN(self->plan->max_drafts, self->plan->context - length - 1);
    const int32_t n_most_mtp = sequence_can_draft(seq) ? n_most : 0;
    draft_proposal *proposal = &self->proposals[self->n_proposals++];
    *proposal = (draft_proposal){.n_most[SOURCE_MTP] = n_most_mtp};
    history->tokens[0] = next;
    history->n_matched = 0;
    self->length = MAX(self->length, length);
    for (int32_t t = MAX(length - RECENT_TOKENS, 0); n_most_mtp && t < length; t++) {
        self->n_recent++;
        self->n_rare += seq->tokens[t] >= SHORT_HEAD_TOKENS;
    }
    if (!self->plan->chooses_drafts)
        return;
    propose_mtp(proposal, &history->mtp, n_most_mtp);
    seq->tokens[length] = next;
    history->n_matched = lookup_draft(history->tokens + 1, n_most, &self->lookups[seq->slot],
                                      seq->tokens, length + 1);
    const bool is_long = history->n_matched >= LONG_MATCH;
    if (history->n_matched > 0)
        propose_lookup(proposal, &history->lookups[is_long], n_most, is_long);
}

static round_choice choose_source(drafter *self) {
    const int32_t n = self->n_proposals, n_rows = self->plan->decode_rows;
    if (self->plan->chooses_drafts) {
        costs_adapt(&self->costs[n], n, n_rows, self->length);
        return policy_choose(&self->costs[n], self->proposals);
    }
    int32_t n_drafts = n_rows / n - 1;
    for (int32_t i = 0; i < n; i++)
        n_drafts = MIN(n_drafts, self->proposals[i].n_most[SOURCE_MTP]);
    return (round_choice){n_drafts ? SOURCE_MTP : SOURCE_LOOKUP, n_drafts};
}

round_choice drafter_choose(drafter *self, batch *current) {
    const round_choice picked = choose_source(self);
    current->n_drafts = picked.source == SOURCE_MTP ? picked.n_drafts : 0;
    /* The short head must lack few of the recent tokens. Of Chinese, say, it lacks most. */
    current->short_head = 5 * self->n_rare <= self->n_recent;
    self->n_proposals = self->length = self->n_recent = self->n_rare = 0;
    return picked;
}

void drafter_record_acceptance(drafter *self, draft_history *history, const batch *current,
                               const segment *seg) {
    const int32_t n_accepted = seg->n_accepted;
    if (current->n_drafts > 0)
        record_confidence(&history->mtp, seg->confidences, current->n_drafts);
    record_round(&history->mtp, current->n_drafts, n_accepted);
    self->latest = history->mtp;
    if (history->n_matched == 0)
        return;
    /* Look-up's drafts can be judged whether or not they were used. */
    int32_t n_right = 0;
    while (n_right < MIN(n_accepted + 1, MAX_DRAFTS) &&
           history->tokens[n_right + 1] == seg->chosen[n_right])
        n_right++;
    record_round(&history->lookups[history->n_matched >= LONG_MATCH], n_accepted + 1, n_right);
}

void drafter_record_time(drafter *self, const batch *current, double seconds) {
    if (!self->plan->chooses_drafts || current->is_first_run)
        return;
    const int32_t n = (int32_t)current->n_segments;
    costs_record(&self->costs[n], current->n_drafts > 0 ? SOURCE_MTP : SOURCE_LOOKUP,
                 current->n_rows[PASS_DECODE] - n, seconds);
}

void drafter_reset(drafter *self, draft_history *history, const sequence *seq) {
    history->mtp = self->latest;
    self->lookups[seq->slot].n_indexed = 0;
}
