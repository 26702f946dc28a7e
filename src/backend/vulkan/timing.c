#include "backend/vulkan/timing.h"

#include "backend/vulkan/products.h"
#include "base/sizes.h"

VkQueryPool vulkan_start_stopwatch(vulkan_backend *self, size_t n_laps) {
    const VkQueryPoolCreateInfo info = {VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                        .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                        .queryCount = (uint32_t)n_laps + 1};
    VkQueryPool pool = VK_NULL_HANDLE;
    gloam_error error;
    const gloam_status status =
        self->device.timestamp_bits == 0
            ? FAIL(&error, GLOAM_ERROR_UNSUPPORTED, "this Vulkan device cannot time its work")
            : vulkan_status(self->vk.CreateQueryPool(self->device.handle, &info, NULL, &pool),
                            "timing its work", &error);
    vulkan_note(&self->queue, status, &error);
    VkCommandBuffer commands = vulkan_before_transfer(&self->queue);
    if (commands)
        self->vk.CmdResetQueryPool(commands, pool, 0, info.queryCount);
    return pool;
}

void vulkan_mark_lap(vulkan_backend *self, VkQueryPool pool, size_t lap) {
    VkCommandBuffer commands = vulkan_before_dispatch(&self->queue, true, 0);
    if (commands)
        self->vk.CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool,
                                   (uint32_t)lap);
}

void vulkan_end_stopwatch(double *seconds, vulkan_backend *self, VkQueryPool pool, size_t n_laps) {
    vulkan_wait(&self->queue);
    const uint64_t mask = UINT64_MAX >> (64 - MAX(self->device.timestamp_bits, 1));
    for (size_t i = 0; i < n_laps; i++) {
        uint64_t ticks[2] = {0};
        if (self->queue.fault == GLOAM_OK)
            self->vk.GetQueryPoolResults(self->device.handle, pool, (uint32_t)i, 2, sizeof ticks,
                                         ticks, sizeof *ticks, VK_QUERY_RESULT_64_BIT);
        seconds[i] = 1e-9 * self->device.properties.limits.timestampPeriod *
                     (double)((ticks[1] - ticks[0]) & mask);
    }
    self->vk.DestroyQueryPool(self->device.handle, pool, NULL);
}

/* ---- The roofline ---- */

enum {
    READ_BYTES = 512 << 20, /* This is several times the largest cache. */
    N_READERS = 1 << 20,
    N_TILES = 1024,
    TILE_STEPS = 32,
    MAX_SAMPLES = 64
};

static const double SAMPLING_SECONDS = 0.2; /* A GPU's clock rises only under load. */

static double least_seconds(vulkan_backend *self, const launch *measured) {
    double least = INFINITY, total = 0;
    for (int i = 0; i < MAX_SAMPLES && total < SAMPLING_SECONDS; i++) {
        VkQueryPool stopwatch = vulkan_start_stopwatch(self, 1);
        vulkan_mark_lap(self, stopwatch, 0);
        launch_kernel(&(encoding){.device = &self->shaders}, measured);
        vulkan_mark_lap(self, stopwatch, 1);
        double seconds;
        vulkan_end_stopwatch(&seconds, self, stopwatch, 1);
        least = MIN(least, seconds);
        total += seconds;
    }
    return least;
}

gloam_status vulkan_measure_peak(backend *base, peak_rates *peak, gloam_error *error) {
    vulkan_backend *self = (vulkan_backend *)base;
    const tile_shape tile =
        vulkan_tile_for(&(encoding){&self->shaders, .products = self->shaders.products}, INT32_MAX);
    const size_t out_bytes = sizeof(float) * MAX(N_READERS, 4 * N_TILES * tile.n_threads);
    allocation memory;
    TRY(vulkan_allocate(&memory, &self->memory, READ_BYTES + out_bytes, MEMORY_DEVICE, error));
    char *out = memory.address + READ_BYTES;

    const measure_arguments reading = {N_READERS, READ_BYTES / N_READERS / (4 * sizeof(float))};
    peak->bytes_per_s =
        READ_BYTES / least_seconds(self, &(launch){KERNEL_measure_reads, ARGUMENTS(reading),
                                                   BUFFERS(memory.address, out),
                                                   .n_groups = {N_READERS / SMALL_GROUP},
                                                   .n_threads = SMALL_GROUP});
    const measure_arguments multiplying = {.n_steps = TILE_STEPS};
    launch tiles = {KERNEL_measure_tiles, ARGUMENTS(multiplying), BUFFERS(out),
                    .n_groups = {N_TILES}};
    vulkan_shape_tiles(&tiles, &tile);
    peak->flops_per_s = 2.0 * N_TILES * TILE_STEPS * tile.rows * tile.columns * tile.depth /
                        least_seconds(self, &tiles);
    vulkan_release(&self->memory, memory.address);
    return vulkan_report(&self->queue, error);
}
