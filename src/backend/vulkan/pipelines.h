/* Pipelines are compiled when they are first used, and the driver's cache of them is kept on disk.
 */
#ifndef GLOAM_BACKEND_VULKAN_PIPELINES_H
#define GLOAM_BACKEND_VULKAN_PIPELINES_H

#include "backend/shaders/launch.h"
#include "backend/vulkan/device.h"
#include "base/buffer.h"

typedef struct {
    const vulkan_api *vk;
    const vulkan_device *device;
    VkPipelineLayout layout; /* All pipelines share it. It has only push constants. */
    VkPipelineCache cache;
    buffer built;
} vulkan_pipelines;

/* Completes one whose first two fields are set. Close it after a failure too. */
gloam_status vulkan_pipelines_open(vulkan_pipelines *, gloam_error *);
void vulkan_pipelines_close(vulkan_pipelines *);

gloam_status vulkan_pipeline_for(VkPipeline *, vulkan_pipelines *, const launch *, gloam_error *);

const char *vulkan_kernel_name(kernel_id);

/* It changes whenever a shader does. */
uint64_t vulkan_shaders_hash(void);

#endif
