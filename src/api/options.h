/* Reads the public structs of options, whose size depends on the version that a caller was built
 * for. */
#ifndef GLOAM_API_OPTIONS_H
#define GLOAM_API_OPTIONS_H

#include "base/error.h"

/* Fills `ours` from `given`, or NULL, whose first field is its size. Fields that the caller lacks
 * become zero; those that we lack must be zero. */
gloam_status options_read(void *ours, size_t size, const void *given, gloam_error *);

#endif
