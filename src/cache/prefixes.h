/* The prefix cache: pages of earlier texts, in the engine's pool and on disk, found by a
 * cryptographic hash of the tokens that lead to them. Each tier drops what was used longest ago,
 * and a text's end before its start. Only the engine's thread uses it.
 *
 * In memory, a text is matched up to the first token that differs. A page on disk can only be read
 * by someone who has all of its tokens, so there a match ends at the end of a page, or where an
 * earlier prompt or answer ended.
 *
 * A checkpoint is far larger than a page, and is soon outdated. So it has a file of its own, with
 * the rows of its page that lead to it. A text reads only the last one that it can use, and only if
 * that gets further than those in memory. */
#ifndef GLOAM_CACHE_PREFIXES_H
#define GLOAM_CACHE_PREFIXES_H

#include "cache/sequence.h"
#include "cache/store.h"

typedef struct prefix_cache prefix_cache;

/* The hashes of one growing text, so that none is computed twice. */
typedef struct {
    buffer ids; /* The digest of the empty text, and then of the text up to the end of each page. */
    int32_t n_missed; /* The number of pages up to the last one that the disk did not have. */
    int32_t n_shared; /* The number of whole pages that prefixes_share has offered. */
    bool has_sought_checkpoint; /* The disk has been searched for one. */
} prefix_chain;

/* `identity` stands for the model and its settings. With a NULL disk->path, nothing is saved. The
 * pool must outlive it. */
gloam_status prefixes_open(prefix_cache **, page_cache *, digest identity, const disk_options *disk,
                           logger, gloam_error *);

/* Saves as much as it can in a few seconds. Accepts NULL. */
void prefixes_close(prefix_cache *);

/* Hashes a text. Only texts of the same scope share pages. For any thread. */
gloam_status prefix_chain_create(prefix_chain *, const prefix_cache *, digest scope,
                                 const int32_t *tokens, int32_t n_tokens, gloam_error *);

/* Whether both texts have the whole page of that index, and are the same up to its end. */
bool prefix_chains_agree(const prefix_chain *, const prefix_chain *, int32_t index);

void prefix_chain_free(prefix_chain *);

/* Extends a sequence that holds a start of `tokens` by what the cache has of them. False if it
 * stopped for the deadline, a time of clock_seconds, and there may be more. */
bool prefixes_restore(prefix_cache *, sequence *, prefix_chain *, const int32_t *tokens,
                      int32_t n_tokens, double deadline);

/* How many whole pages, from the first, prefixes_restore would find that a sequence holds already.
 * Sharing those takes no room. */
int32_t prefixes_n_pages_in_use(prefix_cache *, const prefix_chain *, const int32_t *tokens,
                                int32_t n_tokens);

/* Offers the whole pages of a sequence that is still growing to other sequences. */
void prefixes_share(prefix_cache *, const sequence *, prefix_chain *);

/* Keeps all of a sequence that will grow no more. Its first `n_repeatable` tokens, which a repeat
 * of the request would ask for, can be restored from the disk without those that follow. */
void prefixes_keep(prefix_cache *, const sequence *, prefix_chain *, int32_t n_repeatable);

/* Lets go of pages until that many are free, or it holds none. */
void prefixes_make_room(prefix_cache *, int32_t n_pages);

/* Hands pages to the disk until the deadline, or until the disk falls behind. Returns whether it
 * should soon be called again. */
bool prefixes_save(prefix_cache *, double deadline);

/* The same while the back end runs a batch, which it does not hold up. Call it at most once for
 * each batch, and only if the back end has read_concurrently. */
void prefixes_save_concurrently(prefix_cache *, double deadline);

typedef struct {
    size_t n_resident, n_unsaved; /* Counts of pages. */
    size_t disk_bytes;
} prefix_counts;

prefix_counts prefixes_count(const prefix_cache *);

#endif
