/* Command buffers on the device's one queue. Commands take effect in order. The first failure is
 * kept for vulkan_report, and until then commands are dropped. */
#ifndef GLOAM_BACKEND_VULKAN_QUEUE_H
#define GLOAM_BACKEND_VULKAN_QUEUE_H

#include "backend/vulkan/memory.h"

enum {
    N_COMMAND_BUFFERS = 32,
    MAX_STAGED_BYTES = 32 << 20,
    MAX_PUSHED_BYTES = 128 /* Every device takes this many bytes of push constants. */
};

/* Memory that the host fills for commands. It fills one half while the device reads the other. */
typedef struct {
    allocation memory;
    size_t half, used_bytes;
    uint64_t other_ticket; /* The submission that last uses the other half. */
} ring;

/* Commands that can be submitted many times. */
typedef struct {
    buffer command_buffers; /* Each is a submission of its own. */
    buffer blocks;          /* The addresses of the allocations that hold its arguments. */
    allocation block;       /* The last of those. */
    size_t block_bytes_used;
    uint64_t ticket; /* Its last submission. */
} recording;

typedef struct {
    const vulkan_api *vk;
    const vulkan_device *device;
    vulkan_memory *memory;
    VkCommandPool pool;
    VkSemaphore
        timeline; /* Submissions are numbered by tickets, and it holds the last that ended. */
    uint64_t last_ticket, ended_ticket;
    struct {
        VkCommandBuffer commands;
        uint64_t ticket;
    } reused[N_COMMAND_BUFFERS];
    size_t next_reused;
    ring staging, arguments;

    recording *recording; /* Commands go there instead of to the device, unless it is NULL. */
    VkCommandBuffer open; /* It is NULL between command buffers. */
    bool last_was_dispatch;
    double open_flops;

    gloam_status fault;
    gloam_error fault_error;
    bool is_lost; /* Then the fault stays. */
} vulkan_queue;

/* Completes one whose first three fields are set. Close it after a failure too. */
gloam_status vulkan_queue_open(vulkan_queue *, gloam_error *);
void vulkan_queue_close(vulkan_queue *);

/* Keeps a failure for the next report. Returns whether there has been none. */
bool vulkan_note(vulkan_queue *, gloam_status, const gloam_error *);

void vulkan_submit(vulkan_queue *);

/* Submits, and waits until all is done and the host can see what was written. */
void vulkan_wait(vulkan_queue *);

/* Waits, and reports the first failure since the last report. */
gloam_status vulkan_report(vulkan_queue *, gloam_error *);

/* These return the command buffer for the next command, or NULL after a failure. A dispatch that
 * `overlaps` does not wait for the one before. */
VkCommandBuffer vulkan_before_dispatch(vulkan_queue *, bool overlaps, double flops);
VkCommandBuffer vulkan_before_transfer(vulkan_queue *);

/* Copies a dispatch's arguments, and returns their address. Call it before vulkan_before_dispatch.
 */
const void *vulkan_keep_arguments(vulkan_queue *, const void *arguments, size_t bytes);

void vulkan_copy(vulkan_queue *, void *to, const void *from, size_t bytes);
void vulkan_write(vulkan_queue *, void *address, const void *from, size_t bytes);
gloam_status vulkan_read(vulkan_queue *, void *to, const void *address, size_t bytes,
                         gloam_error *);

/* Queues a copy of up to MAX_STAGED_BYTES to `address`. The caller fills the memory that this
 * returns before it does anything else with the queue. */
void *vulkan_stage(vulkan_queue *, void *address, size_t bytes);

/* Only dispatches and queries may come between these two. A recording starts as {0}. */
void vulkan_start_recording(vulkan_queue *, recording *);
void vulkan_end_recording(vulkan_queue *);
void vulkan_replay(vulkan_queue *, recording *);
void vulkan_forget(vulkan_queue *, recording *);

#endif
