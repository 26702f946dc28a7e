/* Mixes: which type each tensor gets. They have llama.cpp's names and follow its recipes. */
#ifndef GLOAM_CONVERT_MIX_H
#define GLOAM_CONVERT_MIX_H

#include "convert/source.h"

typedef struct type_mix type_mix;

/* The name may be in upper or lower case. The error lists the known names. */
gloam_status mix_named(const type_mix **, const char *name, gloam_error *);

/* Sets each tensor's type, and returns the value of general.file_type. Without a mix, matrices keep
 * their types. `is_guided` says whether there is an importance matrix. */
uint32_t mix_apply(model_source *, const type_mix *, bool is_guided);

/* Each override is "REGEX=TYPE". A matrix takes the first whose expression is found in its name.
 * One that finds no matrix is an error. */
gloam_status mix_override(model_source *, const char *const *overrides, size_t n_overrides,
                          gloam_error *);

#endif
