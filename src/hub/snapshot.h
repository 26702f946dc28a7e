/* A repository at one commit, and the files in it that make up the model that a name asks for. */
#ifndef GLOAM_HUB_SNAPSHOT_H
#define GLOAM_HUB_SNAPSHOT_H

#include <jansson.h>

#include "base/buffer.h"
#include "hub/names.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

typedef struct {
    const char *path; /* Relative, and never leading upwards. */
    /* The SHA-256 of a file in Git LFS, and Git's own id of any other. NULL if the tree has none.
     */
    const char *hash;
    size_t size;
} hub_file;

typedef struct {
    hub_name name;
    char commit[SHA1_DIGITS + 1];
    json_t *tree; /* Its entries, as the hub's API lists them. */

    buffer files;       /* hub_file. The first is a GGUF file's first part, or config.json. */
    bool is_checkpoint; /* Otherwise it is GGUF. */
    bool is_exact;      /* No further file in the tree could have been a better choice. */
} snapshot;

/* Fills `files` from the tree, or says what the repository offers instead. */
gloam_status snapshot_choose_files(snapshot *, gloam_error *);

/* Fills an empty `files` with the tree's best mmproj file, if it has any. All quants share it. */
gloam_status snapshot_choose_mmproj(snapshot *, gloam_error *);
bool is_mmproj(const char *path);

void snapshot_free(snapshot *);

/* If that entry of the tree is a GGUF model or its first part, sets the quant in the snapshot's
 * name to the shortest that stands for it. Returns false if none does. */
bool snapshot_name_model(snapshot *, size_t index);

static inline const hub_file *snapshot_files(const snapshot *self) {
    return (const hub_file *)self->files.data;
}

static inline size_t snapshot_n_files(const snapshot *self) {
    return self->files.length / sizeof(hub_file);
}

bool is_hash(const char *text, size_t n_digits);

#endif
