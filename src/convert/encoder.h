/* Encodes a source's tensors into a file on all threads. It holds only a batch of rows at a time.
 */
#ifndef GLOAM_CONVERT_ENCODER_H
#define GLOAM_CONVERT_ENCODER_H

#include "base/progress.h"
#include "convert/source.h"
#include "format/gguf_writer.h"

typedef struct tensor_encoder tensor_encoder;

/* Progress counts the weights of the whole source. Close it after a failure too. */
gloam_status encoder_open(tensor_encoder **, const model_source *, int n_threads, progress,
                          gloam_error *);
void encoder_close(tensor_encoder *); /* Accepts NULL. */

/* Appends the tensors first..end-1. A weight that is not finite, or that its type cannot hold, is
 * an error. */
gloam_status encoder_write(tensor_encoder *, gguf_writer *, size_t first, size_t end,
                           gloam_error *);

#endif
