#include "backend/vulkan/pipelines.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "backend/vulkan/kernels.h"
#include "backend/vulkan/queue.h"
#include "base/os/file.h"
#include "base/os/process.h"
#include "base/pool.h"
#include "base/sizes.h"

enum { MIN_SHARED_WORDS = 1024, MAX_CACHE_BYTES = 256 << 20 };

_Static_assert((int)CONSTANT_LOCAL_SIZE == MAX_CONSTANTS, "these constants follow a launch's");

typedef struct {
    kernel_id kernel;
    int32_t constants[N_PIPELINE_CONSTANTS];
} pipeline_key;

typedef struct {
    pipeline_key key;
    VkPipeline handle;
    VkResult result;
} pipeline;

static pipeline *listed(const vulkan_pipelines *self) {
    return (pipeline *)(void *)self->listed.data;
}

static size_t n_listed(const vulkan_pipelines *self) {
    return self->listed.length / sizeof(pipeline);
}

const char *vulkan_kernel_name(kernel_id kernel) {
#define KERNEL_NAME(name) #name,
    static const char *const names[] = {FOR_EACH_SHARED_KERNEL(KERNEL_NAME)
                                            FOR_EACH_VULKAN_KERNEL(KERNEL_NAME)};
    return names[kernel];
}

uint64_t vulkan_shaders_hash(void) {
    uint64_t hash = 0;
    for (size_t i = 0; i < N_KERNELS; i++)
        hash = XXH64(vulkan_modules[i].words, vulkan_modules[i].bytes, hash);
    return hash;
}

/* ---- The cache on disk ---- */

/* The file holds the driver's data and then a checksum, since drivers trust what they are given.
 * The checksum starts from the shaders' hash, which drops the pipelines of another build. */

static bool cache_path(buffer *path, const vulkan_device *device) {
    if (!os_cache_folder(path))
        return false;
    buffer_format(path, "/vulkan/%04x-%04x-%d.pipelines", device->properties.vendorID,
                  device->properties.deviceID, (int)device->driver_id);
    return !path->failed;
}

/* Returns how many bytes of `contents` are the driver's, which is 0 unless the file is sound. */
static size_t read_cache(buffer *contents, const char *path) {
    os_file *file;
    if (os_file_open(&file, path, 0, NULL) != GLOAM_OK)
        return 0;
    const size_t size = MIN(os_file_info_of(file).size, MAX_CACHE_BYTES);
    size_t n_read = 0;
    if (buffer_extend(contents, size))
        os_file_read(&n_read, file, 0, contents->data, size, NULL);
    os_file_close(file);
    uint64_t checksum;
    if (n_read < sizeof checksum)
        return 0;
    n_read -= sizeof checksum;
    memcpy(&checksum, contents->data + n_read, sizeof checksum);
    return checksum == XXH64(contents->data, n_read, vulkan_shaders_hash()) ? n_read : 0;
}

/* A cache that cannot be written costs only time, so that is no error. */
static void save_cache(vulkan_pipelines *self) {
    VkDevice device = self->device->handle;
    buffer path = {0}, contents = {0};
    size_t size = 0;
    if (cache_path(&path, self->device) &&
        self->vk->GetPipelineCacheData(device, self->cache, &size, NULL) == VK_SUCCESS &&
        buffer_extend(&contents, size) &&
        self->vk->GetPipelineCacheData(device, self->cache, &size, contents.data) == VK_SUCCESS) {
        const uint64_t checksum = XXH64(contents.data, size, vulkan_shaders_hash());
        buffer_truncate(&contents, size);
        buffer_append(&contents, &checksum, sizeof checksum);
        if (!contents.failed && os_make_parents(path.data, NULL) == GLOAM_OK)
            os_write_file(path.data, contents.data, contents.length, OS_PRIVATE, NULL);
    }
    buffer_free(&path);
    buffer_free(&contents);
}

gloam_status vulkan_pipelines_open(vulkan_pipelines *self, gloam_error *error) {
    VkDevice device = self->device->handle;
    const VkPushConstantRange range = {VK_SHADER_STAGE_COMPUTE_BIT, 0, MAX_PUSHED_BYTES};
    const VkPipelineLayoutCreateInfo layout = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                               .pushConstantRangeCount = 1,
                                               .pPushConstantRanges = &range};
    TRY(vulkan_status(self->vk->CreatePipelineLayout(device, &layout, NULL, &self->layout),
                      "making pipelines", error));
    buffer path = {0}, contents = {0};
    VkPipelineCacheCreateInfo cache = {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO};
    cache.initialDataSize = cache_path(&path, self->device) ? read_cache(&contents, path.data) : 0;
    cache.pInitialData = contents.data;
    const VkResult result = self->vk->CreatePipelineCache(device, &cache, NULL, &self->cache);
    buffer_free(&path);
    buffer_free(&contents);
    return vulkan_status(result, "making pipelines", error);
}

void vulkan_pipelines_close(vulkan_pipelines *self) {
    VkDevice device = self->device->handle;
    if (self->n_compiled > 0)
        save_cache(self);
    for (size_t i = 0; i < self->n_compiled; i++)
        self->vk->DestroyPipeline(device, listed(self)[i].handle, NULL);
    self->vk->DestroyPipelineCache(device, self->cache, NULL);
    self->vk->DestroyPipelineLayout(device, self->layout, NULL);
    buffer_free(&self->listed);
}

/* ---- Compiling ---- */

static int32_t doubled_up_to(int32_t start, size_t least) {
    while ((size_t)start < least)
        start *= 2;
    return start;
}

/* Metal prepares a head with one subgroup. A thread for each value waits for memory only once. */
static size_t threads_for(const launch *wanted) {
    return wanted->kernel == KERNEL_prepare_heads ? MIN(wanted->shared_bytes / sizeof(float), 512)
                                                  : (size_t)wanted->n_threads;
}

/* Sizes are rounded up to powers of two, so that few pipelines serve all launches. */
static pipeline_key key_of(const vulkan_device *device, const launch *wanted) {
    pipeline_key key = {wanted->kernel,
                        {[CONSTANT_SHARED_WORDS] = doubled_up_to(
                             MIN_SHARED_WORDS, wanted->shared_bytes / sizeof(uint32_t)),
                         [CONSTANT_SUBGROUP_SIZE] = device->subgroup_size,
                         [CONSTANT_MATRIX_ROWS] = device->matrices.rows,
                         [CONSTANT_MATRIX_COLUMNS] = device->matrices.columns,
                         [CONSTANT_MATRIX_DEPTH] = device->matrices.depth}};
    memcpy(key.constants, wanted->constants, sizeof wanted->constants);
    int32_t n_threads = doubled_up_to(device->subgroup_size, threads_for(wanted));
    while (n_threads > device->max_threads)
        n_threads /= 2;
    key.constants[CONSTANT_LOCAL_SIZE] = key.constants[CONSTANT_THREADS] = n_threads;
    return key;
}

static VkResult compile(pipeline *made, const vulkan_pipelines *self) {
    const vulkan_device *device = self->device;
    const spirv_module *code = &vulkan_modules[made->key.kernel];
    const VkShaderModuleCreateInfo source = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                             .codeSize = code->bytes, .pCode = code->words};
    VkShaderModule module;
    VkResult result = self->vk->CreateShaderModule(device->handle, &source, NULL, &module);
    if (result != VK_SUCCESS)
        return result;
    VkSpecializationMapEntry entries[N_PIPELINE_CONSTANTS];
    for (uint32_t i = 0; i < N_PIPELINE_CONSTANTS; i++)
        entries[i] = (VkSpecializationMapEntry){i, i * sizeof(int32_t), sizeof(int32_t)};
    const VkSpecializationInfo constants = {COUNT_OF(entries), entries, sizeof made->key.constants,
                                            made->key.constants};
    const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, NULL,
        device->subgroup_size};
    const VkComputePipelineCreateInfo info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  device->can_set_subgroup_size ? &subgroups : NULL,
                  VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                  VK_SHADER_STAGE_COMPUTE_BIT, module, "main", &constants},
        .layout = self->layout};
    result = self->vk->CreateComputePipelines(device->handle, self->cache, 1, &info, NULL,
                                              &made->handle);
    self->vk->DestroyShaderModule(device->handle, module, NULL);
    return result;
}

static const pipeline *find(const vulkan_pipelines *self, const launch *wanted) {
    const pipeline_key key = key_of(self->device, wanted);
    for (size_t i = 0; i < n_listed(self); i++)
        if (memcmp(&listed(self)[i].key, &key, sizeof key) == 0)
            return &listed(self)[i];
    return NULL;
}

bool vulkan_has_pipeline(const vulkan_pipelines *self, const launch *wanted) {
    return find(self, wanted) != NULL;
}

void vulkan_want_pipeline(vulkan_pipelines *self, const launch *wanted) {
    if (!find(self, wanted))
        buffer_append(&self->listed, &(pipeline){.key = key_of(self->device, wanted)},
                      sizeof(pipeline));
}

static void compile_one(void *context, size_t index, int thread) {
    (void)thread;
    const vulkan_pipelines *self = context;
    pipeline *made = &listed(self)[self->n_compiled + index];
    made->result = compile(made, self);
}

void vulkan_compile_wanted(vulkan_pipelines *self) {
    const size_t count = n_listed(self) - self->n_compiled;
    thread_pool *pool = NULL;
    if (count > 1 && pool_open(&pool, self->n_threads, NULL) == GLOAM_OK)
        pool_for(pool, count, compile_one, self);
    else
        for (size_t i = 0; i < count; i++)
            compile_one(self, i, 0);
    pool_close(pool);
    self->n_compiled += count;
}

gloam_status vulkan_pipeline_for(VkPipeline *handle, vulkan_pipelines *self, const launch *wanted,
                                 gloam_error *error) {
    vulkan_want_pipeline(self, wanted);
    vulkan_compile_wanted(self);
    const pipeline *found = find(self, wanted);
    if (!found)
        return FAIL_MEMORY(error);
    const gloam_status status = vulkan_status(found->result, "compiling a shader", error);
    if (status != GLOAM_OK)
        error_prefix(error, "%s", vulkan_kernel_name(wanted->kernel));
    *handle = found->handle;
    return status;
}
