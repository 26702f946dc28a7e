/* The CPU back end: its table of variants, one for each operation and instruction set. */
#include "backend/cpu/cpu.h"

#include "backend/host.h"
#include "base/processor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    backend base;
    thread_pool *pool;
    bool has_avx2, has_avx512;
    void *scratch; /* never NULL */
    size_t scratch_bytes;
} cpu_backend;

/* A variant's own kernels, or the best that the machine has. */
static const kernel_set *kernels_named(const cpu_backend *cpu, const char *name) {
    if (strcmp(name, portable_kernels.name) == 0 || !cpu->has_avx2)
        return &portable_kernels;
#ifdef __x86_64__
    return strcmp(name, avx2_kernels.name) == 0 || !cpu->has_avx512 ? &avx2_kernels
                                                                    : &avx512_kernels;
#else
    return &portable_kernels;
#endif
}

static workshop workshop_for(const backend *device, const char *name) {
    const cpu_backend *cpu = (const cpu_backend *)device;
    return (workshop){kernels_named(cpu, name), cpu->pool, pool_size(cpu->pool), cpu->scratch, 0};
}

typedef void cpu_operation(workshop *, const op *);

static cpu_operation *const operations[OP_KIND_COUNT] = {
    [OP_EMBED] = cpu_embed, [OP_NORMALIZE] = cpu_normalize, [OP_PROJECT] = cpu_project,
    [OP_INDEX] = cpu_index, [OP_ATTEND] = cpu_attend,       [OP_GROUPED] = cpu_grouped,
    [OP_ROUTE] = cpu_route, [OP_EXPERTS] = cpu_experts,     [OP_SAMPLE] = cpu_sample};

static size_t count_scratch(const backend *device, const op *operation, cpu_operation *plan) {
    workshop shop = workshop_for(device, "");
    shop.scratch = NULL;
    plan(&shop, operation);
    return shop.scratch_used;
}

static size_t scratch_bytes(const backend *device, const op *operation) {
    return count_scratch(device, operation, operations[operation->kind]);
}

static size_t unfused_scratch_bytes(const backend *device, const op *operation) {
    return count_scratch(device, operation, cpu_experts_unfused);
}

static void run(backend *device, const op *operation) {
    workshop shop = workshop_for(device, operation->variant->name);
    operations[operation->kind](&shop, operation);
}

static void run_unfused(backend *device, const op *operation) {
    workshop shop = workshop_for(device, "");
    cpu_experts_unfused(&shop, operation);
}

#ifdef __x86_64__
static const char *lacks_avx512(const backend *device, const op *operation) {
    (void)operation;
    return ((const cpu_backend *)device)->has_avx512 ? NULL : "needs AVX-512 with VNNI";
}

static const char *lacks_avx2(const backend *device, const op *operation) {
    (void)operation;
    return ((const cpu_backend *)device)->has_avx2 ? NULL : "needs AVX2, FMA and F16C";
}

#define X86_VARIANTS(kind)                                                                         \
    {kind, "avx512", SERVES_BOTH, lacks_avx512, scratch_bytes, run},                               \
        {kind, "avx2", SERVES_BOTH, lacks_avx2, scratch_bytes, run},
#else
#define X86_VARIANTS(kind)
#endif

#define PORTABLE_VARIANT(kind)                                                                     \
    { kind, "portable", SERVES_BOTH, NULL, scratch_bytes, run }
#define VARIANTS(kind) X86_VARIANTS(kind) PORTABLE_VARIANT(kind)

static const variant variants[] = {
    VARIANTS(OP_EMBED),
    VARIANTS(OP_NORMALIZE),
    VARIANTS(OP_PROJECT),
    VARIANTS(OP_INDEX),
    VARIANTS(OP_ATTEND),
    VARIANTS(OP_GROUPED),
    VARIANTS(OP_ROUTE),
    VARIANTS(OP_EXPERTS),
    {OP_EXPERTS, "unfused", SERVES_BOTH, NULL, unfused_scratch_bytes, run_unfused},
    PORTABLE_VARIANT(OP_SAMPLE),
};

static void cpu_close(backend *device) {
    cpu_backend *cpu = (cpu_backend *)device;
    pool_close(cpu->pool);
    free(cpu->scratch);
    free(cpu);
}

static gloam_status cpu_reserve(backend *device, size_t bytes, gloam_error *error) {
    cpu_backend *cpu = (cpu_backend *)device;
    return host_reserve(&cpu->scratch, &cpu->scratch_bytes, bytes, error);
}

static gloam_status measure_peak(backend *device, peak_rates *peak, gloam_error *error) {
    const workshop shop = workshop_for(device, "");
    return cpu_measure_peak(&shop, peak, error);
}

gloam_status cpu_open(backend **opened, const backend_options *options, gloam_error *error) {
    cpu_backend *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return FAIL_MEMORY(error);
    *cpu = (cpu_backend){.base = host_backend(),
                         .has_avx2 = processor_has_avx2(),
                         .has_avx512 = processor_has_avx512_vnni()};
    backend *device = &cpu->base;
    gloam_status status = pool_open(&cpu->pool, options ? options->n_threads : 0, error);
    if (status == GLOAM_OK)
        status = cpu_reserve(device, CACHE_LINE, error);
    if (status != GLOAM_OK) {
        cpu_close(device);
        return status;
    }
    const int n_threads = pool_size(cpu->pool);
    snprintf(device->device, sizeof device->device, "%d thread%s, %s", n_threads,
             n_threads == 1 ? "" : "s",
             cpu->has_avx512 ? "AVX-512 VNNI"
             : cpu->has_avx2 ? "AVX2"
                             : "portable");
    device->name = "cpu";
    device->prefill_rows = 512;
    device->variants = variants;
    device->n_variants = COUNT_OF(variants);
    device->close = cpu_close;
    device->reserve = cpu_reserve;
    device->measure_peak = measure_peak;
    *opened = device;
    return GLOAM_OK;
}
