/* The pool of pages and checkpoints. A page holds all that a continuation needs of its PAGE_ROWS
 * positions. Pages are counted by reference: sequences and the prefix cache share them, and a
 * sequence copies a shared page before it writes.
 *
 * A model with states (model/regions.h) also needs those as they were at some position. A page may
 * carry such a checkpoint, for one of its own positions, and it is shared and released with the
 * page. When checkpoints run out, the least recently used one is dropped. But some are reserved
 * for primary checkpoints, so that the many secondary ones of a long text cannot displace them all.
 *
 * A cache with a pool, or whose pages are held, can run out of pages. Its user must leave free
 * those that a step fills, and two more for each of its sequences. */
#ifndef GLOAM_CACHE_CACHE_H
#define GLOAM_CACHE_CACHE_H

#include "cache/storage.h"

enum { NO_PAGE = -1, NO_CHECKPOINT = -1 };

enum {
    /* A page keeps only its first checkpoint, so those at multiples of this lie up to 512 apart. */
    EDIT_INTERVAL = 512 - PAGE_ROWS,
    PRIMARY_CHECKPOINTS = 5, /* The most that a request makes. */
    LEAST_ANSWER_CHECKPOINTS = 2
};

typedef struct {
    int32_t n_users;
    int32_t checkpoint;
    int32_t checkpoint_rows; /* How many positions of this page the checkpoint has seen. */
} cache_page;

typedef struct {
    int32_t n_users;  /* The number of pages that refer to it. */
    int32_t position; /* In its sequence, or 0 if it was stored and so has nothing to hide. */
    uint64_t last_use;
    uint64_t stored_use; /* The last use that the disk knows of, or 0 if the disk lacks it. */
    bool is_secondary;
} cache_checkpoint;

/* Its fields are for this folder. */
typedef struct {
    cache_shape shape;
    cache_storage *storage;
    cache_page *pages;
    int32_t *free_pages;
    int32_t n_free_pages;
    cache_checkpoint *checkpoints;
    uint64_t n_checkpoint_uses;
} page_cache;

/* The storage must outlive it. Close it after a failure too. */
gloam_status cache_open(page_cache *, cache_shape, cache_storage *, gloam_error *);
void cache_close(page_cache *);

int32_t cache_context(const page_cache *);
int32_t cache_n_free_pages(const page_cache *);
bool cache_has_states(const page_cache *);

/* A page with one user, of any contents or with those of `from`. One must be free. */
int32_t cache_take_page(page_cache *);
int32_t cache_copy_page(page_cache *, int32_t from);

bool cache_is_shared(const page_cache *, int32_t page);
void cache_hold_page(page_cache *, int32_t page);
void cache_release_page(page_cache *, int32_t page);

/* ---- Checkpoints ---- */

/* Gives the page a checkpoint of the slot's states, which have seen `length` positions, the last of
 * them in this page. A page that has one keeps it, in place of the new one. */
void cache_save_checkpoint(page_cache *, int32_t page, int32_t length, int32_t slot,
                           bool is_secondary);

/* How many secondary checkpoints are sure to fit beside the primary ones. */
int32_t cache_n_secondary_checkpoints(const page_cache *);

/* The page's checkpoint, if it has one that has seen at most n_rows positions, or else NULL. */
cache_checkpoint *cache_checkpoint_within(const page_cache *, int32_t page, int32_t n_rows);

/* Makes the page's checkpoint, if it has one, the most recently used. */
void cache_touch_checkpoint(page_cache *, int32_t page);

/* Gives the page the checkpoint of another page of the same text, unless its own comes first. */
void cache_share_checkpoint(page_cache *, int32_t page, int32_t from);

/* Copies the page's checkpoint to the slot's states. */
void cache_load_checkpoint(page_cache *, int32_t page, int32_t slot);

/* Drops the page's checkpoint if it has seen more than n_rows positions. */
void cache_limit_checkpoint(page_cache *, int32_t page, int32_t n_rows);

/* ---- Stored pages ---- */

/* The sizes of a page's first n_rows positions, and of a checkpoint. */
size_t cache_page_bytes(const page_cache *, int32_t n_rows);
size_t cache_checkpoint_bytes(const page_cache *);

/* The options are those of storage.h. Reading a checkpoint always waits for the running batch. */
gloam_status cache_read_page(void *bytes, page_cache *, int32_t page, int32_t n_rows,
                             unsigned options, gloam_error *);
gloam_status cache_read_checkpoint(void *bytes, page_cache *, int32_t page, unsigned options,
                                   gloam_error *);

/* Makes a held page of n_rows positions; one must be free. Their bytes may be followed by those of
 * a checkpoint at their end. NO_PAGE if n_bytes fits neither. */
int32_t cache_write_page(page_cache *, const void *bytes, size_t n_bytes, int32_t n_rows);

#endif
