/* A checkpoint as a source: each tensor of the model's tables, found under its checkpoint name. */
#ifndef GLOAM_CONVERT_CHECKPOINT_SOURCE_H
#define GLOAM_CONVERT_CHECKPOINT_SOURCE_H

#include "convert/source.h"

typedef enum { MTP_KEEP, MTP_DROP, MTP_ALONE } mtp_choice;

/* Fills a zeroed source, to be closed after a failure too. A tensor's type is its own; that of FP8
 * is BF16. */
gloam_status source_open_checkpoint(model_source *, const char *folder, mtp_choice, gloam_error *);

#endif
