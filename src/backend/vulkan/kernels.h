/* The numbers of Vulkan's own kernels. */
#ifndef GLOAM_BACKEND_VULKAN_KERNELS_H
#define GLOAM_BACKEND_VULKAN_KERNELS_H

#include "backend/shaders/launch.h"
#include "backend/vulkan/arguments.h"

enum { LAST_SHARED_KERNEL = N_SHARED_KERNELS - 1, FOR_EACH_VULKAN_KERNEL(KERNEL_ID) N_KERNELS };

typedef struct {
    const uint32_t *words;
    size_t bytes;
} spirv_module;

/* The build writes this table from the shaders. */
extern const spirv_module vulkan_modules[N_KERNELS];

#endif
