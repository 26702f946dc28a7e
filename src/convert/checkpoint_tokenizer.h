/* Turns tokenizer.json and the files beside it into GGUF's keys. A step that those cannot state is
 * refused. */
#ifndef GLOAM_CONVERT_CHECKPOINT_TOKENIZER_H
#define GLOAM_CONVERT_CHECKPOINT_TOKENIZER_H

#include "convert/source.h"

/* Adds the tokenizer's keys and the chat template. */
gloam_status checkpoint_read_tokenizer(model_source *, const model_config *, gloam_error *);

#endif
