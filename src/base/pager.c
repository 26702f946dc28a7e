#include "base/pager.h"

#include <stdlib.h>

#include "base/sizes.h"

/* Reads are rounded out to pieces, which is as much as Linux maps around a page fault. */
enum { PIECE_BYTES = 64 << 10, BLOCK_PIECES = PAGER_BLOCK_BYTES / PIECE_BYTES };

/* The blocks in memory form a circular list, from the least recently used to the most. */
typedef struct block {
    struct block *older, *newer;
    const uint8_t *bytes;
    uint32_t size;       /* Less than a whole block at either end of a file. */
    uint32_t prefetched; /* A bit for each piece. Zero unless the block is in the list. */
} block;

typedef struct paged_file {
    struct paged_file *next;
    mapped_file file;
    block blocks[];
} paged_file;

struct pager {
    block head; /* The list's sentinel. */
    size_t n_held, max_held;
    paged_file *files;
};

/* Blocks and pieces are aligned in the address space, as page tables are. */
static size_t block_number(const uint8_t *address) {
    return (uintptr_t)address / PAGER_BLOCK_BYTES;
}

static size_t bytes_to_boundary(const uint8_t *address, size_t unit) {
    return unit - (uintptr_t)address % unit;
}

gloam_status pager_open(pager **opened, size_t limit_bytes, gloam_error *error) {
    pager *self = *opened = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->head.older = self->head.newer = &self->head;
    self->max_held = MAX(limit_bytes / PAGER_BLOCK_BYTES, 1);
    return GLOAM_OK;
}

gloam_status pager_add(pager *self, const mapped_file *file, gloam_error *error) {
    const size_t max_blocks = file->size / PAGER_BLOCK_BYTES + 2;
    paged_file *paged = calloc(1, sizeof *paged + max_blocks * sizeof *paged->blocks);
    if (!paged)
        return FAIL_MEMORY(error);
    paged->file = *file;
    paged->next = self->files;
    self->files = paged;
    block *next = paged->blocks;
    for (size_t at = 0; at < file->size; at += next++->size) {
        next->bytes = file->bytes + at;
        next->size = MIN(file->size - at, bytes_to_boundary(next->bytes, PAGER_BLOCK_BYTES));
    }
    return GLOAM_OK;
}

void pager_close(pager *self) {
    while (self && self->files) {
        paged_file *first = self->files;
        self->files = first->next;
        free(first);
    }
    free(self);
}

static void unlink_block(pager *self, const block *held) {
    held->older->newer = held->newer;
    held->newer->older = held->older;
    self->n_held--;
}

static void mark_used(pager *self, block *used) {
    if (used->prefetched)
        unlink_block(self, used);
    if (self->n_held == self->max_held) {
        block *oldest = self->head.newer;
        unlink_block(self, oldest);
        oldest->prefetched = 0;
        os_evict(oldest->bytes, oldest->size);
    }
    used->older = self->head.older;
    used->newer = &self->head;
    used->older->newer = self->head.older = used;
    self->n_held++;
}

/* Consecutive missing pieces are prefetched as one range, so that the disk gets large requests. */
static void need_in_file(pager *self, paged_file *paged, const uint8_t *at, const uint8_t *end) {
    const uint8_t *missing = NULL, *missing_end = NULL;
    for (; at < end; at += bytes_to_boundary(at, PIECE_BYTES)) {
        block *used = &paged->blocks[block_number(at) - block_number(paged->file.bytes)];
        const uint32_t piece = 1U << (uintptr_t)at / PIECE_BYTES % BLOCK_PIECES;
        mark_used(self, used);
        if (used->prefetched & piece)
            continue;
        used->prefetched |= piece;
        const size_t offset = at - used->bytes;
        const uint8_t *first = at - MIN(offset, (uintptr_t)at % PIECE_BYTES);
        if (missing && first != missing_end)
            os_prefetch(missing, missing_end - missing);
        if (first != missing_end)
            missing = first;
        missing_end = used->bytes + MIN(used->size, offset + bytes_to_boundary(at, PIECE_BYTES));
    }
    if (missing)
        os_prefetch(missing, missing_end - missing);
}

void pager_need(pager *self, const void *bytes, size_t size) {
    for (paged_file *paged = self ? self->files : NULL; paged; paged = paged->next)
        if (os_mapping_contains(&paged->file, bytes))
            need_in_file(self, paged, bytes, (const uint8_t *)bytes + size);
}
