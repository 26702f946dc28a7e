/* Attention as two tiled products, with the softmax's weights between them in F16. Latent heads
 * are too wide for a flash kernel in 32 KB of shared memory, and with 1,088 multiply-adds for each
 * weight, its two bytes cost little. The `f32` variants are slow, and round nothing. */
#include "backend/vulkan/products.h"
#include "base/sizes.h"

enum {
    MAX_WEIGHTS = 64 << 20, /* Rows go in batches that have at most this many, or else singly. */
    MIN_TILE_COLUMNS = 32,
    /* A prefill splits its keys until its queries and splits are about this many. */
    ENOUGH_PARTIALS = 16384,
    F32_SLOWDOWN = 64 /* The watchdog counts the work of the `f32` kernels this many times. */
};

typedef struct {
    const attention *whole;
    attention_arguments a;
    tile_shape tile;
    int32_t n_tiles, n_keys, n_splits;
    const int32_t *lengths, *tables, *pages, *selected;
    void *weights, *softmaxes, *partials, *split_softmaxes;
} attention_batch;

static void launch_tiles(encoding *e, launch *l, const attention_batch *b) {
    vulkan_shape_tiles(l, &b->tile);
    l->constants[CONSTANT_TYPE] = b->whole->cache->type;
    l->constants[TILE_CONSTANT_SELECTS] = b->a.top_k > 0;
    l->n_groups[2] = b->whole->n_groups;
    l->flops = 2.0 * b->n_tiles * b->tile.rows * b->whole->n_groups * b->n_keys * b->a.dims;
    launch_kernel(e, l);
}

static void score_keys(encoding *e, attention_batch *b, const void *queries,
                       tensor_type query_type) {
    b->a.dims = b->whole->key_dims;
    launch_tiles(e,
                 &(launch){KERNEL_score_keys, .constants = {[CONSTANT_SECOND_TYPE] = query_type},
                           ARGUMENTS(b->a),
                           BUFFERS(queries, b->whole->cache->data, b->lengths, b->tables, b->pages,
                                   b->selected, b->weights, b->softmaxes),
                           .n_groups = {b->n_tiles, CEIL_DIV(b->n_keys, b->tile.columns)}},
                 b);
}

static void join_splits(encoding *e, const attention_batch *b, float *out) {
    const joining_arguments a = {b->a, b->n_splits, b->whole->cache->rotated};
    launch_kernel(e, &(launch){KERNEL_join_splits, ARGUMENTS(a),
                               BUFFERS(b->partials, b->split_softmaxes, b->lengths, out),
                               .n_groups = {b->a.n_queries, CEIL_DIV(b->a.dims, 4 * JOIN_LANES),
                                            b->whole->n_groups},
                               .n_threads = SMALL_GROUP});
}

static void mix_values(encoding *e, attention_batch *b, float *out) {
    const attention *whole = b->whole;
    const bool joins = b->n_splits > 1 || whole->cache->rotated;
    b->a.dims = whole->value_dims;
    launch_tiles(
        e,
        &(launch){KERNEL_mix_values, ARGUMENTS(b->a),
                  BUFFERS(b->weights, b->softmaxes,
                          (const char *)whole->cache->data + whole->key_bytes, b->lengths,
                          b->tables, b->pages, b->selected, joins ? b->partials : out,
                          joins ? b->split_softmaxes : NULL),
                  .n_groups = {b->n_tiles * CEIL_DIV(b->a.dims, b->tile.columns), b->n_splits}},
        b);
    if (joins)
        join_splits(e, b, out);
}

/* Each size grows with the rows and the keys, whatever the batches turn out to be. Returns how many
 * rows a batch may have. */
static int32_t take_scratch(encoding *e, attention_batch *b, int32_t n_rows) {
    const size_t n_heads = (size_t)b->whole->n_groups * b->whole->group_heads;
    const size_t row_weights = n_heads * b->a.key_stride, n_queries = n_heads * n_rows;
    const size_t n_weights = MIN(n_rows * row_weights, MAX(row_weights, MAX_WEIGHTS));
    size_t n_partials = n_queries * MIN(CEIL_DIV(b->a.key_stride, MIN_SPLIT_KEYS), MAX_SPLITS);
    n_partials =
        MIN(n_partials, e->op->pass == PASS_DECODE ? CEIL_DIV(n_weights, SPLIT_KEYS_MULTIPLE)
                                                   : MAX(n_queries, ENOUGH_PARTIALS));
    b->weights = launch_scratch(e, n_weights / 2);
    b->softmaxes = launch_scratch(e, 2 * n_weights / MIN_TILE_COLUMNS);
    b->partials = launch_scratch(e, n_partials * b->whole->value_dims);
    b->split_softmaxes = launch_scratch(e, 2 * n_partials);
    return (int32_t)(n_weights / row_weights);
}

/* join_splits has a workgroup for each query, and a driver may allow only 65,535. */
static int32_t most_joined_rows(const encoding *e, const attention *whole) {
    const uint32_t most_groups = device_of(e)->properties.limits.maxComputeWorkGroupCount[0];
    return (int32_t)MIN(most_groups, INT32_MAX) / whole->group_heads;
}

static void plan_batch(attention_batch *b, const encoding *e, const row_slice *rows, int32_t first,
                       int32_t n_rows) {
    const attention *whole = b->whole;
    attention_arguments *a = &b->a;
    const bool is_decode = e->op->pass == PASS_DECODE;
    const size_t row = (size_t)rows->first + first;
    a->n_queries = n_rows * a->group_heads;
    a->pack_queries = is_decode || a->top_k ? a->group_heads : a->n_queries;
    a->max_splits =
        is_decode ? MAX_SPLITS
                  : MIN(MAX(ENOUGH_PARTIALS / (a->n_queries * whole->n_groups), 1), MAX_SPLITS);
    b->n_keys = a->top_k ? a->top_k : rows->places.max_length;
    b->n_splits = MIN(CEIL_DIV(b->n_keys, MIN_SPLIT_KEYS), a->max_splits);
    b->lengths = a->top_k ? whole->selected.counts + row : rows->places.positions + first;
    b->selected = a->top_k ? whole->selected.positions + row * a->top_k : NULL;
    b->tables = rows->places.tables + first;
}

static void choose_tiles(attention_batch *b, const encoding *e) {
    const int32_t pack_queries = b->a.pack_queries;
    const tile_shape tile = vulkan_tile_for(e, pack_queries);
    b->tile = tile;
    b->n_tiles = b->a.n_queries / pack_queries * CEIL_DIV(pack_queries, tile.rows);
}

static attention_batch batch_of(const attention *whole, const row_slice *rows) {
    return (attention_batch){whole, .pages = rows->places.pages,
                             .a = {.row_bytes = whole->cache->row_bytes,
                                   .group_bytes = whole->group_bytes,
                                   .group_queries = rows->n_rows * whole->group_heads,
                                   .group_heads = whole->group_heads,
                                   .top_k = whole->selected.positions ? whole->selected.top_k : 0,
                                   .scale = whole->scale}};
}

void vulkan_attend(encoding *e, const attention *whole, const row_slice *rows, float *out) {
    attention_batch b = batch_of(whole, rows);
    b.a.key_stride = ROUND_UP(b.a.top_k ? b.a.top_k : rows->places.max_length, SPLIT_KEYS_MULTIPLE);
    const int32_t n_with_room = take_scratch(e, &b, rows->n_rows);
    const int32_t max_rows = MIN(n_with_room, most_joined_rows(e, whole));
    const int32_t batch_rows = CEIL_DIV(rows->n_rows, CEIL_DIV(rows->n_rows, max_rows));

    /* In decode, a dispatch that rounds the queries would cost more than it saves. */
    const tensor_type query_type = e->op->pass == PASS_DECODE ? TYPE_F32 : TYPE_F16;
    const char *queries = (const char *)whole->queries;
    if (query_type == TYPE_F16)
        queries =
            vulkan_round_rows(e,
                              (row_source){whole->queries, whole->group_heads * whole->key_dims,
                                           .n_rows = whole->n_groups * rows->n_rows},
                              NULL)
                .values;
    for (int32_t first = 0; first < rows->n_rows; first += batch_rows) {
        const size_t n_before = (size_t)first * whole->group_heads;
        plan_batch(&b, e, rows, first, MIN(rows->n_rows - first, batch_rows));
        choose_tiles(&b, e);
        score_keys(e, &b, queries + n_before * quant_row_bytes(query_type, whole->key_dims),
                   query_type);
        mix_values(e, &b, out + n_before * whole->n_groups * whole->value_dims);
    }
}

void vulkan_attend_f32(encoding *e, const attention *whole, const row_slice *rows, float *out) {
    attention_batch b = batch_of(whole, rows);
    plan_batch(&b, e, rows, 0, rows->n_rows);
    b.n_splits = b.a.max_splits = 1;
    const size_t n_queries = (size_t)whole->n_groups * b.a.n_queries;
    b.partials = launch_scratch(e, n_queries * whole->value_dims);
    b.split_softmaxes = launch_scratch(e, 2 * n_queries);
    b.a.dims = whole->key_dims;
    const f32_attention_arguments a = {b.a, whole->value_dims, whole->key_bytes};
    launch_kernel(
        e, &(launch){
               KERNEL_attend_f32,
               .constants =
                   {[CONSTANT_TYPE] = whole->cache->type, [TILE_CONSTANT_SELECTS] = b.a.top_k > 0},
               ARGUMENTS(a),
               BUFFERS(whole->queries, whole->cache->data, b.lengths, b.tables, b.pages, b.selected,
                       b.partials, b.split_softmaxes),
               .n_groups = {b.a.n_queries, 1, whole->n_groups}, .n_threads = ELEMENTWISE_THREADS,
               .flops = F32_SLOWDOWN * 4.0 * (double)n_queries * b.n_keys * whole->key_dims});
    b.a.dims = whole->value_dims;
    join_splits(e, &b, out);
}

/* ---- The indexer ---- */

/* A launch that lacks only its kernel, its threads, and its workgroups along the keys. */
static launch scoring(const encoding *e, const index_arguments *a, const row_slice *rows,
                      const float *queries, uint32_t *sort_keys) {
    const index_op *o = &e->op->index;
    const row_places *places = &rows->places;
    return (launch){.constants = {[CONSTANT_TYPE] = o->cache.type},
                    ARGUMENTS(*a),
                    BUFFERS(queries, o->head_weights + (size_t)rows->first * a->n_heads,
                            o->cache.data, places->positions, places->tables, places->pages,
                            sort_keys),
                    .n_groups = {rows->n_rows},
                    .flops = 2.0 * rows->n_rows * a->score_stride * a->n_heads * a->width};
}

void vulkan_score(encoding *e, const index_arguments *a, const row_slice *rows,
                  const float *queries, uint32_t *sort_keys) {
    const tile_shape tile = vulkan_index_tile(e);
    launch l = scoring(e, a, rows, queries, sort_keys);
    l.kernel = KERNEL_score_index;
    l.n_groups[1] = CEIL_DIV(a->score_stride, tile.rows);
    vulkan_shape_tiles(&l, &tile);
    launch_kernel(e, &l);
}

void vulkan_score_f32(encoding *e, const index_arguments *a, const row_slice *rows,
                      const float *queries, uint32_t *sort_keys) {
    launch l = scoring(e, a, rows, queries, sort_keys);
    l.kernel = KERNEL_score_index_f32;
    l.n_threads = ELEMENTWISE_THREADS;
    l.n_groups[1] = CEIL_DIV(a->score_stride, l.n_threads);
    l.flops *= F32_SLOWDOWN;
    launch_kernel(e, &l);
}
