/* A model's weights in a back end's memory. */
#ifndef GLOAM_MODEL_DEVICE_WEIGHTS_H
#define GLOAM_MODEL_DEVICE_WEIGHTS_H

#include "backend/backend.h"
#include "model/model.h"

typedef bool upload_progress(void *user, size_t done, size_t total);

/* It points into itself, so it is never copied. */
typedef struct {
    const gloam_model *model;
    model_weights weights; /* the host's, until they are uploaded */
    struct device_matrix *matrices;
    struct device_vector *vectors;
    size_t n_matrices, n_vectors;
    void *vector_memory;
    size_t largest_part_bytes; /* of the host's matrices: those of one layer, or any other alone */
    size_t rearranged_bytes;   /* of those matrices that are copies, which cannot be paged */
} device_weights;

/* Lists what those layers, and perhaps the MTP block, need; the other layers are left empty. The
 * embedding goes with the first layer, and the head and the vision encoder with the last. Free it
 * after a failure too. */
gloam_status device_weights_create(device_weights *, const gloam_model *, layer_range,
                                   bool with_mtp, gloam_error *);
void device_weights_free(device_weights *, backend *);

/* Only the first n_kept of these experts, which are a layer's in `weights`, are to be uploaded. */
void device_weights_keep_experts(device_weights *, const ffn *routed, int32_t n_kept);

/* The size of all its matrices in the host's layout. */
size_t device_weights_host_bytes(const device_weights *);

/* What device_weights_upload would take of the back end's memory. */
size_t device_weights_bytes(const device_weights *, const backend *);

/* `progress`, or NULL, counts bytes and cancels by returning false. */
gloam_status device_weights_upload(device_weights *, backend *, upload_progress *progress,
                                   void *user, gloam_error *);

/* The host's form of an uploaded matrix, or of its first rows; absent if it is none of these. */
matrix device_weights_host_matrix(const device_weights *, const matrix *uploaded);

#endif
