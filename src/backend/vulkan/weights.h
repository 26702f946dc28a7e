/* Matrices on the device. Each row is rearranged so that shaders read it 16 aligned bytes at a
 * time, as shaders/types/blocks.glsl describes. */
#ifndef GLOAM_BACKEND_VULKAN_WEIGHTS_H
#define GLOAM_BACKEND_VULKAN_WEIGHTS_H

#include "backend/vulkan/queue.h"
#include "base/pool.h"

typedef struct {
    vulkan_queue *queue;
    int n_threads;
    thread_pool *pool; /* It starts with the first large matrix. */
    const void *codebooks;
} vulkan_weights;

/* Completes one whose first two fields are set. Close it after a failure too. */
gloam_status vulkan_weights_open(vulkan_weights *, gloam_error *);
void vulkan_weights_close(vulkan_weights *);

/* The size of one plane on the device. */
size_t vulkan_plane_bytes(const matrix *);

gloam_status vulkan_upload(vulkan_weights *, matrix *uploaded, const matrix *host, gloam_error *);
void vulkan_discard(vulkan_weights *, const matrix *uploaded);

/* Queues the replacement of one of the device's planes with one of the host's. */
void vulkan_write_plane(vulkan_weights *, const matrix *uploaded, int32_t plane, const matrix *host,
                        int32_t host_plane);

#endif
