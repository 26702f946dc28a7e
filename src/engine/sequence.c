/* Sequences and their pages. A page number stands for PAGE_ROWS rows in every layer's cache. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "engine/state.h"

gloam_status sequences_create(engine *self, gloam_error *error) {
    const int32_t n_pages = self->plan.n_pages;
    const int32_t n_entries = self->plan.n_sequences * self->pages_per_sequence;
    self->page_users = calloc(n_pages, sizeof *self->page_users);
    self->free_pages = calloc(MAX(n_pages, n_entries), sizeof *self->free_pages);
    self->sequences = calloc(self->plan.n_sequences, sizeof *self->sequences);
    if (!self->page_users || !self->free_pages || !self->sequences)
        return FAIL_MEMORY(error);
    /* With zeros in the tables, a kernel that reads ahead of a sequence stays in the cache. */
    self->backend->write(self->backend, self->page_tables, self->free_pages,
                         n_entries * sizeof(int32_t));
    for (int32_t page = n_pages - 1; page >= 0; page--)
        self->free_pages[self->n_free_pages++] = page;
    return GLOAM_OK;
}

void sequences_free(engine *self) {
    for (int32_t i = 0; self->sequences && i < self->plan.n_sequences; i++)
        if (self->sequences[i].engine)
            sequence_free(&self->sequences[i]);
    free(self->sequences);
    free(self->page_users);
    free(self->free_pages);
}

gloam_status sequence_create(sequence **created, engine *self, gloam_error *error) {
    assert(self->sequences);
    int32_t place = 0;
    while (place < self->plan.n_sequences && self->sequences[place].engine)
        place++;
    if (place == self->plan.n_sequences)
        return FAIL(error, GLOAM_ERROR_INPUT, "the engine was opened for %d sequences at once",
                    place);
    sequence *text = &self->sequences[place];
    *text = (sequence){.engine = self,
                       .tokens = calloc(self->plan.context + 1, sizeof *text->tokens),
                       .pages = calloc(self->pages_per_sequence, sizeof *text->pages),
                       .table = place * self->pages_per_sequence,
                       .first_kept = place * KEPT_ROWS};
    if (!text->tokens || !text->pages ||
        (self->draft == DRAFT_AUTO && !lookup_create(&text->lookup, self->plan.context))) {
        sequence_free(text);
        return FAIL_MEMORY(error);
    }
    *created = text;
    return GLOAM_OK;
}

void sequence_free(sequence *text) {
    if (!text)
        return;
    sequence_truncate(text, 0);
    free(text->tokens);
    free(text->pages);
    lookup_free(&text->lookup);
    *text = (sequence){0};
}

int32_t sequence_length(const sequence *text) {
    return text->length;
}

const int32_t *sequence_tokens(const sequence *text) {
    return text->tokens;
}

bool sequence_met_nan(const sequence *text) {
    return text->met_nan;
}

float *sequence_kept(const sequence *text) {
    return text->engine->kept + (size_t)text->first_kept * text->engine->model->config.width;
}

int32_t sequence_common_prefix(const sequence *text, const int32_t *tokens, int32_t n_tokens) {
    int32_t n = 0;
    while (n < MIN(text->length, n_tokens) && text->tokens[n] == tokens[n])
        n++;
    return n;
}

void sequence_truncate(sequence *text, int32_t length) {
    assert(length >= 0 && length <= text->length);
    while (text->n_pages > CEIL_DIV(length, PAGE_ROWS))
        engine_release_page(text->engine, text->pages[--text->n_pages]);
    pipeline_forget(text);
    text->n_drafted = 0;
    text->length = length;
    text->n_slots = MIN(text->n_slots, length);
    lookup_truncate(&text->lookup, length);
}

static void write_table(const sequence *text, int32_t first, int32_t end) {
    backend *device = text->engine->backend;
    if (first >= end)
        return;
    const order entries = {ORDER_TABLE, text->table + first, .count = end - first};
    const size_t bytes = entries.count * sizeof *text->pages;
    pipeline_tell(text->engine, entries, text->pages + first, bytes);
    device->write(device, text->engine->page_tables + entries.at, text->pages + first, bytes);
}

void sequence_fork(sequence *to, const sequence *from, int32_t length) {
    assert(to != from && to->engine == from->engine && length >= 0 && length <= from->length);
    engine *self = to->engine;
    sequence_truncate(to, 0);
    for (; to->n_pages < CEIL_DIV(length, PAGE_ROWS); to->n_pages++) {
        to->pages[to->n_pages] = from->pages[to->n_pages];
        self->page_users[to->pages[to->n_pages]]++;
    }
    write_table(to, 0, to->n_pages);
    memcpy(to->tokens, from->tokens, length * sizeof *to->tokens);
    to->length = length;
    to->n_slots = MIN(from->n_slots, length);
    if (sequence_can_draft(to))
        self->backend->copy(self->backend, sequence_kept(to), sequence_kept(from),
                            sizeof(float) * (length - to->n_slots) * self->model->config.width);
}

void sequence_append_page(sequence *text, int32_t page, const int32_t *tokens, int32_t n_tokens) {
    assert(sequence_settled_length(text) == text->n_pages * PAGE_ROWS && n_tokens <= PAGE_ROWS);
    text->engine->page_users[page]++;
    text->pages[text->n_pages++] = page;
    write_table(text, text->n_pages - 1, text->n_pages);
    memcpy(text->tokens + text->length, tokens, n_tokens * sizeof *tokens);
    text->n_slots = text->length += n_tokens;
}

static int32_t unshare_page(engine *self, int32_t shared) {
    const int32_t page = engine_copy_page(self, shared);
    engine_release_page(self, shared);
    return page;
}

void sequence_own_pages(sequence *text, int32_t first, int32_t end) {
    engine *self = text->engine;
    const int32_t end_page = CEIL_DIV(end, PAGE_ROWS);
    int32_t first_changed = end_page;
    for (int32_t i = first / PAGE_ROWS; i < end_page; i++) {
        if (i == text->n_pages)
            text->pages[text->n_pages++] = engine_take_page(self);
        else if (self->page_users[text->pages[i]] > 1)
            text->pages[i] = unshare_page(self, text->pages[i]);
        else
            continue;
        first_changed = MIN(first_changed, i);
    }
    write_table(text, first_changed, end_page);
}

gloam_status engine_check_tokens(const engine *self, int32_t n_held, const int32_t *tokens,
                                 int32_t n_tokens, gloam_error *error) {
    const int32_t n_vocabulary = self->model->config.n_vocabulary;
    if (n_tokens < 1)
        return FAIL(error, GLOAM_ERROR_INPUT, "the prompt is empty");
    if (n_tokens > self->plan.context - n_held)
        return FAIL(error, GLOAM_ERROR_CONTEXT, "prompt is too long: %lld tokens > %d maximum",
                    (long long)n_held + n_tokens, self->plan.context);
    for (int32_t i = 0; tokens && i < n_tokens; i++)
        if (tokens[i] < 0 || tokens[i] >= n_vocabulary)
            return FAIL(error, GLOAM_ERROR_INPUT, "token %d is outside the vocabulary of %d",
                        tokens[i], n_vocabulary);
    return GLOAM_OK;
}
