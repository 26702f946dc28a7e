#include "backend/vulkan/queue.h"

#include <assert.h>
#include <string.h>

#include "base/os/clock.h"
#include "base/sizes.h"

enum { ARGUMENT_RING_BYTES = 1 << 20, ARGUMENT_BLOCK_BYTES = 64 << 10, RING_ALIGNMENT = 64 };

/* A desktop resets a GPU after two seconds on one submission. The slowest integrated GPUs need a
 * quarter of a second for this much. */
static const double MAX_SUBMISSION_FLOPS = 1e11;
static const double MAX_POLLING_SECONDS = 0.02;

/* ---- Failures ---- */

bool vulkan_note(vulkan_queue *self, gloam_status status, const gloam_error *error) {
    if (self->fault == GLOAM_OK && status != GLOAM_OK) {
        self->fault = status;
        self->fault_error = *error;
    }
    return self->fault == GLOAM_OK;
}

static bool succeeds(vulkan_queue *self, VkResult result, const char *doing) {
    if (result == VK_SUCCESS)
        return true;
    if (result == VK_ERROR_DEVICE_LOST && !self->is_lost) {
        self->is_lost = true;
        self->fault = GLOAM_OK; /* The loss matters more than any earlier failure. */
    }
    gloam_error error;
    vulkan_note(self, vulkan_status(result, doing, &error), &error);
    return false;
}

/* ---- Submissions ---- */

/* Waking a thread takes about 100 us, so the host first polls for as long as a decode step lasts.
 * An integrated GPU would lose the power that this takes. */
static void poll_briefly(const vulkan_queue *self, uint64_t ticket) {
    const double deadline = clock_seconds() + MAX_POLLING_SECONDS;
    uint64_t ended = 0;
    while (!self->device->is_unified && ended < ticket && clock_seconds() < deadline &&
           self->vk->GetSemaphoreCounterValue(self->device->handle, self->timeline, &ended) ==
               VK_SUCCESS) {
    }
}

static void await(vulkan_queue *self, uint64_t ticket) {
    if (ticket <= self->ended_ticket || self->is_lost)
        return;
    poll_briefly(self, ticket);
    const VkSemaphoreWaitInfo info = {VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, .semaphoreCount = 1,
                                      .pSemaphores = &self->timeline, .pValues = &ticket};
    if (succeeds(self, self->vk->WaitSemaphores(self->device->handle, &info, UINT64_MAX),
                 "running its work"))
        self->ended_ticket = ticket;
}

static void send(vulkan_queue *self, VkCommandBuffer commands) {
    const uint64_t ticket = self->last_ticket + 1;
    const VkTimelineSemaphoreSubmitInfo values = {VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                                  .signalSemaphoreValueCount = 1,
                                                  .pSignalSemaphoreValues = &ticket};
    const VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO, &values,
                               .commandBufferCount = 1,       .pCommandBuffers = &commands,
                               .signalSemaphoreCount = 1,     .pSignalSemaphores = &self->timeline};
    if (self->fault == GLOAM_OK &&
        succeeds(self, self->vk->QueueSubmit(self->device->queue, 1, &info, VK_NULL_HANDLE),
                 "taking work"))
        self->last_ticket = ticket;
}

static void add_barrier(vulkan_queue *self, VkPipelineStageFlags before, VkAccessFlags written,
                        VkPipelineStageFlags after, VkAccessFlags used) {
    const VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, written, used};
    self->vk->CmdPipelineBarrier(self->open, before, after, 0, 1, &barrier, 0, NULL, 0, NULL);
}

static void wait_for_everything(vulkan_queue *self, VkPipelineStageFlags after,
                                VkAccessFlags used) {
    add_barrier(self, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT,
                VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT, after, used);
}

/* The host reads only what transfers have written. */
void vulkan_submit(vulkan_queue *self) {
    if (!self->open)
        return;
    if (!self->recording)
        wait_for_everything(self, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
    succeeds(self, self->vk->EndCommandBuffer(self->open), "recording commands");
    if (!self->recording) {
        send(self, self->open);
        self->reused[self->next_reused].ticket = self->last_ticket;
        self->next_reused = (self->next_reused + 1) % N_COMMAND_BUFFERS;
    }
    self->open = VK_NULL_HANDLE;
}

void vulkan_wait(vulkan_queue *self) {
    assert(!self->recording);
    vulkan_submit(self);
    await(self, self->last_ticket);
}

gloam_status vulkan_report(vulkan_queue *self, gloam_error *error) {
    vulkan_wait(self);
    const gloam_status fault = self->fault;
    if (!self->is_lost)
        self->fault = GLOAM_OK;
    return fault == GLOAM_OK ? GLOAM_OK : FAIL(error, fault, "%s", self->fault_error.message);
}

/* ---- Command buffers ---- */

static VkCommandBuffer new_command_buffer(vulkan_queue *self) {
    const VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                              .commandPool = self->pool, .commandBufferCount = 1};
    VkCommandBuffer made = VK_NULL_HANDLE;
    succeeds(self, self->vk->AllocateCommandBuffers(self->device->handle, &info, &made),
             "recording commands");
    return made;
}

static void append_or_fail(vulkan_queue *self, buffer *list, const void *item, size_t bytes) {
    gloam_error error;
    buffer_append(list, item, bytes);
    vulkan_note(self, buffer_status(list, &error), &error);
}

static bool open_command_buffer(vulkan_queue *self) {
    if (self->open || self->fault != GLOAM_OK)
        return self->fault == GLOAM_OK;
    VkCommandBuffer commands;
    if (self->recording) {
        commands = new_command_buffer(self);
        append_or_fail(self, &self->recording->command_buffers, &commands, sizeof(VkCommandBuffer));
    } else {
        await(self, self->reused[self->next_reused].ticket);
        if (!self->reused[self->next_reused].commands)
            self->reused[self->next_reused].commands = new_command_buffer(self);
        commands = self->reused[self->next_reused].commands;
    }
    const VkCommandBufferBeginInfo info = {
        VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
        .flags = self->recording ? 0 : VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    if (self->fault != GLOAM_OK ||
        !succeeds(self, self->vk->BeginCommandBuffer(commands, &info), "recording commands"))
        return false;
    self->open = commands;
    self->last_was_dispatch = false;
    self->open_flops = 0;
    return true;
}

VkCommandBuffer vulkan_before_dispatch(vulkan_queue *self, bool overlaps, double flops) {
    if (!overlaps && self->open_flops + flops > MAX_SUBMISSION_FLOPS)
        vulkan_submit(self);
    if (!open_command_buffer(self))
        return VK_NULL_HANDLE;
    const VkPipelineStageFlags shaders = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    const VkAccessFlags used = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
    if (!self->last_was_dispatch)
        wait_for_everything(self, shaders, used);
    else if (!overlaps)
        add_barrier(self, shaders, VK_ACCESS_SHADER_WRITE_BIT, shaders, used);
    self->last_was_dispatch = true;
    self->open_flops += flops;
    return self->open;
}

VkCommandBuffer vulkan_before_transfer(vulkan_queue *self) {
    if (!open_command_buffer(self))
        return VK_NULL_HANDLE;
    wait_for_everything(self, VK_PIPELINE_STAGE_TRANSFER_BIT,
                        VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT);
    self->last_was_dispatch = false;
    return self->open;
}

/* ---- Data from the host, and for it ---- */

/* Returns an offset in the ring's memory. */
static size_t take_from_ring(vulkan_queue *self, ring *from, size_t bytes) {
    const size_t half_bytes = from->memory.bytes / 2;
    assert(bytes <= half_bytes);
    if (from->used_bytes + bytes > half_bytes) {
        vulkan_submit(self);
        await(self, from->other_ticket);
        *from = (ring){from->memory, 1 - from->half, 0, self->last_ticket};
    }
    const size_t offset = from->half * half_bytes + from->used_bytes;
    from->used_bytes += ROUND_UP(bytes, RING_ALIGNMENT);
    return offset;
}

const void *vulkan_keep_arguments(vulkan_queue *self, const void *arguments, size_t bytes) {
    recording *r = self->recording;
    if (r && r->block_bytes_used + bytes > r->block.bytes) {
        gloam_error error;
        if (!vulkan_note(self,
                         vulkan_allocate(&r->block, self->memory, ARGUMENT_BLOCK_BYTES,
                                         MEMORY_ARGUMENTS, &error),
                         &error))
            return NULL;
        append_or_fail(self, &r->blocks, &r->block.address, sizeof r->block.address);
        r->block_bytes_used = 0;
    }
    const allocation *block = r ? &r->block : &self->arguments.memory;
    const size_t offset = r ? r->block_bytes_used : take_from_ring(self, &self->arguments, bytes);
    if (r)
        r->block_bytes_used += ROUND_UP(bytes, RING_ALIGNMENT);
    memcpy(block->mapped + offset, arguments, bytes);
    return block->address + offset;
}

void vulkan_copy(vulkan_queue *self, void *to, const void *from, size_t bytes) {
    VkCommandBuffer commands = bytes > 0 ? vulkan_before_transfer(self) : VK_NULL_HANDLE;
    if (!commands)
        return;
    const allocation *target = vulkan_allocation_at(self->memory, to);
    const allocation *source = vulkan_allocation_at(self->memory, from);
    const VkBufferCopy range = {(const char *)from - source->address, (char *)to - target->address,
                                bytes};
    self->vk->CmdCopyBuffer(commands, source->buffer, target->buffer, 1, &range);
}

void *vulkan_stage(vulkan_queue *self, void *address, size_t bytes) {
    const size_t offset = take_from_ring(self, &self->staging, bytes);
    vulkan_copy(self, address, self->staging.memory.address + offset, bytes);
    return self->staging.memory.mapped + offset;
}

void vulkan_write(vulkan_queue *self, void *address, const void *from, size_t bytes) {
    for (size_t done = 0; done < bytes; done += MAX_STAGED_BYTES) {
        const size_t n = MIN(bytes - done, MAX_STAGED_BYTES);
        memcpy(vulkan_stage(self, (char *)address + done, n), (const char *)from + done, n);
    }
}

gloam_status vulkan_read(vulkan_queue *self, void *to, const void *address, size_t bytes,
                         gloam_error *error) {
    size_t done = 0;
    do {
        const size_t n = MIN(bytes - done, MAX_STAGED_BYTES);
        const size_t offset = take_from_ring(self, &self->staging, n);
        vulkan_copy(self, self->staging.memory.address + offset, (const char *)address + done, n);
        TRY(vulkan_report(self, error));
        memcpy((char *)to + done, self->staging.memory.mapped + offset, n);
        done += n;
    } while (done < bytes);
    return GLOAM_OK;
}

/* ---- Recordings ---- */

void vulkan_start_recording(vulkan_queue *self, recording *r) {
    vulkan_submit(self);
    self->recording = r;
}

void vulkan_end_recording(vulkan_queue *self) {
    vulkan_submit(self);
    self->recording = NULL;
}

static size_t list_command_buffers(const VkCommandBuffer **all, const recording *r) {
    *all = (const VkCommandBuffer *)(const void *)r->command_buffers.data;
    return r->command_buffers.length / sizeof(VkCommandBuffer);
}

/* A command buffer may not be submitted while it still runs. */
void vulkan_replay(vulkan_queue *self, recording *r) {
    vulkan_submit(self);
    await(self, r->ticket);
    const VkCommandBuffer *all;
    const size_t count = list_command_buffers(&all, r);
    for (size_t i = 0; i < count; i++)
        send(self, all[i]);
    r->ticket = self->last_ticket;
}

void vulkan_forget(vulkan_queue *self, recording *r) {
    await(self, r->ticket);
    const VkCommandBuffer *all;
    const size_t count = list_command_buffers(&all, r);
    if (count > 0)
        self->vk->FreeCommandBuffers(self->device->handle, self->pool, (uint32_t)count, all);
    void *const *blocks = (void *const *)(const void *)r->blocks.data;
    for (size_t i = 0; i < r->blocks.length / sizeof *blocks; i++)
        vulkan_release(self->memory, blocks[i]);
    buffer_free(&r->command_buffers);
    buffer_free(&r->blocks);
}

/* ---- Opening and closing ---- */

gloam_status vulkan_queue_open(vulkan_queue *self, gloam_error *error) {
    VkDevice device = self->device->handle;
    const VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, NULL,
                                          VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                          self->device->queue_family};
    TRY(vulkan_status(self->vk->CreateCommandPool(device, &pool, NULL, &self->pool),
                      "opening its queue", error));
    const VkSemaphoreTypeCreateInfo type = {VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                            .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
    const VkSemaphoreCreateInfo semaphore = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type, 0};
    TRY(vulkan_status(self->vk->CreateSemaphore(device, &semaphore, NULL, &self->timeline),
                      "opening its queue", error));
    TRY(vulkan_allocate(&self->staging.memory, self->memory, (size_t)2 * MAX_STAGED_BYTES,
                        MEMORY_HOST, error));
    return vulkan_allocate(&self->arguments.memory, self->memory, ARGUMENT_RING_BYTES,
                           MEMORY_ARGUMENTS, error);
}

void vulkan_queue_close(vulkan_queue *self) {
    vulkan_wait(self);
    self->vk->DestroySemaphore(self->device->handle, self->timeline, NULL);
    self->vk->DestroyCommandPool(self->device->handle, self->pool, NULL);
}
