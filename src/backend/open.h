/* Opening a back end by its name. */
#ifndef GLOAM_BACKEND_OPEN_H
#define GLOAM_BACKEND_OPEN_H

#include "backend/backend.h"

/* "ref", "cpu", "cuda" or "metal". "auto", or NULL, is the GPU. Only where there is none, which a
 * back end reports as GLOAM_ERROR_UNSUPPORTED, is it the CPU; `passed_over`, which may be NULL,
 * then says so. A GPU that is there but fails is an error. Close the back end with backend->close.
 */
gloam_status backend_open(backend **, gloam_error *passed_over, const char *name,
                          const backend_options *, gloam_error *);

#endif
