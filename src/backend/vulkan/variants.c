#include "backend/vulkan/variants.h"

#include <string.h>

#include "backend/shaders/variants.h"
#include "base/sizes.h"

#define PLAIN "plain"
#define F32 "f32"

static const vulkan_kernels fast = {.base = {vulkan_multiply, vulkan_attend, vulkan_score, 1024}};
static const vulkan_kernels plain = {{vulkan_multiply, vulkan_attend, vulkan_score, 1024},
                                     .is_plain = true};
static const vulkan_kernels f32 = {
    {vulkan_multiply, vulkan_attend_f32, vulkan_score_f32, 64}, .is_plain = true, .is_f32 = true};

const product_kernels *vulkan_kernels_of(const op *o) {
    if (strcmp(o->variant->name, F32) == 0)
        return &f32.base;
    return strcmp(o->variant->name, PLAIN) == 0 ? &plain.base : &fast.base;
}

static void encode_experts(encoding *e) {
    vulkan_experts(e, e->op->experts.x);
}

static void encode_fused_route(encoding *e) {
    vulkan_route(e);
}

#define WITH_KERNELS(kernels, name)                                                                \
    static void encode_##kernels##_##name(encoding *e) {                                           \
        e->products = &(kernels).base;                                                             \
        encode_##name(e);                                                                          \
    }                                                                                              \
    ENCODED(kernels##_##name)

/* Defines the functions of an operation's fast, plain and F32 variants. */
#define WITH_ALL_KERNELS(name) ENCODED(name) WITH_KERNELS(plain, name) WITH_KERNELS(f32, name)

ENCODED(embed)
ENCODED(normalize)
ENCODED(epilogue)
ENCODED(linear)
ENCODED(streams)
ENCODED(route)
ENCODED(fused_route)
ENCODED(sample)
WITH_ALL_KERNELS(project)
WITH_ALL_KERNELS(index)
WITH_ALL_KERNELS(attend)
WITH_ALL_KERNELS(grouped)
WITH_ALL_KERNELS(experts)

static const vulkan_device *device_in(const backend *base) {
    return &((const vulkan_backend *)base)->device;
}

static const char *integer_unsupported(const backend *base, const op *o) {
    return device_in(base)->has_integer_dot ? shaders_inputs_unsupported(base, o)
                                            : "the device has no fast integer dot products";
}

#define COOPERATIVE(name)                                                                          \
    static const char *cooperative_##name##_unsupported(const backend *base, const op *o) {        \
        return device_in(base)->matrices.rows > 0 ? shaders_##name##_unsupported(base, o)          \
                                                  : "the device has no cooperative matrices";      \
    }
COOPERATIVE(inputs)
COOPERATIVE(index)
COOPERATIVE(attend)
COOPERATIVE(grouped)

static const char *linear_unsupported(const backend *base, const op *o) {
    return COLUMN_LANES * o->linear.head_dims > device_in(base)->max_threads
               ? "the device's workgroups are too small for these heads"
               : shaders_linear_unsupported(base, o);
}

/* The best come first. */
static const variant variants[] = {
    {OP_EMBED, "rows", SERVES_BOTH, shaders_inputs_unsupported, BY(embed)},
    {OP_NORMALIZE, "rows", SERVES_BOTH, shaders_normalize_unsupported, BY(normalize)},
    {OP_EPILOGUE, "rows", SERVES_BOTH, NULL, BY(epilogue)},

    {OP_PROJECT, "integer", SERVES_DECODE, integer_unsupported, BY(project)},
    {OP_PROJECT, "cooperative", SERVES_PREFILL, cooperative_inputs_unsupported, BY(project)},
    {OP_PROJECT, PLAIN, SERVES_BOTH, shaders_inputs_unsupported, BY(plain_project)},
    {OP_PROJECT, F32, SERVES_BOTH, shaders_inputs_unsupported, BY(f32_project)},

    {OP_INDEX, "cooperative", SERVES_BOTH, cooperative_index_unsupported, BY(index)},
    {OP_INDEX, PLAIN, SERVES_BOTH, shaders_index_unsupported, BY(plain_index)},
    {OP_INDEX, F32, SERVES_BOTH, shaders_index_unsupported, BY(f32_index)},
    {OP_ATTEND, "cooperative", SERVES_BOTH, cooperative_attend_unsupported, BY(attend)},
    {OP_ATTEND, PLAIN, SERVES_BOTH, shaders_attend_unsupported, BY(plain_attend)},
    {OP_ATTEND, F32, SERVES_BOTH, shaders_attend_unsupported, BY(f32_attend)},
    {OP_GROUPED, "cooperative", SERVES_BOTH, cooperative_grouped_unsupported, BY(grouped)},
    {OP_GROUPED, PLAIN, SERVES_BOTH, shaders_grouped_unsupported, BY(plain_grouped)},
    {OP_GROUPED, F32, SERVES_BOTH, shaders_grouped_unsupported, BY(f32_grouped)},

    {OP_LINEAR, "recurrent", SERVES_BOTH, linear_unsupported, BY(linear)},
    {OP_STREAMS, F32, SERVES_BOTH, shaders_inputs_unsupported, BY(streams)},
    {OP_ROUTE, "fused", SERVES_DECODE, shaders_inputs_unsupported, BY(fused_route)},
    {OP_ROUTE, F32, SERVES_PREFILL, shaders_inputs_unsupported, BY(route)},

    {OP_EXPERTS, "integer", SERVES_DECODE, integer_unsupported, BY(experts)},
    {OP_EXPERTS, "cooperative", SERVES_PREFILL, cooperative_inputs_unsupported, BY(experts)},
    {OP_EXPERTS, PLAIN, SERVES_BOTH, shaders_inputs_unsupported, BY(plain_experts)},
    {OP_EXPERTS, F32, SERVES_BOTH, shaders_inputs_unsupported, BY(f32_experts)},

    {OP_SAMPLE, "rows", SERVES_BOTH, NULL, BY(sample)},
};

void vulkan_list_variants(vulkan_backend *self) {
    self->shaders.products = &fast.base;
    self->shaders.base.features = ALL_FEATURES;
    self->shaders.base.variants = variants;
    self->shaders.base.n_variants = COUNT_OF(variants);
}
