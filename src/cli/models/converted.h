/* The cache of checkpoints that were converted in order to run. */
#ifndef GLOAM_CLI_MODELS_CONVERTED_H
#define GLOAM_CLI_MODELS_CONVERTED_H

#include "base/buffer.h"

/* Appends the path of the folder's GGUF file, which it writes unless the cache has it. Without a
 * `mix`, tensors keep their types. */
gloam_status converted_path(buffer *path, const char *folder, const char *title, const char *mix,
                            gloam_error *);

#endif
