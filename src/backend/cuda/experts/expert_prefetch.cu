#include "backend/cuda/experts/expert_prefetch.cuh"

ExpertPrefetch::ExpertPrefetch(const Device &device) {
    if (!device.overlaps || device.split || !device.previous || device.end - device.previous < 4)
        return;
    const op *route = device.previous + 2;
    if (route->kind != OP_ROUTE || route[1].kind != OP_EXPERTS)
        return;
    const route_op &r = route->route;
    const bool is_guessed = route == device.guessed_route;
    if (!is_guessed && route->n_rows * r.routes.n_slots < r.n_experts)
        return;

    const ffn &f = route[1].experts.routed;
    const Weights both[2] = {Weights(f.gate), Weights(f.up)};
    const int n_tiles = is_guessed ? both->n_tiles : 1;
    for (int i = 0; i < 2; i++)
        matrices[i] = {both[i].data, both[i].plane_bytes, both[i].n_tiles * both[i].bytes_per_tile,
                       n_tiles * both[i].bytes_per_tile};
    guesses = is_guessed ? device.guesses : nullptr, last_expert = r.n_experts - 1;
    n_strips = both->n_strips;

    /* These shares were measured on an H100. More pushes out what the layer still needs. */
    const int room = device.l2_bytes / 64 * (is_guessed ? 9 : 23);
    const int n_likely = (is_guessed ? r.routes.n_slots : r.n_experts) * n_strips.value;
    count = 2 * MIN(room / (matrices[0].wanted_bytes + matrices[1].wanted_bytes), n_likely);
}
