/* The steps of gguf_open. */
#ifndef GLOAM_FORMAT_GGUF_PARSE_H
#define GLOAM_FORMAT_GGUF_PARSE_H

#include "format/gguf.h"

/* Fills a zeroed `file` from the bytes of one part. Close the file after a failure too. */
gloam_status gguf_parse(gguf *file, const uint8_t *bytes, size_t size, gloam_error *error);

/* These make gguf_find and gguf_find_tensor work, and fail if a name appears twice. */
gloam_status gguf_index_values(gguf *file, gloam_error *error);
gloam_status gguf_index_tensors(gguf *file, gloam_error *error);

#endif
