/* Choosing a Vulkan device, and what it can do. */
#ifndef GLOAM_BACKEND_VULKAN_DEVICE_H
#define GLOAM_BACKEND_VULKAN_DEVICE_H

#include "backend/backend.h"
#include "backend/vulkan/api.h"

/* The shape of the cooperative matrices that multiply F16 and add in F32. */
typedef struct {
    int32_t rows, columns, depth;
} matrix_shape;

typedef struct {
    VkPhysicalDevice physical;
    VkPhysicalDeviceProperties properties;
    VkDriverId driver_id;
    char driver[2 * VK_MAX_DRIVER_NAME_SIZE];
    uint8_t uuid[VK_UUID_SIZE];
    uint32_t queue_family, timestamp_bits;
    size_t max_allocation_bytes;
    int32_t subgroup_size, max_threads; /* Every pipeline has this subgroup size. */
    bool can_set_subgroup_size, has_budget, has_integer_dot;
    bool is_software; /* Compiling is then most of its work, so it gets few and small shapes. */
    bool is_unified;  /* Its memory is the host's. */
    matrix_shape matrices; /* It is zeros if there are none. */

    int32_t n_devices; /* There are this many to choose from. */
    VkDevice handle;
    VkQueue queue;
} vulkan_device;

/* Devices are counted with discrete GPUs first and software last. The status is
 * GLOAM_ERROR_UNSUPPORTED if there is none that can be used. */
gloam_status vulkan_device_open(vulkan_device *, const vulkan_api *, const backend_options *,
                                gloam_error *);

#endif
