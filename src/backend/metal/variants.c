/* The Metal kernels, best first, and what each needs. */
#include "backend/metal/operations.h"
#include "base/sizes.h"

enum { MOST_HEAD_VALUES = 4096 }; /* a head is prepared in threadgroup memory */

/* Simdgroup matrices, and half a run of weights, are 8 values wide. */
static const char *odd_width(int32_t widths) {
    return widths % BLOCK_SIDE ? "widths must be multiples of 8" : NULL;
}

static const char *odd_heads(int32_t key_dims, int32_t value_dims, int32_t other_widths) {
    if (key_dims > MOST_HEAD_VALUES || value_dims > MOST_VALUE_DIMS)
        return "keys may have at most 4096 values, and values 512";
    return odd_width(key_dims | value_dims | other_widths);
}

/* Widths are joined bit by bit: all are multiples of 8 if the result is. */
static const char *shape_unsupported(const backend *base, const op *o) {
    (void)base;
    switch (o->kind) {
    case OP_EMBED: return odd_width(o->embed.table.n_in);
    case OP_NORMALIZE: return odd_width(o->normalize.width | o->normalize.out_stride);
    case OP_PROJECT: return odd_width(o->project.matrices[0].n_in);
    case OP_INDEX: return odd_heads(o->index.cache.width, 0, 0);
    case OP_ATTEND:
        return odd_heads(o->attend.cache.width, o->attend.cache.width - o->attend.rope.n_dims,
                         o->attend.key_up.n_in);
    case OP_GROUPED: return odd_heads(o->grouped.head_dims, o->grouped.head_dims, 0);
    case OP_ROUTE: return odd_width(o->route.width);
    case OP_EXPERTS:
        return odd_width(o->experts.width | o->experts.routed.gate.n_out |
                         o->experts.shared.gate.n_out);
    default: return NULL;
    }
}

#define SLOTS_UNSUPPORTED(count)                                                                   \
    static const char *not_##count##_slots(const backend *base, const op *o) {                     \
        return o->experts.routes.n_slots == (count) ? shape_unsupported(base, o)                   \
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
        encode_##name(&(encoding){.device = (metal_backend *)base, .op = o});                      \
    }
ENCODED(embed)
ENCODED(normalize)
ENCODED(project)
ENCODED(index)
ENCODED(attend)
ENCODED(grouped)
ENCODED(route)
ENCODED(experts)
ENCODED(experts_unrolled)
ENCODED(experts_unfused)
ENCODED(sample)

#define BY(name) name##_bytes, run_##name

static const variant variants[] = {
    {OP_EMBED, "rows", SERVES_BOTH, shape_unsupported, BY(embed)},
    {OP_NORMALIZE, "rows", SERVES_BOTH, shape_unsupported, BY(normalize)},

    {OP_PROJECT, "teams", SERVES_DECODE, shape_unsupported, BY(project)},
    {OP_PROJECT, "tiles", SERVES_PREFILL, shape_unsupported, BY(project)},

    {OP_INDEX, "radix", SERVES_BOTH, shape_unsupported, BY(index)},
    {OP_ATTEND, "flash", SERVES_BOTH, shape_unsupported, BY(attend)},
    {OP_GROUPED, "flash", SERVES_BOTH, shape_unsupported, BY(grouped)},
    {OP_ROUTE, "f32", SERVES_BOTH, shape_unsupported, BY(route)},

    {OP_EXPERTS, "slots-2", SERVES_DECODE, not_2_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots-4", SERVES_DECODE, not_4_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots-6", SERVES_DECODE, not_6_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots-8", SERVES_DECODE, not_8_slots, BY(experts_unrolled)},
    {OP_EXPERTS, "slots", SERVES_DECODE, shape_unsupported, BY(experts)},
    {OP_EXPERTS, "slots-unfused", SERVES_DECODE, shape_unsupported, BY(experts_unfused)},
    {OP_EXPERTS, "tiles", SERVES_PREFILL, shape_unsupported, BY(experts)},
    {OP_EXPERTS, "tiles-unfused", SERVES_PREFILL, shape_unsupported, BY(experts_unfused)},

    {OP_SAMPLE, "rows", SERVES_BOTH, NULL, BY(sample)},
};

void variants_set_up(backend *base) {
    base->variants = variants;
    base->n_variants = COUNT_OF(variants);
}
