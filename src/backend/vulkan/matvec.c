/* Products in decode, and those that must stay in F32. */
#include "backend/vulkan/products.h"
#include "base/sizes.h"

enum {
    MIN_LANES = 4,
    MAX_LANES = 32,
    MAX_LANE_SUBBLOCKS = 5,
    MAX_INPUTS = 4,
    OTHER_SHARED_BYTES = 9 << 10, /* The choice of experts takes the most. */
    /* So many workgroups fill a large GPU several times over. Further rows become rounds. */
    ENOUGH_GROUPS = 1024,
    MAX_ROUNDS = 8,
    /* Reading a weight takes as long as this many operations of a tiled product. */
    FLOPS_PER_WEIGHT = 16
};

/* matvec.glsl says what these mean. */
typedef struct {
    int32_t lanes, lane_subblocks, adjacent, n_threads, n_inputs, n_outputs, n_rounds;
} matvec_layout;

/* The most lanes that each have two sub-blocks or more, and leave at most an eighth of them idle.
 */
static int32_t lanes_for(int32_t n_subblocks, int32_t max_lanes) {
    int32_t lanes = max_lanes;
    while (lanes > MIN_LANES &&
           (n_subblocks < 2 * lanes || 7 * ROUND_UP(n_subblocks, lanes) > 8 * n_subblocks))
        lanes /= 2;
    return lanes;
}

/* The first four fix the order of the sums, so they follow from the matrix alone. */
static matvec_layout layout_for(const vulkan_device *device, const matvec_shape *s,
                                bool is_integer) {
    const int32_t n_subblocks = CEIL_DIV(s->weights->n_in, SUBBLOCK_WEIGHTS);
    const bool has_rounds = s->is_gated || !s->second; /* The down projection has none. */
    if (device->is_software) {
        const int32_t lanes = device->subgroup_size;
        return (matvec_layout){lanes,
                               1,
                               1,
                               4 * lanes,
                               MIN(s->n_rows, 2),
                               1,
                               has_rounds && n_subblocks <= lanes ? 2 : 1};
    }
    matvec_layout l = {.lanes = lanes_for(n_subblocks, MIN(MAX_LANES, device->subgroup_size)),
                       .adjacent = 1,
                       .n_outputs = 1};
    const int32_t per_lane = CEIL_DIV(n_subblocks, l.lanes),
                  max_at_once = MAX_LANE_SUBBLOCKS - (!is_integer || s->is_gated);
    l.lane_subblocks = CEIL_DIV(per_lane, CEIL_DIV(per_lane, max_at_once));
    l.n_threads = l.lanes * l.lane_subblocks > 64 && s->weights->n_out > 256 ? 256 : 128;

    const size_t input_bytes = (size_t)l.lanes * l.lane_subblocks * (is_integer ? 40 : 64);
    l.n_inputs = s->n_rows > 2 ? MAX_INPUTS : s->n_rows;
    while (l.n_inputs > 1 && l.n_inputs * input_bytes + OTHER_SHARED_BYTES >
                                 device->properties.limits.maxComputeSharedMemorySize)
        l.n_inputs /= 2;
    const int64_t n_groups = (int64_t)CEIL_DIV(s->weights->n_out, l.n_threads / l.lanes) *
                             CEIL_DIV(s->n_rows, l.n_inputs) * s->n_products;
    const bool can_go_on = per_lane == l.lane_subblocks && has_rounds;
    l.n_rounds = 1;
    while (can_go_on && l.n_rounds < MAX_ROUNDS && n_groups / l.n_rounds > ENOUGH_GROUPS)
        l.n_rounds *= 2;
    return l;
}

void vulkan_shape_matvec(launch *l, const encoding *e, matvec_shape s) {
    const matrix *m = s.weights, *second = s.second ? s.second : m;
    const bool is_integer = !is_plain(e) && device_of(e)->has_integer_dot &&
                            is_quantized(m->type) && is_quantized(second->type);
    const matvec_layout layout = layout_for(device_of(e), &s, is_integer);
    l->kernel += is_integer;
    l->constants[CONSTANT_TYPE] = m->type;
    l->constants[CONSTANT_SECOND_TYPE] = second->type;
    l->constants[MATVEC_INPUTS] = layout.n_inputs;
    l->constants[MATVEC_OUTPUTS] = layout.n_outputs;
    l->constants[MATVEC_LANES] = layout.lanes;
    l->constants[MATVEC_LANE_SUBBLOCKS] = layout.lane_subblocks;
    l->constants[MATVEC_ADJACENT] = layout.adjacent;
    l->constants[MATVEC_ROUNDS] = layout.n_rounds;
    l->constants[MATVEC_HAS_NORM] = s.has_norm;
    l->n_threads = layout.n_threads;
    l->n_groups[0] = CEIL_DIV(s.n_rows, layout.n_inputs);
    l->n_groups[1] =
        CEIL_DIV(m->n_out, layout.n_threads / layout.lanes * layout.n_outputs * layout.n_rounds);
    l->flops = (double)FLOPS_PER_WEIGHT * l->n_groups[0] * s.n_products * m->n_out * m->n_in *
               (1 + s.is_gated);
}

void vulkan_matvec(encoding *e, const matmul *p) {
    const matrix *m = p->weights;
    const product_arguments a = {layout_of(m),
                                 p->n_rows,
                                 .in_stride = p->in_stride ? p->in_stride : m->n_in,
                                 .in_plane_stride = p->in_plane_stride,
                                 .out_stride = p->out_stride ? p->out_stride : m->n_out,
                                 .out_plane_stride = p->out_plane_stride,
                                 .accumulates = p->accumulates,
                                 .eps = p->norm.eps};
    launch l = {KERNEL_matvec, ARGUMENTS(a), BUFFERS(m->data, p->in, p->norm.weight, p->out)};
    vulkan_shape_matvec(&l, e,
                        (matvec_shape){m, .has_norm = p->norm.weight, .n_rows = p->n_rows,
                                       .n_products = m->n_planes});
    l.n_groups[2] = m->n_planes;
    launch_kernel(e, &l);
}

void vulkan_route(encoding *e) {
    const route_op *o = &e->op->route;
    const matrix router = {o->router, TYPE_F32, o->width, o->n_experts, .n_planes = 1};
    const routing_arguments a = {route_arguments_of(o), o->width, e->op->n_rows, o->norm.eps};
    float *products = launch_scratch(e, (size_t)e->op->n_rows * o->n_experts);
    launch l = {KERNEL_route_rows, ARGUMENTS(a),
                BUFFERS(o->router, o->in, o->norm.weight, products,
                        ((const vulkan_backend *)e->device)->counters, o->bias, o->routes.experts,
                        o->routes.weights),
                .shared_bytes = o->n_experts * sizeof(uint32_t)};
    vulkan_shape_matvec(&l, e,
                        (matvec_shape){&router, .has_norm = o->norm.weight, .n_rows = e->op->n_rows,
                                       .n_products = 1});
    launch_kernel(e, &l);
}
