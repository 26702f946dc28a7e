/* Products in decode, and those that must stay in F32. */
#include "backend/vulkan/products.h"
#include "base/sizes.h"

enum {
    MIN_LANES = 4,
    MAX_LANES = 32,
    MAX_INPUTS = 4,
    MAX_SLOT_INPUTS = 5,
    OTHER_SHARED_BYTES = 9 << 10, /* The choice of experts takes the most. */
    /* So many workgroups fill a large GPU. Each then takes further outputs. */
    ENOUGH_GROUPS = 512,
    MAX_ROUNDS = 8,
    /* Reading a weight takes as long as this many operations of a tiled product. */
    FLOPS_PER_WEIGHT = 16
};

/* matvec.glsl says what these mean. */
typedef struct {
    int32_t lanes, run, n_threads, n_inputs, chunk_runs, n_prefetches;
} matvec_layout;

/* The most lanes that each have two runs or more, and leave at most an eighth of them idle. */
static int32_t lanes_for(int32_t n_runs, int32_t max_lanes) {
    int32_t lanes = max_lanes;
    while (lanes > MIN_LANES && (n_runs < 2 * lanes || 7 * ROUND_UP(n_runs, lanes) > 8 * n_runs))
        lanes /= 2;
    return lanes;
}

static int32_t n_runs_of(const matvec_shape *s, int32_t run) {
    return CEIL_DIV(MAX(s->weights->n_in, s->second ? s->second->n_in : 0), run * SUBBLOCK_WEIGHTS);
}

/* Cuts the row into equal chunks that fit the shared memory and the threads' registers. */
static void fit_chunk(matvec_layout *l, int32_t n_runs, int32_t max_subblocks) {
    max_subblocks = MIN(max_subblocks, MAX_STAGED_EIGHTS * l->n_threads / 2);
    while (l->n_inputs * l->lanes * l->run > max_subblocks)
        l->n_inputs = CEIL_DIV(l->n_inputs, 2);
    const int32_t max_turns = max_subblocks / (l->n_inputs * l->lanes * l->run);
    const int32_t n_turns = CEIL_DIV(n_runs, l->lanes);
    l->chunk_runs = l->lanes * CEIL_DIV(n_turns, CEIL_DIV(n_turns, max_turns));
}

static int32_t prefetches_for(const matvec_layout *l, const matvec_shape *s) {
    const size_t row_bytes = quant_row_bytes(s->weights->type, s->weights->n_in);
    const size_t n_sharing = s->n_slots ? l->n_threads / l->n_inputs : l->n_threads;
    const size_t n_loads =
        CEIL_DIV(l->n_threads / l->lanes * row_bytes, n_sharing * PREFETCH_BYTES);
    return (int32_t)MIN(n_loads, MAX_PREFETCHES);
}

/* The lanes and the run fix the order of the sums, so they follow from the matrix alone. */
static matvec_layout layout_for(const vulkan_device *device, const matvec_shape *s,
                                bool is_integer) {
    if (device->is_software) {
        const int32_t lanes = device->subgroup_size;
        return (matvec_layout){lanes, 1, 4 * lanes, s->n_slots ? 2 : MIN(s->n_rows, 2), lanes, 0};
    }
    matvec_layout l = {.run = is_quantized(s->weights->type) ? 2 : 1};
    const int32_t n_runs = n_runs_of(s, l.run);
    l.lanes = lanes_for(n_runs, MIN(MAX_LANES, device->subgroup_size));
    l.n_threads = s->weights->n_in > 1024 && s->weights->n_out > 256 ? 256 : 128;
    l.n_inputs = s->n_slots      ? CEIL_DIV(s->n_slots, CEIL_DIV(s->n_slots, MAX_SLOT_INPUTS))
                 : s->n_rows > 2 ? MAX_INPUTS
                                 : s->n_rows;
    const uint32_t shared_bytes = device->properties.limits.maxComputeSharedMemorySize;
    fit_chunk(&l, n_runs, (int32_t)(shared_bytes - OTHER_SHARED_BYTES) / (is_integer ? 44 : 68));
    l.n_prefetches = prefetches_for(&l, s);
    return l;
}

/* The workgroups along the outputs, when `n_others` lie along the other two axes. */
static int32_t output_groups(const vulkan_device *device, const matvec_shape *s,
                             const matvec_layout *l, int64_t n_others) {
    const int32_t n_groups = CEIL_DIV(s->weights->n_out, l->n_threads / l->lanes);
    if (s->n_slots || l->chunk_runs < n_runs_of(s, l->run))
        return n_groups;
    const int64_t enough = device->is_software ? 2 : ENOUGH_GROUPS;
    int32_t n_rounds = 1;
    while (n_rounds < MAX_ROUNDS && n_groups * n_others / n_rounds > enough)
        n_rounds *= 2;
    return CEIL_DIV(n_groups, n_rounds);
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
    l->constants[MATVEC_LANES] = layout.lanes;
    l->constants[MATVEC_RUN] = layout.run;
    l->constants[MATVEC_CHUNK_RUNS] = layout.chunk_runs;
    l->constants[MATVEC_PREFETCHES] = layout.n_prefetches;
    l->constants[MATVEC_HAS_NORM] = s.has_norm;
    l->n_threads = layout.n_threads;
    l->n_groups[0] = CEIL_DIV(s.n_rows, layout.n_inputs);
    const int64_t n_others = (int64_t)l->n_groups[0] * s.n_products;
    l->n_groups[1] = output_groups(device_of(e), &s, &layout, n_others);
    l->flops = (double)FLOPS_PER_WEIGHT * (double)n_others * m->n_out * m->n_in *
               (s.n_slots ? s.n_slots : 1 + (s.second != NULL));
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
    const router_memory *memory = ((const vulkan_backend *)e->device)->router;
    launch l = {KERNEL_route_rows, ARGUMENTS(a),
                BUFFERS(o->router, o->in, o->norm.weight, memory->products, memory->counters,
                        o->bias, o->routes.experts, o->routes.weights),
                .shared_bytes = o->n_experts * sizeof(uint32_t)};
    vulkan_shape_matvec(&l, e,
                        (matvec_shape){&router, .has_norm = o->norm.weight, .n_rows = e->op->n_rows,
                                       .n_products = 1});
    launch_kernel(e, &l);
}
