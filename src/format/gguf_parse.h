/* Parses the header of one GGUF file. */
#ifndef GLOAM_FORMAT_GGUF_PARSE_H
#define GLOAM_FORMAT_GGUF_PARSE_H

#include "format/gguf_contents.h"

/* Fills a zeroed `file` from the bytes of one part. Close the file after a failure too. */
gloam_status gguf_parse(gguf *file, const uint8_t *bytes, size_t size, gloam_error *error);

#endif
