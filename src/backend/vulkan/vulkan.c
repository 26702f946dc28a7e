/* The Vulkan back end: running programs, and opening and closing. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/vulkan/split.h"
#include "backend/vulkan/timing.h"
#include "backend/vulkan/variants.h"
#include "base/random.h"
#include "base/sizes.h"

enum {
    MAX_ARGUMENT_BYTES = 256,
    ALLOCATION_GRANULE = 64 << 10, /* Drivers round allocations up to about this. */
    DRIVER_BYTES = 256 << 20
};

static vulkan_backend *self_of(backend *base) {
    return (vulkan_backend *)base;
}

/* ---- Compiling ahead ---- */

/* A copy of the back end that lists pipelines instead of dispatching them. */
typedef struct {
    vulkan_backend copy;
    vulkan_pipelines *pipelines;
} pipeline_lister;

static void list_pipeline(shader_backend *base, const launch *wanted, bool overlaps) {
    (void)overlaps;
    vulkan_want_pipeline(((pipeline_lister *)base)->pipelines, wanted);
}

static void submit_nothing(shader_backend *base) {
    (void)base;
}

/* Compiles all that a program lacks at once, on every core. It follows none of its pointers. */
static void compile_ahead(vulkan_backend *self, const program *list) {
    pipeline_lister lister = {*self, &self->pipelines};
    shader_backend *shaders = &lister.copy.shaders;
    shaders->dispatch = list_pipeline;
    shaders->submit = submit_nothing;
    shaders->scratch = &lister;
    shaders->scratch_bytes = SIZE_MAX;
    for (const op *o = list->ops; o < list->ops + list->n_ops; o++)
        o->variant->run(&shaders->base, o);
    vulkan_compile_wanted(&self->pipelines);
}

/* ---- Dispatching ---- */

/* Lays out the push constants as shaders/common.glsl describes, and returns their size. */
static size_t pack_arguments(char packed[MAX_ARGUMENT_BYTES], vulkan_backend *self,
                             const launch *wanted) {
    const size_t pointer = sizeof(void *), buffer_bytes = wanted->n_buffers * pointer;
    const size_t bytes = pointer + buffer_bytes + wanted->argument_bytes;
    assert(bytes <= MAX_ARGUMENT_BYTES);
    memcpy(packed, &self->weights.codebooks, pointer);
    memcpy(packed + pointer, wanted->buffers, buffer_bytes);
    memcpy(packed + pointer + buffer_bytes, wanted->arguments, wanted->argument_bytes);
    if (bytes <= MAX_PUSHED_BYTES)
        return bytes;
    const void *block = vulkan_keep_arguments(&self->queue, packed + pointer, bytes - pointer);
    memcpy(packed + pointer, &block, pointer);
    return 2 * pointer;
}

static gloam_status check_grid(const vulkan_backend *self, const launch *wanted,
                               gloam_error *error) {
    const uint32_t *limits = self->device.properties.limits.maxComputeWorkGroupCount;
    for (size_t i = 0; i < COUNT_OF(wanted->n_groups); i++)
        if ((uint32_t)wanted->n_groups[i] > limits[i])
            return FAIL(error, GLOAM_ERROR_UNSUPPORTED,
                        "%s needs %d workgroups in a row, and the device allows %u: use a smaller "
                        "--ubatch-size",
                        vulkan_kernel_name(wanted->kernel), wanted->n_groups[i], limits[i]);
    return GLOAM_OK;
}

static void dispatch(shader_backend *base, const launch *wanted, bool overlaps) {
    vulkan_backend *self = self_of(&base->base);
    VkPipeline pipeline;
    gloam_error error;
    if (self->encoded && !vulkan_has_pipeline(&self->pipelines, wanted))
        compile_ahead(self, self->encoded);
    if (!vulkan_note(&self->queue, check_grid(self, wanted, &error), &error) ||
        !vulkan_note(&self->queue, vulkan_pipeline_for(&pipeline, &self->pipelines, wanted, &error),
                     &error))
        return;
    char packed[MAX_ARGUMENT_BYTES];
    const size_t bytes = pack_arguments(packed, self, wanted);
    VkCommandBuffer commands = vulkan_before_dispatch(&self->queue, overlaps, wanted->flops);
    if (!commands)
        return;
    self->vk.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    self->vk.CmdPushConstants(commands, self->pipelines.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                              (uint32_t)bytes, packed);
    self->vk.CmdDispatch(commands, MAX(wanted->n_groups[0], 1), MAX(wanted->n_groups[1], 1),
                         MAX(wanted->n_groups[2], 1));
}

static void submit(shader_backend *base) {
    vulkan_submit(&self_of(&base->base)->queue);
}

/* ---- Programs ---- */

typedef struct {
    recording commands;
    const void *scratch; /* The commands hold addresses within it. */
} recorded_program;

static bool needs_host(const vulkan_backend *self, const program *list) {
    for (size_t i = 0; i < list->n_ops; i++)
        if (vulkan_is_split(self, &list->ops[i]))
            return true;
    return false;
}

/* The stopwatch may be null. */
static void encode(vulkan_backend *self, const program *list, VkQueryPool stopwatch) {
    self->encoded = list;
    for (size_t i = 0; i < list->n_ops; i++) {
        const op *o = &list->ops[i];
        if (stopwatch)
            vulkan_mark_lap(self, stopwatch, i);
        if (vulkan_is_split(self, o))
            vulkan_run_split(self, o);
        else
            o->variant->run(&self->shaders.base, o);
        self->follows_router = o->kind == OP_ROUTE && o->pass == PASS_DECODE &&
                               i + 1 < list->n_ops && !vulkan_is_split(self, o + 1);
    }
    if (stopwatch)
        vulkan_mark_lap(self, stopwatch, list->n_ops);
    self->encoded = NULL;
}

static void record(recording *commands, vulkan_backend *self, const program *list,
                   VkQueryPool stopwatch) {
    vulkan_start_recording(&self->queue, commands);
    encode(self, list, stopwatch);
    vulkan_end_recording(&self->queue);
}

static void forget(backend *base, program *list) {
    recorded_program *recorded = list->recording;
    if (recorded)
        vulkan_forget(&self_of(base)->queue, &recorded->commands);
    free(recorded);
    list->recording = NULL;
}

/* A recording that met a failure lacks commands, so it is dropped. */
static void record_if_replayed(vulkan_backend *self, program *list) {
    backend *base = &self->shaders.base;
    recorded_program *recorded = list->recording;
    if (recorded && recorded->scratch == self->shaders.scratch)
        return;
    forget(base, list);
    if (!list->replayed || needs_host(self, list) || !(recorded = calloc(1, sizeof *recorded)))
        return;
    recorded->scratch = self->shaders.scratch;
    list->recording = recorded;
    record(&recorded->commands, self, list, VK_NULL_HANDLE);
    if (self->queue.fault != GLOAM_OK)
        forget(base, list);
}

static void prepare(backend *base, program *list) {
    if (list->replayed)
        record_if_replayed(self_of(base), list);
    else
        compile_ahead(self_of(base), list);
}

/* The program is recorded first if it can be, so that the device never waits for the host. */
static void run_timed(vulkan_backend *self, const program *list, double *seconds) {
    VkQueryPool stopwatch = vulkan_start_stopwatch(self, list->n_ops);
    recording commands = {0};
    if (needs_host(self, list))
        encode(self, list, stopwatch);
    else
        record(&commands, self, list, stopwatch);
    vulkan_replay(&self->queue, &commands);
    vulkan_end_stopwatch(seconds, self, stopwatch, list->n_ops);
    vulkan_forget(&self->queue, &commands);
}

static void run(backend *base, program *list, double *seconds) {
    vulkan_backend *self = self_of(base);
    if (!seconds)
        record_if_replayed(self, list);
    if (seconds)
        run_timed(self, list, seconds);
    else if (list->recording)
        vulkan_replay(&self->queue, &((recorded_program *)list->recording)->commands);
    else
        encode(self, list, VK_NULL_HANDLE);
    vulkan_submit(&self->queue);
}

/* ---- Memory ---- */

static size_t free_bytes(backend *base) {
    return vulkan_free_bytes(&self_of(base)->memory);
}

static gloam_status allocate(backend *base, void **address, size_t bytes, gloam_error *error) {
    allocation made;
    TRY(vulkan_allocate(&made, &self_of(base)->memory, bytes, MEMORY_DEVICE, error));
    *address = made.address;
    return GLOAM_OK;
}

static void release(backend *base, void *address) {
    vulkan_wait(&self_of(base)->queue);
    vulkan_release(&self_of(base)->memory, address);
}

static gloam_status reserve(backend *base, size_t bytes, gloam_error *error) {
    shader_backend *shaders = &self_of(base)->shaders;
    if (bytes <= shaders->scratch_bytes)
        return GLOAM_OK;
    release(base, shaders->scratch);
    shaders->scratch = NULL;
    shaders->scratch_bytes = 0;
    TRY(allocate(base, &shaders->scratch, bytes, error));
    shaders->scratch_bytes = bytes;
    return GLOAM_OK;
}

static gloam_status upload(backend *base, matrix *uploaded, const matrix *host,
                           gloam_error *error) {
    return vulkan_upload(&self_of(base)->weights, uploaded, host, error);
}

static void discard(backend *base, matrix *uploaded) {
    vulkan_discard(&self_of(base)->weights, uploaded);
    *uploaded = (matrix){0};
}

static size_t upload_bytes(const backend *base, const matrix *host) {
    (void)base;
    const size_t bytes = vulkan_plane_bytes(host) * host->n_planes;
    return bytes < ALLOCATION_GRANULE ? bytes : ROUND_UP(bytes, ALLOCATION_GRANULE);
}

static void write_bytes(backend *base, void *address, const void *from, size_t bytes) {
    vulkan_write(&self_of(base)->queue, address, from, bytes);
}

static void copy_bytes(backend *base, void *to, const void *from, size_t bytes) {
    vulkan_copy(&self_of(base)->queue, to, from, bytes);
}

static gloam_status read_bytes(backend *base, void *to, const void *address, size_t bytes,
                               gloam_error *error) {
    return vulkan_read(&self_of(base)->queue, to, address, bytes, error);
}

static gloam_status finish(backend *base, gloam_error *error) {
    return vulkan_report(&self_of(base)->queue, error);
}

/* ---- Opening and closing ---- */

static void close_backend(backend *base) {
    vulkan_backend *self = self_of(base);
    if (self->device.handle) {
        vulkan_queue_close(&self->queue);
        vulkan_stop_split(self);
        vulkan_weights_close(&self->weights);
        vulkan_pipelines_close(&self->pipelines);
        vulkan_release_all(&self->memory);
        self->vk.DestroyDevice(self->device.handle, NULL);
    }
    vulkan_api_close(&self->vk);
    free(self);
}

/* Only NVIDIA's driver and lavapipe have run the shaders, so any other is tested before its use. */
static uint64_t self_test_key(const vulkan_device *device) {
    const bool is_known = device->driver_id == VK_DRIVER_ID_NVIDIA_PROPRIETARY ||
                          device->driver_id == VK_DRIVER_ID_MESA_LLVMPIPE;
    return is_known ? 0
                    : random_hash(vulkan_shaders_hash() + device->properties.driverVersion,
                                  device->driver);
}

static void describe(vulkan_backend *self) {
    const vulkan_device *device = &self->device;
    backend *base = &self->shaders.base;
    *base = (backend){.name = "vulkan",
                      .n_devices = device->n_devices,
                      .prefill_rows = device->matrices.rows == 0 ? 1024
                                      : device->is_unified       ? 2048
                                                                 : 4096,
                      .decode_rows = DECODE_ROWS,
                      .driver_bytes = DRIVER_BYTES,
                      .most_allocation_bytes =
                          device->is_unified ? vulkan_free_bytes(&self->memory) : 0,
                      .max_buffer_bytes = device->max_allocation_bytes,
                      .self_test_key = self_test_key(device),
                      .close = close_backend,
                      .free_bytes = free_bytes,
                      .allocate = allocate,
                      .release = release,
                      .upload = upload,
                      .discard = discard,
                      .upload_bytes = upload_bytes,
                      .reserve = reserve,
                      .write = write_bytes,
                      .copy = copy_bytes,
                      .run = run,
                      .prepare = prepare,
                      .read = read_bytes,
                      .finish = finish,
                      .forget = forget,
                      .measure_peak = vulkan_measure_peak,
                      .split_cost = vulkan_split_cost,
                      .start_split = vulkan_start_split};
    snprintf(base->device, sizeof base->device, "%.127s", device->properties.deviceName);
    snprintf(base->driver, sizeof base->driver, "%.127s", device->driver);
    memcpy(base->card, device->uuid, sizeof base->card);
    self->shaders.dispatch = dispatch;
    self->shaders.submit = submit;
    vulkan_list_variants(self);
}

static gloam_status open_parts(vulkan_backend *self, const backend_options *options,
                               gloam_error *error) {
    self->memory = (vulkan_memory){&self->vk, .device = &self->device};
    self->queue = (vulkan_queue){&self->vk, &self->device, .memory = &self->memory};
    self->pipelines = (vulkan_pipelines){&self->vk, &self->device, .n_threads = options->n_threads};
    self->weights = (vulkan_weights){&self->queue, .n_threads = options->n_threads};
    TRY(vulkan_api_open(&self->vk, error));
    TRY(vulkan_device_open(&self->device, &self->vk, options, error));
    TRY(vulkan_queue_open(&self->queue, error));
    TRY(vulkan_pipelines_open(&self->pipelines, error));
    static const int32_t zeros[DECODE_ROWS];
    TRY(allocate(&self->shaders.base, (void **)&self->router, sizeof *self->router, error));
    vulkan_write(&self->queue, self->router->counters, zeros, sizeof zeros);
    return vulkan_weights_open(&self->weights, error);
}

gloam_status vulkan_open(backend **opened, const backend_options *options, gloam_error *error) {
    vulkan_backend *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    const gloam_status status = open_parts(self, options, error);
    if (status != GLOAM_OK) {
        close_backend(&self->shaders.base);
        return status;
    }
    describe(self);
    *opened = &self->shaders.base;
    return GLOAM_OK;
}
