#ifndef GLOAM_SERVER_IDENTITY_H
#define GLOAM_SERVER_IDENTITY_H

#include "base/digest.h"
#include "engine/engine.h"

/* The same for copies of a file. Of a large one, it reads a part of each tensor. */
digest identity_of_contents(const gguf *);

/* It differs with the model, and with whatever changes its cache rows. */
digest identity_of(const struct gloam_model *, const engine *, const engine_options *);

#endif
