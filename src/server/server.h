/* The HTTP server. Each connection has a thread, which reads its request and writes its answer; the
 * engine stays on the thread that calls server_run. */
#ifndef GLOAM_SERVER_SERVER_H
#define GLOAM_SERVER_SERVER_H

#include "server/catalog.h"
#include "server/options.h"

typedef struct server server;

/* Takes the address, so that a wrong one shows before a long load, but does not listen yet. */
gloam_status server_create(server **, const server_options *, gloam_error *);

/* Serves until `stop` is set, then finishes the requests that it has and saves the cache. */
gloam_status server_run(server *, const loaded_model *, const atomic_bool *stop, gloam_error *);

/* The same, with whichever model of the catalog each request names. */
gloam_status server_run_catalog(server *, const model_catalog *, const atomic_bool *stop,
                                gloam_error *);

void server_free(server *); /* Accepts NULL. */

#endif
