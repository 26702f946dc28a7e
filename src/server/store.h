/* Pages of the cache as files in one folder. A thread of its own writes them, in order. Any failure
 * only loses a page. One thread at a time calls these functions. */
#ifndef GLOAM_SERVER_STORE_H
#define GLOAM_SERVER_STORE_H

#include "backend/ops.h"
#include "base/buffer.h"
#include "server/log.h"

typedef struct store store;

/* Stands for a model, its settings, and a text up to the end of a page. */
typedef struct {
    uint64_t high, low;
} prefix_id;

prefix_id prefix_id_of(prefix_id before, const void *bytes, size_t size);

static inline bool prefix_id_equals(prefix_id a, prefix_id b) {
    return a.high == b.high && a.low == b.low;
}

/* A file's name. `id` is prefix_id_of the parent and the page's tokens, and so vouches for them. */
typedef struct {
    prefix_id parent, id;
} page_key;

/* A file's contents, little-endian. The store fills and checks the first three fields. */
typedef struct {
    char magic[8];
    uint64_t checksum; /* of the rows */
    uint32_t version;
    int32_t n_tokens;
    int32_t tokens[PAGE_ROWS];
    char rows[];
} page_file;

typedef struct {
    page_key key;
    size_t bytes;
    int64_t last_use; /* in nanoseconds since 1970 */
} stored_page;

/* Creates what is missing of the folder, private to the user. `row_bytes` is a position's size. */
gloam_status store_open(store **, const char *folder, size_t row_bytes, logger, gloam_error *);

/* Waits for what is queued. Accepts NULL. */
void store_close(store *);

size_t store_file_bytes(const store *, int32_t n_tokens);

/* Appends a stored_page for each file, of any model, and removes what a crash left half written. */
gloam_status store_list(buffer *pages, store *, gloam_error *);

/* False if it is missing or damaged. With its rows, `file` needs room for a whole page. */
bool store_read(page_file *file, store *, page_key, bool with_rows);

/* Room for a whole page, to write or to free. NULL if the queue is too long for another write. */
page_file *store_new_file(store *);

/* Takes over the file, which is from store_new_file. */
void store_write(store *, const stored_page *, page_file *);
void store_touch(store *, const stored_page *);
void store_remove(store *, const stored_page *);

#endif
