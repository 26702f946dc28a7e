#include "backend/vulkan/variants.h"

#include <string.h>

#include "backend/shaders/variants.h"
#include "base/sizes.h"

#define PLAIN "plain"

static const vulkan_kernels fast = {{vulkan_multiply, vulkan_attend, vulkan_score, 1024}, false},
                            plain = {{vulkan_multiply, vulkan_attend, vulkan_score, 1024}, true};

const product_kernels *vulkan_kernels_of(const op *o) {
    return strcmp(o->variant->name, PLAIN) == 0 ? &plain.base : &fast.base;
}

static void encode_experts(encoding *e) {
    vulkan_experts(e, e->op->experts.x);
}

static void encode_fused_route(encoding *e) {
    vulkan_route(e);
}

/* Defines the functions of an operation's fast variants and of its plain one. */
#define WITH_PLAIN(name)                                                                           \
    static void encode_plain_##name(encoding *e) {                                                 \
        e->products = &plain.base;                                                                 \
        encode_##name(e);                                                                          \
    }                                                                                              \
    ENCODED(name)                                                                                  \
    ENCODED(plain_##name)

ENCODED(embed)
ENCODED(normalize)
ENCODED(epilogue)
ENCODED(linear)
ENCODED(streams)
ENCODED(route)
ENCODED(fused_route)
ENCODED(sample)
WITH_PLAIN(project)
WITH_PLAIN(index)
WITH_PLAIN(attend)
WITH_PLAIN(grouped)
WITH_PLAIN(experts)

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

    {OP_INDEX, "cooperative", SERVES_BOTH, cooperative_index_unsupported, BY(index)},
    {OP_INDEX, PLAIN, SERVES_BOTH, shaders_index_unsupported, BY(plain_index)},
    {OP_ATTEND, "cooperative", SERVES_BOTH, cooperative_attend_unsupported, BY(attend)},
    {OP_ATTEND, PLAIN, SERVES_BOTH, shaders_attend_unsupported, BY(plain_attend)},
    {OP_GROUPED, "cooperative", SERVES_BOTH, cooperative_grouped_unsupported, BY(grouped)},
    {OP_GROUPED, PLAIN, SERVES_BOTH, shaders_grouped_unsupported, BY(plain_grouped)},

    {OP_LINEAR, "recurrent", SERVES_BOTH, linear_unsupported, BY(linear)},
    {OP_STREAMS, "f32", SERVES_BOTH, shaders_inputs_unsupported, BY(streams)},
    {OP_ROUTE, "fused", SERVES_DECODE, shaders_inputs_unsupported, BY(fused_route)},
    {OP_ROUTE, "f32", SERVES_PREFILL, shaders_inputs_unsupported, BY(route)},

    {OP_EXPERTS, "integer", SERVES_DECODE, integer_unsupported, BY(experts)},
    {OP_EXPERTS, "cooperative", SERVES_PREFILL, cooperative_inputs_unsupported, BY(experts)},
    {OP_EXPERTS, PLAIN, SERVES_BOTH, shaders_inputs_unsupported, BY(plain_experts)},

    {OP_SAMPLE, "rows", SERVES_BOTH, NULL, BY(sample)},
};

void vulkan_list_variants(vulkan_backend *self) {
    self->shaders.products = &fast.base;
    self->shaders.base.features = ALL_FEATURES;
    self->shaders.base.variants = variants;
    self->shaders.base.n_variants = COUNT_OF(variants);
}
