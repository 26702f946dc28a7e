/* Hashes that tell models apart, for the prefix cache on disk and for the ranks of a job. */
#ifndef GLOAM_ENGINE_IDENTITY_H
#define GLOAM_ENGINE_IDENTITY_H

#include "base/digest.h"
#include "engine/engine.h"

/* The same for copies of a file. Of a large one, it reads a part of each tensor. */
digest identity_of_contents(const gguf *);

/* It differs between copies of a file, and after any write to one. */
digest identity_of_copy(const gguf *);

/* It differs with the model, and with whatever changes its cache rows. */
digest identity_of(const struct gloam_model *, const engine *, const engine_options *);

#endif
