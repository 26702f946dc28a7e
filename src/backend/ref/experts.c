/* The router and the feed-forward networks. */
#include <string.h>

#include "backend/formulas.h"
#include "backend/ref/kernels.h"
#include "base/sizes.h"

size_t ref_route_scratch(const backend *device, const op *operation) {
    (void)device;
    return ((size_t)operation->route.width + operation->route.n_experts) * sizeof(float);
}

void ref_route(backend *device, const op *operation) {
    const route_op *route = &operation->route;
    const size_t width = route->width;
    float *scratch = ref_scratch(device);
    float *normed = ref_take(&scratch, width);
    float *products = scratch;
    for (int32_t r = 0; r < operation->n_rows; r++) {
        rms_apply(normed, route->in + r * width, route->width, route->norm);
        for (int32_t e = 0; e < route->n_experts; e++)
            products[e] = ref_dot(route->router + e * width, normed, route->width);
        route_choose(route, r, products);
    }
}

size_t ref_experts_scratch(const backend *device, const op *operation) {
    (void)device;
    const experts_op *experts = &operation->experts;
    const size_t width = experts->width, n_slots = experts->routes.n_slots;
    const size_t inner = MAX(experts->routed.gate.n_out, experts->shared.gate.n_out);
    const size_t n_most = operation->n_rows * MAX(n_slots, 1);
    return (2 * n_most * (width + inner) + width * operation->n_rows + width + inner) *
           sizeof(float);
}

/* Replaces each row by down (silu(gate row) * (up row)). */
static void apply_ffn(float *rows, int32_t n_rows, const ffn *network, int32_t plane,
                      float *scratch) {
    const size_t width = network->gate.n_in, inner = network->gate.n_out;
    float *gated = ref_take(&scratch, n_rows * inner);
    float *raised = ref_take(&scratch, n_rows * inner);
    ref_multiply(gated, inner, &network->gate, plane, rows, width, n_rows, scratch);
    ref_multiply(raised, inner, &network->up, plane, rows, width, n_rows, scratch);
    for (size_t i = 0; i < n_rows * inner; i++)
        gated[i] = silu(gated[i]) * raised[i];
    ref_multiply(rows, width, &network->down, plane, gated, inner, n_rows, scratch);
}

/* Runs an expert once over all the rows that chose it. `outputs` has a row for every slot. */
static void apply_expert(float *outputs, const op *operation, int32_t expert, const float *normed,
                         float *scratch) {
    const routing *routes = &operation->experts.routes;
    const size_t width = operation->experts.width;
    const size_t n_all = (size_t)operation->n_rows * routes->n_slots;
    float *group = ref_take(&scratch, n_all * width);
    int32_t n_group = 0;
    for (size_t i = 0; i < n_all; i++)
        if (routes->experts[i] == expert)
            memcpy(group + n_group++ * width, normed + i / routes->n_slots * width,
                   width * sizeof *group);
    if (n_group == 0)
        return;
    apply_ffn(group, n_group, &operation->experts.routed, expert, scratch);
    for (size_t i = 0, member = 0; i < n_all; i++)
        if (routes->experts[i] == expert)
            memcpy(outputs + i * width, group + member++ * width, width * sizeof *group);
}

void ref_experts(backend *device, const op *operation) {
    const experts_op *experts = &operation->experts;
    const routing *routes = &experts->routes;
    const size_t n_rows = operation->n_rows, width = experts->width, n_slots = routes->n_slots;
    float *scratch = ref_scratch(device);
    float *rows = ref_take(&scratch, n_rows * width);
    float *outputs = ref_take(&scratch, n_rows * n_slots * width);
    for (size_t r = 0; r < n_rows; r++)
        rms_apply(rows + r * width, experts->x + r * width, experts->width, experts->norm);

    for (int32_t e = 0; n_slots > 0 && e < experts->routed.gate.n_planes; e++)
        apply_expert(outputs, operation, e, rows, scratch);
    if (experts->shared.gate.data)
        apply_ffn(rows, operation->n_rows, &experts->shared, 0, scratch);
    else
        memset(rows, 0, n_rows * width * sizeof *rows);

    for (size_t r = 0; r < n_rows; r++)
        for (size_t i = 0; i < width; i++) {
            float routed = 0;
            for (size_t slot = r * n_slots; slot < (r + 1) * n_slots; slot++)
                if (routes->experts[slot] != NO_EXPERT)
                    routed += routes->weights[slot] * outputs[slot * width + i];
            experts->x[r * width + i] += routed + rows[r * width + i];
        }
}
