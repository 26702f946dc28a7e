#include "backend/vulkan/memory.h"

#include <assert.h>
#include <string.h>

#include "base/sizes.h"

enum {
    ON_DEVICE = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
    MAPPABLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
    ALLOCATION_ALIGNMENT = 256
};

/* ---- Heaps ---- */

typedef struct {
    VkPhysicalDeviceMemoryProperties all;
    size_t free_bytes[VK_MAX_MEMORY_HEAPS];
} heap_list;

static heap_list list_heaps(const vulkan_memory *self) {
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 found = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
        .pNext = self->device->has_budget ? &budget : NULL};
    self->vk->GetPhysicalDeviceMemoryProperties2(self->device->physical, &found);
    heap_list heaps = {.all = found.memoryProperties};
    for (uint32_t i = 0; i < heaps.all.memoryHeapCount; i++) {
        const size_t allowed = found.pNext ? budget.heapBudget[i] : heaps.all.memoryHeaps[i].size;
        const size_t used = found.pNext ? budget.heapUsage[i] : self->heap_bytes_used[i];
        heaps.free_bytes[i] = allowed - MIN(allowed, used);
    }
    return heaps;
}

/* An integrated GPU reaches all its heaps equally fast, so all of them count. */
size_t vulkan_free_bytes(const vulkan_memory *self) {
    const heap_list heaps = list_heaps(self);
    size_t total = 0, largest_on_device = 0;
    for (uint32_t i = 0; i < heaps.all.memoryHeapCount; i++) {
        total += heaps.free_bytes[i];
        if (heaps.all.memoryHeaps[i].flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
            largest_on_device = MAX(largest_on_device, heaps.free_bytes[i]);
    }
    return self->device->is_unified ? total : largest_on_device;
}

/* The properties that a memory type should have, the best choice first. A 0 ends them. */
static const VkMemoryPropertyFlags *choices_for(memory_use use, bool is_unified) {
    static const VkMemoryPropertyFlags discrete[] = {ON_DEVICE, 0},
                                       unified[] = {ON_DEVICE | MAPPABLE, ON_DEVICE, MAPPABLE, 0},
                                       host[] = {MAPPABLE | CACHED, MAPPABLE, 0},
                                       arguments[] = {ON_DEVICE | MAPPABLE, MAPPABLE, 0};
    return use == MEMORY_HOST        ? host
           : use == MEMORY_ARGUMENTS ? arguments
           : is_unified              ? unified
                                     : discrete;
}

/* It takes only a type whose heap has room: past its budget, a system swaps without a word. */
static VkResult take_memory(allocation *made, const vulkan_memory *self, memory_use use) {
    VkMemoryRequirements needs;
    self->vk->GetBufferMemoryRequirements(self->device->handle, made->buffer, &needs);
    const heap_list heaps = list_heaps(self);
    const VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                             .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    for (const VkMemoryPropertyFlags *wanted = choices_for(use, self->device->is_unified); *wanted;
         wanted++)
        for (uint32_t i = 0; i < heaps.all.memoryTypeCount; i++) {
            const VkMemoryType *type = &heaps.all.memoryTypes[i];
            const bool is_special = type->propertyFlags & ~(ON_DEVICE | MAPPABLE | CACHED);
            if (!(needs.memoryTypeBits >> i & 1) || (type->propertyFlags & *wanted) != *wanted ||
                is_special || heaps.free_bytes[type->heapIndex] < needs.size)
                continue;
            const VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags,
                                               needs.size, i};
            VkDeviceMemory memory;
            if (self->vk->AllocateMemory(self->device->handle, &info, NULL, &memory) != VK_SUCCESS)
                continue;
            made->memory = memory;
            made->heap = type->heapIndex;
            return (*wanted & MAPPABLE) == 0
                       ? VK_SUCCESS
                       : self->vk->MapMemory(self->device->handle, memory, 0, VK_WHOLE_SIZE, 0,
                                             (void **)&made->mapped);
        }
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
}

/* ---- Allocations ---- */

static allocation *allocations_of(const vulkan_memory *self) {
    return (allocation *)(void *)self->allocations.data;
}

static size_t n_allocations(const vulkan_memory *self) {
    return self->allocations.length / sizeof(allocation);
}

/* How many allocations start at or before this address. */
static size_t count_up_to(const vulkan_memory *self, const void *address) {
    size_t low = 0, high = n_allocations(self);
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if ((uintptr_t)allocations_of(self)[middle].address <= (uintptr_t)address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const allocation *vulkan_allocation_at(const vulkan_memory *self, const void *address) {
    const size_t count = count_up_to(self, address);
    assert(count > 0);
    const allocation *holder = &allocations_of(self)[count - 1];
    assert((uintptr_t)address - (uintptr_t)holder->address < holder->bytes);
    return holder;
}

static void destroy(const vulkan_memory *self, const allocation *old) {
    self->vk->DestroyBuffer(self->device->handle, old->buffer, NULL);
    self->vk->FreeMemory(self->device->handle, old->memory, NULL);
}

static VkResult create(allocation *made, const vulkan_memory *self, memory_use use) {
    VkDevice device = self->device->handle;
    const VkBufferCreateInfo info = {
        VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = made->bytes,
        .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    VkResult result = self->vk->CreateBuffer(device, &info, NULL, &made->buffer);
    if (result == VK_SUCCESS)
        result = take_memory(made, self, use);
    if (result == VK_SUCCESS)
        result = self->vk->BindBufferMemory(device, made->buffer, made->memory, 0);
    if (result != VK_SUCCESS)
        return result;
    const VkBufferDeviceAddressInfo of = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                          .buffer = made->buffer};
    const VkDeviceAddress address = self->vk->GetBufferDeviceAddress(device, &of);
    _Static_assert(sizeof address == sizeof made->address, "a pointer holds a device address");
    memcpy(&made->address, &address, sizeof address);
    return VK_SUCCESS;
}

gloam_status vulkan_allocate(allocation *made, vulkan_memory *self, size_t bytes, memory_use use,
                             gloam_error *error) {
    const char *name = self->device->properties.deviceName;
    allocation added = {.bytes = ROUND_UP(MAX(bytes, 1), ALLOCATION_ALIGNMENT)};
    if (added.bytes > self->device->max_allocation_bytes)
        return FAIL(error, GLOAM_ERROR_MEMORY,
                    "a buffer of %.2f GB is needed, and the %s allows at most %.2f GB for one",
                    1e-9 * (double)bytes, name, 1e-9 * (double)self->device->max_allocation_bytes);
    const size_t count = n_allocations(self);
    if (create(&added, self, use) != VK_SUCCESS) {
        destroy(self, &added);
        return FAIL(error, GLOAM_ERROR_MEMORY, "cannot take %.1f MB on the %s",
                    1e-6 * (double)bytes, name);
    }
    const size_t place = count_up_to(self, added.address);
    if (!buffer_extend(&self->allocations, sizeof added)) {
        destroy(self, &added);
        return FAIL_MEMORY(error);
    }
    allocation *at = allocations_of(self) + place;
    memmove(at + 1, at, (count - place) * sizeof *at);
    *made = *at = added;
    self->heap_bytes_used[added.heap] += added.bytes;
    return GLOAM_OK;
}

void vulkan_release(vulkan_memory *self, const void *address) {
    if (!address)
        return;
    allocation *at = (allocation *)vulkan_allocation_at(self, address);
    destroy(self, at);
    self->heap_bytes_used[at->heap] -= at->bytes;
    memmove(at, at + 1, (allocations_of(self) + n_allocations(self) - (at + 1)) * sizeof *at);
    buffer_truncate(&self->allocations, self->allocations.length - sizeof *at);
}

void vulkan_release_all(vulkan_memory *self) {
    for (size_t i = 0; i < n_allocations(self); i++)
        destroy(self, &allocations_of(self)[i]);
    buffer_free(&self->allocations);
}
