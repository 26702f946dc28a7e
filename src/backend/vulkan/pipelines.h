/* Compiling pipelines, and keeping the driver's cache of them on disk. */
#ifndef GLOAM_BACKEND_VULKAN_PIPELINES_H
#define GLOAM_BACKEND_VULKAN_PIPELINES_H

#include "backend/shaders/launch.h"
#include "backend/vulkan/device.h"
#include "base/buffer.h"

typedef struct {
    const vulkan_api *vk;
    const vulkan_device *device;
    int n_threads;           /* This many compile at once; 0 is one for each core. */
    VkPipelineLayout layout; /* All pipelines share it. It has only push constants. */
    VkPipelineCache cache;
    buffer listed;
    size_t n_compiled; /* Those that are listed after these are only wanted. */
} vulkan_pipelines;

/* Completes one whose first three fields are set. Close it after a failure too. */
gloam_status vulkan_pipelines_open(vulkan_pipelines *, gloam_error *);
void vulkan_pipelines_close(vulkan_pipelines *);

bool vulkan_has_pipeline(const vulkan_pipelines *, const launch *);

/* Pipelines that are wanted are compiled together. vulkan_pipeline_for reports their failures. */
void vulkan_want_pipeline(vulkan_pipelines *, const launch *);
void vulkan_compile_wanted(vulkan_pipelines *);

/* Compiles the pipeline if that has not been done. */
gloam_status vulkan_pipeline_for(VkPipeline *, vulkan_pipelines *, const launch *, gloam_error *);

const char *vulkan_kernel_name(kernel_id);

/* It changes whenever a shader does. */
uint64_t vulkan_shaders_hash(void);

#endif
