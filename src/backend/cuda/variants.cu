/* The CUDA kernels, best first, and what each needs. */
#include <utility>

#include "backend/cuda/attention/attention.cuh"
#include "backend/cuda/hybrid/hybrid.cuh"
#include "backend/cuda/operations.cuh"
#include "backend/cuda/products/strip_layout.cuh"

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
        return o->index.cache.pooled ? "it is for single keys" : index_unsupported(base, o);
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

const char *decode_unsupported(const backend *base, const op *o) {
    const auto fits = [&](const matrix &m, int n_matrices) {
        return m.n_in <= most_decode_inputs(device_of(base), n_matrices);
    };
    const auto ffn_fits = [&](const ffn &f) { return fits(f.gate, 2) && fits(f.down, 1); };
    if ((o->kind == OP_PROJECT && !fits(o->project.matrices[0], 1)) ||
        (o->kind == OP_EXPERTS && !(ffn_fits(o->experts.routed) && ffn_fits(o->experts.shared))))
        return "a row of its inputs does not fit this card's shared memory";
    return shape_unsupported(base, o);
}

const char *bulk_unsupported(const backend *base, const op *o) {
    return device_of(base).overlaps ? decode_unsupported(base, o)
                                    : "it needs a Hopper or later card";
}

/* As on cards before Hopper: each kernel starts when the last has ended, and copies piecemeal. */
template <auto RUN>
void in_turn(backend *base, const op *o) {
    const bool overlaps = std::exchange(device_of(base).overlaps, false);
    RUN(base, o);
    device_of(base).overlaps = overlaps;
}

const char *wgmma_unsupported(const backend *base, const op *o) {
    if (!device_of(base).has_wgmma)
        return "it needs a Hopper card";
    if (o->kind == OP_ATTEND &&
        (o->attend.cache.width != MOST_WIDTH || o->attend.rope.n_dims != MOST_WIDTH - MOST_RANK))
        return "it needs cache rows of 512 + 64 values";
    return shape_unsupported(base, o);
}

const char *expanded_wgmma_unsupported(const backend *base, const op *o) {
    const char *reason = wgmma_unsupported(base, o);
    return reason ? reason : expanded_unsupported(*o);
}

/* Room for either, as a smaller pass may choose the other. */
size_t either_form_bytes(const backend *base, const op *o) {
    return MAX(attend_prefill_bytes(base, o),
               expanded_unsupported(*o) ? 0 : attend_expanded_bytes(base, o));
}

void run_cheaper_form(Device &device, const op &o) {
    expanding_pays(o) ? run_attend_expanded(device, o)
                      : run_attend_prefill(device, o, Cores::WGMMA);
}

template <auto RUN, auto... HOW>
void with(backend *base, const op *o) {
    RUN(device_of(base), *o, HOW...);
}

constexpr Cores MMA = Cores::MMA, WGMMA = Cores::WGMMA;

const variant variants[] = {
    {OP_EMBED, "rows", SERVES_BOTH, nullptr, nullptr, run_embed},
    {OP_NORMALIZE, "rows", SERVES_BOTH, nullptr, nullptr, run_normalize},

    {OP_PROJECT, "bulk", SERVES_DECODE, bulk_unsupported, nullptr, run_project_decode},
    {OP_PROJECT, "mma", SERVES_DECODE, decode_unsupported, nullptr, in_turn<run_project_decode>},
    {OP_PROJECT, "wgmma", SERVES_PREFILL, wgmma_unsupported, project_prefill_bytes,
     with<run_project_prefill, WGMMA>},
    {OP_PROJECT, "mma", SERVES_PREFILL, shape_unsupported, project_prefill_bytes,
     with<run_project_prefill, MMA>},

    {OP_INDEX, "mma", SERVES_BOTH, shape_unsupported, index_bytes, run_index},
    {OP_INDEX, "pooled", SERVES_BOTH, pooled_index_unsupported, pooled_index_bytes,
     run_pooled_index},

    {OP_ATTEND, "bulk", SERVES_DECODE, bulk_unsupported, attend_decode_bytes, run_attend_decode},
    {OP_ATTEND, "mma", SERVES_DECODE, decode_unsupported, attend_decode_bytes,
     in_turn<run_attend_decode>},
    {OP_ATTEND, "wgmma", SERVES_PREFILL, wgmma_unsupported, either_form_bytes,
     with<run_cheaper_form>},
    {OP_ATTEND, "wgmma-expanded", SERVES_PREFILL, expanded_wgmma_unsupported, attend_expanded_bytes,
     with<run_attend_expanded>},
    {OP_ATTEND, "mma", SERVES_PREFILL, shape_unsupported, attend_prefill_bytes,
     with<run_attend_prefill, MMA>},

    {OP_GROUPED, "mma", SERVES_BOTH, grouped_unsupported, grouped_bytes, run_grouped},

    {OP_LINEAR, "recurrent", SERVES_BOTH, linear_unsupported, nullptr, run_linear},
    {OP_STREAMS, "f32", SERVES_BOTH, streams_unsupported, streams_bytes, run_streams},

    {OP_ROUTE, "f32", SERVES_BOTH, shape_unsupported, route_bytes, run_route},

    {OP_EXPERTS, "bulk", SERVES_DECODE, bulk_unsupported, experts_decode_bytes, run_experts_decode},
    {OP_EXPERTS, "mma", SERVES_DECODE, decode_unsupported, experts_decode_bytes,
     in_turn<run_experts_decode>},
    {OP_EXPERTS, "wgmma", SERVES_PREFILL, wgmma_unsupported, experts_fused_bytes,
     with<run_experts_prefill, WGMMA, true>},
    {OP_EXPERTS, "mma", SERVES_PREFILL, shape_unsupported, experts_fused_bytes,
     with<run_experts_prefill, MMA, true>},
    {OP_EXPERTS, "wgmma-unfused", SERVES_PREFILL, wgmma_unsupported, experts_unfused_bytes,
     with<run_experts_prefill, WGMMA, false>},
    {OP_EXPERTS, "mma-unfused", SERVES_PREFILL, shape_unsupported, experts_unfused_bytes,
     with<run_experts_prefill, MMA, false>},

    {OP_SAMPLE, "slices", SERVES_BOTH, nullptr, sample_bytes, run_sample},
};

} // namespace

void list_variants(Device &device) {
    device.features = ALL_FEATURES;
    device.variants = variants;
    device.n_variants = COUNT_OF(variants);
}
