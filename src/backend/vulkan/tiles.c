/* Products in prefill, on tiles of F16. */
#include "backend/vulkan/products.h"
#include "base/sizes.h"

enum { MAX_DEPTH = 128 }; /* Rounded rows are padded to a multiple of it. */

/* ---- Shapes ---- */

enum { TILE_SMALL, TILE_MEDIUM, TILE_LARGE, TILE_INDEX, TILE_SOFTWARE, N_TILE_SIZES };

/* A tile in cooperative matrices. Subgroups form a grid, and each has a block of matrices. */
typedef struct {
    int32_t grid_rows, grid_columns, own_rows, own_columns, depth;
} cooperative_tile;

static const cooperative_tile cooperative_tiles[N_TILE_SIZES] = {
    {1, 4, 2, 1, 4}, {2, 4, 2, 2, 4}, {2, 2, 4, 4, 4}, {4, 2, 2, 1, 4}, {2, 2, 2, 2, 2}};

static const tile_shape plain_tiles[N_TILE_SIZES] = {{32, 64, 64, 32, 256, false},
                                                     {64, 64, 32, 32, 256, false},
                                                     {128, 64, 32, 32, 256, false},
                                                     {128, 32, 32, 64, 256, false},
                                                     {32, 32, 32, 16, 64, false}};

static bool is_cooperative(const encoding *e) {
    return !is_plain(e) && device_of(e)->matrices.rows > 0;
}

/* Both operands' steps with their padding, and the softmaxes of mix_values. */
static size_t shared_bytes_of(const tile_shape *t) {
    const size_t right = MAX(t->columns * (t->depth + 8), t->depth * (t->columns + 8));
    return sizeof(uint16_t) * ((size_t)t->rows * (t->depth + 8) + right) +
           sizeof(float) * 2 * t->rows;
}

static tile_shape tile_of_size(const encoding *e, int size) {
    const vulkan_device *device = device_of(e);
    if (device->is_software)
        size = TILE_SOFTWARE;
    if (!is_cooperative(e))
        return plain_tiles[size];
    const matrix_shape *m = &device->matrices;
    const cooperative_tile *c = &cooperative_tiles[size];
    tile_shape t = {.rows = c->grid_rows * c->own_rows * m->rows,
                    .columns = c->grid_columns * c->own_columns * m->columns,
                    .depth = c->depth * m->depth,
                    .slice_rows = c->grid_rows * m->rows,
                    .n_threads = c->grid_rows * c->grid_columns * device->subgroup_size,
                    .is_cooperative = true};
    while (shared_bytes_of(&t) >= device->properties.limits.maxComputeSharedMemorySize)
        t.depth /= 2;
    return t;
}

tile_shape vulkan_tile_for(const encoding *e, int32_t n_rows) {
    for (int size = TILE_SMALL; size < TILE_LARGE; size++) {
        const tile_shape t = tile_of_size(e, size);
        if (n_rows <= t.rows)
            return t;
    }
    return tile_of_size(e, TILE_LARGE);
}

tile_shape vulkan_index_tile(const encoding *e) {
    return tile_of_size(e, TILE_INDEX);
}

void vulkan_shape_tiles(launch *l, const tile_shape *t) {
    l->kernel += t->is_cooperative;
    l->constants[TILE_CONSTANT_ROWS] = t->rows;
    l->constants[TILE_CONSTANT_COLUMNS] = t->columns;
    l->constants[TILE_CONSTANT_DEPTH] = t->depth;
    l->constants[TILE_CONSTANT_SLICE_ROWS] = t->slice_rows;
    l->n_threads = t->n_threads;
}

/* ---- Products ---- */

static bool interleaves(const encoding *e, const matrix *weights) {
    return weights && is_cooperative(e) && is_quantized(weights->type);
}

bool vulkan_rounds_alike(const encoding *e, const matrix *first, const matrix *second) {
    return interleaves(e, first) == interleaves(e, second);
}

rounded_rows vulkan_round_rows(encoding *e, row_source from, const matrix *weights) {
    const size_t n_rows = (size_t)from.n_rows * MAX(from.n_planes, 1);
    const rounding_arguments a = {.width = from.width,
                                  .in_stride = from.in_stride ? from.in_stride : from.width,
                                  .in_plane_stride = from.in_plane_stride,
                                  .out_stride =
                                      weights ? ROUND_UP(from.width, MAX_DEPTH) : from.width,
                                  .interleaves = interleaves(e, weights),
                                  .eps = from.norm.eps,
                                  .limit = from.limit};
    rounded_rows rows = {launch_scratch(e, n_rows * a.out_stride / 2), .stride = a.out_stride};
    rows.scales = weights ? launch_scratch(e, n_rows) : NULL;
    launch_kernel(e,
                  &(launch){KERNEL_round_rows, ARGUMENTS(a),
                            BUFFERS(from.in, from.ups, from.norm.weight, rows.values, rows.scales),
                            .n_groups = {from.n_rows, from.n_planes},
                            .n_threads = from.width > 1024 ? SMALL_GROUP : ELEMENTWISE_THREADS});
    return rows;
}

/* A product with few large tiles would leave most of a large GPU idle, so it gets smaller ones. */
static tile_shape dense_tile(const encoding *e, const matmul *p) {
    enum { ENOUGH_TILES = 128 };
    tile_shape t = vulkan_tile_for(e, p->n_rows);
    for (int size = TILE_MEDIUM; size >= TILE_SMALL; size--) {
        const int64_t n_tiles = (int64_t)CEIL_DIV(p->n_rows, t.rows) *
                                CEIL_DIV(p->weights->n_out, t.columns) * p->weights->n_planes;
        const tile_shape smaller = tile_of_size(e, size);
        if (n_tiles < ENOUGH_TILES && smaller.rows < t.rows)
            t = smaller;
    }
    return t;
}

void vulkan_matmul(encoding *e, const matmul *p, rounded_rows in, const sorted_slots *sorted,
                   int32_t slots_per_input) {
    const matrix *m = p->weights;
    const tile_shape tile = sorted ? sorted->shape : dense_tile(e, p);
    const int32_t n_planes = sorted ? 1 : m->n_planes;
    const product_arguments a = {layout_of(m),
                                 p->n_rows,
                                 .in_stride = in.stride,
                                 .out_stride = p->out_stride ? p->out_stride : m->n_out,
                                 .out_plane_stride = p->out_plane_stride,
                                 .slots_per_input = slots_per_input,
                                 .accumulates = p->accumulates};
    launch l = {KERNEL_matmul, .constants = {[CONSTANT_TYPE] = m->type}, ARGUMENTS(a),
                BUFFERS(m->data, in.values, in.scales, sorted ? sorted->tiles : NULL,
                        sorted ? sorted->slots : NULL, p->out),
                .n_groups = {CEIL_DIV(m->n_out, tile.columns),
                             sorted ? sorted->n_tiles : CEIL_DIV(p->n_rows, tile.rows), n_planes}};
    l.flops = 2.0 * l.n_groups[1] * tile.rows * m->n_in * m->n_out * n_planes;
    vulkan_shape_tiles(&l, &tile);
    launch_kernel(e, &l);
}

void vulkan_multiply(encoding *e, const matmul *products, int32_t count) {
    const matmul *first = products;
    const bool is_tiled = uses_tiles(e) && !first->needs_f32;
    const row_source source = {
        first->in,        first->weights->n_in,   first->n_rows,      first->weights->n_planes,
        first->in_stride, first->in_plane_stride, .norm = first->norm};
    rounded_rows rounded[2] = {0}; /* The second is in interleaved order. */
    for (int32_t i = 0; is_tiled && i < count; i++) {
        rounded_rows *rows = &rounded[interleaves(e, products[i].weights)];
        if (!rows->values)
            *rows = vulkan_round_rows(e, source, products[i].weights);
    }
    for (int32_t i = 0; i < count; i++) {
        if (i > 0)
            launch_without_barrier(e);
        if (is_tiled)
            vulkan_matmul(e, &products[i], rounded[interleaves(e, products[i].weights)], NULL, 1);
        else
            vulkan_matvec(e, &products[i]);
    }
}
