/* Writing a GGUF file as a stream. It appears under its name whole, or not at all. */
#ifndef GLOAM_FORMAT_GGUF_WRITER_H
#define GLOAM_FORMAT_GGUF_WRITER_H

#include "format/gguf.h"

typedef struct gguf_writer gguf_writer;

/* Writes the header, to a temporary file next to `path`, after waiting for any other writer of
 * that path. Of each tensor only the name, type and
 * shape are read, and nothing is used after the call. */
gloam_status gguf_writer_open(gguf_writer **writer, const char *path, const gguf_value *values,
                              size_t n_values, const gguf_tensor *tensors, size_t n_tensors,
                              gloam_error *error);

/* The tensors' bytes, in their order and without padding, in pieces of any size. */
gloam_status gguf_writer_append(gguf_writer *writer, const void *bytes, size_t size,
                                gloam_error *error);

/* A hash of the bytes written so far. */
uint64_t gguf_writer_hash(const gguf_writer *writer);

/* Fills in the value of GGUF_SPLIT_ID_KEY, which was the last of the keys, and a GGUF_U64. */
gloam_status gguf_writer_set_split_id(gguf_writer *writer, uint64_t id, gloam_error *error);

/* Once every tensor is written, gives the file its name, replacing any file that has it. */
gloam_status gguf_writer_commit(gguf_writer *writer, gloam_error *error);

/* Removes the file unless it was committed. Accepts NULL. */
void gguf_writer_close(gguf_writer *writer);

#endif
