/* Builds programs. An empty program is {0}. */
#ifndef GLOAM_BACKEND_PROGRAM_H
#define GLOAM_BACKEND_PROGRAM_H

#include "backend/selector.h"

/* Appends a copy of the operation, with the variant that the selector chooses. */
gloam_status program_append(program *, const selector *, const op *, gloam_error *);

/* Returns the size that backend.reserve must be given before the program runs. */
size_t program_scratch_bytes(const program *, const backend *);

/* Both drop the operations and the recording. program_clear keeps the memory for reuse. */
void program_clear(program *, backend *);
void program_free(program *, backend *);

#endif
