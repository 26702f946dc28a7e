/* Turns a model's name into files on this machine, downloading and converting them if needed. */
#ifndef GLOAM_CLI_MODELS_LOCATE_H
#define GLOAM_CLI_MODELS_LOCATE_H

#include "convert/convert.h"
#include "executor/plan.h"

/* Start from {0}. */
typedef struct {
    buffer path;  /* A GGUF file, or a Hugging Face folder. */
    buffer title; /* The name to give the model in a folder. */
    buffer mix;   /* The types to convert a folder to. It may be empty. */
} located_model;

/* A path is used as it is. A name on the hub is downloaded unless the cache has it. */
gloam_status locate_files(located_model *, const char *name, gloam_error *);

/* In the next two, a short name gets the best quant that fits the back end and memory of `limits`.
 */

/* Asks the hub for the newest files of a name, even if the cache has older ones. */
gloam_status locate_newest(located_model *, const char *name, const engine_options *limits,
                           gloam_error *);

/* As locate_files, but a folder is then converted to a GGUF file in the cache. */
gloam_status locate_gguf(located_model *, const char *name, const engine_options *limits,
                         gloam_error *);

void located_free(located_model *);

#endif
