#ifndef GLOAM_SERVER_IDENTITY_H
#define GLOAM_SERVER_IDENTITY_H

#include "engine/engine.h"
#include "server/store.h"

/* The id of the empty text: it differs with the model, and with whatever changes its cache rows. */
prefix_id identity_of(const struct gloam_model *, const engine *, const engine_options *);

#endif
