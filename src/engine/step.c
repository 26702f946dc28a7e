/* Blocking calls that run segments to their end, for benchmarks, checks and scoring. */
#include <assert.h>
#include <string.h>

#include "engine/engine.h"

/* Tracks how far a step has come through its decode segments, or its prefill segments. */
typedef struct {
    const segment *next, *end;
    int32_t n_done; /* Tokens of `next` that are in batches already. */
    size_t n_logits;
} cursor;

/* Returns a segment for the next n_tokens, whose outputs point into those of the whole. */
static segment piece_at(const cursor *at, int32_t n_tokens) {
    segment piece = *at->next;
    const size_t n_earlier = piece.outputs == OUTPUT_ALL ? at->n_done : 0;
    if (piece.outputs == OUTPUT_LAST && at->n_done + n_tokens < piece.n_tokens)
        piece.outputs = OUTPUT_NONE;
    piece.tokens += at->n_done;
    piece.n_tokens = n_tokens;
    piece.chosen = piece.chosen ? piece.chosen + n_earlier : NULL;
    piece.logits = piece.logits ? piece.logits + n_earlier * at->n_logits : NULL;
    return piece;
}

/* A prefill is cut where it would be cut alone, because other chunks could give other bits. */
static void fill_pass(batch *current, cursor *at, pass_kind pass) {
    for (; at->next < at->end; at->next++, at->n_done = 0) {
        if (at->next->pass != pass || sequence_met_nan(at->next->sequence))
            continue;
        const int32_t n_left = at->next->n_tokens - at->n_done, room = batch_room(current, pass);
        const int32_t n_most = pass == PASS_DECODE ? room : current->plan->chunk_rows;
        const int32_t n_tokens = at->next->has_drafts ? n_left : MIN(n_left, n_most);
        if (n_tokens == 0 || n_tokens > room)
            return;
        batch_add(current, piece_at(at, n_tokens));
        at->n_done += n_tokens;
        if (n_tokens < n_left)
            return;
    }
}

/* Keeps the executor full until all is done. A NaN does not stop the other segments. */
static gloam_status run_batches(engine *self, cursor cursors[2], gloam_error *error) {
    gloam_status status = GLOAM_OK;
    for (;;) {
        batch *current = engine_new_batch(self);
        for (pass_kind pass = PASS_DECODE; current && pass <= PASS_PREFILL; pass++)
            fill_pass(current, &cursors[pass], pass);
        if (current && current->n_segments > 0) {
            TRY(engine_start(self, current, error));
            continue;
        }
        current = engine_oldest_batch(self);
        if (!current)
            return status;
        const gloam_status finished = engine_finish(self, current, error);
        if (finished != GLOAM_ERROR_NUMERIC)
            TRY(finished);
        status = finished == GLOAM_OK ? status : finished;
    }
}

gloam_status engine_step(engine *self, const segment *segments, size_t n_segments,
                         gloam_error *error) {
    bool has_prefill = false;
    for (const segment *seg = segments; seg < segments + n_segments; seg++) {
        sequence *seq = seg->sequence;
        TRY(sequence_check_tokens(seq, seq->started_length, seg->tokens, seg->n_tokens, error));
        seq->met_nan = false;
        has_prefill |= seg->pass == PASS_PREFILL;
    }
    const size_t n_logits = n_segments ? segments->sequence->n_vocabulary : 0;
    const cursor start = {segments, segments + n_segments, 0, n_logits};
    TRY(run_batches(self, (cursor[]){start, start}, error));
    /* The MTP block's rows of a prompt are still being computed. */
    backend *device = engine_backend(self);
    return has_prefill ? device->finish(device, error) : GLOAM_OK;
}

gloam_status engine_draft(engine *self, segment *segments, size_t n_segments, int32_t n_drafts,
                          bool short_head, gloam_error *error) {
    assert(n_drafts > 0 && !engine_oldest_batch(self));
    batch *round = engine_new_batch(self);
    round->n_drafts = n_drafts;
    round->short_head = short_head;
    for (size_t i = 0; i < n_segments; i++)
        batch_add(round, segments[i]);
    TRY(engine_start(self, round, error));
    const gloam_status status = engine_finish(self, round, error);
    memcpy(segments, round->segments, n_segments * sizeof *segments);
    return status;
}
