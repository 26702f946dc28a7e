/* Decides who may use the server. */
#ifndef GLOAM_SERVER_GUARD_H
#define GLOAM_SERVER_GUARD_H

#include "base/digest.h"
#include "server/protocol.h"

typedef struct {
    const digest *keys; /* The guard_hash_key of each API key. Without any, none is asked for. */
    size_t n_keys;
    const char *host; /* The address that the server listens on. */
    const char *const *other_hosts;
    size_t n_other_hosts;
    const char *const *origins; /* Other web pages that may use it. A final * matches any ending. */
    size_t n_origins;
} guard;

/* A request's headers; NULL for one that is absent. */
typedef struct {
    const char *host, *origin, *authorization, *api_key;
} credentials;

digest guard_hash_key(text_view key);

/* Why the request is refused; a status of 0 if it is not. `scope` becomes a hash of its key, so
 * that callers with different keys share no cached text, even where no key is required. */
failure guard_check(digest *scope, const guard *, credentials, bool needs_key);

/* Whether a page of another origin, which may be NULL, has been let in. */
bool guard_allows_origin(const guard *, const char *origin);

#endif
