/* Cache pages on disk. A page's id is a hash of the model, the scope and all of the text up to the
 * page's end, so only someone who has that whole text can find the page or read it (folder.h).
 *
 * A thread of the store's own encrypts and writes pages in order, and tries again after a failure.
 * One thread at a time calls these functions. */
#ifndef GLOAM_CACHE_STORE_H
#define GLOAM_CACHE_STORE_H

#include "base/log.h"
#include "cache/folder.h"

typedef struct store store;

typedef struct {
    digest id;
    digest parent;    /* The store only keeps this for store_take_lost to give back. */
    size_t bytes;     /* The size of the page's contents. */
    int64_t last_use; /* In nanoseconds since 1970. */
} stored_page;

gloam_status store_open(store **, const disk_options *, size_t max_page_bytes, logger,
                        gloam_error *);

/* Waits for what is queued, unless writing fails. Accepts NULL. */
void store_close(store *);

enum { MAX_PAGES_READ = 8 };

/* Reads and decrypts pages side by side. Returns how many, from the first, are there and sound.
 * It sets their `bytes`, and their contents last until the next call. */
int32_t store_read(const void **contents, store *, stored_page *, int32_t n_pages);

/* A cheap hint at whether reading is worth a try. */
bool store_may_have(store *, digest id);

/* Memory for a page's contents, for the next store_write. NULL while the queue is full. Buffers are
 * reused, so `room` should have few values. */
void *store_buffer(store *, size_t room);
void store_write(store *, const stored_page *);

/* Records a use of a page that was written. If its file has gone, it becomes a lost page. */
void store_touch(store *, const stored_page *);
bool store_take_lost(stored_page *, store *); /* Returns false if no page was lost. */

/* Waits until the queue is empty. False if it cannot be emptied, because writing fails. */
bool store_flush(store *);

typedef struct {
    size_t n_queued; /* The number of pages that wait to be written. */
    size_t disk_bytes;
    bool is_failing;
} store_state;

store_state store_state_of(store *);

#endif
