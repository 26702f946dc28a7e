/* Vulkan's host code, within the limits of other devices, and the tiny models on it. */
#include <stdlib.h>
#include <string.h>

#include "backend/open.h"
#include "backend/vulkan/products.h"
#include "base/sizes.h"
#include "check/cases.h"
#include "check/check.h"
#include "ops/table.h"
#include "support/rig.h"
#include "support/scratch.h"

static vulkan_backend *open_vulkan(void) {
    backend *device;
    gloam_error error;
    assert_ok(backend_open(&device, NULL, "vulkan", &(backend_options){0}, &error), &error);
    return (vulkan_backend *)device;
}

static void close_vulkan(vulkan_backend *self) {
    self->shaders.base.close(&self->shaders.base);
}

static void print_line(void *context, const char *line) {
    (void)context;
    print_message("%s\n", line);
}

static void assert_passes(vulkan_backend *self, check_filter filter) {
    check_report report = {.print = print_line};
    gloam_error error;
    assert_ok(check_kernels(&report, &self->shaders.base, &filter, &error), &error);
    assert_int_equal(report.n_failed, 0);
    assert_true(report.n_passed > 0);
}

/* ---- Devices ---- */

static void auto_never_takes_software(void **state) {
    (void)state;
    vulkan_backend *named = open_vulkan();
    const bool is_software = named->device.is_software;
    close_vulkan(named);
    backend *chosen;
    gloam_error error;
    assert_ok(backend_open(&chosen, NULL, "auto", &(backend_options){.n_threads = 1}, &error),
              &error);
    assert_int_equal(chosen->host_memory, is_software);
    chosen->close(chosen);
}

/* What the device claims to be. It is an AMD part if it has compute units. */
static struct {
    vulkan_api real;
    const char *name;
    uint32_t n_compute_units;
    bool varies_subgroups;
} disguise;

static VKAPI_ATTR void VKAPI_CALL disguise_kind(VkPhysicalDevice device,
                                                VkPhysicalDeviceProperties *found) {
    disguise.real.GetPhysicalDeviceProperties(device, found);
    found->deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    snprintf(found->deviceName, sizeof found->deviceName, "%s", disguise.name);
}

static VKAPI_ATTR VkResult VKAPI_CALL disguise_extensions(VkPhysicalDevice device,
                                                          const char *layer, uint32_t *count,
                                                          VkExtensionProperties *found) {
    (void)device, (void)layer;
    *count = disguise.n_compute_units > 0;
    if (found && *count)
        *found = (VkExtensionProperties){VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME, 1};
    return VK_SUCCESS;
}

static VKAPI_ATTR void VKAPI_CALL disguise_cores(VkPhysicalDevice device,
                                                 VkPhysicalDeviceProperties2 *found) {
    VkBaseOutStructure *next = found->pNext;
    if (next->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD) {
        VkPhysicalDeviceShaderCoreProperties2AMD *cores = found->pNext;
        cores->activeComputeUnitCount = disguise.n_compute_units;
        return;
    }
    disguise.real.GetPhysicalDeviceProperties2(device, found);
    for (; next && disguise.varies_subgroups; next = next->pNext)
        if (next->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES) {
            VkPhysicalDeviceVulkan13Properties *v13 = (void *)next;
            v13->requiredSubgroupSizeStages = 0;
            v13->maxSubgroupSize *= 2;
        }
}

static gloam_status open_disguised(const char *name, uint32_t n_compute_units, bool is_automatic,
                                   gloam_error *error) {
    vulkan_api vk = {0};
    assert_ok(vulkan_api_open(&vk, error), error);
    disguise.real = vk;
    disguise.name = name;
    disguise.n_compute_units = n_compute_units;
    vk.GetPhysicalDeviceProperties = disguise_kind;
    vk.GetPhysicalDeviceProperties2 = disguise_cores;
    vk.EnumerateDeviceExtensionProperties = disguise_extensions;
    vulkan_device device;
    const gloam_status status =
        vulkan_device_open(&device, &vk, &(backend_options){.needs_gpu = is_automatic}, error);
    if (status == GLOAM_OK)
        vk.DestroyDevice(device.handle, NULL);
    vulkan_api_close(&vk);
    return status;
}

static void auto_passes_over_the_smallest_graphics(void **state) {
    (void)state;
    gloam_error error;
    assert_int_equal(open_disguised("AMD Radeon Graphics", 2, true, &error),
                     GLOAM_ERROR_UNSUPPORTED);
    assert_fails_with(open_disguised("Intel(R) UHD Graphics 770", 0, true, &error), &error,
                      "slower than the CPU");
    assert_ok(open_disguised("AMD Radeon Graphics", 2, false, &error), &error);
    assert_ok(open_disguised("AMD Radeon Graphics", 40, true, &error), &error);
    assert_ok(open_disguised("Intel(R) Arc(TM) Graphics", 0, true, &error), &error);
}

static void subgroups_of_an_unknown_size_are_refused(void **state) {
    (void)state;
    gloam_error error;
    disguise.varies_subgroups = true;
    const gloam_status status = open_disguised("GPU", 0, false, &error);
    disguise.varies_subgroups = false;
    assert_fails_with(status, &error, "subgroups of a known size");
}

static void devices_are_listed_and_chosen_by_name(void **state) {
    (void)state;
    buffer lines = {0};
    backend_list_devices(&lines);
    backend *device;
    gloam_error error;
    assert_ok(backend_open(&device, NULL, "Vulkan0", &(backend_options){0}, &error), &error);
    const char *line = strstr(buffer_text(&lines), "vulkan0");
    assert_true(line && strstr(line, device->device));
    device->close(device);
    buffer_free(&lines);
    assert_fails_with(backend_open(&device, NULL, "vulkan99", &(backend_options){0}, &error),
                      &error, "there is no device vulkan99");
    assert_fails_with(backend_open(&device, NULL, "vulkan0x", &(backend_options){0}, &error),
                      &error, "unknown back end");
}

static VKAPI_ATTR VkResult VKAPI_CALL lose_device(VkQueue queue, uint32_t count,
                                                  const VkSubmitInfo *submits, VkFence fence) {
    (void)queue, (void)count, (void)submits, (void)fence;
    return VK_ERROR_DEVICE_LOST;
}

static void a_lost_device_stays_an_error(void **state) {
    (void)state;
    vulkan_backend *self = open_vulkan();
    backend *device = &self->shaders.base;
    gloam_error error;
    void *address;
    int32_t value = 7;
    assert_ok(device->allocate(device, &address, sizeof value, &error), &error);
    self->vk.QueueSubmit = lose_device;
    device->write(device, address, &value, sizeof value);
    assert_fails_with(device->read(device, &value, address, sizeof value, &error), &error,
                      "device was lost");
    assert_fails_with(device->finish(device, &error), &error, "device was lost");
    device->release(device, address);
    close_vulkan(self);
}

/* A dispatch of 60 GFLOP shares a submission only with one that it overlaps. */
static void long_work_is_cut_into_submissions(void **state) {
    (void)state;
    vulkan_backend *self = open_vulkan();
    vulkan_wait(&self->queue);
    const uint64_t before = self->queue.last_ticket;
    for (int i = 0; i < 6; i++)
        assert_non_null(vulkan_before_dispatch(&self->queue, i == 1, 6e10));
    vulkan_wait(&self->queue);
    assert_int_equal(self->queue.last_ticket - before, 5);
    close_vulkan(self);
}

/* ---- Pipelines ---- */

static PFN_vkCreatePipelineCache create_cache;
static size_t restored_bytes;

static VKAPI_ATTR VkResult VKAPI_CALL note_restored_bytes(VkDevice device,
                                                          const VkPipelineCacheCreateInfo *info,
                                                          const VkAllocationCallbacks *allocator,
                                                          VkPipelineCache *cache) {
    restored_bytes = info->initialDataSize;
    return create_cache(device, info, allocator, cache);
}

static size_t bytes_restored_on_reopening(vulkan_backend *self) {
    gloam_error error;
    vulkan_pipelines_close(&self->pipelines);
    self->pipelines = (vulkan_pipelines){&self->vk, .device = &self->device};
    assert_ok(vulkan_pipelines_open(&self->pipelines, &error), &error);
    return restored_bytes;
}

static void pipelines_are_kept_on_disk_unless_damaged(void **state) {
    (void)state;
    vulkan_backend *self = open_vulkan();
    create_cache = self->vk.CreatePipelineCache;
    self->vk.CreatePipelineCache = note_restored_bytes;
    setenv("XDG_CACHE_HOME", scratch_path("").text, true);
    assert_int_equal(bytes_restored_on_reopening(self), 0);

    VkPipeline pipeline;
    gloam_error error;
    assert_ok(vulkan_pipeline_for(&pipeline, &self->pipelines,
                                  &(launch){.kernel = KERNEL_add_slots}, &error),
              &error);
    assert_true(bytes_restored_on_reopening(self) > 0);

    char name[64];
    snprintf(name, sizeof name, "gloam/vulkan/%04x-%04x-%d.pipelines",
             self->device.properties.vendorID, self->device.properties.deviceID,
             (int)self->device.driver_id);
    scratch_write_at(name, 20, "damage", 6);
    assert_int_equal(bytes_restored_on_reopening(self), 0);
    close_vulkan(self);
}

/* These are what tile.glsl assumes. */
static void assert_tile_is_sound(tile_shape t, int32_t subgroup_size) {
    const int32_t row_lanes = t.n_threads / t.slice_rows;
    assert_int_equal(t.n_threads % subgroup_size, 0);
    assert_in_range(row_lanes, 1, subgroup_size);
    assert_int_equal(t.columns % (4 * row_lanes), 0);
    assert_int_equal(t.n_threads % (t.depth / SUBBLOCK_WEIGHTS), 0);
    assert_true(sizeof(uint16_t) * (t.rows + t.columns) * (t.depth + 8) <= 32768);
}

static void tiles_suit_amd_and_intel(void **state) {
    (void)state;
    static const struct {
        int32_t subgroup_size;
        matrix_shape matrices;
    } cards[] = {{64, {16, 16, 16}}, {32, {16, 16, 16}}, {32, {8, 16, 16}},
                 {16, {8, 8, 16}},   {64, {0}},          {8, {0}}};
    for (size_t i = 0; i < COUNT_OF(cards); i++) {
        vulkan_backend self = {
            .device = {.subgroup_size = cards[i].subgroup_size, .matrices = cards[i].matrices}};
        self.device.properties.limits.maxComputeSharedMemorySize = 32768;
        const encoding e = {&self.shaders, .products = &(vulkan_kernels){.is_plain = false}.base};
        for (int32_t n_rows = 1; n_rows <= 256; n_rows *= 2)
            assert_tile_is_sound(vulkan_tile_for(&e, n_rows), cards[i].subgroup_size);
        assert_tile_is_sound(vulkan_index_tile(&e), cards[i].subgroup_size);
    }
}

static int32_t longest_axis;

static void note_axes(shader_backend *device, const launch *wanted, bool overlaps) {
    (void)device, (void)overlaps;
    for (size_t i = 0; i < COUNT_OF(wanted->n_groups); i++)
        longest_axis = MAX(longest_axis, wanted->n_groups[i]);
}

/* GLM-5.2 has 65,536 queries in 1,024 rows, and a rotated cache joins each of them. */
static void attention_fits_the_smallest_grid(void **state) {
    (void)state;
    enum { MOST_GROUPS = 65535 };
    vulkan_backend *self = open_vulkan();
    vulkan_backend dry = *self;
    dry.device.is_software = false;
    dry.device.properties.limits.maxComputeWorkGroupCount[0] = MOST_GROUPS;
    dry.shaders.dispatch = note_axes;
    dry.shaders.scratch = &dry;
    dry.shaders.scratch_bytes = SIZE_MAX;
    for (int32_t n_rows = 512; n_rows <= 4096; n_rows *= 2) {
        const case_rows rows = {PASS_PREFILL, n_rows, 1, 0};
        op o = shape_attend(rows, GLM52_ATTENTION, TYPE_Q4_0, TYPE_Q8_0).shape;
        op_places(&o)->max_length = n_rows;
        encode_attend(&(encoding){&dry.shaders, &o, .products = dry.shaders.products});
    }
    close_vulkan(self);
    assert_in_range(longest_axis, 1, MOST_GROUPS);
}

/* A software device gets a GPU's shapes here, and the validation layers check their size. */
static void real_shapes_fit_32_kb(void **state) {
    (void)state;
    vulkan_backend *self = open_vulkan();
    self->device.is_software = false;
    self->device.properties.limits.maxComputeSharedMemorySize = 32768;
    assert_passes(self, (check_filter){"project", .words = "rows=9 Q4_K:5120>2048"});
    assert_passes(self, (check_filter){"project", .words = "rows=300 Q4_K:768>5120"});
    assert_passes(self, (check_filter){"experts", .words = "decode rows=1 width=2048 slots=4"});
    assert_passes(self, (check_filter){"route", .words = "decode rows=9 width=6144"});
    close_vulkan(self);
}

/* ---- Memory ---- */

static PFN_vkGetPhysicalDeviceMemoryProperties2 read_heaps;

static VKAPI_ATTR void VKAPI_CALL leave_a_megabyte(VkPhysicalDevice device,
                                                   VkPhysicalDeviceMemoryProperties2 *found) {
    read_heaps(device, found);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT *budget = found->pNext;
    for (size_t i = 0; i < VK_MAX_MEMORY_HEAPS; i++)
        budget->heapBudget[i] = budget->heapUsage[i] + (1 << 20);
}

static void no_allocation_passes_the_budget(void **state) {
    (void)state;
    vulkan_backend *self = open_vulkan();
    backend *device = &self->shaders.base;
    assert_true(self->device.has_budget);
    read_heaps = self->vk.GetPhysicalDeviceMemoryProperties2;
    self->vk.GetPhysicalDeviceMemoryProperties2 = leave_a_megabyte;
    assert_int_equal(device->free_bytes(device), 1 << 20);
    void *address;
    gloam_error error;
    assert_fails_with(device->allocate(device, &address, 2 << 20, &error), &error, "cannot take");
    assert_ok(device->allocate(device, &address, 1 << 19, &error), &error);
    close_vulkan(self);
}

static void shared_memory_is_written_without_staging(void **state) {
    (void)state;
    vulkan_backend *self = open_vulkan();
    backend *device = &self->shaders.base;
    self->device.is_unified = true;
    const float values[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    const size_t staged_before = self->queue.staging.used_bytes;
    matrix uploaded;
    gloam_error error;
    assert_ok(
        device->upload(device, &uploaded, &(matrix){values, TYPE_F32, 8, 1, .n_planes = 1}, &error),
        &error);
    assert_int_equal(self->queue.staging.used_bytes, staged_before);
    assert_memory_equal(vulkan_allocation_at(&self->memory, uploaded.data)->mapped, values,
                        sizeof values);
    close_vulkan(self);
}

static void transfers_larger_than_the_staging_memory_arrive(void **state) {
    (void)state;
    enum { N_WORDS = 5 * MAX_STAGED_BYTES / 8 + 3 };
    const size_t bytes = N_WORDS * sizeof(uint32_t);
    vulkan_backend *self = open_vulkan();
    backend *device = &self->shaders.base;
    uint32_t *words = test_malloc(bytes);
    for (uint32_t i = 0; i < N_WORDS; i++)
        words[i] = i;
    gloam_error error;
    void *address;
    assert_ok(device->allocate(device, &address, bytes, &error), &error);
    device->write(device, address, words, bytes);
    memset(words, 0, bytes);
    assert_ok(device->read(device, words, address, bytes, &error), &error);
    uint32_t n_right = 0;
    while (n_right < N_WORDS && words[n_right] == n_right)
        n_right++;
    assert_int_equal(n_right, N_WORDS);
    test_free(words);
    close_vulkan(self);
}

/* The routed matrices have 295 KB each. They also pass through staging memory, as on a card. */
static void a_matrix_larger_than_a_buffer_is_divided(void **state) {
    (void)state;
    vulkan_backend *self = open_vulkan();
    backend *device = &self->shaders.base;
    gloam_error error;
    assert_ok(device->reserve(device, 4 << 20, &error), &error);
    self->device.max_allocation_bytes = 240 << 10;
    self->device.is_unified = false;
    const size_t before = self->memory.allocations.length;
    assert_passes(
        self, (check_filter){"experts", "plain", "width=512 routed=Q4_K/Q4_K/Q4_K", .small = true});
    assert_true(self->memory.allocations.length == before);
    void *address;
    assert_fails_with(device->allocate(device, &address, 1 << 20, &error), &error,
                      "allows at most");
    close_vulkan(self);
}

/* ---- Models ---- */

/* The CPU rounds its inputs to 8 bits, and a lost expert would move a logit by several units. */
static void a_split_gives_the_reference_logits(void **state) {
    enum { N_PROMPT = 150, N_STEPS = 2 };
    rig *self = rig_of(state);
    const size_t n_logits = self->model->config.n_vocabulary;
    rig_start(self, (engine_options){.backend = "ref"});
    float *expected =
        rig_logits(self, self->sequence, self->text, N_PROMPT + N_STEPS, PASS_PREFILL);
    rig_start(self, (engine_options){.n_absent_experts = 5});
    rig_prefill(self, self->sequence, self->text, N_PROMPT);
    const split_counts prompt = engine_split_counts(self->engine);
    float *logits = rig_logits(self, self->sequence, self->text + N_PROMPT, N_STEPS, PASS_DECODE);
    const float worst =
        largest_difference(logits, expected + N_PROMPT * n_logits, N_STEPS * n_logits);
    free(logits);
    free(expected);
    print_message("logits differ by at most %g; the CPU computed %d of %d\n", worst,
                  (int)prompt.n_computed_uses, (int)prompt.n_absent_uses);
    assert_true(worst < 0.3F);
    /* Some of the prompt's absent experts were sent, and the CPU computed all of the steps'. */
    const split_counts all = engine_split_counts(self->engine);
    assert_true(prompt.n_computed_uses < prompt.n_absent_uses);
    assert_true(all.n_computed_uses > prompt.n_computed_uses);
    assert_int_equal(all.n_computed_uses - prompt.n_computed_uses,
                     all.n_absent_uses - prompt.n_absent_uses);
}

/* The prompt is longer than the indexer's top_k, so every step selects. */
static void the_golden_answer_is_drafted(void **state) {
    enum { N_TOKENS = 8 };
    rig *self = rig_of(state);
    const golden_case alice = golden_case_named(&self->golden, "alice");
    int32_t answer[N_TOKENS] = {0};
    rig_start(self, (engine_options){.draft = 2});
    const runtime_request *run = rig_generate(
        answer, self, (rig_request){alice.tokens, alice.n_prompt, .max_tokens = N_TOKENS});
    assert_memory_equal(answer, alice.tokens + alice.n_prompt, sizeof answer);
    assert_true(run->n_accepted > N_TOKENS / 4);
}

/* The arguments are patterns of the tests to run, and of those to skip. */
int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(auto_never_takes_software),
        cmocka_unit_test(auto_passes_over_the_smallest_graphics),
        cmocka_unit_test(subgroups_of_an_unknown_size_are_refused),
        cmocka_unit_test(devices_are_listed_and_chosen_by_name),
        cmocka_unit_test(a_lost_device_stays_an_error),
        cmocka_unit_test(long_work_is_cut_into_submissions),
        cmocka_unit_test(tiles_suit_amd_and_intel),
        cmocka_unit_test(attention_fits_the_smallest_grid),
        cmocka_unit_test(no_allocation_passes_the_budget),
        cmocka_unit_test(shared_memory_is_written_without_staging),
        cmocka_unit_test(transfers_larger_than_the_staging_memory_arrive),
        cmocka_unit_test(a_matrix_larger_than_a_buffer_is_divided),
        ON(the_golden_answer_is_drafted, "vulkan", TINY_DSA),
        ON(a_split_gives_the_reference_logits, "vulkan", TINY_FLASH),
        cmocka_unit_test(real_shapes_fit_32_kb),
        scratch_test(pipelines_are_kept_on_disk_unless_damaged)};
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    if (argc > 2)
        cmocka_set_skip_filter(argv[2]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
