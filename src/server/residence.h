/* The loaded model's stay in the server. All of it happens on the engine's thread. */
#ifndef GLOAM_SERVER_RESIDENCE_H
#define GLOAM_SERVER_RESIDENCE_H

#include "server/exchange.h"

/* Makes the model the server's, with a runtime and caches. Call residence_end after a failure too.
 */
gloam_status residence_begin(server *, const loaded_model *, const char *name, gloam_error *);

/* Saves the prefix cache. No exchange may use the model any more. */
void residence_end(server *);

/* Runs requests, and loads the models of a catalog that they name, until `stop` is set and the
 * requests are done. The last model stays, for the exchanges that are still sending. */
void residence_run(server *, const atomic_bool *stop);

#endif
