/* A model as its files describe it: checked in full, free of dialects, and in host memory. Once
 * open it never changes, so any number of threads and engines may share it. */
#ifndef GLOAM_MODEL_MODEL_H
#define GLOAM_MODEL_MODEL_H

#include "model/types.h"

/* `draft_path`, or NULL, names a file whose MTP block is used in place of any that the model has.
 */
gloam_status model_open(gloam_model **model, const char *path, const char *draft_path,
                        gloam_error *error);

/* Does the same with the bytes of a whole file, which must outlive the model. */
gloam_status model_open_memory(gloam_model **model, const void *bytes, size_t size,
                               const char *draft_path, gloam_error *error);

/* Fails, naming the file, if one of the model's has been overwritten or truncated since it was
 * opened. Whoever reads weights calls it afterwards, and discards the result if it fails. */
gloam_status model_check_files(const gloam_model *model, gloam_error *error);

/* Fails unless gloam runs this general.architecture, and then lists those that it does. */
gloam_status model_check_architecture(text_view name, gloam_error *error);

void model_close(gloam_model *model); /* Accepts NULL. */

#endif
