/* Metal's table of variants. */
#include "backend/shaders/variants.h"
#include "backend/metal/products.h"
#include "base/sizes.h"

#define SLOTS_UNSUPPORTED(count)                                                                   \
    static const char *not_##count##_slots(const backend *base, const op *o) {                     \
        return o->experts.routes.n_slots == (count) ? shaders_inputs_unsupported(base, o)          \
                                                    : "it is for " #count " active experts";       \
    }
SLOTS_UNSUPPORTED(2)
SLOTS_UNSUPPORTED(4)
SLOTS_UNSUPPORTED(6)
SLOTS_UNSUPPORTED(8)

ENCODED(embed)
ENCODED(normalize)
ENCODED(epilogue)
ENCODED(project)
ENCODED(index)
ENCODED(attend)
ENCODED(grouped)
ENCODED(linear)
ENCODED(streams)
ENCODED(route)
ENCODED(experts)
ENCODED(experts_unrolled)
ENCODED(experts_unfused)
ENCODED(sample)

/* The best come first. */
static const variant variants[] = {
    {OP_EMBED, "rows", SERVES_BOTH, shaders_inputs_unsupported, BY(embed)},
    {OP_NORMALIZE, "rows", SERVES_BOTH, shaders_normalize_unsupported, BY(normalize)},
    {OP_EPILOGUE, "rows", SERVES_BOTH, NULL, BY(epilogue)},

    {OP_PROJECT, "matvec", SERVES_DECODE, shaders_inputs_unsupported, BY(project)},
    {OP_PROJECT, "tiles", SERVES_PREFILL, shaders_inputs_unsupported, BY(project)},

    {OP_INDEX, "radix", SERVES_BOTH, shaders_index_unsupported, BY(index)},
    {OP_ATTEND, "flash", SERVES_BOTH, shaders_attend_unsupported, BY(attend)},
    {OP_GROUPED, "flash", SERVES_BOTH, shaders_grouped_unsupported, BY(grouped)},
    {OP_LINEAR, "recurrent", SERVES_BOTH, shaders_linear_unsupported, BY(linear)},
    {OP_STREAMS, "f32", SERVES_BOTH, shaders_inputs_unsupported, BY(streams)},
    {OP_ROUTE, "f32", SERVES_BOTH, shaders_inputs_unsupported, BY(route)},

    {OP_EXPERTS, "slots-2", SERVES_DECODE, not_2_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots-4", SERVES_DECODE, not_4_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots-6", SERVES_DECODE, not_6_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots-8", SERVES_DECODE, not_8_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots", SERVES_DECODE, shaders_inputs_unsupported, BY(experts)},
    {OP_EXPERTS, "slots-unfused", SERVES_DECODE, shaders_inputs_unsupported, BY(experts_unfused)},
    {OP_EXPERTS, "tiles", SERVES_PREFILL, shaders_inputs_unsupported, BY(experts)},
    {OP_EXPERTS, "tiles-unfused", SERVES_PREFILL, shaders_inputs_unsupported, BY(experts_unfused)},

    {OP_SAMPLE, "rows", SERVES_BOTH, NULL, BY(sample)},
};

void metal_list_variants(shader_backend *device) {
    static const product_kernels products = {metal_multiply, metal_attend, metal_score,
                                             .slice_rows = 256};
    device->products = &products;
    device->base.features = ALL_FEATURES;
    device->base.variants = variants;
    device->base.n_variants = COUNT_OF(variants);
}
