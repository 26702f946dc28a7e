/* What a server is given to serve: one model, or a catalog of them. */
#ifndef GLOAM_SERVER_CATALOG_H
#define GLOAM_SERVER_CATALOG_H

#include "engine/engine.h"
#include "server/parameters.h"

typedef struct {
    gloam_model *model;
    engine *engine;
    engine_options settings; /* Those that the engine was opened with. */
    parameter_defaults defaults;
} loaded_model;

/* Models that are loaded when a request names them. Any thread may call the first two functions. */
typedef struct {
    /* Appends the id of each model. */
    gloam_status (*list)(json_t *ids, gloam_error *);
    /* Appends the id that a name stands for. `name` is NULL if a request has none. */
    gloam_status (*find)(buffer *id, const char *name, gloam_error *);
    /* The server closes what it has filled in, after a failure too. */
    gloam_status (*load)(loaded_model *, const char *id, const void *user, gloam_error *);
    const void *user;
} model_catalog;

#endif
