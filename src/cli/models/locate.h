/* From what the user calls a model to files on this machine, fetched and converted if need be. */
#ifndef GLOAM_CLI_MODELS_LOCATE_H
#define GLOAM_CLI_MODELS_LOCATE_H

#include "convert/convert.h"

/* Start from {0}. */
typedef struct {
    buffer path;  /* a GGUF file, or a Hugging Face folder */
    buffer title; /* of a folder */
    buffer mix;   /* that the name asked of a folder; may be empty */
} located_model;

/* A path is itself. A name on the hub is pulled unless the cache has it. */
gloam_status locate_files(located_model *, const char *name, gloam_error *);

/* The name is one on the hub, which is asked for its newest files. */
gloam_status locate_newest(located_model *, const char *name, gloam_error *);

/* As locate_files, and a folder is then converted into the cache, once while it is unchanged. */
gloam_status locate_gguf(located_model *, const char *name, gloam_error *);

void located_free(located_model *);

#endif
