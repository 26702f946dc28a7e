#include "base/pager.h"

#include <stdlib.h>

#include "base/sizes.h"

/* Linux cuts a request to read ahead down to its window, which is this large by default. */
enum { PIECE_BYTES = 128 << 10, BLOCK_PIECES = PAGER_BLOCK_BYTES / PIECE_BYTES };

/* The blocks that are held form a ring, from the one needed longest ago to the latest. */
typedef struct block {
    struct block *earlier, *later;
    const uint8_t *bytes;
    uint32_t size;    /* less than a whole block at the ends of a file */
    uint32_t fetched; /* a bit for each piece; none unless it is held */
} block;

typedef struct paged_file {
    struct paged_file *next;
    mapped_file file;
    block blocks[];
} paged_file;

struct pager {
    block ends; /* closes the ring */
    size_t n_held, most_held;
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
    self->ends.earlier = self->ends.later = &self->ends;
    self->most_held = MAX(limit_bytes / PAGER_BLOCK_BYTES, 1);
    return GLOAM_OK;
}

gloam_status pager_add(pager *self, const mapped_file *file, gloam_error *error) {
    const size_t most_blocks = file->size / PAGER_BLOCK_BYTES + 2;
    paged_file *paged = calloc(1, sizeof *paged + most_blocks * sizeof *paged->blocks);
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

static void leave_ring(pager *self, const block *held) {
    held->earlier->later = held->later;
    held->later->earlier = held->earlier;
    self->n_held--;
}

static void make_latest(pager *self, block *needed) {
    if (needed->fetched)
        leave_ring(self, needed);
    if (self->n_held == self->most_held) {
        block *oldest = self->ends.later;
        leave_ring(self, oldest);
        oldest->fetched = 0;
        os_evict(oldest->bytes, oldest->size);
    }
    needed->earlier = self->ends.earlier;
    needed->later = &self->ends;
    needed->earlier->later = self->ends.earlier = needed;
    self->n_held++;
}

static void need_in_file(pager *self, paged_file *paged, const uint8_t *at, const uint8_t *end) {
    for (; at < end; at += bytes_to_boundary(at, PIECE_BYTES)) {
        block *needed = &paged->blocks[block_number(at) - block_number(paged->file.bytes)];
        const uint32_t piece = 1U << (uintptr_t)at / PIECE_BYTES % BLOCK_PIECES;
        make_latest(self, needed);
        if (needed->fetched & piece)
            continue;
        needed->fetched |= piece;
        const size_t offset = at - needed->bytes;
        const size_t first = offset - MIN(offset, (uintptr_t)at % PIECE_BYTES);
        const size_t last = MIN(needed->size, offset + bytes_to_boundary(at, PIECE_BYTES));
        os_prefetch(needed->bytes + first, last - first);
    }
}

void pager_need(pager *self, const void *bytes, size_t size) {
    for (paged_file *paged = self ? self->files : NULL; paged; paged = paged->next)
        if (os_mapping_contains(&paged->file, bytes))
            need_in_file(self, paged, bytes, (const uint8_t *)bytes + size);
}
