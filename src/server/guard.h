/* Who may use the server. */
#ifndef GLOAM_SERVER_GUARD_H
#define GLOAM_SERVER_GUARD_H

#include "server/protocol.h"

typedef struct {
    const char *api_key; /* or NULL */
    const char *host;    /* that it listens on */
    const char *const *other_hosts;
    size_t n_other_hosts;
} guard;

/* A request's headers; NULL for one that is absent. */
typedef struct {
    const char *host, *origin, *authorization, *api_key;
} credentials;

/* Why the request is refused; a status of 0 if it is not. */
failure guard_check(const guard *, credentials, bool needs_key);

#endif
