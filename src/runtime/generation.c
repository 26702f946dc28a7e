#include "runtime/generation.h"

#include "base/os/clock.h"

/* Beyond the pages that its rows fill, a sequence may copy two shared ones and begin another. */
enum { SPARE_PAGES = 3 };

gloam_status generation_start(generation *started, sequence *seq, const generation_request *request,
                              gloam_error *error) {
    TRY(sequence_check_tokens(seq, 0, request->prompt, request->n_prompt, error));
    /* The last token is always computed, for its logits. */
    const int32_t n_common = sequence_common_prefix(seq, request->prompt, request->n_prompt - 1);
    const int32_t n_reused = sequence_truncate(seq, n_common);
    *started = (generation){.sequence = seq, .request = *request, .stats.n_reused = n_reused};
    return GLOAM_OK;
}

bool generation_in_prompt(const generation *self) {
    return self->stop == STOP_NONE && self->stats.n_generated == 0;
}

/* ---- Tokens ---- */

/* The length that its sequence needs before the next token can come. */
static int32_t known_length(const generation *self) {
    return self->request.n_prompt + MAX(self->stats.n_generated - 1, 0);
}

static stop_reason stop_after(const generation *self, int32_t token) {
    const generation_request *request = &self->request;
    for (size_t i = 0; i < request->n_stop_tokens; i++)
        if (token == request->stop_tokens[i])
            return STOP_TOKEN;
    if (self->stats.n_generated == request->max_tokens)
        return STOP_LIMIT;
    const bool full =
        request->n_prompt + self->stats.n_generated >= cache_context(self->sequence->cache);
    return full ? STOP_CONTEXT : STOP_NONE;
}

/* Takes tokens up to a stop, and leaves in the sequence all that it took but the newest. */
static void take_tokens(generation *self, const int32_t *tokens, int32_t n_tokens) {
    for (int32_t i = 0; i < n_tokens && self->stop == STOP_NONE; i++) {
        self->next = self->tokens[self->n_tokens++] = tokens[i];
        self->stats.n_generated++;
        self->stop = stop_after(self, tokens[i]);
    }
    sequence_truncate(self->sequence, MIN(known_length(self), self->sequence->length));
    self->n_unchanged = MIN(self->n_unchanged, known_length(self));
}

void generation_revise(generation *self, int32_t index, int32_t token) {
    self->stats.n_generated -= self->n_tokens - index;
    self->n_tokens = index;
    self->stop = STOP_NONE;
    take_tokens(self, &token, 1);
}

/* ---- Prefill ---- */

/* The first position after `position` at which a checkpoint is to be saved. */
static int32_t next_checkpoint(const generation *self, int32_t position) {
    const generation_request *request = &self->request;
    if (!cache_has_states(self->sequence->cache))
        return INT32_MAX;
    int32_t next = ROUND_UP(position + 1, CHECKPOINT_INTERVAL);
    for (size_t i = 0; i <= request->n_checkpoints; i++) {
        const int32_t wanted =
            i < request->n_checkpoints ? request->checkpoints[i] : request->n_prompt - 1;
        next = wanted > position ? MIN(next, wanted) : next;
    }
    return next;
}

static bool is_checkpoint(const generation *self, int32_t position) {
    return next_checkpoint(self, position - 1) == position;
}

static bool is_active(const generation *self) {
    return self->stop == STOP_NONE && !self->is_paused;
}

/* Adds its next chunk if all of that fits. A generation that is past its prompt has one if its
 * states had to go back too far. */
static void add_chunk(batch *current, const generation *self) {
    const int32_t chunk_rows =
        self->max_chunk_rows > 0 ? self->max_chunk_rows : current->plan->chunk_rows;
    sequence *seq = self->sequence;
    const int32_t first = seq->started_length;
    const int32_t n_rows =
        MIN(MIN(known_length(self), next_checkpoint(self, first)) - first, chunk_rows);
    if (n_rows <= 0 || n_rows > batch_room(current, PASS_PREFILL) ||
        (sequence_is_started(seq) && is_checkpoint(self, first)))
        return;
    /* Every chunk has an output, so that a NaN is found before its pages are shared. */
    const int32_t *tokens = generation_in_prompt(self) ? self->request.prompt : seq->tokens;
    const logits_reader reader = self->request.prompt_reader;
    batch_add(current, (segment){seq, tokens + first, n_rows, PASS_PREFILL,
                                 reader.read ? OUTPUT_ALL : OUTPUT_LAST, self->request.how,
                                 .reader = reader});
}

static void take_chunk(generation *self, const segment *chunk) {
    const int32_t end = chunk->first + chunk->n_rows;
    if (is_checkpoint(self, end))
        sequence_checkpoint(self->sequence);
    if (!generation_in_prompt(self))
        return;
    self->n_prefilled = chunk->n_rows;
    if (end == self->request.n_prompt && self->request.max_tokens == 0)
        self->stop = STOP_LIMIT;
    else if (end == self->request.n_prompt)
        take_tokens(self, self->tokens, 1);
}

/* ---- Decode ---- */

static bool can_decode(const generation *self) {
    return is_active(self) && !generation_in_prompt(self) && !sequence_is_started(self->sequence) &&
           self->sequence->length == known_length(self);
}

static bool awaits_turn(const generation *self) {
    return can_decode(self) && !self->has_had_turn;
}

/* If more sequences decode than a batch holds, each has one round in every turn. This counts those
 * that have yet to, after beginning a new turn if there are none. */
static int32_t count_waiting(generation *const *all, size_t n_all) {
    int32_t n_waiting = 0;
    for (size_t i = 0; i < n_all; i++)
        n_waiting += awaits_turn(all[i]);
    if (n_waiting > 0)
        return n_waiting;
    for (size_t i = 0; i < n_all; i++) {
        all[i]->has_had_turn = false;
        n_waiting += can_decode(all[i]);
    }
    return n_waiting;
}

/* Rounds are all of about one size, and in a pipeline there is one for each stage. */
static int32_t round_size(const engine_plan *plan, generation *const *all, size_t n_all) {
    int32_t n_decoding = 0;
    for (size_t i = 0; i < n_all; i++)
        n_decoding += is_active(all[i]) && !generation_in_prompt(all[i]);
    return CEIL_DIV(n_decoding, MAX(plan->n_stages, CEIL_DIV(n_decoding, plan->decode_rows)));
}

/* Adds a round of the first n_members that await their turn. */
static void add_round(batch *current, drafter *chooser, generation *const *all, int32_t n_members) {
    for (generation *const *next = all; chooser->n_proposals < n_members; next++) {
        generation *self = *next;
        if (!awaits_turn(self))
            continue;
        drafter_forget(chooser, self->sequence, self->n_unchanged);
        self->n_unchanged = INT32_MAX;
        drafter_propose(chooser, &self->drafts, self->sequence, self->next);
    }
    const round_choice picked = drafter_choose(chooser, current);
    for (generation *const *next = all; current->n_segments < (size_t)n_members; next++) {
        generation *self = *next;
        if (!awaits_turn(self))
            continue;
        const int32_t n_found = chooser->proposals[current->n_segments].n_most[SOURCE_LOOKUP];
        const int32_t n_drafts = picked.source == SOURCE_LOOKUP ? MIN(picked.n_drafts, n_found) : 0;
        batch_add(current, (segment){self->sequence, self->drafts.tokens, 1 + n_drafts, PASS_DECODE,
                                     OUTPUT_ALL, self->request.how, .has_drafts = true});
        self->has_had_turn = true;
    }
}

static void take_round(generation *self, const batch *current, const segment *seg) {
    const int32_t *chosen = self->tokens;
    const int32_t n_accepted = seg->n_accepted;
    drafter_record_acceptance(&self->drafts, current, seg, chosen, n_accepted);
    take_tokens(self, chosen, n_accepted + 1);
    self->stats.n_rounds++;
    self->stats.n_proposed += seg->n_rows - 1;
    self->stats.n_accepted += MIN(n_accepted, self->n_tokens);
}

/* ---- Batches ---- */

gloam_status generation_submit(engine *owner, drafter *chooser, generation *const *all,
                               size_t n_all, gloam_error *error) {
    const engine_plan *plan = engine_plan_of(owner);
    for (batch *current = engine_new_batch(owner); current; current = engine_new_batch(owner)) {
        const int32_t n_waiting = count_waiting(all, n_all);
        const int32_t n_members = MIN(n_waiting, round_size(plan, all, n_all));
        if (n_members > 0)
            add_round(current, chooser, all, n_members);
        /* Prompts join the last batch of a turn, so that a token waits for one chunk at most. */
        for (size_t i = 0; i < n_all && n_members == n_waiting; i++)
            if (is_active(all[i]))
                add_chunk(current, all[i]);
        if (current->n_segments == 0)
            break;
        TRY(engine_start(owner, current, error));
    }
    return GLOAM_OK;
}

gloam_status generation_collect(engine *owner, drafter *chooser, generation *const *all,
                                size_t n_all, gloam_error *error) {
    batch *current = engine_oldest_batch(owner);
    for (size_t i = 0; i < n_all; i++) {
        segment *seg = current ? batch_find(current, all[i]->sequence) : NULL;
        all[i]->n_tokens = all[i]->n_prefilled = 0;
        if (!seg)
            continue;
        seg->chosen = all[i]->tokens;
        seg->logits = all[i]->logits;
    }
    if (!current)
        return GLOAM_OK;
    const gloam_status status = engine_finish(owner, current, error);
    if (status != GLOAM_ERROR_NUMERIC)
        TRY(status);
    bool has_stopped_one = false;
    drafter_record_time(chooser, current, clock_seconds() - current->start_seconds);
    for (size_t i = 0; i < n_all; i++) {
        const segment *seg = batch_find(current, all[i]->sequence);
        if (!seg || seg->is_cancelled)
            continue;
        has_stopped_one |= seg->met_nan;
        if (seg->met_nan)
            all[i]->stop = STOP_NAN;
        else if (seg->pass == PASS_PREFILL)
            take_chunk(all[i], seg);
        else
            take_round(all[i], current, seg);
    }
    return has_stopped_one ? status : GLOAM_OK;
}

gloam_status generation_advance(engine *owner, drafter *chooser, generation *const *all,
                                size_t n_all, gloam_error *error) {
    TRY(generation_submit(owner, chooser, all, n_all, error));
    return generation_collect(owner, chooser, all, n_all, error);
}

int32_t generation_n_pages_needed(const engine *owner, generation *const *all, size_t n_all) {
    const engine_plan *plan = engine_plan_of(owner);
    int64_t n_unread = 0;
    for (size_t i = 0; i < n_all; i++)
        if (is_active(all[i]))
            n_unread += MAX(known_length(all[i]) - all[i]->sequence->started_length, 0);
    const int64_t n_rows = MIN(n_unread, (int64_t)plan->n_stages * plan->chunk_rows);
    return (int32_t)(n_rows / PAGE_ROWS + SPARE_PAGES * (int64_t)n_all);
}
