#include "backend/shaders/variants.h"

#include "backend/shaders/operations.h"
#include "base/sizes.h"
#include "ops/table.h"

enum { MAX_HEAD_VALUES = 4096 }; /* a head is prepared in threadgroup memory */

/* Shaders read 8 values at a time. Several widths may be joined by `|`, since the result is a
 * multiple of 8 only if all of them are. */
static const char *odd_width(int32_t widths) {
    return widths % BLOCK_SIDE ? "widths must be multiples of 8" : NULL;
}

/* For an operation whose only limit is the width of its main input and of its matrices' rows. */
static const char *odd_inputs(const backend *base, const op *o) {
    (void)base;
    const op_layout layout = op_layout_of(o, (op_extent){0});
    int32_t widths = 0;
    for (size_t i = 0; i < layout.n_matrices; i++)
        widths |= layout.matrices[i].weights->n_in;
    for (size_t i = 0; i < layout.n_buffers; i++)
        if (layout.buffers[i].properties & BUFFER_MAIN)
            widths |= (int32_t)(layout.buffers[i].row_bytes / sizeof(float));
    return odd_width(widths);
}

static const char *odd_heads(int32_t key_dims, int32_t value_dims, int32_t other_widths) {
    if (key_dims > MAX_HEAD_VALUES || value_dims > MAX_VALUE_DIMS)
        return "keys may have at most 4096 values, and values 512";
    return odd_width(key_dims | value_dims | other_widths);
}

static const char *normalize_unsupported(const backend *base, const op *o) {
    (void)base;
    return odd_width(o->normalize.width | o->normalize.out_stride);
}

static const char *index_unsupported(const backend *base, const op *o) {
    (void)base;
    return odd_heads(o->index.cache.width, 0, 0);
}

static const char *attend_unsupported(const backend *base, const op *o) {
    (void)base;
    const attend_op *a = &o->attend;
    return odd_heads(a->cache.width, a->cache.width - a->rope.n_dims, a->key_up.n_in);
}

static const char *grouped_unsupported(const backend *base, const op *o) {
    (void)base;
    return odd_heads(o->grouped.head_dims, o->grouped.head_dims, 0);
}

static const char *linear_unsupported(const backend *base, const op *o) {
    (void)base;
    return o->linear.head_dims > MAX_LINEAR_DIMS ? "a head may have at most 128 dimensions"
                                                 : odd_width(o->linear.head_dims);
}

#define SLOTS_UNSUPPORTED(count)                                                                   \
    static const char *not_##count##_slots(const backend *base, const op *o) {                     \
        return o->experts.routes.n_slots == (count) ? odd_inputs(base, o)                          \
                                                    : "it is for " #count " active experts";       \
    }
SLOTS_UNSUPPORTED(2)
SLOTS_UNSUPPORTED(4)
SLOTS_UNSUPPORTED(6)
SLOTS_UNSUPPORTED(8)

/* A few rows split their keys, and so may need more than many. */
static size_t measure_scratch(void (*encode)(encoding *), const op *o) {
    op few = *o;
    few.n_rows = MIN(o->n_rows, FEW_ROWS);
    encoding of_all = {.op = o}, of_few = {.op = &few};
    encode(&of_all);
    encode(&of_few);
    return MAX(of_all.scratch_bytes, of_few.scratch_bytes);
}

#define ENCODED(name)                                                                              \
    static size_t name##_bytes(const backend *base, const op *o) {                                 \
        (void)base;                                                                                \
        return measure_scratch(encode_##name, o);                                                  \
    }                                                                                              \
    static void run_##name(backend *base, const op *o) {                                           \
        encode_##name(&(encoding){.device = (shader_backend *)base, .op = o});                     \
    }
ENCODED(embed)
ENCODED(normalize)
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

#define BY(name) name##_bytes, run_##name

/* The best come first. */
static const variant variants[] = {
    {OP_EMBED, "rows", SERVES_BOTH, odd_inputs, BY(embed)},
    {OP_NORMALIZE, "rows", SERVES_BOTH, normalize_unsupported, BY(normalize)},

    {OP_PROJECT, "matvec", SERVES_DECODE, odd_inputs, BY(project)},
    {OP_PROJECT, "tiles", SERVES_PREFILL, odd_inputs, BY(project)},

    {OP_INDEX, "radix", SERVES_BOTH, index_unsupported, BY(index)},
    {OP_ATTEND, "flash", SERVES_BOTH, attend_unsupported, BY(attend)},
    {OP_GROUPED, "flash", SERVES_BOTH, grouped_unsupported, BY(grouped)},
    {OP_LINEAR, "recurrent", SERVES_BOTH, linear_unsupported, BY(linear)},
    {OP_STREAMS, "f32", SERVES_BOTH, odd_inputs, BY(streams)},
    {OP_ROUTE, "f32", SERVES_BOTH, odd_inputs, BY(route)},

    {OP_EXPERTS, "slots-2", SERVES_DECODE, not_2_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots-4", SERVES_DECODE, not_4_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots-6", SERVES_DECODE, not_6_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots-8", SERVES_DECODE, not_8_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots", SERVES_DECODE, odd_inputs, BY(experts)},
    {OP_EXPERTS, "slots-unfused", SERVES_DECODE, odd_inputs, BY(experts_unfused)},
    {OP_EXPERTS, "tiles", SERVES_PREFILL, odd_inputs, BY(experts)},
    {OP_EXPERTS, "tiles-unfused", SERVES_PREFILL, odd_inputs, BY(experts_unfused)},

    {OP_SAMPLE, "rows", SERVES_BOTH, NULL, BY(sample)},
};

void shaders_list_variants(shader_backend *device) {
    device->base.features = ALL_FEATURES;
    device->base.variants = variants;
    device->base.n_variants = COUNT_OF(variants);
}
