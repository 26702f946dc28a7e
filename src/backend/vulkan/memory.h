/* Buffers. The back end's addresses are their device addresses, which shaders follow directly. */
#ifndef GLOAM_BACKEND_VULKAN_MEMORY_H
#define GLOAM_BACKEND_VULKAN_MEMORY_H

#include "backend/vulkan/device.h"
#include "base/buffer.h"

typedef enum {
    MEMORY_DEVICE,    /* The host sees it only if the device's memory is the host's. */
    MEMORY_HOST,      /* The host reads and writes it through its caches. */
    MEMORY_ARGUMENTS, /* The host only writes it, and it is on the device if that can be. */
} memory_use;

typedef struct {
    char *address;
    char *mapped; /* It is NULL if the host cannot see it. */
    size_t bytes;
    VkBuffer buffer;
    VkDeviceMemory memory;
    uint32_t heap;
} allocation;

typedef struct {
    const vulkan_api *vk;
    const vulkan_device *device;
    buffer allocations; /* They are in order of their addresses. */
    size_t heap_bytes_used[VK_MAX_MEMORY_HEAPS];
} vulkan_memory;

gloam_status vulkan_allocate(allocation *, vulkan_memory *, size_t bytes, memory_use,
                             gloam_error *);

/* The device must be done with it. Accepts NULL. */
void vulkan_release(vulkan_memory *, const void *address);
void vulkan_release_all(vulkan_memory *);

/* The allocation that holds an address. The result lasts until the next one is made or released. */
const allocation *vulkan_allocation_at(const vulkan_memory *, const void *address);

/* What MEMORY_DEVICE can still give, within the budget that the system allows this process. */
size_t vulkan_free_bytes(const vulkan_memory *);

#endif
