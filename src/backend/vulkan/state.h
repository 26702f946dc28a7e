/* The Vulkan back end's state. */
#ifndef GLOAM_BACKEND_VULKAN_STATE_H
#define GLOAM_BACKEND_VULKAN_STATE_H

#include "backend/vulkan/pipelines.h"
#include "backend/vulkan/weights.h"

enum { DECODE_ROWS = 32 };

/* In decode the router uses no scratch memory, since the shared expert runs beside it. */
typedef struct {
    int32_t counters[DECODE_ROWS]; /* They are zeros between dispatches. */
    float products[DECODE_ROWS * MAX_EXPERTS];
} router_memory;

typedef struct {
    shader_backend shaders;
    vulkan_api vk;
    vulkan_device device;
    vulkan_memory memory;
    vulkan_queue queue;
    vulkan_pipelines pipelines;
    vulkan_weights weights;
    router_memory *router;      /* It is on the device. */
    const program *encoded;     /* The program that is being encoded, or NULL. */
    bool follows_router;        /* The operation before this one was a router's, in decode. */
    struct vulkan_split *split; /* It is NULL unless experts are split. */
} vulkan_backend;

#endif
