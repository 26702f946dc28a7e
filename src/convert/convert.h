/* Writing a model as GGUF, in any mix, from a Hugging Face folder or from another GGUF file. */
#ifndef GLOAM_CONVERT_CONVERT_H
#define GLOAM_CONVERT_CONVERT_H

#include "convert/checkpoint_source.h"
#include "convert/importance.h"
#include "convert/mmproj.h"

/* Zero is each field's default. */
typedef struct {
    text_view in_memory;          /* A GGUF file in memory. The input's path then only names it. */
    const char *name;             /* The general.name to give a folder's model. */
    mtp_choice mtp;               /* It applies only to a folder. */
    bool no_mmproj;               /* Leaves out a folder's vision encoder. */
    const char *mix;              /* Such as "Q4_K_M". NULL keeps the types. */
    const char *const *overrides; /* "REGEX=TYPE" */
    size_t n_overrides;
    const char *importance; /* The path of an importance matrix. */
    size_t part_bytes;      /* The most bytes of tensors in each part. 0 writes one file. */
    int n_threads;
} convert_options;

typedef struct {
    convert_options options;
    model_source source; /* Its tensors have the types that will be written. */
    mmproj vision;
    importance_matrix importance;
    uint32_t file_type;
    size_t bytes; /* The size of the tensors and the keys. */
    size_t n_parts;
} conversion;

/* Checks all of the input but its weights' values, and chooses the types. Close it after a failure
 * too. The options' strings must outlive it. */
gloam_status convert_plan(conversion *, const char *input, const convert_options *, gloam_error *);
void convert_close(conversion *);

/* All parts appear whole, or none does. Those of a split file are named after `path`, without its
 * ".gguf". */
gloam_status convert_write(const conversion *, const char *path, progress, gloam_error *);

/* The path of a part, counted from 0. */
void convert_part_path(buffer *part_path, const conversion *, const char *path, size_t part);

/* The path of the vision encoder, which is written if it has bytes. */
void convert_vision_path(buffer *vision_path, const conversion *, const char *path);

/* Fails if a new file at `path` would replace a part of `input`, which may be NULL, or anything but
 * a GGUF file or an empty one. */
gloam_status convert_check_target(const char *path, const gguf *input, gloam_error *);

/* Refuses a checkpoint that its config.json alone shows to be unsupported. */
gloam_status convert_check_config(const json_t *config, gloam_error *);

bool convert_is_folder(const char *path);

#endif
