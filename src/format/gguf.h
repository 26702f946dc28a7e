/* Opens GGUF files, whole or split, and checks their structure in full. */
#ifndef GLOAM_FORMAT_GGUF_H
#define GLOAM_FORMAT_GGUF_H

#include "format/gguf_contents.h"

/* `path` is a whole file or any part of a split one. Errors name the file at fault. */
gloam_status gguf_open(gguf **file, const char *path, gloam_error *error);

/* The bytes of a whole file, which must outlive it. */
gloam_status gguf_open_memory(gguf **file, const void *bytes, size_t size, gloam_error *error);

/* Fails, naming the part, if one has been overwritten or truncated since it was opened. Keys and
 * names are copies, but tensors are not: call this after reading them, before using the result. */
gloam_status gguf_check_unchanged(const gguf *file, gloam_error *error); /* Accepts NULL. */

void gguf_close(gguf *file); /* Accepts NULL. */

#endif
