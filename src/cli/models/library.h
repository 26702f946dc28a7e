/* All models on this machine: those in the Hugging Face cache, and gloam's conversions. */
#ifndef GLOAM_CLI_MODELS_LIBRARY_H
#define GLOAM_CLI_MODELS_LIBRARY_H

#include "hub/inventory.h"
#include "hub/settings.h"

typedef struct {
    hub_settings settings;
    inventory models; /* In the order of their names. A checkpoint counts with its conversions. */
} library;

/* Free it after a failure too. */
gloam_status library_read(library *, gloam_error *);
void library_free(library *);

/* The name by which every command knows the model. For a conversion, that is its path. */
cache_path library_name(const stored_model *);

/* No name at all stands for the only model. `to_run` leaves out unfinished downloads, and takes the
 * default if a name without a quant fits several models. */
gloam_status library_find(const stored_model **, const library *, const char *name, bool to_run,
                          gloam_error *);

/* Appends the path of the model's GGUF file. It converts a checkpoint, but downloads nothing. */
gloam_status library_gguf(buffer *path, const library *, const stored_model *, gloam_error *);

gloam_status library_remove(size_t *n_freed, const library *, const stored_model *, gloam_error *);

#endif
