/* The CUDA kernels, best first, and what each needs. */
#include <utility>

#include "backend/cuda/attention/attention.cuh"
#include "backend/cuda/attention/index.cuh"
#include "backend/cuda/hybrid/hybrid.cuh"
#include "backend/cuda/operations.cuh"

namespace {

/* Activations are read 16 bytes of F16 at a time. */
const char *odd_widths(std::initializer_list<int> widths) {
    for (const int width : widths)
        if (width % 8)
            return "widths must be multiples of 8";
    return nullptr;
}

const char *shape_unsupported(const backend *base, const op *o) {
    switch (o->kind) {
    case OP_PROJECT: return odd_widths({o->project.matrices[0].n_in});
    case OP_INDEX:
        return (o->index.cache.pooled ? pooled_index_unsupported : index_unsupported)(base, o);
    case OP_ROUTE: return odd_widths({o->route.width});
    case OP_EXPERTS:
        return odd_widths(
            {o->experts.width, o->experts.routed.gate.n_out, o->experts.shared.gate.n_out});
    case OP_ATTEND: {
        const attend_op &a = o->attend;
        if (a.rope.n_dims > MOST_WIDTH - MOST_RANK || a.cache.width - a.rope.n_dims > MOST_RANK)
            return "cache rows may have at most 512 + 64 values";
        return odd_widths({a.cache.width, a.rope.n_dims, a.key_up.n_in});
    }
    default: return nullptr;
    }
}

const char *bulk_unsupported(const backend *base, const op *o) {
    return device_of(base).overlaps ? shape_unsupported(base, o)
                                    : "it needs a Hopper or later card";
}

/* As on cards before Hopper: each kernel starts when the last has ended, and copies piecemeal. */
template <auto RUN>
void as_older_card(backend *base, const op *o) {
    Device &device = device_of(base);
    device.shared_limit = older_shared_limit(device);
    const bool overlaps = std::exchange(device.overlaps, false);
    RUN(base, o);
    device.overlaps = overlaps, device.shared_limit = device.card_shared_limit;
}

const char *wgmma_unsupported(const backend *base, const op *o) {
    if (!device_of(base).has_wgmma)
        return "it needs a Hopper card";
    if (o->kind == OP_ATTEND && o->attend.cache.width - o->attend.rope.n_dims != MOST_RANK)
        return "it needs latents of 512 values";
    if (o->kind == OP_INDEX && o->index.n_heads > HEADS_AT_ONCE)
        return "it needs at most 32 heads";
    return shape_unsupported(base, o);
}

/* The form follows from the model alone, never from the chunk, as it decides a row's bits. */
size_t either_form_bytes(const backend *base, const op *o) {
    return expanded_unsupported(*o) ? attend_absorbed_bytes(base, o)
                                    : attend_expanded_bytes(base, o);
}

void run_either_form(Device &device, const op &o, Cores cores) {
    (expanded_unsupported(o) ? run_attend_absorbed : run_attend_expanded)(device, o, cores);
}

size_t either_index_bytes(const backend *base, const op *o) {
    return (o->index.cache.pooled ? pooled_index_bytes : index_bytes)(base, o);
}

void run_either_index(Device &device, const op &o, Cores cores) {
    (o.index.cache.pooled ? run_pooled_index : run_index)(device, o, cores);
}

template <auto RUN, auto... HOW>
void with(backend *base, const op *o) {
    RUN(device_of(base), *o, HOW...);
}

constexpr Cores MMA = Cores::MMA, WGMMA = Cores::WGMMA;

const variant variants[] = {
    {OP_EMBED, "rows", SERVES_BOTH, nullptr, nullptr, run_embed},
    {OP_NORMALIZE, "rows", SERVES_BOTH, nullptr, nullptr, run_normalize},
    {OP_EPILOGUE, "rows", SERVES_BOTH, nullptr, nullptr, run_epilogue},

    {OP_PROJECT, "wgmma", SERVES_BOTH, wgmma_unsupported, project_bytes, with<run_project, WGMMA>},
    {OP_PROJECT, "bulk", SERVES_BOTH, bulk_unsupported, project_bytes, with<run_project, MMA>},
    {OP_PROJECT, "mma", SERVES_BOTH, shape_unsupported, project_bytes,
     as_older_card<with<run_project, MMA>>},

    {OP_INDEX, "wgmma", SERVES_PREFILL, wgmma_unsupported, either_index_bytes,
     with<run_either_index, WGMMA>},
    {OP_INDEX, "mma", SERVES_BOTH, shape_unsupported, either_index_bytes,
     with<run_either_index, MMA>},

    {OP_ATTEND, "wgmma", SERVES_DECODE, wgmma_unsupported, attend_decode_bytes,
     with<run_attend_decode, WGMMA>},
    {OP_ATTEND, "bulk", SERVES_DECODE, bulk_unsupported, attend_decode_bytes,
     with<run_attend_decode, MMA>},
    {OP_ATTEND, "mma", SERVES_DECODE, shape_unsupported, attend_decode_bytes,
     as_older_card<with<run_attend_decode, MMA>>},
    {OP_ATTEND, "wgmma", SERVES_PREFILL, wgmma_unsupported, either_form_bytes,
     with<run_either_form, WGMMA>},
    {OP_ATTEND, "mma", SERVES_PREFILL, shape_unsupported, either_form_bytes,
     as_older_card<with<run_either_form, MMA>>},

    {OP_GROUPED, "mma", SERVES_BOTH, grouped_unsupported, grouped_bytes, run_grouped},

    {OP_LINEAR, "chunked", SERVES_PREFILL, linear_chunked_unsupported, linear_chunked_bytes,
     run_linear_chunked},
    {OP_LINEAR, "recurrent", SERVES_BOTH, linear_unsupported, nullptr, run_linear},
    {OP_STREAMS, "f32", SERVES_BOTH, streams_unsupported, streams_bytes, run_streams},

    {OP_ROUTE, "f32", SERVES_BOTH, shape_unsupported, route_bytes, run_route},

    {OP_EXPERTS, "wgmma", SERVES_BOTH, wgmma_unsupported, experts_fused_bytes,
     with<run_experts, WGMMA, true>},
    {OP_EXPERTS, "bulk", SERVES_BOTH, bulk_unsupported, experts_fused_bytes,
     with<run_experts, MMA, true>},
    {OP_EXPERTS, "mma", SERVES_BOTH, shape_unsupported, experts_fused_bytes,
     as_older_card<with<run_experts, MMA, true>>},
    {OP_EXPERTS, "wgmma-unfused", SERVES_PREFILL, wgmma_unsupported, experts_unfused_bytes,
     with<run_experts, WGMMA, false>},
    {OP_EXPERTS, "mma-unfused", SERVES_PREFILL, shape_unsupported, experts_unfused_bytes,
     as_older_card<with<run_experts, MMA, false>>},

    {OP_SAMPLE, "slices", SERVES_BOTH, nullptr, sample_bytes, run_sample},
};

} // namespace

void list_variants(Device &device) {
    device.features = ALL_FEATURES;
    device.variants = variants;
    device.n_variants = COUNT_OF(variants);
}
