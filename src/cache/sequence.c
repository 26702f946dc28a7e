#include "cache/sequence.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "vision/image.h"

gloam_status sequence_open(sequence *self, page_cache *cache, int32_t slot, int32_t n_vocabulary,
                           gloam_error *error) {
    *self = (sequence){.cache = cache,
                       .slot = slot,
                       .n_vocabulary = n_vocabulary,
                       .tokens = calloc(cache->shape.context + 1, sizeof *self->tokens),
                       .pages = calloc(cache_table_length(&cache->shape), sizeof *self->pages),
                       .n_cancellations = self->n_cancellations};
    if (self->tokens && self->pages)
        return GLOAM_OK;
    sequence_free(self);
    return FAIL_MEMORY(error);
}

void sequence_free(sequence *self) {
    if (!self)
        return;
    if (self->pages)
        sequence_truncate(self, 0);
    free(self->tokens);
    free(self->pages);
    *self = (sequence){.slot = self->slot, .n_cancellations = self->n_cancellations};
}

int32_t sequence_length(const sequence *self) {
    return self->length;
}

const int32_t *sequence_tokens(const sequence *self) {
    return self->tokens;
}

int32_t sequence_settled_length(const sequence *self) {
    return self->settled_length;
}

bool sequence_can_draft(const sequence *self) {
    return self->settled_length < self->length;
}

bool sequence_is_started(const sequence *self) {
    return self->started_length > self->length;
}

bool sequence_met_nan(const sequence *self) {
    return self->met_nan;
}

gloam_status sequence_check_tokens(const sequence *self, int32_t n_held, const int32_t *tokens,
                                   int32_t n_tokens, gloam_error *error) {
    const int32_t context = cache_context(self->cache);
    if (n_tokens < 1)
        return FAIL(error, GLOAM_ERROR_INPUT, "the prompt is empty");
    if (n_tokens > context - n_held)
        return FAIL(error, GLOAM_ERROR_CONTEXT, "prompt is too long: %lld tokens > %d maximum",
                    (long long)n_held + n_tokens, context);
    for (int32_t i = 0; tokens && i < n_tokens; i++)
        if ((tokens[i] < 0 && !is_image_token(tokens[i])) || tokens[i] >= self->n_vocabulary)
            return FAIL(error, GLOAM_ERROR_INPUT, "token %d is outside the vocabulary of %d",
                        tokens[i], self->n_vocabulary);
    return GLOAM_OK;
}

/* ---- Pages ---- */

static gloam_status apply(const sequence *self, cache_command command, gloam_error *error) {
    return self->cache->storage->apply(self->cache->storage, command, error);
}

static void write_table(sequence *self) {
    const int32_t first = self->n_pages_written;
    const cache_command entries = {.action = CACHE_SET_TABLE,
                                   .index =
                                       self->slot * cache_table_length(&self->cache->shape) + first,
                                   .count = self->n_pages - first,
                                   .from = self->pages + first};
    if (entries.count > 0)
        apply(self, entries, NULL);
    self->n_pages_written = self->n_pages;
}

static void release_pages_from(sequence *self, int32_t index) {
    while (self->n_pages > index)
        cache_release_page(self->cache, self->pages[--self->n_pages]);
    self->n_pages_written = MIN(self->n_pages_written, index);
}

void sequence_own_pages(sequence *self, int32_t first, int32_t end) {
    page_cache *cache = self->cache;
    for (int32_t i = first / PAGE_ROWS; i < CEIL_DIV(end, PAGE_ROWS); i++) {
        if (i == self->n_pages) {
            self->pages[self->n_pages++] = cache_take_page(cache);
        } else if (cache_is_shared(cache, self->pages[i])) {
            const int32_t shared = self->pages[i];
            self->pages[i] = cache_copy_page(cache, shared);
            cache_release_page(cache, shared);
            self->n_pages_written = MIN(self->n_pages_written, i);
        }
    }
    write_table(self);
}

/* ---- Going back ---- */

static void set_state_range(sequence *self, int32_t first, int32_t last) {
    self->state_first = first;
    self->state_last = last;
}

static void lose_states(sequence *self) {
    set_state_range(self, 0, 0);
}

/* Whether the slot's states are those of different positions in different stages of a pipeline. */
static bool has_torn_states(const sequence *self) {
    return sequence_is_started(self) && self->cache->shape.has_null_slot;
}

static void cancel_started_rows(sequence *self) {
    if (has_torn_states(self))
        lose_states(self);
    self->n_cancellations += sequence_is_started(self);
    self->state_last = MIN(self->state_last, self->length);
    self->started_length = self->length;
}

/* The last position up to `limit` that the states can reach without a checkpoint. */
static int32_t reach_by_undoing(const sequence *self, int32_t limit) {
    const int32_t nearest = MIN(limit, self->state_last);
    return nearest >= self->state_first ? nearest : 0;
}

int32_t sequence_reach(const sequence *self, int32_t length) {
    if (!cache_has_states(self->cache))
        return length;
    const int32_t undone = reach_by_undoing(self, length);
    for (int32_t i = CEIL_DIV(length, PAGE_ROWS) - 1; i >= undone / PAGE_ROWS; i--)
        if (cache_checkpoint_within(self->cache, self->pages[i], length - i * PAGE_ROWS))
            return MAX(i * PAGE_ROWS + self->cache->pages[self->pages[i]].checkpoint_rows, undone);
    return undone;
}

/* Brings the states to the last position up to `limit` that they or a checkpoint can reach. */
static int32_t rewind_states(sequence *self, int32_t limit) {
    const int32_t position = sequence_reach(self, limit);
    const bool is_undone = position == reach_by_undoing(self, limit);
    if (!is_undone)
        cache_load_checkpoint(self->cache, self->pages[(position - 1) / PAGE_ROWS], self->slot);
    set_state_range(self, is_undone ? MIN(self->state_first, position) : position, position);
    return position;
}

int32_t sequence_truncate(sequence *self, int32_t length) {
    assert(length >= 0 && length <= self->length);
    cancel_started_rows(self);
    if (cache_has_states(self->cache))
        length = rewind_states(self, length);
    release_pages_from(self, CEIL_DIV(length, PAGE_ROWS));
    self->started_length = self->length = length;
    self->settled_length = MIN(self->settled_length, length);
    return length;
}

void sequence_abort(sequence *self) {
    lose_states(self);
    sequence_truncate(self, self->length);
}

static bool can_checkpoint(const sequence *self) {
    return cache_has_states(self->cache) && !sequence_is_started(self) && self->length > 0 &&
           self->state_last == self->length;
}

static void save_checkpoint(sequence *self, bool is_secondary) {
    cache_save_checkpoint(self->cache, self->pages[(self->length - 1) / PAGE_ROWS], self->length,
                          self->slot, is_secondary);
}

void sequence_checkpoint(sequence *self) {
    if (can_checkpoint(self))
        save_checkpoint(self, false);
}

void sequence_checkpoint_secondary(sequence *self, int32_t start, int32_t n_most) {
    if (!can_checkpoint(self) || n_most < 1)
        return;
    int32_t n_kept = 1;
    for (int32_t i = (self->length - 1) / PAGE_ROWS - 1; i >= CEIL_DIV(start, PAGE_ROWS); i--) {
        const cache_checkpoint *earlier =
            cache_checkpoint_within(self->cache, self->pages[i], PAGE_ROWS);
        if (earlier && earlier->is_secondary && ++n_kept > n_most)
            cache_limit_checkpoint(self->cache, self->pages[i], 0);
    }
    save_checkpoint(self, true);
}

void sequence_touch_checkpoints(sequence *self, int32_t first, int32_t last) {
    const int32_t end = MIN(CEIL_DIV(last, PAGE_ROWS), self->n_pages);
    for (int32_t i = MAX(first - 1, 0) / PAGE_ROWS; i < end; i++)
        cache_touch_checkpoint(self->cache, self->pages[i]);
}

/* ---- Pages of the prefix cache ---- */

int32_t sequence_hold_page(const sequence *self, int32_t index) {
    assert(index < self->n_pages);
    cache_hold_page(self->cache, self->pages[index]);
    return self->pages[index];
}

void sequence_share_checkpoint(const sequence *self, int32_t index, int32_t page, int32_t n_rows) {
    const int32_t n_own = MIN(n_rows, self->length - index * PAGE_ROWS);
    if (n_own > 0 && cache_checkpoint_within(self->cache, self->pages[index], n_own))
        cache_share_checkpoint(self->cache, page, self->pages[index]);
}

void sequence_drop_pages(sequence *self, int32_t index) {
    assert(self->settled_length >= index * PAGE_ROWS);
    cancel_started_rows(self);
    release_pages_from(self, index);
    self->settled_length = self->started_length = self->length = index * PAGE_ROWS;
}

void sequence_put_page(sequence *self, int32_t index, int32_t page, const int32_t *tokens,
                       int32_t n_tokens) {
    const int32_t first = index * PAGE_ROWS;
    assert(n_tokens > 0 && n_tokens <= PAGE_ROWS);
    cache_hold_page(self->cache, page);
    sequence_drop_pages(self, index);
    self->pages[self->n_pages++] = page;
    memcpy(self->tokens + first, tokens, n_tokens * sizeof *tokens);
    self->settled_length = self->started_length = self->length = first + n_tokens;
}

gloam_status sequence_fill(sequence *self, int32_t length, uint64_t seed, gloam_error *error) {
    sequence_truncate(self, 0);
    if (length == 0)
        return GLOAM_OK;
    TRY(sequence_check_tokens(self, 0, NULL, length, error));
    sequence_own_pages(self, 0, length);
    const cache_command fill = {.action = CACHE_FILL,
                                .index = self->slot,
                                .count = self->n_pages,
                                .seed = (uint32_t)seed,
                                .from = self->pages};
    TRY(apply(self, fill, error));
    for (int32_t i = 0; i < length; i++)
        self->tokens[i] = (int32_t)(random_next(&seed) % self->n_vocabulary);
    self->settled_length = self->started_length = self->length = length;
    set_state_range(self, length, length);
    sequence_checkpoint(self);
    return GLOAM_OK;
}

/* ---- For the engine ---- */

/* A round of drafts writes the MTP row of the last position again. */
static int32_t first_open_page(const sequence *self) {
    return MAX(MIN(self->settled_length, self->length - self->cache->shape.has_stream), 0) /
           PAGE_ROWS;
}

int32_t sequence_n_pages_to_grow(const sequence *self, int32_t length) {
    int32_t n_pages =
        MAX(CEIL_DIV(MIN(length, cache_context(self->cache)), PAGE_ROWS) - self->n_pages, 0);
    for (int32_t i = first_open_page(self); i < self->n_pages; i++)
        n_pages += cache_is_shared(self->cache, self->pages[i]);
    return n_pages;
}

/* With states, it may have to go back to any checkpoint. */
int32_t sequence_n_final_pages(const sequence *self) {
    return cache_has_states(self->cache) ? 0 : first_open_page(self);
}

void sequence_start_rows(sequence *self, const int32_t *tokens, int32_t n_tokens, int32_t n_rows,
                         pass_kind pass) {
    const int32_t first = self->started_length, end = first + n_rows;
    assert(!cache_has_states(self->cache) || self->state_last == first);
    memmove(self->tokens + first, tokens, n_tokens * sizeof *tokens);
    sequence_own_pages(self, first, end);
    cache_limit_checkpoint(self->cache, self->pages[first / PAGE_ROWS], first % PAGE_ROWS);
    const int32_t n_undoable = pass == PASS_DECODE ? MIN(n_rows, self->cache->shape.undo_rows) : 0;
    set_state_range(self, end - n_undoable, end);
    self->started_length = end;
    self->met_nan = false;
}

void sequence_finish_rows(sequence *self, int32_t n_rows) {
    self->length += n_rows;
    if (!self->cache->shape.has_stream)
        self->settled_length = self->length;
}
