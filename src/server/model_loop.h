/* Serves requests with one loaded model, until it is unloaded. This runs on the engine's thread. */
#ifndef GLOAM_SERVER_MODEL_LOOP_H
#define GLOAM_SERVER_MODEL_LOOP_H

#include "server/exchange.h"

/* Makes the model the server's, with a runtime and caches. Call server_detach_model after a failure
 * too.
 */
gloam_status server_attach_model(server *, const loaded_model *, const char *name, gloam_error *);

/* Saves the prefix cache. No exchange may use the model any more. */
void server_detach_model(server *);

/* Runs requests, and loads the models of a catalog that they name, until `stop` is set and the
 * requests are done. The last model stays, for the exchanges that are still sending. */
void server_run_model_loop(server *, const atomic_bool *stop);

#endif
