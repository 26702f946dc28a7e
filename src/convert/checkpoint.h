/* A Hugging Face folder: its JSON files, and the tensors of all its shards. */
#ifndef GLOAM_CONVERT_CHECKPOINT_H
#define GLOAM_CONVERT_CHECKPOINT_H

#include "convert/source.h"

typedef struct checkpoint {
    buffer folder;
    json_t *config, *tokenizer;
    json_t *tokenizer_config, *generation_config; /* or NULL */
    buffer chat_template;                         /* of chat_template.jinja; may be empty */

    buffer shards;   /* safetensors */
    json_t *untaken; /* the index of its shard, by the name of each tensor not yet taken */
} checkpoint;

/* Close it after a failure too. */
gloam_status checkpoint_open(checkpoint **, const char *folder, gloam_error *);
void checkpoint_close(checkpoint *); /* accepts NULL */

bool checkpoint_has(const checkpoint *, const char *name);

/* Takes a tensor of this shape, a vector having one row, and its scales if it is FP8. */
gloam_status checkpoint_take(source_piece *, checkpoint *, const char *name, size_t n_rows,
                             size_t n_columns, gloam_error *);

/* Fails if a weight was never taken: the model would run without it. */
gloam_status checkpoint_check_taken(const checkpoint *, gloam_error *);

#endif
