/* Importance matrices: for each column of a matrix, the mean square of its input. */
#ifndef GLOAM_CONVERT_IMPORTANCE_H
#define GLOAM_CONVERT_IMPORTANCE_H

#include "base/progress.h"
#include "convert/source.h"
#include "engine/engine.h"

#define IMPORTANCE_SUMS ".in_sum2"
#define IMPORTANCE_COUNTS ".counts"

/* Start from {0}, and close it after a failure too. */
typedef struct {
    mapped_file file;
    buffer vectors; /* An array of float *, which tensors point to. */
    size_t n_entries;
    int64_t n_chunks;
    buffer dataset;
} importance_matrix;

/* Reads GGUF or llama.cpp's older form, and gives each tensor that has an entry its importance. */
gloam_status importance_read(importance_matrix *, model_source *, const char *path, gloam_error *);
void importance_close(importance_matrix *);

typedef struct {
    const int32_t *tokens; /* [n_windows, window] */
    size_t n_windows, window;
    const char *dataset; /* The name of the text. */
    progress progress;
} calibration;

/* Runs the text through a model and writes the matrix as GGUF. The engine's back end works in host
 * memory, its context is at least a window, and it drafts if the MTP block is to be covered. */
gloam_status importance_collect(const char *path, engine *, const struct gloam_model *,
                                const calibration *, gloam_error *);

#endif
