#include "engine/pages.h"

#include <assert.h>

#include "engine/state.h"

int32_t engine_n_free_pages(const engine *self) {
    return self->n_free_pages;
}

int32_t engine_take_page(engine *self) {
    assert(self->n_free_pages > 0);
    const int32_t page = self->free_pages[--self->n_free_pages];
    self->page_users[page] = 1;
    return page;
}

void engine_release_page(engine *self, int32_t page) {
    if (--self->page_users[page] == 0)
        self->free_pages[self->n_free_pages++] = page;
}

int32_t sequence_settled_length(const sequence *text) {
    return text->engine->plan.mtp ? text->n_slots : text->length;
}

int32_t sequence_hold_page(const sequence *text, int32_t index) {
    assert(index < text->n_pages);
    text->engine->page_users[text->pages[index]]++;
    return text->pages[index];
}

/* Two for each layer, its latent rows and its keys; those of keys may be absent. */
static int32_t n_caches(const engine *self) {
    return 2 * (self->model->config.n_layers + self->plan.mtp);
}

/* Where the page lies in one of the caches, and the bytes of n_rows there. */
static char *page_part(size_t *bytes, const engine *self, int32_t index, int32_t page,
                       int32_t n_rows) {
    const layer_cache *layer = &self->network.caches[index / 2];
    const cache_rows *cache = index % 2 ? &layer->keys : &layer->latents;
    *bytes = n_rows * cache->row_bytes;
    return cache->data ? (char *)cache->data + (size_t)page * PAGE_ROWS * cache->row_bytes : NULL;
}

void page_copy(engine *self, int32_t to, int32_t from) {
    for (int32_t i = 0; i < n_caches(self); i++) {
        size_t size;
        char *part = page_part(&size, self, i, to, PAGE_ROWS);
        if (part)
            self->backend->copy(self->backend, part, page_part(&size, self, i, from, PAGE_ROWS),
                                size);
    }
}

gloam_status page_read(void *bytes, engine *self, int32_t page, int32_t n_rows,
                       gloam_error *error) {
    size_t offset = 0, size;
    for (int32_t i = 0; i < n_caches(self); i++, offset += size) {
        const char *part = page_part(&size, self, i, page, n_rows);
        if (part)
            TRY(self->backend->read(self->backend, (char *)bytes + offset, part, size, error));
    }
    return model_check_files(self->model, error);
}

void page_write(engine *self, int32_t page, const void *bytes, int32_t n_rows) {
    size_t offset = 0, size;
    for (int32_t i = 0; i < n_caches(self); i++, offset += size) {
        char *part = page_part(&size, self, i, page, n_rows);
        if (part)
            self->backend->write(self->backend, part, (const char *)bytes + offset, size);
    }
}

int32_t engine_copy_page(engine *self, int32_t from) {
    const int32_t page = engine_take_page(self);
    pipeline_tell(self, (order){ORDER_COPY_PAGE, page, .source = from}, NULL, 0);
    page_copy(self, page, from);
    return page;
}

size_t engine_earlier_bytes(const engine *self) {
    size_t bytes = 0;
    for (int32_t i = 0;
         self->ring && self->ring->stages[i].layers.first < self->network.layers.first; i++)
        bytes += self->ring->stages[i].plan.cache_bytes_per_token;
    return bytes;
}

size_t engine_position_bytes(const engine *self) {
    return engine_earlier_bytes(self) + self->plan.cache_bytes_per_token;
}

gloam_status engine_read_page(void *bytes, engine *self, int32_t page, int32_t n_rows,
                              gloam_error *error) {
    TRY(pipeline_read_page(bytes, self, page, n_rows, error));
    return page_read((char *)bytes + n_rows * engine_earlier_bytes(self), self, page, n_rows,
                     error);
}

int32_t engine_write_page(engine *self, const void *bytes, int32_t n_rows) {
    const int32_t page = engine_take_page(self);
    const size_t n_earlier = n_rows * engine_earlier_bytes(self);
    pipeline_tell(self, (order){ORDER_WRITE_PAGE, page, .count = n_rows}, bytes, n_earlier);
    page_write(self, page, (const char *)bytes + n_earlier, n_rows);
    return page;
}
