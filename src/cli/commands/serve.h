/* What `gloam launch` takes from `gloam serve`. */
#ifndef GLOAM_CLI_COMMANDS_SERVE_H
#define GLOAM_CLI_COMMANDS_SERVE_H

#include "cli/arguments/options.h"
#include "server/server.h"

/* Appends the folder of --cache-dir, or its default. */
gloam_status serve_cache_folder(buffer *folder, const options *, gloam_error *);

/* Creates the server that the flags describe, with a hook that may be NULL, and lets `run` run it.
 */
typedef gloam_status server_runner(server *, const options *, void *user, gloam_error *);
gloam_status serve_with(server_runner *run, const options *, ready_hook *, void *user,
                        gloam_error *);

/* Close the engine and the model after a failure too. */
gloam_status serve_load(loaded_model *, const char *name, const options *, gloam_error *);

#endif
