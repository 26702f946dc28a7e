#include "executor/batch.h"

#include <assert.h>
#include <stdlib.h>

gloam_status batch_create(batch *self, const engine_plan *plan, gloam_error *error) {
    *self = (batch){.segments = calloc(plan->n_sequences, sizeof *self->segments),
                    .plan = plan,
                    .indices = calloc(plan->n_sequences, sizeof *self->indices)};
    return self->segments && self->indices ? GLOAM_OK : FAIL_MEMORY(error);
}

void batch_free(batch *self) {
    free(self->segments);
    free(self->indices);
}

void batch_clear(batch *self) {
    *self = (batch){.segments = self->segments, .plan = self->plan, .indices = self->indices};
}

int32_t batch_room(const batch *self, pass_kind pass) {
    const engine_plan *plan = self->plan;
    if (pass == PASS_DECODE)
        return plan->decode_rows - self->n_rows[pass];
    return plan->shares_chunks || self->n_rows[pass] == 0 ? plan->chunk_rows - self->n_rows[pass]
                                                          : 0;
}

void batch_add(batch *self, segment added) {
    const int32_t n_drafts = added.pass == PASS_DECODE ? self->n_drafts : 0;
    added.row = self->n_rows[added.pass];
    added.n_rows = added.n_tokens + n_drafts;
    added.n_accepted = 0;
    added.is_cancelled = added.met_nan = false;
    assert(added.n_rows <= batch_room(self, added.pass) && !batch_find(self, added.sequence));
    assert(n_drafts == 0 || added.n_tokens == 1);
    added.has_drafts |= n_drafts > 0;
    assert(!added.has_drafts ||
           (added.pass == PASS_DECODE && added.n_rows <= self->plan->max_drafts + 1));
    if (added.has_drafts)
        added.outputs = OUTPUT_ALL;
    self->n_rows[added.pass] += added.n_rows;
    self->indices[added.sequence->slot] = (int32_t)self->n_segments;
    self->segments[self->n_segments++] = added;
}

segment *batch_find(const batch *self, const sequence *seq) {
    const size_t index = self->indices[seq->slot];
    const bool found = index < self->n_segments && self->segments[index].sequence == seq;
    return found ? &self->segments[index] : NULL;
}
