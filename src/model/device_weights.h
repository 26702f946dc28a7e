/* A model's weights in a back end's memory. */
#ifndef GLOAM_MODEL_DEVICE_WEIGHTS_H
#define GLOAM_MODEL_DEVICE_WEIGHTS_H

#include "backend/backend.h"
#include "model/model.h"

typedef bool upload_progress(void *user, size_t done, size_t total);

/* It points into itself, so never copy it. */
typedef struct {
    const gloam_model *model;
    model_weights weights; /* They point to the host's memory until they are uploaded. */
    struct device_matrix *matrices;
    struct device_vector *vectors;
    size_t n_matrices, n_vectors;
    void *vector_memory;
    /* The host's size of the largest layer, or of a matrix outside the layers. */
    size_t largest_part_bytes;
    size_t rearranged_bytes; /* The size of the matrices that are copies, which cannot be paged. */
} device_weights;

/* Lists what those layers, and perhaps the MTP block, need; the other layers are left empty. The
 * embedding goes with the first layer, and the head and the vision encoder with the last. Free it
 * after a failure too. */
gloam_status device_weights_create(device_weights *, const gloam_model *, layer_range,
                                   bool with_mtp, gloam_error *);
void device_weights_free(device_weights *, backend *);

/* Limits the upload of one layer's routed experts to the first n_kept. */
void device_weights_keep_experts(device_weights *, const ffn *routed, int32_t n_kept);

/* Returns the size of all its matrices in the host's layout. */
size_t device_weights_host_bytes(const device_weights *);

/* Returns how much of the back end's memory device_weights_upload would take. */
size_t device_weights_bytes(const device_weights *, const backend *);

/* `progress`, or NULL, counts bytes and cancels by returning false. */
gloam_status device_weights_upload(device_weights *, backend *, upload_progress *progress,
                                   void *user, gloam_error *);

/* Returns the host's copy of an uploaded matrix or of its first rows, or else an absent matrix. */
matrix device_weights_host_matrix(const device_weights *, const matrix *uploaded);

#endif
