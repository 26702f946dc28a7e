#include "backend/vulkan/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

enum { MAX_DEVICES = 32, MAX_QUEUE_FAMILIES = 16, MAX_MATRIX_SHAPES = 128 };

/* Shaders shuffle among 8 lanes. 32 suits them best, and AMD's and Intel's cards can choose it. */
enum { MIN_SUBGROUP_SIZE = 8, BEST_SUBGROUP_SIZE = 32, MAX_SUBGROUP_SIZE = 64 };

typedef struct {
    VkPhysicalDeviceFeatures2 v10;
    VkPhysicalDeviceVulkan11Features v11;
    VkPhysicalDeviceVulkan12Features v12;
    VkPhysicalDeviceVulkan13Features v13;
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices;
} feature_chain;

static void link_features(feature_chain *f, bool with_matrices) {
    f->v10.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2;
    f->v11.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES;
    f->v12.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES;
    f->v13.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES;
    f->matrices.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR;
    f->v10.pNext = &f->v11;
    f->v11.pNext = &f->v12;
    f->v12.pNext = &f->v13;
    f->v13.pNext = with_matrices ? &f->matrices : NULL;
}

static bool has_extension(const vulkan_api *vk, VkPhysicalDevice physical, const char *name) {
    uint32_t count = 0;
    vk->EnumerateDeviceExtensionProperties(physical, NULL, &count, NULL);
    VkExtensionProperties *all = calloc(count + 1, sizeof *all);
    bool found = false;
    if (all && vk->EnumerateDeviceExtensionProperties(physical, NULL, &count, all) >= VK_SUCCESS)
        for (uint32_t i = 0; i < count; i++)
            found |= strcmp(all[i].extensionName, name) == 0;
    free(all);
    return found;
}

/* Whether tile.glsl can be built from matrices of this kind. */
static bool suits_tiles(const VkCooperativeMatrixPropertiesKHR *m, int32_t subgroup_size) {
    return m->AType == VK_COMPONENT_TYPE_FLOAT16_KHR && m->BType == VK_COMPONENT_TYPE_FLOAT16_KHR &&
           m->CType == VK_COMPONENT_TYPE_FLOAT32_KHR &&
           m->ResultType == VK_COMPONENT_TYPE_FLOAT32_KHR && m->scope == VK_SCOPE_SUBGROUP_KHR &&
           (m->MSize == 8 || m->MSize == 16) && (m->NSize == 8 || m->NSize == 16) &&
           (m->KSize == 8 || m->KSize == 16) && (int32_t)(m->MSize * m->NSize) >= 4 * subgroup_size;
}

static matrix_shape largest_matrices(const vulkan_api *vk, const vulkan_device *d) {
    VkCooperativeMatrixPropertiesKHR all[MAX_MATRIX_SHAPES];
    uint32_t count = COUNT_OF(all);
    for (uint32_t i = 0; i < count; i++)
        all[i] = (VkCooperativeMatrixPropertiesKHR){
            .sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    matrix_shape best = {0};
    if (vk->GetPhysicalDeviceCooperativeMatrixPropertiesKHR(d->physical, &count, all) < VK_SUCCESS)
        return best;
    for (const VkCooperativeMatrixPropertiesKHR *m = all; m < all + count; m++)
        if (suits_tiles(m, d->subgroup_size) &&
            (int32_t)(m->MSize * m->NSize * m->KSize) > best.rows * best.columns * best.depth)
            best = (matrix_shape){(int32_t)m->MSize, (int32_t)m->NSize, (int32_t)m->KSize};
    return best;
}

/* A family without graphics lets the desktop draw while a long product runs. */
static bool find_queue_family(vulkan_device *d, const vulkan_api *vk) {
    VkQueueFamilyProperties families[MAX_QUEUE_FAMILIES];
    uint32_t count = COUNT_OF(families);
    vk->GetPhysicalDeviceQueueFamilyProperties(d->physical, &count, families);
    bool found = false;
    for (uint32_t i = 0; i < count; i++) {
        const VkQueueFlags flags = families[i].queueFlags;
        if (!(flags & VK_QUEUE_COMPUTE_BIT) || (found && (flags & VK_QUEUE_GRAPHICS_BIT)))
            continue;
        found = true;
        d->queue_family = i;
        d->timestamp_bits = families[i].timestampValidBits;
        if (!(flags & VK_QUEUE_GRAPHICS_BIT))
            break;
    }
    return found;
}

/* Reads a device's properties, and returns what it lacks, or NULL. */
static const char *read_properties(vulkan_device *d, const vulkan_api *vk) {
    VkPhysicalDeviceVulkan13Properties v13 = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
    VkPhysicalDeviceVulkan12Properties v12 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES, .pNext = &v13};
    VkPhysicalDeviceVulkan11Properties v11 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, .pNext = &v12};
    VkPhysicalDeviceProperties2 v10 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                       .pNext = &v11};
    vk->GetPhysicalDeviceProperties2(d->physical, &v10);
    d->driver_id = v12.driverID;
    snprintf(d->driver, sizeof d->driver, "%s %s", v12.driverName, v12.driverInfo);
    memcpy(d->uuid, v11.deviceUUID, sizeof d->uuid);
    d->max_allocation_bytes = MIN(v11.maxMemoryAllocationSize, v13.maxBufferSize);
    d->is_software = d->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    d->is_unified =
        d->is_software || d->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    /* Software has them so that they can be tested. */
    d->has_integer_dot = d->is_software || v13.integerDotProduct4x8BitPackedSignedAccelerated;

    d->can_set_subgroup_size = v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
    d->subgroup_size =
        (int32_t)(d->can_set_subgroup_size
                      ? MIN(MAX(v13.minSubgroupSize, BEST_SUBGROUP_SIZE), v13.maxSubgroupSize)
                      : v11.subgroupSize);
    const VkPhysicalDeviceLimits *limits = &d->properties.limits;
    d->max_threads = (int32_t)MIN(
        MIN(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]),
        (uint64_t)v13.maxComputeWorkgroupSubgroups * d->subgroup_size);
    const VkSubgroupFeatureFlags needed =
        VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    if ((v11.subgroupSupportedOperations & needed) != needed ||
        d->subgroup_size < MIN_SUBGROUP_SIZE || d->subgroup_size > MAX_SUBGROUP_SIZE)
        return "subgroups of 8 to 64 threads that shuffle and add";
    /* Since SPIR-V 1.6, a driver may give any size in its range to a pipeline that names none. */
    if (!d->can_set_subgroup_size && v13.minSubgroupSize != v13.maxSubgroupSize)
        return "subgroups of a known size";
    if (d->max_threads < 256 || limits->maxComputeSharedMemorySize < 32768)
        return "workgroups of 256 threads with 32 KB of shared memory";
    return v12.shaderSignedZeroInfNanPreserveFloat32 ? NULL : "arithmetic that keeps NaN";
}

/* Fills in a device, and returns what it lacks, or NULL. */
static const char *examine(vulkan_device *d, const vulkan_api *vk, VkPhysicalDevice physical) {
    *d = (vulkan_device){.physical = physical};
    vk->GetPhysicalDeviceProperties(physical, &d->properties);
    if (d->properties.apiVersion < VK_API_VERSION_1_3)
        return "Vulkan 1.3";
    const char *lacking = read_properties(d, vk);
    if (lacking)
        return lacking;
    feature_chain has = {0};
    link_features(&has, has_extension(vk, physical, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME));
    vk->GetPhysicalDeviceFeatures2(physical, &has.v10);
    if (!has.v10.features.shaderInt64 || !has.v11.storageBuffer16BitAccess ||
        !has.v12.storageBuffer8BitAccess || !has.v12.scalarBlockLayout)
        return "integers of 8, 16 and 64 bits";
    d->has_budget = has_extension(vk, physical, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    /* lavapipe reports matrices at any subgroup size, and crashes on them unless that is 8. */
    const bool crashes = d->driver_id == VK_DRIVER_ID_MESA_LLVMPIPE && d->subgroup_size != 8;
    if (has.matrices.cooperativeMatrix && has.v12.shaderFloat16 && !crashes)
        d->matrices = largest_matrices(vk, d);
    return find_queue_family(d, vk) ? NULL : "a compute queue";
}

static gloam_status create_device(vulkan_device *d, const vulkan_api *vk, gloam_error *error) {
    const bool has_matrices = d->matrices.rows > 0;
    feature_chain wanted = {.v10.features.shaderInt64 = true,
                            .v11.storageBuffer16BitAccess = true,
                            .v12 = {.storageBuffer8BitAccess = true,
                                    .shaderFloat16 = has_matrices,
                                    .scalarBlockLayout = true,
                                    .timelineSemaphore = true,
                                    .bufferDeviceAddress = true,
                                    .vulkanMemoryModel = true,
                                    .vulkanMemoryModelDeviceScope = true},
                            .v13 = {.subgroupSizeControl = true,
                                    .computeFullSubgroups = true,
                                    .shaderIntegerDotProduct = true,
                                    .maintenance4 = true},
                            .matrices.cooperativeMatrix = true};
    link_features(&wanted, has_matrices);
    const char *extensions[2];
    uint32_t n_extensions = 0;
    if (has_matrices)
        extensions[n_extensions++] = VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME;
    if (d->has_budget)
        extensions[n_extensions++] = VK_EXT_MEMORY_BUDGET_EXTENSION_NAME;
    const VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                           .queueFamilyIndex = d->queue_family, .queueCount = 1,
                                           .pQueuePriorities = &(float){0.5F}};
    const VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                     &wanted.v10,
                                     .queueCreateInfoCount = 1,
                                     .pQueueCreateInfos = &queue,
                                     .enabledExtensionCount = n_extensions,
                                     .ppEnabledExtensionNames = extensions};
    VkDevice handle;
    TRY(vulkan_status(vk->CreateDevice(d->physical, &info, NULL, &handle), "opening the device",
                      error));
    d->handle = handle;
    vk->GetDeviceQueue(handle, d->queue_family, 0, &d->queue);
    return GLOAM_OK;
}

/* The graphics that most processors include have under 1 TFLOP/s, which is less than their cores.
 * Intel's drivers give no count of units, but these parts are all named HD or UHD Graphics. */
static bool is_weaker_than_cpu(const vulkan_device *d, const vulkan_api *vk) {
    enum { MIN_COMPUTE_UNITS = 4 };
    if (d->properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU)
        return false;
    if (!has_extension(vk, d->physical, VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME))
        return strstr(d->properties.deviceName, "HD Graphics") != NULL;
    VkPhysicalDeviceShaderCoreProperties2AMD cores = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
    VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                       .pNext = &cores};
    vk->GetPhysicalDeviceProperties2(d->physical, &all);
    return cores.activeComputeUnitCount < MIN_COMPUTE_UNITS;
}

/* Lists the devices that can be used, the best kind first, and says why the last other cannot. */
static int32_t list_usable(VkPhysicalDevice usable[MAX_DEVICES], const vulkan_api *vk,
                           bool needs_gpu, gloam_error *error) {
    static const VkPhysicalDeviceType kinds[] = {
        VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
        VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_CPU};
    VkPhysicalDevice all[MAX_DEVICES];
    uint32_t n_all = MAX_DEVICES;
    if (vk->EnumeratePhysicalDevices(vk->instance, &n_all, all) < VK_SUCCESS)
        n_all = 0;
    error_format(error, "Vulkan finds no GPU");
    int32_t n_usable = 0;
    for (size_t kind = 0; kind < COUNT_OF(kinds) - needs_gpu; kind++)
        for (uint32_t i = 0; i < n_all; i++) {
            vulkan_device d;
            vk->GetPhysicalDeviceProperties(all[i], &d.properties);
            if (d.properties.deviceType != kinds[kind])
                continue;
            const char *lacking = examine(&d, vk, all[i]);
            if (lacking)
                error_format(error, "the Vulkan driver of the %s lacks %s", d.properties.deviceName,
                             lacking);
            else if (needs_gpu && is_weaker_than_cpu(&d, vk))
                error_format(error,
                             "the %s is probably slower than the CPU (--backend vulkan uses it)",
                             d.properties.deviceName);
            else
                usable[n_usable++] = all[i];
        }
    return n_usable;
}

gloam_status vulkan_device_open(vulkan_device *d, const vulkan_api *vk,
                                const backend_options *options, gloam_error *error) {
    VkPhysicalDevice usable[MAX_DEVICES];
    gloam_error why_none;
    const int32_t n_usable = list_usable(usable, vk, options->needs_gpu, &why_none);
    if (n_usable == 0)
        return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "%s", why_none.message);
    examine(d, vk, usable[options->gpu % n_usable]);
    d->n_devices = n_usable;
    return create_device(d, vk, error);
}
