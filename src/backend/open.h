/* The registry of back ends. */
#ifndef GLOAM_BACKEND_OPEN_H
#define GLOAM_BACKEND_OPEN_H

#include "backend/backend.h"
#include "base/buffer.h"

#define BACKEND_NAMES "auto|ref|cpu|cuda|metal|vulkan"

/* Opens a back end by name. "auto", or NULL, is the first kind of GPU that is present; one that is
 * present but fails is an error. With no GPU it is the CPU, and `passed_over`, which may be NULL,
 * says why. Close the back end with backend->close. */
gloam_status backend_open(backend **, gloam_error *passed_over, const char *name,
                          const backend_options *, gloam_error *);

/* Appends a line for each device, which starts with a name for backend_open, such as vulkan1. */
void backend_list_devices(buffer *lines);

#endif
