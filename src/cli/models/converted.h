/* The cache of checkpoints that were converted in order to run. */
#ifndef GLOAM_CLI_MODELS_CONVERTED_H
#define GLOAM_CLI_MODELS_CONVERTED_H

#include "base/buffer.h"

/* Appends the path of the folder's GGUF file, which it writes unless the cache has it. Without a
 * `mix`, tensors keep their types. */
gloam_status converted_path(buffer *path, const char *folder, const char *title, const char *mix,
                            gloam_error *);

/* Visits the GGUF file of each conversion below the hub's home. `source` is the real path of its
 * checkpoint, or empty if that is not known. */
typedef void conversion_visitor(void *user, const char *path, const char *source);
void converted_list(const char *home, conversion_visitor *, void *user);

/* Takes a path that converted_list gave. */
gloam_status converted_remove(const char *path, gloam_error *);

#endif
