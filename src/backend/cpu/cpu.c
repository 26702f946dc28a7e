/* The CPU back end: its table of variants, one for each operation and instruction set. */
#include "backend/cpu/cpu.h"

#include "backend/cpu/grids.h"
#include "backend/host.h"
#include "base/cores.h"
#include "base/os/memory.h"
#include "base/os/processor.h"
#include "base/os/topology.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *name, *title;
    processor_feature needs;
    const kernel_set *kernels;
} instruction_set;

#define LIST_SET(name, needs, title, unused) {#name, title, needs, &name##_kernels},
static const instruction_set sets[] = {KERNEL_SETS(LIST_SET, )};

typedef struct {
    backend base;
    thread_pool *pool;
    const instruction_set *best;
    bool has_amx;
    void *scratch; /* Never NULL. */
    size_t scratch_bytes;
    const program *running; /* NULL between programs. */
} cpu_backend;

/* A variant's own kernels, or the best that the machine has. */
static const kernel_set *kernels_named(const cpu_backend *cpu, const char *name) {
    for (const instruction_set *set = cpu->best; set < sets + COUNT_OF(sets); set++)
        if (strcmp(name, set->name) == 0)
            return set->kernels;
    return cpu->best->kernels;
}

static cpu_context context_for(const backend *device, const char *name) {
    const cpu_backend *cpu = (const cpu_backend *)device;
    return (cpu_context){kernels_named(cpu, name), cpu->pool, pool_size(cpu->pool),
                         .scratch = cpu->scratch, .short_terms = TERMS_INT16};
}

typedef void cpu_operation(cpu_context *, const op *);

#define LIST_OPERATION(KIND, name) cpu_##name,
static cpu_operation *const operations[] = {FOR_EACH_OP(LIST_OPERATION)};

static size_t count_scratch(const backend *device, const op *operation, cpu_operation *plan) {
    cpu_context cpu = context_for(device, "");
    cpu.scratch = NULL;
    plan(&cpu, operation);
    return cpu.scratch_used;
}

static size_t scratch_bytes(const backend *device, const op *operation) {
    return count_scratch(device, operation, operations[operation->kind]);
}

static size_t unfused_scratch_bytes(const backend *device, const op *operation) {
    return count_scratch(device, operation, cpu_experts_unfused);
}

static void run(backend *device, const op *operation) {
    cpu_context cpu = context_for(device, operation->variant->name);
    const program *list = ((cpu_backend *)device)->running;
    if (list && operation->pass == PASS_DECODE && operation + 1 < list->ops + list->n_ops)
        cpu.next = operation + 1;
    operations[operation->kind](&cpu, operation);
}

static void run_program(backend *device, program *list, double *seconds) {
    cpu_backend *cpu = (cpu_backend *)device;
    cpu->running = list;
    host_run(device, list, seconds);
    cpu->running = NULL;
}

static const char *lacks_amx(const backend *device, const op *operation) {
    (void)operation;
    return ((const cpu_backend *)device)->has_amx ? NULL : "needs AMX";
}

static void run_amx(backend *device, const op *operation) {
    cpu_context cpu = context_for(device, "");
    cpu.short_terms = TERMS_BF16;
    operations[operation->kind](&cpu, operation);
}

static void run_unfused(backend *device, const op *operation) {
    cpu_context cpu = context_for(device, "");
    cpu_experts_unfused(&cpu, operation);
}

/* A processor that can run a set can run all those after it. */
#define DEFINE_LACKS(name, needs, title, unused)                                                   \
    static const char *lacks_##name(const backend *device, const op *operation) {                  \
        (void)operation;                                                                           \
        return kernels_named((const cpu_backend *)device, #name) == &name##_kernels                \
                   ? NULL                                                                          \
                   : "needs " title;                                                               \
    }
FAMILY_SETS(DEFINE_LACKS, )

#define FAMILY_VARIANT(name, needs, title, kind)                                                   \
    {kind, #name, SERVES_BOTH, lacks_##name, scratch_bytes, run},
#define VARIANTS(KIND, name)                                                                       \
    FAMILY_SETS(FAMILY_VARIANT, KIND){KIND, "portable", SERVES_BOTH, NULL, scratch_bytes, run},

static const variant variants[] = {
    {OP_ATTEND, "amx", SERVES_PREFILL, lacks_amx, scratch_bytes, run_amx},
    {OP_GROUPED, "amx", SERVES_PREFILL, lacks_amx, scratch_bytes, run_amx},
    FOR_EACH_OP(VARIANTS) /* The baseline comes last, so it runs only when it is forced. */
    {OP_EXPERTS, "unfused", SERVES_BOTH, NULL, unfused_scratch_bytes, run_unfused}};

static void cpu_close(backend *device) {
    cpu_backend *cpu = (cpu_backend *)device;
    pool_close(cpu->pool);
    os_release_aligned(cpu->scratch);
    free(cpu);
}

static gloam_status cpu_reserve(backend *device, size_t bytes, gloam_error *error) {
    cpu_backend *cpu = (cpu_backend *)device;
    return host_reserve(&cpu->scratch, &cpu->scratch_bytes, bytes, error);
}

static gloam_status measure_peak(backend *device, peak_rates *peak, gloam_error *error) {
    const cpu_context cpu = context_for(device, "");
    return cpu_measure_peak(&cpu, peak, error);
}

gloam_status cpu_open(backend **opened, const backend_options *options, gloam_error *error) {
    cpu_backend *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return FAIL_MEMORY(error);
    *cpu = (cpu_backend){.base = host_backend(), .best = sets, .has_amx = processor_has(HAS_AMX)};
    while (!processor_has(cpu->best->needs))
        cpu->best++;
    cpu_prepare_grids();
    /* Any thread may read any weight, so each node's memory should serve an equal share. */
    if (cores_choose("").spans_nodes)
        os_interleave_memory();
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
             n_threads == 1 ? "" : "s", cpu->best->title);
    device->name = "cpu";
    device->prefill_rows = 512;
    device->decode_rows = 32;
    device->int8_ops = ~0U;
    device->variants = variants;
    device->n_variants = COUNT_OF(variants);
    device->close = cpu_close;
    device->run = run_program;
    device->reserve = cpu_reserve;
    device->measure_peak = measure_peak;
    *opened = device;
    return GLOAM_OK;
}

thread_pool *cpu_pool(const backend *device) {
    return ((const cpu_backend *)device)->pool;
}
