/* Hashes that tell models apart, for the prefix cache on disk and for the ranks of an MPI job. */
#ifndef GLOAM_ENGINE_IDENTITY_H
#define GLOAM_ENGINE_IDENTITY_H

#include "base/digest.h"
#include "engine/engine.h"

/* Copies of a file have the same hash. Of a large file, only a part of each tensor is read. */
digest identity_of_contents(const gguf *);

/* This hash differs between copies of a file, and changes with any write to one. */
digest identity_of_copy(const gguf *);

/* This hash covers the model, and every setting that changes its cache rows. */
digest identity_of(const struct gloam_model *, const engine *, const engine_options *);

#endif
