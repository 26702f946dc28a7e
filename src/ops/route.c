/* The router, which chooses each row's experts. */
#include "ops/definition.h"

static void list(op_layout *l, const op *operation) {
    const route_op *o = &operation->route;
    layout_floats(l, "in", &o->in, MAIN_ROWS_IN, o->width);
    layout_floats(l, "norm", &o->norm.weight, BUFFER_READ, o->width);
    layout_floats(l, "router", &o->router, BUFFER_READ, (size_t)o->n_experts * o->width);
    layout_floats(l, "bias", &o->bias, BUFFER_READ, o->n_experts);
    layout_routes(l, &o->routes, ROWS_OUT);
}

static void describe(char *text, const op *operation) {
    const route_op *o = &operation->route;
    describe_format(text, " width=%d slots=%d/%d", o->width, o->routes.n_slots, o->n_experts);
    describe_flag(text, o->norm.weight, "norm");
    describe_flag(text, o->bias, "bias");
    describe_flag(text, o->softmax, "softmax");
    describe_flag(text, !o->normalize, "raw-weights");
    describe_flag(text, o->min_share > 0, "min-share");
}

static op_cost cost(const op *operation, double length) {
    (void)length;
    const double n_weights = (double)operation->route.n_experts * operation->route.width;
    return (op_cost){n_weights * sizeof(float), 2 * n_weights * operation->n_rows};
}

static size_t scratch_floats(const op *operation) {
    return (size_t)operation->route.width + operation->route.n_experts;
}

/* Every back end routes in F32, so there is no rounding to simulate. */
static void reference(const op *operation, float *scratch, simulation *how) {
    (void)how;
    const route_op *route = &operation->route;
    const size_t width = route->width;
    float *normed = ref_take(&scratch, width);
    float *products = scratch;
    for (int32_t r = 0; r < operation->n_rows; r++) {
        rms_apply(normed, route->in + r * width, route->width, route->norm);
        for (int32_t e = 0; e < route->n_experts; e++)
            products[e] = ref_dot(route->router + e * width, normed, route->width);
        route_choose(route, r, products);
    }
}

const op_definition route_definition = {
    .name = "route",
    .list = list,
    .describe = describe,
    .cost = cost,
    .reference = reference,
    .scratch_floats = scratch_floats,
    .tolerance = TOLERANCE_OF_F32,
    .example.route = {.in = OP_PRESENT,
                      .norm = EXAMPLE_NORM,
                      .width = 64,
                      .n_experts = 8,
                      .router = OP_PRESENT,
                      .bias = OP_PRESENT,
                      .normalize = true,
                      .scale = 1.8F,
                      .routes = {OP_PRESENT, OP_PRESENT, 2}},
};
