#include "cache/cache.h"

#include <assert.h>
#include <stdlib.h>

gloam_status cache_open(page_cache *self, cache_shape shape, cache_storage *storage,
                        gloam_error *error) {
    *self = (page_cache){.shape = shape,
                         .storage = storage,
                         .pages = calloc(shape.n_pages, sizeof *self->pages),
                         .free_pages = calloc(shape.n_pages, sizeof *self->free_pages),
                         .checkpoints = calloc(shape.n_checkpoints, sizeof *self->checkpoints)};
    if (!self->pages || !self->free_pages || !self->checkpoints)
        return FAIL_MEMORY(error);
    for (int32_t page = shape.n_pages - 1; page >= 0; page--) {
        self->pages[page].checkpoint = NO_CHECKPOINT;
        self->free_pages[self->n_free_pages++] = page;
    }
    return GLOAM_OK;
}

void cache_close(page_cache *self) {
    free(self->pages);
    free(self->free_pages);
    free(self->checkpoints);
}

int32_t cache_context(const page_cache *self) {
    return self->shape.context;
}

int32_t cache_n_free_pages(const page_cache *self) {
    return self->n_free_pages;
}

bool cache_has_states(const page_cache *self) {
    return self->storage->sizes.state > 0;
}

static void copy_unit(page_cache *self, cache_unit unit, int32_t to, int32_t from) {
    self->storage->apply(self->storage, (cache_command){CACHE_COPY, unit, to, .source = from},
                         NULL);
}

/* ---- Pages ---- */

int32_t cache_take_page(page_cache *self) {
    assert(self->n_free_pages > 0);
    const int32_t page = self->free_pages[--self->n_free_pages];
    self->pages[page].n_users = 1;
    return page;
}

int32_t cache_copy_page(page_cache *self, int32_t from) {
    const int32_t page = cache_take_page(self);
    copy_unit(self, UNIT_PAGE, page, from);
    cache_share_checkpoint(self, page, from);
    return page;
}

bool cache_is_shared(const page_cache *self, int32_t page) {
    return self->pages[page].n_users > 1;
}

void cache_hold_page(page_cache *self, int32_t page) {
    self->pages[page].n_users++;
}

void cache_release_page(page_cache *self, int32_t page) {
    if (--self->pages[page].n_users > 0)
        return;
    cache_limit_checkpoint(self, page, 0);
    self->free_pages[self->n_free_pages++] = page;
}

/* ---- Checkpoints ---- */

static int32_t checkpoint_unit(const page_cache *self, int32_t page) {
    return cache_n_slots(&self->shape) + self->pages[page].checkpoint;
}

cache_checkpoint *cache_checkpoint_within(const page_cache *self, int32_t page, int32_t n_rows) {
    const cache_page *entry = &self->pages[page];
    return entry->checkpoint != NO_CHECKPOINT && entry->checkpoint_rows <= n_rows
               ? &self->checkpoints[entry->checkpoint]
               : NULL;
}

void cache_touch_checkpoint(page_cache *self, int32_t page) {
    cache_checkpoint *used = cache_checkpoint_within(self, page, PAGE_ROWS);
    if (used)
        used->last_use = ++self->n_checkpoint_uses;
}

void cache_limit_checkpoint(page_cache *self, int32_t page, int32_t n_rows) {
    cache_page *entry = &self->pages[page];
    if (entry->checkpoint == NO_CHECKPOINT || entry->checkpoint_rows <= n_rows)
        return;
    cache_checkpoint *dropped = &self->checkpoints[entry->checkpoint];
    if (--dropped->n_users == 0)
        dropped->last_use = 0;
    entry->checkpoint = NO_CHECKPOINT;
}

static int32_t n_reserved_checkpoints(const page_cache *self) {
    return MIN(PRIMARY_CHECKPOINTS * self->shape.n_sequences, self->shape.n_checkpoints * 2 / 5);
}

int32_t cache_n_secondary_checkpoints(const page_cache *self) {
    return self->shape.n_checkpoints - n_reserved_checkpoints(self);
}

static bool is_primary(const cache_checkpoint *checkpoint) {
    return checkpoint->n_users > 0 && !checkpoint->is_secondary;
}

/* Returns an unused checkpoint, or else the least recently used of those that are not reserved. */
static int32_t checkpoint_to_replace(const page_cache *self, bool is_for_secondary) {
    const cache_checkpoint *all = self->checkpoints;
    int32_t n_primary = !is_for_secondary, oldest = NO_CHECKPOINT;
    for (int32_t i = 0; i < self->shape.n_checkpoints; i++)
        n_primary += is_primary(&all[i]);
    for (int32_t i = 0; i < self->shape.n_checkpoints; i++)
        if ((!is_primary(&all[i]) || n_primary > n_reserved_checkpoints(self)) &&
            (oldest == NO_CHECKPOINT || all[i].last_use < all[oldest].last_use))
            oldest = i;
    return oldest;
}

/* Gives the page a checkpoint that is still to be written. */
static void attach_checkpoint(page_cache *self, int32_t page, int32_t n_rows, int32_t position,
                              bool is_secondary) {
    const int32_t oldest = checkpoint_to_replace(self, is_secondary);
    for (int32_t other = 0; self->checkpoints[oldest].n_users > 0; other++)
        if (self->pages[other].checkpoint == oldest)
            cache_limit_checkpoint(self, other, 0);
    self->checkpoints[oldest] =
        (cache_checkpoint){.n_users = 1, .position = position, .is_secondary = is_secondary};
    self->pages[page].checkpoint = oldest;
    self->pages[page].checkpoint_rows = n_rows;
    cache_touch_checkpoint(self, page);
}

void cache_save_checkpoint(page_cache *self, int32_t page, int32_t length, int32_t slot,
                           bool is_secondary) {
    if (self->pages[page].checkpoint != NO_CHECKPOINT) {
        self->checkpoints[self->pages[page].checkpoint].is_secondary &= is_secondary;
        cache_touch_checkpoint(self, page);
        return;
    }
    attach_checkpoint(self, page, (length - 1) % PAGE_ROWS + 1, length, is_secondary);
    copy_unit(self, UNIT_STATE, checkpoint_unit(self, page), slot);
}

void cache_share_checkpoint(page_cache *self, int32_t page, int32_t from) {
    const cache_page *source = &self->pages[from];
    if (source->checkpoint == NO_CHECKPOINT ||
        cache_checkpoint_within(self, page, source->checkpoint_rows))
        return;
    cache_limit_checkpoint(self, page, 0);
    self->pages[page].checkpoint = source->checkpoint;
    self->pages[page].checkpoint_rows = source->checkpoint_rows;
    self->checkpoints[source->checkpoint].n_users++;
}

void cache_load_checkpoint(page_cache *self, int32_t page, int32_t slot) {
    cache_touch_checkpoint(self, page);
    copy_unit(self, UNIT_STATE, slot, checkpoint_unit(self, page));
}

/* ---- Stored pages ---- */

size_t cache_page_bytes(const page_cache *self, int32_t n_rows) {
    return self->storage->sizes.page[n_rows];
}

size_t cache_checkpoint_bytes(const page_cache *self) {
    return self->storage->sizes.state;
}

gloam_status cache_read_page(void *bytes, page_cache *self, int32_t page, int32_t n_rows,
                             unsigned options, gloam_error *error) {
    const cache_command rows = {
        CACHE_READ, UNIT_PAGE, page, .count = n_rows, .read_options = options, .to = bytes};
    return self->storage->apply(self->storage, rows, error);
}

gloam_status cache_read_checkpoint(void *bytes, page_cache *self, int32_t page, unsigned options,
                                   gloam_error *error) {
    const int32_t position = cache_checkpoint_within(self, page, PAGE_ROWS)->position;
    const cache_command states = {CACHE_READ,
                                  UNIT_STATE,
                                  checkpoint_unit(self, page),
                                  .count = position,
                                  .read_options = position ? options & READ_HIDING_NEXT_TOKEN : 0,
                                  .to = bytes};
    return self->storage->apply(self->storage, states, error);
}

int32_t cache_write_page(page_cache *self, const void *bytes, size_t n_bytes, int32_t n_rows) {
    cache_storage *storage = self->storage;
    const size_t row_bytes = cache_page_bytes(self, n_rows);
    if (n_bytes != row_bytes && n_bytes != row_bytes + cache_checkpoint_bytes(self))
        return NO_PAGE;
    const int32_t page = cache_take_page(self);
    const cache_command rows = {CACHE_WRITE, UNIT_PAGE, page, .count = n_rows, .from = bytes};
    storage->apply(storage, rows, NULL);
    if (n_bytes == row_bytes)
        return page;
    /* Those at intervals in a prompt lie at the end of their page. */
    attach_checkpoint(self, page, n_rows, 0, n_rows == PAGE_ROWS);
    cache_checkpoint_within(self, page, n_rows)->stored_use = self->n_checkpoint_uses;
    const cache_command states = {CACHE_WRITE, UNIT_STATE, checkpoint_unit(self, page),
                                  .from = (const char *)bytes + row_bytes};
    storage->apply(storage, states, NULL);
    return page;
}
