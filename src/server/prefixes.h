/* The prefix cache: pages of earlier texts, in the engine's pool and on disk, found by the tokens
 * that lead to them. Each tier drops what was used longest ago, and a text's end before its start.
 * Only the engine's thread uses it. */
#ifndef GLOAM_SERVER_PREFIXES_H
#define GLOAM_SERVER_PREFIXES_H

#include "engine/pages.h"
#include "server/store.h"

typedef struct prefixes prefixes;

typedef struct {
    const char *folder; /* NULL: nothing goes to disk */
    size_t max_bytes;   /* of the folder's pages, those of other models included */
} disk_options;

/* `root` is the id of the empty text. The engine must outlive the cache. */
gloam_status prefixes_open(prefixes **, engine *, prefix_id root, const disk_options *, logger,
                           gloam_error *);

/* Writes what is unsaved. Accepts NULL. */
void prefixes_close(prefixes *);

/* Extends a sequence that holds a start of `tokens` by what the cache has of them. False if it
 * stopped for the deadline, a time of clock_seconds, and there may be more. */
bool prefixes_restore(prefixes *, sequence *, const int32_t *tokens, int32_t n_tokens,
                      double deadline);

/* Shares the settled pages of a sequence. Only when it will grow no more is a part of a page kept.
 */
void prefixes_keep(prefixes *, const sequence *, bool is_final);

/* Lets go of pages until that many are free, or it holds none. */
void prefixes_make_room(prefixes *, int32_t n_pages);

/* Hands pages to the disk until the deadline, or until the disk falls behind. */
void prefixes_save(prefixes *, double deadline);

typedef struct {
    size_t n_resident, n_unsaved; /* pages */
    size_t disk_bytes;
} prefix_counts;

prefix_counts prefixes_count(const prefixes *);

#endif
