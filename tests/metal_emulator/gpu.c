/* Implements backend/metal/gpu.h on the CPU, with the limits of an M1 that has 16 GB.
 *
 * Nothing runs until it is waited for, and dispatches that may overlap run last to first. Each
 * buffer ends at memory that cannot be touched. A command buffer fails if it runs for too long, if
 * the buffers exceed the working set, or if they are not resident, which on a Mac is a stall.
 *
 * For tests of the program, GLOAM_EMULATOR_FAULT is "compile", "barriers" to remove them all, or
 * "memory" for a working set that holds only a part of the demo model.
 */
#include "backend/metal/gpu.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/os/clock.h"
#include "base/sizes.h"
#include "metal_emulator/emulator.h"
#include "metal_emulator/probes.h"
#include "metal_emulator/threads.h"

enum {
    GUARD_BYTES = 1 << 20,
    POISON = 0xFF,                /* It reads as NaN, or as -1. */
    WATCHED_BYTES = 64,           /* They precede a buffer that starts inside a page. */
    PROMISED_THREADS = 256,       /* A kernel may get no more, unless it asks. */
    MAX_POISONED_BYTES = 4 << 20, /* Larger buffers are untouched, and cost nothing. */
    MAX_ARGUMENT_BYTES = 256,
    SMALL_WORKING_SET_BYTES = 5 << 20
};

static const size_t MAX_BUFFER_BYTES = (size_t)8 << 30;
static const double WATCHDOG_SECONDS = 1, PRODUCT_FLOPS = 2 * 8 * 8 * 8;

#define M1                                                                                         \
    {                                                                                              \
        "Metal emulator", "Linux", ((size_t)32 << 30) / 3, (size_t)8 << 30,                        \
            .installed_bytes = (size_t)16 << 30, .bytes_per_s = 40e9, .flops_per_s = 1e12          \
    }
const gpu_properties EMULATED_M1 = M1;
gpu_properties emulated_machine = M1;

/* The function constants of the running pipeline. */
_Alignas(16) int32_t emulated_constants[16];

size_t command_buffers_committed;

#define KERNEL_NAME(name) #name,
static const char *const kernel_names[] = {FOR_EACH_KERNEL(KERNEL_NAME)};

struct gpu_buffer {
    char *contents, *mapping; /* A wrapped buffer has no mapping. */
    size_t bytes, mapped_bytes;
};

struct gpu_pipeline {
    int kernel;
    int32_t max_threads, constants[N_CONSTANTS];
    gpu_pipeline *next;
};

typedef struct {
    gpu_launch launch;
    bool starts_command_buffer;
    uint64_t arguments[MAX_ARGUMENT_BYTES / sizeof(uint64_t)];
} command;

struct gpu {
    const char *source, *fault;
    gpu_pipeline *pipelines;
    gpu_buffer *shared;
    buffer commands;
    size_t n_committed, page_bytes;
    gpu_properties machine;
    size_t buffer_bytes; /* The size of all the back end's buffers. */
    atomic_bool is_resident;
    bool has_stalled; /* A dispatch since the last wait found the buffers unwired. */
};

static size_t n_commands(const gpu *self) {
    return self->commands.length / sizeof(command);
}

gloam_status gpu_open(gpu **opened, gpu_properties *properties, gloam_error *error) {
    gpu *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    self->fault = getenv("GLOAM_EMULATOR_FAULT");
    if (self->fault && strcmp(self->fault, "barriers") == 0)
        barrier_removed = EVERY_SITE;
    self->shared = gpu_allocate(self, &(void *){NULL}, MAX_SHARED_BYTES);
    assert(self->shared);
    self->buffer_bytes = 0;
    self->machine = emulated_machine;
    self->machine.page_bytes = self->page_bytes;
    if (self->fault && strcmp(self->fault, "memory") == 0)
        self->machine.working_set_bytes = SMALL_WORKING_SET_BYTES;
    *properties = self->machine;
    *opened = self;
    return GLOAM_OK;
}

void gpu_close(gpu *self) {
    gpu_release(self, self->shared);
    while (self->pipelines) {
        gpu_pipeline *first = self->pipelines;
        self->pipelines = first->next;
        free(first);
    }
    buffer_free(&self->commands);
    free(self);
}

/* The same text was compiled with the emulator. */
gloam_status gpu_compile(gpu *self, const char *source, gloam_error *error) {
    if (self->fault && strcmp(self->fault, "compile") == 0)
        return FAIL(error, GLOAM_ERROR_DEVICE, "error: the emulator was told to fail");
    self->source = source;
    return GLOAM_OK;
}

/* Clang drops max_total_threads_per_threadgroup, so it is read from the source. */
static int32_t max_threads_of(const char *source, const char *kernel) {
#define LIMIT(name)                                                                                \
    { #name, name }
    static const struct {
        const char *name;
        int32_t n_threads;
    } limits[] = {LIMIT(SCORING_THREADS), LIMIT(TILE_THREADS), LIMIT(SMALL_GROUP),
                  LIMIT(DOWN_THREADS),    LIMIT(LARGE_GROUP),  LIMIT(LINEAR_THREADS)};
    char heading[128];
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        snprintf(heading, sizeof heading, "_per_threadgroup(%s)]] kernel void\n%s(", limits[i].name,
                 kernel);
        if (strstr(source, heading))
            return limits[i].n_threads;
    }
    snprintf(heading, sizeof heading, "\nkernel void %s(", kernel);
    assert(strstr(source, heading));
    return PROMISED_THREADS;
}

gloam_status gpu_specialize(gpu_pipeline **pipeline, int32_t *max_threads, gpu *self,
                            const char *kernel, const int32_t constants[N_CONSTANTS],
                            gloam_error *error) {
    assert(self->source);
    size_t index = 0;
    while (index < COUNT_OF(kernel_names) && strcmp(kernel_names[index], kernel) != 0)
        index++;
    if (index == COUNT_OF(kernel_names))
        return FAIL(error, GLOAM_ERROR_DEVICE, "there is no kernel %s", kernel);
    gpu_pipeline *built = malloc(sizeof *built);
    if (!built)
        return FAIL_MEMORY(error);
    *built = (gpu_pipeline){.kernel = (int)index,
                            .max_threads = max_threads_of(self->source, kernel),
                            .next = self->pipelines};
    memcpy(built->constants, constants, sizeof built->constants);
    *pipeline = self->pipelines = built;
    *max_threads = built->max_threads;
    return GLOAM_OK;
}

static gpu_buffer *hold(gpu *self, gpu_buffer *made) {
    self->buffer_bytes += made->bytes;
    emulator_unwire(self);
    return made;
}

gpu_buffer *gpu_allocate(gpu *self, void **contents, size_t bytes) {
    assert(bytes > 0 && bytes <= MAX_BUFFER_BYTES);
    const size_t usable = ROUND_UP(bytes, self->page_bytes), mapped = usable + 2UL * GUARD_BYTES;
    char *mapping = mmap(NULL, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    char *first = mapping + GUARD_BYTES;
    gpu_buffer *made = malloc(sizeof *made);
    if (!made || mprotect(first, usable, PROT_READ | PROT_WRITE) != 0) {
        munmap(mapping, mapped);
        free(made);
        return NULL;
    }
    memset(first, POISON, usable <= MAX_POISONED_BYTES ? usable : usable - bytes);
    *made = (gpu_buffer){first + usable - bytes, mapping, bytes, mapped};
    *contents = made->contents;
    return hold(self, made);
}

gpu_buffer *gpu_wrap(gpu *self, const void *pages, size_t bytes) {
    if ((uintptr_t)pages % self->page_bytes || bytes % self->page_bytes || bytes > MAX_BUFFER_BYTES)
        return NULL;
    gpu_buffer *made = malloc(sizeof *made);
    if (!made)
        return NULL;
    *made = (gpu_buffer){.contents = (char *)pages, .bytes = bytes};
    return hold(self, made);
}

void gpu_release(gpu *self, gpu_buffer *held) {
    assert(n_commands(self) == 0);
    self->buffer_bytes -= held->bytes;
    if (held->mapping)
        munmap(held->mapping, held->mapped_bytes);
    free(held);
}

void gpu_request_residency(gpu *self) {
    self->is_resident = true;
}

void emulator_unwire(gpu *self) {
    self->is_resident = false;
}

bool emulator_is_resident(gpu *self) {
    return self->is_resident;
}

void gpu_dispatch(gpu *self, const gpu_launch *launch) {
    command queued = {*launch, .starts_command_buffer = n_commands(self) == self->n_committed};
    self->has_stalled |= !self->is_resident;
    assert(launch->argument_bytes <= sizeof queued.arguments);
    memcpy(queued.arguments, launch->arguments, launch->argument_bytes);
    queued.launch.overlaps &= !queued.starts_command_buffer;
    buffer_append(&self->commands, &queued, sizeof queued);
    assert(!self->commands.failed);
}

void gpu_commit(gpu *self) {
    command_buffers_committed += n_commands(self) > self->n_committed;
    self->n_committed = n_commands(self);
}

static const char *launch_fault(const gpu_launch *launch) {
    const emulated_signature wanted = emulated_signature_of(launch->pipeline->kernel);
    if (launch->n_threads < 1 || launch->n_threads > launch->pipeline->max_threads)
        return "has more threads in a group than its pipeline allows, or none";
    if (launch->n_threads % EMULATED_LANES)
        return "must have whole simdgroups";
    if (launch->shared_bytes > MAX_SHARED_BYTES || launch->shared_bytes % 16)
        return "may have up to 32768 bytes of threadgroup memory, in multiples of 16";
    if ((launch->shared_bytes > 0) != wanted.n_shared ||
        launch->n_buffers + 1 != (size_t)wanted.n_buffers ||
        launch->argument_bytes != (size_t)wanted.argument_bytes)
        return "is not given what its parameters ask for";
    for (size_t i = 0; i < launch->n_buffers; i++)
        if (launch->buffers[i].offset % 4 ||
            launch->buffers[i].offset >= launch->buffers[i].buffer->bytes)
            return "has a buffer at an offset that Metal refuses";
    return NULL;
}

static bool is_written_before(const gpu_buffer *bound) {
    for (int i = 1; bound->mapping && i <= WATCHED_BYTES; i++)
        if (bound->contents - i >= bound->mapping + GUARD_BYTES &&
            bound->contents[-i] != (char)POISON)
            return true;
    return false;
}

static gloam_status run_command(gpu *self, command *queued, gloam_error *error) {
    const gpu_launch *launch = &queued->launch;
    const gpu_pipeline *pipeline = launch->pipeline;
    const char *fault = launch_fault(launch);
    if (!fault) {
        memcpy(emulated_constants, pipeline->constants, sizeof pipeline->constants);
        emulated.buffers[0] = queued->arguments;
        for (size_t i = 0; i < launch->n_buffers; i++)
            emulated.buffers[i + 1] =
                launch->buffers[i].buffer->contents + launch->buffers[i].offset;
        emulated.shared = self->shared->contents + MAX_SHARED_BYTES - launch->shared_bytes;
        fault = threads_run(pipeline->kernel, launch->n_groups, launch->n_threads,
                            launch->shared_bytes);
    }
    for (size_t i = 0; !fault && i < launch->n_buffers; i++)
        if (is_written_before(launch->buffers[i].buffer))
            fault = "reaches outside a buffer";
    return fault ? FAIL(error, GLOAM_ERROR_DEVICE, "%s %s", kernel_names[pipeline->kernel], fault)
                 : GLOAM_OK;
}

static gloam_status run_commands(gpu *self, gloam_error *error) {
    command *commands = (command *)(void *)self->commands.data;
    if (self->n_committed > 0 && self->buffer_bytes > self->machine.working_set_bytes)
        return FAIL(error, GLOAM_ERROR_MEMORY, "Insufficient Memory");
    if (self->has_stalled)
        return FAIL(error, GLOAM_ERROR_DEVICE, "the buffers were not resident");
    for (size_t first = 0, end = 0; first < self->n_committed; first = end) {
        if (commands[first].starts_command_buffer)
            emulated.n_products = 0;
        do
            end++;
        while (end < self->n_committed && commands[end].launch.overlaps);
        for (size_t i = end; i-- > first;)
            TRY(run_command(self, &commands[i], error));
        const double flops = PRODUCT_FLOPS * (double)emulated.n_products;
        if (flops > WATCHDOG_SECONDS * self->machine.flops_per_s)
            return FAIL(error, GLOAM_ERROR_DEVICE, "Impacting Interactivity");
    }
    return GLOAM_OK;
}

gloam_status gpu_wait(gpu *self, double *seconds, gloam_error *error) {
    assert(self->n_committed == n_commands(self));
    const double start = clock_seconds();
    const gloam_status status = run_commands(self, error);
    *seconds += clock_seconds() - start;
    buffer_truncate(&self->commands, 0);
    self->n_committed = 0;
    self->has_stalled = false;
    return status;
}
