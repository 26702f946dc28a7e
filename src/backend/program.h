/* Building a program. An empty one is {0}. */
#ifndef GLOAM_BACKEND_PROGRAM_H
#define GLOAM_BACKEND_PROGRAM_H

#include "backend/selector.h"

/* Appends a copy of the operation, with the variant that the selector chooses. */
gloam_status program_append(program *, const selector *, const op *, gloam_error *);

/* What backend.reserve must have been given before it runs. */
size_t program_scratch_bytes(const program *, const backend *);

/* Drops its operations and its recording; `clear` keeps the memory for the next ones. */
void program_clear(program *, backend *);
void program_free(program *, backend *);

#endif
