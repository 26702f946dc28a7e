/* This folder chooses each operation's shaders, grids and arguments, and calls no driver. A dry run
 * of the same code measures the operation's scratch memory. */
#ifndef GLOAM_BACKEND_SHADERS_LAUNCH_H
#define GLOAM_BACKEND_SHADERS_LAUNCH_H

#include "backend/backend.h"
#include "backend/shaders/arguments.h"

/* A back end numbers its own kernels from N_SHARED_KERNELS. */
#define KERNEL_ID(name) KERNEL_##name,
enum { FOR_EACH_SHARED_KERNEL(KERNEL_ID) N_SHARED_KERNELS };
typedef int kernel_id;

enum { MAX_CONSTANTS = 10 };

typedef struct {
    kernel_id kernel;
    int32_t constants[MAX_CONSTANTS]; /* A pipeline is compiled for each set of them. */
    const void *arguments;
    size_t argument_bytes;
    /* In the order of the kernel's parameters. Any but the first may be NULL, if the kernel will
     * not touch it. */
    const void *buffers[MAX_BINDINGS];
    size_t n_buffers;
    size_t shared_bytes;
    int32_t n_groups[3]; /* 0 counts as 1. */
    int32_t n_threads;
    double flops; /* May be 0. It lets a driver end a submission before that grows too long. */
} launch;

/* What a driver gives to the shaders' host code. */
typedef struct shader_backend {
    backend base;
    const struct product_kernels *products; /* Those of a variant that names no others. */
    void *scratch;
    size_t scratch_bytes;
    double max_submit_flops; /* The most work that one submission should have, or 0 for any. */
    /* Queues a launch, behind a barrier unless it `overlaps`. The next `finish` reports a failure.
     */
    void (*dispatch)(struct shader_backend *, const launch *, bool overlaps);
    /* Ends the command buffer, and does not wait for it. */
    void (*submit)(struct shader_backend *);
} shader_backend;

/* The state of turning one operation into launches. */
typedef struct {
    shader_backend *device;
    const op *op;
    const struct product_kernels *products;
    bool is_dry; /* Nothing is dispatched. */
    /* The scratch memory in use, and the most that ever was. Setting the first back to an earlier
     * value frees what was taken since, for launches behind the next barrier. */
    size_t scratch_bytes, peak_scratch_bytes;
    bool overlaps; /* The next launch needs no barrier. */
} encoding;

#define ARGUMENTS(value) .arguments = &(value), .argument_bytes = sizeof(value)
#define BUFFERS(...)                                                                               \
    .buffers = {__VA_ARGS__}, .n_buffers = sizeof((const void *[]){__VA_ARGS__}) / sizeof(void *)

/* It waits for all earlier dispatches, unless launch_without_barrier was called since the last. */
void launch_kernel(encoding *, const launch *);

/* The next dispatch depends on none since the last one that waited, and may run beside them. */
void launch_without_barrier(encoding *);

/* In a prefill, ends the command buffer: a desktop kills one that keeps the GPU for too long. */
void launch_yield(encoding *);

/* Scratch memory for floats or integers, until the operation ends. On a dry run, it is an address
 * that must not be followed. */
void *launch_scratch(encoding *, size_t n_values);

/* Threads for a group that passes over `n` things, some `each` of them a thread. */
int32_t launch_threads(int32_t n, int32_t each, int32_t most);

#endif
