#include "backend/vulkan/api.h"

#include <string.h>
#include <vulkan/loader_name.h> /* The build writes it. */

gloam_status vulkan_status(VkResult result, const char *doing, gloam_error *error) {
    if (result >= VK_SUCCESS)
        return GLOAM_OK;
    if (result == VK_ERROR_DEVICE_LOST)
        return FAIL(
            error, GLOAM_ERROR_DEVICE,
            "the Vulkan device was lost while %s: its driver reset it, after a fault or "
            "because work took too long. Start gloam again; a smaller --ubatch-size may help",
            doing);
    if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY)
        return FAIL(error, GLOAM_ERROR_MEMORY, "Vulkan ran out of %s memory while %s",
                    result == VK_ERROR_OUT_OF_HOST_MEMORY ? "the host's" : "the device's", doing);
    return FAIL(error, GLOAM_ERROR_DEVICE, "Vulkan failed while %s (VkResult %d)", doing, result);
}

gloam_status vulkan_api_open(vulkan_api *vk, gloam_error *error) {
    void *symbol = NULL;
    if (os_library_open(&vk->loader, GLOAM_VULKAN_LIBRARY, NULL) == GLOAM_OK)
        symbol = os_library_symbol(vk->loader, "vkGetInstanceProcAddr");
    if (!symbol)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                    "the Vulkan loader, " GLOAM_VULKAN_LIBRARY ", is not installed");
    PFN_vkGetInstanceProcAddr find;
    memcpy(&find, &symbol, sizeof find);

    const VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                           .pApplicationName = "gloam",
                                           .apiVersion = VK_API_VERSION_1_3};
    const VkInstanceCreateInfo wanted = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                         .pApplicationInfo = &application};
    const PFN_vkCreateInstance create = (PFN_vkCreateInstance)find(NULL, "vkCreateInstance");
    VkInstance instance;
    const VkResult result = create(&wanted, NULL, &instance);
    if (result != VK_SUCCESS)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "no Vulkan driver starts (VkResult %d)",
                    result);
    vk->instance = instance;
#define FIND_FUNCTION(name) vk->name = (PFN_vk##name)find(instance, "vk" #name);
    FOR_EACH_VULKAN_FUNCTION(FIND_FUNCTION)
    if (!vk->GetBufferDeviceAddress)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "the Vulkan loader is older than Vulkan 1.3");
    return GLOAM_OK;
}

void vulkan_api_close(vulkan_api *vk) {
    if (vk->instance)
        vk->DestroyInstance(vk->instance, NULL);
    os_library_close(vk->loader);
}
