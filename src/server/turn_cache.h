/* The tokens of the model's recent turns, by a key that prompt.c derives from their text. Memory
 * holds 32 MiB of them, and drops what was used longest ago. They are also saved beside the prefix
 * cache's pages, encrypted under their keys, since those pages hold the same tokens and would not
 * be found after a restart without them. Any thread may use it. */
#ifndef GLOAM_SERVER_TURN_CACHE_H
#define GLOAM_SERVER_TURN_CACHE_H

#include "cache/folder.h"
#include "text/tokenizer/tokenizer.h"

typedef struct turn_cache turn_cache;

/* `identity` is the model's. Nothing is saved if the disk has no path. */
gloam_status turn_cache_create(turn_cache **, digest identity, const disk_options *, gloam_error *);
void turn_cache_free(turn_cache *); /* Accepts NULL. */

/* Replaces any turn with that key. A failure only costs a later hit. */
void turn_cache_put(turn_cache *, digest key, const int32_t *tokens, size_t n_tokens);

/* Appends the turn's tokens, or none if it is not there. */
gloam_status turn_cache_get(token_list *, turn_cache *, digest key, gloam_error *);

#endif
