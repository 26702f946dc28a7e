/* A Hugging Face folder: its JSON files, and the tensors of all its shards. */
#ifndef GLOAM_CONVERT_CHECKPOINT_H
#define GLOAM_CONVERT_CHECKPOINT_H

#include "base/buffer.h"
#include "format/safetensors.h"

typedef struct checkpoint {
    buffer folder;
    json_t *config, *tokenizer;
    json_t *tokenizer_config, *generation_config;   /* Either may be NULL. */
    json_t *processor_config, *preprocessor_config; /* Either may be NULL. */
    buffer chat_template; /* The contents of chat_template.jinja, if any. */

    buffer shards;   /* An array of safetensors. */
    json_t *places;  /* Maps each tensor's name to the index of its shard. */
    json_t *untaken; /* The same, for the tensors that nothing has asked for yet. */
} checkpoint;

/* Close it after a failure too. */
gloam_status checkpoint_open(checkpoint **, const char *folder, gloam_error *);
void checkpoint_close(checkpoint *); /* Accepts NULL. */

bool checkpoint_has(const checkpoint *, const char *name);

typedef struct {
    size_t n_planes, n_rows, n_columns;
} stored_shape;

/* Appends a tensor of this shape to `pieces`, with its scales if it is FP8. Its planes may be
 * stored as a third dimension, or as one tall matrix. */
gloam_status checkpoint_take(buffer *pieces, checkpoint *, const char *name, stored_shape,
                             gloam_error *);

/* Fails if a weight of the text model, or of the vision encoder, was never taken: the model would
 * run without it. */
gloam_status checkpoint_check_taken(const checkpoint *, bool of_vision, gloam_error *);

/* Fails if a shard has changed since it was opened. */
gloam_status checkpoint_check_unchanged(const checkpoint *, gloam_error *);

#endif
