/* Implements gpu.h on Metal itself. This file is compiled with automatic reference counting. */
#include "backend/metal/gpu.h"

#import <Foundation/Foundation.h>
#import <Metal/Metal.h>

#include <stdio.h>
#include <string.h>

#include "base/os/memory.h"
#include "base/os/process.h"

/* Residency sets came with macOS 15. They are not safe to use from two threads at once. */
#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 150000
#define WITH_RESIDENCY(state, ...)                                                                 \
    if (@available(macOS 15.0, *)) {                                                               \
        @synchronized(state) {                                                                     \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    }
#else
#define WITH_RESIDENCY(state, ...)
#endif

/* When the desktop uses the GPU, macOS 27 may unwire a whole residency set, and the next token
 * waits until it is wired again. So a set is full once it has this fraction of the working set.
 * That needs at most 21 sets, and a queue may have 32. */
enum { SETS_PER_WORKING_SET = 20 };

@interface GloamResidency : NSObject
@property(nonatomic, strong) id set;
@property(nonatomic) size_t bytes;
@property(nonatomic) BOOL hasUncommittedBuffers;
@end

@implementation GloamResidency
@end

@interface GloamGpu : NSObject
@property(nonatomic, strong) id<MTLDevice> device;
@property(nonatomic, strong) id<MTLCommandQueue> queue;
@property(nonatomic, strong) id<MTLLibrary> library;
@property(nonatomic, strong) NSMutableArray *pipelines, *committed, *residencies;
@property(nonatomic, strong) id<MTLCommandBuffer> commands;
@property(nonatomic, strong) id<MTLComputeCommandEncoder> encoder;
@property(nonatomic) BOOL lostCommands;
@end

@implementation GloamGpu
@end

static GloamGpu *state_of(gpu *handle) {
    return (__bridge GloamGpu *)(void *)handle;
}

static const char *reason_of(NSError *failure) {
    return failure ? failure.localizedDescription.UTF8String : "no reason was given";
}

/* Unlike the default device, this list needs neither a display nor CoreGraphics. */
static id<MTLDevice> find_device(void) {
    for (id<MTLDevice> device in MTLCopyAllDevices())
        if ([device supportsFamily:MTLGPUFamilyApple7] && device.hasUnifiedMemory)
            return device;
    return nil;
}

/* The kernels are taken to reach about half of an M1's peak rates, and each larger chip to double
 * them. */
static void estimate_rates(gpu_properties *properties) {
    const char *name = properties->name;
    const int size = strstr(name, " Ultra")                       ? 8
                     : strstr(name, " Max")                       ? 4
                     : strstr(name, " M") && strstr(name, " Pro") ? 2
                                                                  : 1;
    properties->bytes_per_s = 40e9 * size;
    properties->flops_per_s = 1e12 * size;
}

static gpu_properties properties_of(id<MTLDevice> device) {
    gpu_properties properties = {.working_set_bytes = device.recommendedMaxWorkingSetSize,
                                 .max_buffer_bytes = device.maxBufferLength,
                                 .page_bytes = os_page_bytes()};
    snprintf(properties.name, sizeof properties.name, "%s", device.name.UTF8String);
    snprintf(properties.system, sizeof properties.system, "macOS %s",
             NSProcessInfo.processInfo.operatingSystemVersionString.UTF8String);
    if (@available(macOS 14.0, *)) /* Earlier systems lack iogpu.wired_limit_mb. */
        properties.installed_bytes = NSProcessInfo.processInfo.physicalMemory;
    estimate_rates(&properties);
    return properties;
}

gloam_status gpu_open(gpu **opened, gpu_properties *properties, gloam_error *error) {
    /* To draw the screen, the driver waits for the running threadgroups, and it kills their command
     * buffer if that takes too long, as one pass over a long context can. It reads this variable,
     * which makes it wait longer, when the first device is made. */
    os_set_default_environment("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1");
    @autoreleasepool {
        GloamGpu *state = [GloamGpu new];
        state.device = find_device();
        if (!state.device)
            return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "Metal needs the GPU of an M1 or later");
        state.queue = [state.device newCommandQueue];
        if (!state.queue)
            return FAIL(error, GLOAM_ERROR_DEVICE, "Metal gave no command queue");
        state.pipelines = [NSMutableArray new];
        state.committed = [NSMutableArray new];
        state.residencies = [NSMutableArray new];
        *properties = properties_of(state.device);
        *opened = (gpu *)(__bridge_retained void *)state;
        return GLOAM_OK;
    }
}

void gpu_close(gpu *handle) {
    @autoreleasepool {
        GloamGpu *state = (__bridge_transfer GloamGpu *)(void *)handle;
        [state.encoder endEncoding];
        WITH_RESIDENCY(state, {
            for (GloamResidency *residency in state.residencies) {
                id<MTLResidencySet> set = residency.set;
                [set endResidency];
                [state.queue removeResidencySet:set];
            }
        })
    }
}

gloam_status gpu_compile(gpu *handle, const char *source, gloam_error *error) {
    @autoreleasepool {
        GloamGpu *state = state_of(handle);
        MTLCompileOptions *options = [MTLCompileOptions new];
        options.languageVersion = MTLLanguageVersion3_0;
        /* The kernels rely on NaN, on infinity and on the order of their sums. Of the two ways to
         * say so, this is the one that every SDK and system has. */
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
        options.fastMathEnabled = NO;
#pragma clang diagnostic pop
        NSError *failure = nil;
        state.library = [state.device newLibraryWithSource:[NSString stringWithUTF8String:source]
                                                   options:options
                                                     error:&failure];
        if (state.library)
            return GLOAM_OK;
        /* Warnings may come first, and the message has room only for the start. */
        const char *log = reason_of(failure), *first = strstr(log, "error:");
        while (first && first > log && first[-1] != '\n')
            first--;
        return FAIL(error, GLOAM_ERROR_DEVICE, "%s", first ? first : log);
    }
}

gloam_status gpu_specialize(gpu_pipeline **pipeline, int32_t *max_threads, gpu *handle,
                            const char *kernel, const int32_t constants[N_CONSTANTS],
                            gloam_error *error) {
    @autoreleasepool {
        GloamGpu *state = state_of(handle);
        MTLFunctionConstantValues *values = [MTLFunctionConstantValues new];
        for (NSUInteger i = 0; i < N_CONSTANTS; i++)
            [values setConstantValue:&constants[i] type:MTLDataTypeInt atIndex:i];
        NSError *failure = nil;
        id<MTLFunction> function =
            [state.library newFunctionWithName:[NSString stringWithUTF8String:kernel]
                                constantValues:values
                                         error:&failure];
        id<MTLComputePipelineState> built =
            function ? [state.device newComputePipelineStateWithFunction:function error:&failure]
                     : nil;
        if (!built)
            return FAIL(error, GLOAM_ERROR_DEVICE, "%s", reason_of(failure));
        if (built.threadExecutionWidth != SIMD_LANES)
            return FAIL(error, GLOAM_ERROR_UNSUPPORTED, "its simdgroups do not have %d lanes",
                        SIMD_LANES);
        [state.pipelines addObject:built];
        *pipeline = (gpu_pipeline *)(__bridge void *)built;
        *max_threads = (int32_t)built.maxTotalThreadsPerThreadgroup;
        return GLOAM_OK;
    }
}

#if __MAC_OS_X_VERSION_MAX_ALLOWED >= 150000
/* Returns the first set that is not full, or a new one, or nil if Metal gives none. */
__attribute__((availability(macos, introduced = 15.0))) static GloamResidency *
residency_with_room(GloamGpu *state) {
    const size_t full_bytes = state.device.recommendedMaxWorkingSetSize / SETS_PER_WORKING_SET;
    for (GloamResidency *residency in state.residencies)
        if (residency.bytes < full_bytes)
            return residency;
    id<MTLResidencySet> set =
        [state.device newResidencySetWithDescriptor:[MTLResidencySetDescriptor new] error:NULL];
    if (!set)
        return nil;
    GloamResidency *added = [GloamResidency new];
    added.set = set;
    [state.queue addResidencySet:set];
    [state.residencies addObject:added];
    return added;
}
#endif

/* A model has a thousand buffers, so each residency set is committed once, when they are needed. */
static gpu_buffer *hold(GloamGpu *state, id<MTLBuffer> buffer) {
    (void)state;
    if (!buffer)
        return NULL;
    WITH_RESIDENCY(state, {
        GloamResidency *residency = residency_with_room(state);
        id<MTLResidencySet> set = residency.set;
        [set addAllocation:buffer];
        residency.bytes += buffer.length;
        residency.hasUncommittedBuffers = YES;
    })
    return (gpu_buffer *)(__bridge_retained void *)buffer;
}

gpu_buffer *gpu_allocate(gpu *handle, void **contents, size_t bytes) {
    @autoreleasepool {
        GloamGpu *state = state_of(handle);
        id<MTLBuffer> buffer = [state.device newBufferWithLength:bytes
                                                         options:MTLResourceStorageModeShared];
        *contents = [buffer contents];
        return hold(state, buffer);
    }
}

gpu_buffer *gpu_wrap(gpu *handle, const void *pages, size_t bytes) {
    @autoreleasepool {
        GloamGpu *state = state_of(handle);
        return hold(state, [state.device newBufferWithBytesNoCopy:(void *)pages
                                                           length:bytes
                                                          options:MTLResourceStorageModeShared
                                                      deallocator:nil]);
    }
}

void gpu_release(gpu *handle, gpu_buffer *held) {
    @autoreleasepool {
        GloamGpu *state = state_of(handle);
        id<MTLBuffer> buffer = (__bridge_transfer id<MTLBuffer>)(void *)held;
        WITH_RESIDENCY(state, {
            for (GloamResidency *residency in state.residencies) {
                id<MTLResidencySet> set = residency.set;
                if (![set containsAllocation:buffer])
                    continue;
                [set removeAllocation:buffer];
                [set commit];
                residency.bytes -= buffer.length;
            }
        })
        (void)state, (void)buffer;
    }
}

void gpu_request_residency(gpu *handle) {
    @autoreleasepool {
        GloamGpu *state = state_of(handle);
        WITH_RESIDENCY(state, {
            for (GloamResidency *residency in state.residencies) {
                id<MTLResidencySet> set = residency.set;
                if (residency.hasUncommittedBuffers)
                    [set commit];
                residency.hasUncommittedBuffers = NO;
                [set requestResidency];
            }
        })
        (void)state;
    }
}

void gpu_dispatch(gpu *handle, const gpu_launch *launch) {
    @autoreleasepool {
        GloamGpu *state = state_of(handle);
        id<MTLComputeCommandEncoder> encoder = state.encoder;
        if (!encoder) {
            /* Buffers and pipelines outlive what is pending, so it need not count references. */
            state.commands = [state.queue commandBufferWithUnretainedReferences];
            encoder =
                [state.commands computeCommandEncoderWithDispatchType:MTLDispatchTypeConcurrent];
            state.encoder = encoder;
            if (!encoder)
                state.lostCommands = YES;
        } else if (!launch->overlaps) {
            [encoder memoryBarrierWithScope:MTLBarrierScopeBuffers];
        }
        [encoder
            setComputePipelineState:(__bridge id<MTLComputePipelineState>)(void *)launch->pipeline];
        [encoder setBytes:launch->arguments length:launch->argument_bytes atIndex:0];
        for (NSUInteger i = 0; i < launch->n_buffers; i++)
            [encoder setBuffer:(__bridge id<MTLBuffer>)(void *)launch->buffers[i].buffer
                        offset:launch->buffers[i].offset
                       atIndex:i + 1];
        [encoder setThreadgroupMemoryLength:launch->shared_bytes atIndex:0];
        const int32_t *n_groups = launch->n_groups;
        [encoder dispatchThreadgroups:MTLSizeMake(n_groups[0], n_groups[1], n_groups[2])
                threadsPerThreadgroup:MTLSizeMake(launch->n_threads, 1, 1)];
    }
}

void gpu_commit(gpu *handle) {
    @autoreleasepool {
        GloamGpu *state = state_of(handle);
        if (!state.encoder)
            return;
        [state.encoder endEncoding];
        [state.commands commit];
        [state.committed addObject:state.commands];
        state.encoder = nil;
        state.commands = nil;
    }
}

gloam_status gpu_wait(gpu *handle, double *seconds, gloam_error *error) {
    @autoreleasepool {
        GloamGpu *state = state_of(handle);
        gloam_status status = GLOAM_OK;
        if (state.lostCommands)
            status = FAIL(error, GLOAM_ERROR_DEVICE, "no command buffer could be made");
        for (id<MTLCommandBuffer> commands in state.committed) {
            [commands waitUntilCompleted];
            *seconds += commands.GPUEndTime - commands.GPUStartTime;
            if (status != GLOAM_OK || commands.status == MTLCommandBufferStatusCompleted)
                continue;
            const char *reason = reason_of(commands.error);
            /* The code is often that of an internal error, and only the text has the cause. */
            const bool lacks_memory = commands.error.code == MTLCommandBufferErrorOutOfMemory ||
                                      strstr(reason, "OutOfMemory");
            status =
                FAIL(error, lacks_memory ? GLOAM_ERROR_MEMORY : GLOAM_ERROR_DEVICE, "%s", reason);
        }
        [state.committed removeAllObjects];
        state.lostCommands = NO;
        return status;
    }
}
