#include "cache/cache.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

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

void cache_touch_checkpoint(page_cache *self, int32_t page) {
    self->checkpoints[self->pages[page].checkpoint].last_use = ++self->n_checkpoint_uses;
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

bool cache_has_secondary_checkpoint(const page_cache *self, int32_t page) {
    const int32_t index = self->pages[page].checkpoint;
    return index != NO_CHECKPOINT && self->checkpoints[index].is_secondary;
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
    if (self->pages[page].checkpoint != NO_CHECKPOINT || source->checkpoint == NO_CHECKPOINT)
        return;
    self->pages[page].checkpoint = source->checkpoint;
    self->pages[page].checkpoint_rows = source->checkpoint_rows;
    self->checkpoints[source->checkpoint].n_users++;
}

void cache_load_checkpoint(page_cache *self, int32_t page, int32_t slot) {
    cache_touch_checkpoint(self, page);
    copy_unit(self, UNIT_STATE, slot, checkpoint_unit(self, page));
}

/* ---- Stored pages: the rows, and then perhaps a checkpoint's states and its checkpoint_rows ----
 */

static size_t checkpoint_bytes(const page_cache *self) {
    return cache_has_states(self) ? self->storage->sizes.state + sizeof(int32_t) : 0;
}

static bool has_checkpoint_within(const page_cache *self, int32_t page, int32_t n_rows) {
    const cache_page *entry = &self->pages[page];
    return entry->checkpoint != NO_CHECKPOINT && entry->checkpoint_rows <= n_rows;
}

size_t cache_page_bytes(const page_cache *self, int32_t page, int32_t n_rows) {
    return self->storage->sizes.page[n_rows] +
           (has_checkpoint_within(self, page, n_rows) ? checkpoint_bytes(self) : 0);
}

size_t cache_most_page_bytes(const page_cache *self) {
    return self->storage->sizes.page[PAGE_ROWS] + checkpoint_bytes(self);
}

gloam_status cache_read_page(void *bytes, page_cache *self, int32_t page, int32_t n_rows,
                             unsigned options, gloam_error *error) {
    cache_storage *storage = self->storage;
    const cache_command rows = {
        CACHE_READ, UNIT_PAGE, page, .count = n_rows, .read_options = options, .to = bytes};
    TRY(storage->apply(storage, rows, error));
    if (!has_checkpoint_within(self, page, n_rows))
        return GLOAM_OK;
    char *states = (char *)bytes + storage->sizes.page[n_rows];
    memcpy(states + storage->sizes.state, &self->pages[page].checkpoint_rows, sizeof(int32_t));
    const int32_t position = self->checkpoints[self->pages[page].checkpoint].position;
    const cache_command read = {CACHE_READ,
                                UNIT_STATE,
                                checkpoint_unit(self, page),
                                .count = position,
                                .read_options = position ? options & READ_HIDING_NEXT_TOKEN : 0,
                                .to = states};
    return storage->apply(storage, read, error);
}

int32_t cache_write_page(page_cache *self, const void *bytes, size_t n_bytes, int32_t n_rows) {
    cache_storage *storage = self->storage;
    const size_t row_bytes = storage->sizes.page[n_rows];
    int32_t checkpoint_rows = 0;
    if (cache_has_states(self) && n_bytes == row_bytes + checkpoint_bytes(self))
        memcpy(&checkpoint_rows, (const char *)bytes + n_bytes - sizeof(int32_t), sizeof(int32_t));
    if (n_bytes != row_bytes && (checkpoint_rows < 1 || checkpoint_rows > n_rows))
        return NO_PAGE;
    const int32_t page = cache_take_page(self);
    const cache_command rows = {CACHE_WRITE, UNIT_PAGE, page, .count = n_rows, .from = bytes};
    storage->apply(storage, rows, NULL);
    if (checkpoint_rows == 0)
        return page;
    /* Those at intervals in a prompt lie at the end of their page. */
    attach_checkpoint(self, page, checkpoint_rows, 0, checkpoint_rows == PAGE_ROWS);
    const cache_command states = {CACHE_WRITE, UNIT_STATE, checkpoint_unit(self, page),
                                  .from = (const char *)bytes + row_bytes};
    storage->apply(storage, states, NULL);
    return page;
}
