#include "backend/cuda/experts/forms.cuh"

#include <string.h>

#include "backend/cuda/products/strip_layout.cuh"
#include "backend/cuda/split/split.cuh"

namespace {

/* It pays only where kernels overlap, which those of `mma` do not. */
bool experts_will_choose(const Device &device, const op *route) {
    const op *next = route + 1;
    return route->kind == OP_ROUTE && route->pass == PASS_DECODE && route->route.min_share <= 0 &&
           route->route.n_experts <= MOST_CHOSEN_LATER && next < device.end &&
           next->kind == OP_EXPERTS && next->pass == PASS_DECODE && next->n_rows == route->n_rows &&
           next->experts.routes.experts == route->route.routes.experts &&
           strcmp(next->variant->name, "mma") != 0 && experts_suit_strips(device, *next) &&
           !split_layer_of(device, next);
}

/* Returns the next router, if it can take this one's input and is followed by its experts. */
const op *route_to_guess(const Device &device, const op *route) {
    const op *next =
        std::find_if(route + 1, device.end, [](const op &later) { return later.kind == OP_ROUTE; });
    const bool fits = next < device.end && next->route.width == route->route.width &&
                      next->route.n_experts == route->route.n_experts &&
                      next->route.routes.n_slots == route->route.routes.n_slots;
    return fits && experts_will_choose(device, next) ? next : nullptr;
}

} // namespace

bool experts_suit_strips(const Device &device, const op &o) {
    const auto fits = [&](const ffn &f) {
        return f.gate.n_in <= most_decode_inputs(device, 2) &&
               f.down.n_in <= most_decode_inputs(device, 1);
    };
    return o.n_rows <= GROUP_ROWS && fits(o.experts.routed) && fits(o.experts.shared);
}

RouterResults router_results(const Device &device, const op *route) {
    if (!experts_will_choose(device, route))
        return {};
    const op &experts = route[1];
    const bool is_one_row = suits_one_row(device, experts);
    Scratch scratch(device);
    RouterResults results(scratch, route->n_rows,
                          is_one_row ? one_row_mailboxes(experts.experts)
                                     : route->n_rows * route->route.routes.n_slots);
    results.is_for_one_row = is_one_row;
    if (is_one_row && device.overlaps && !device.split)
        results.guessed = route_to_guess(device, route);
    return results;
}
