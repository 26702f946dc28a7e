/* The registry of back ends. */
#ifndef GLOAM_BACKEND_OPEN_H
#define GLOAM_BACKEND_OPEN_H

#include "backend/backend.h"

#define BACKEND_NAMES "auto|ref|cpu|cuda|metal"

/* Opens a back end by name. "auto", or NULL, is the first kind of GPU that is present; one that is
 * present but fails is an error. With no GPU it is the CPU, and `passed_over`, which may be NULL,
 * says why. Close the back end with backend->close. */
gloam_status backend_open(backend **, gloam_error *passed_over, const char *name,
                          const backend_options *, gloam_error *);

#endif
