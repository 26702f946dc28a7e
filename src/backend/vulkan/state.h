/* The Vulkan back end's state. */
#ifndef GLOAM_BACKEND_VULKAN_STATE_H
#define GLOAM_BACKEND_VULKAN_STATE_H

#include "backend/vulkan/pipelines.h"
#include "backend/vulkan/weights.h"

typedef struct {
    shader_backend shaders;
    vulkan_api vk;
    vulkan_device device;
    vulkan_memory memory;
    vulkan_queue queue;
    vulkan_pipelines pipelines;
    vulkan_weights weights;
    void *counters; /* There is an int for each decode row. They are zeros between dispatches. */
    struct vulkan_split *split; /* It is NULL unless experts are split. */
} vulkan_backend;

#endif
