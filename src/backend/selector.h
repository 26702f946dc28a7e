/* Chooses the variant that runs an operation: the forced one, or else the first in the back end's
 * table that serves the pass and supports the operation. */
#ifndef GLOAM_BACKEND_SELECTOR_H
#define GLOAM_BACKEND_SELECTOR_H

#include "backend/backend.h"
#include "ops/table.h"

/* Start from {.backend = b}, which forces nothing. */
typedef struct {
    const backend *backend;
    const variant *forced[OP_KIND_COUNT][2]; /* Indexed by kind and pass. */
} selector;

/* Returns why the variant cannot run an operation of its kind, or NULL if it can. */
const char *variant_unsupported(const variant *, const backend *, const op *);

/* Takes "OP=VARIANT", and forces that variant in the passes that it serves. */
gloam_status selector_force(selector *, const char *request, gloam_error *);

/* Sets the operation's variant, or says why none, or the forced one, cannot run it. */
gloam_status selector_choose(op *, const selector *, gloam_error *);

/* Returns why a variant of the operation's kind was not chosen for it, or NULL if it was. */
const char *selector_passed_over(const selector *, const op *, const variant *);

#endif
