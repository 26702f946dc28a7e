/* Latent attention, grouped-query attention and the indexer. A long prefill goes a slice of rows at
 * a time, which bounds its scratch memory and the time of a command buffer. */
#include "backend/shaders/operations.h"
#include "base/sizes.h"
#include "ops/formulas.h"

enum { SLICE_SCORES = 16 << 20, MIN_SLICE_ROWS = 16 };

static row_slice slice_of(const encoding *e, row_places places, int32_t first, int32_t max_rows) {
    const int32_t n_rows = MIN(e->op->n_rows - first, max_rows);
    places.positions += first;
    places.tables += first;
    if (e->op->pass == PASS_PREFILL)
        places.max_length -= e->op->n_rows - first - n_rows;
    return (row_slice){first, n_rows, places};
}

/* ---- Preparing heads ---- */

typedef struct {
    prepare_arguments steps;
    int32_t n_heads;
    const float *in, *bias, *shift;
    rms_norm norm; /* It covers `steps.n_normed` values, or all if that is 0. */
    rope rope;
    tensor_type type;
    void *out;
} heads;

/* Dense heads, which go to dense rows of floats unless they are told otherwise. */
static heads heads_of(const float *in, int32_t n_heads, int32_t width) {
    return (heads){.steps = {.width = width,
                             .in_stride = n_heads * width,
                             .in_head_stride = width,
                             .group_heads = n_heads,
                             .out_row_bytes = sizeof(float) * n_heads * width,
                             .out_head_bytes = sizeof(float) * width},
                   .n_heads = n_heads,
                   .in = in,
                   .type = TYPE_F32};
}

static void store_in_cache(heads *h, const cache_rows *cache) {
    h->steps.is_cached = true;
    h->steps.is_rotated = cache->rotated;
    h->steps.out_row_bytes = cache->row_bytes;
    h->steps.out_head_bytes = cache->row_bytes / h->n_heads;
    h->type = cache->type;
    h->out = cache->data;
}

/* `h.in` is that of the slice's first row, or NULL for heads that are changed in place. */
static void prepare(encoding *e, const row_slice *rows, heads h) {
    prepare_arguments *steps = &h.steps;
    steps->is_in_place = h.in == NULL;
    steps->has_bias = h.bias != NULL;
    steps->has_shift = h.shift != NULL;
    steps->n_normed = !h.norm.weight ? 0 : steps->n_normed ? steps->n_normed : steps->width;
    steps->eps = h.norm.eps;
    steps->rope_dims = h.rope.n_dims;
    const row_places *places = &rows->places;
    launch_kernel(e,
                  &(launch){KERNEL_prepare_heads, .constants = {[CONSTANT_TYPE] = h.type},
                            ARGUMENTS(h.steps),
                            BUFFERS(h.out, h.in, h.bias, h.norm.weight, h.shift, h.rope.frequencies,
                                    places->positions, places->tables, places->pages),
                            .shared_bytes = steps->width * sizeof(float),
                            .n_groups = {h.n_heads, rows->n_rows}, .n_threads = SIMD_LANES});
}

/* Room for the queries of the first slice, which is the largest. */
static float *take_queries(encoding *e, int32_t n_heads, int32_t key_dims) {
    const size_t n_rows = MIN(e->op->n_rows, e->products->slice_rows);
    return launch_scratch(e, (n_rows * n_heads + QUERY_PADDING) * key_dims);
}

/* Over a long context, a prefill takes fewer rows at a time, so that no submission runs for too
 * long. A dry run measures the largest slice, since scratch memory must not shrink with length. */
static int32_t slice_rows_of(const encoding *e, const attention *a, const row_places *places) {
    const int32_t max_rows = e->products->slice_rows;
    if (e->is_dry || e->op->pass != PASS_PREFILL || e->device->max_submit_flops == 0)
        return max_rows;
    const double n_keys = a->selected.positions ? a->selected.top_k : places->max_length;
    const double row_flops =
        2 * n_keys * a->n_groups * a->group_heads * (a->key_dims + a->value_dims);
    const int32_t n_fitting = (int32_t)MIN(e->device->max_submit_flops / row_flops, max_rows);
    return MAX(n_fitting - n_fitting % MIN_SLICE_ROWS, MIN_SLICE_ROWS);
}

/* ---- Latent attention ---- */

static void absorb_queries(encoding *e, const row_slice *rows, float *absorbed) {
    const attend_op *o = &e->op->attend;
    const int32_t n_heads = o->key_up.n_planes, width = o->cache.width;
    const int32_t n_plain = o->key_up.n_in, head_dims = n_plain + o->rope.n_dims;
    const float *queries = o->queries + (size_t)rows->first * n_heads * head_dims;
    encode_matmul(e, (matmul){&o->key_up, queries, absorbed, rows->n_rows,
                              .in_stride = n_heads * head_dims, .in_plane_stride = head_dims,
                              .out_stride = n_heads * width, .out_plane_stride = width});
    heads with_rope = heads_of(queries + n_plain, n_heads, width);
    with_rope.steps.width = o->rope.n_dims;
    with_rope.steps.in_stride = n_heads * head_dims;
    with_rope.steps.in_head_stride = head_dims;
    with_rope.rope = o->rope;
    with_rope.out = absorbed + o->key_up.n_out;
    if (o->rope.n_dims > 0) {
        launch_without_barrier(e);
        prepare(e, rows, with_rope);
    }
    if (!o->cache.rotated)
        return;
    heads rotated = heads_of(NULL, n_heads, width);
    rotated.steps.is_rotated = true;
    rotated.out = absorbed;
    prepare(e, rows, rotated);
}

static void store_latents(encoding *e, int32_t rank) {
    const attend_op *o = &e->op->attend;
    const row_slice all = slice_of(e, o->places, 0, e->op->n_rows);
    heads latents = heads_of(o->latents, 1, o->cache.width);
    latents.norm = o->latent_norm;
    latents.rope = o->rope;
    latents.steps.n_normed = latents.steps.rope_offset = rank;
    store_in_cache(&latents, &o->cache);
    prepare(e, &all, latents);
}

void encode_attend(encoding *e) {
    const attend_op *o = &e->op->attend;
    const int32_t n_heads = o->key_up.n_planes, rank = o->cache.width - o->rope.n_dims;
    const int32_t n_values = o->value_up.n_out;
    if (o->latents)
        store_latents(e, rank);
    if (!o->queries)
        return;
    const attention a = {&o->cache,
                         .key_dims = o->cache.width,
                         .value_dims = rank,
                         .n_groups = 1,
                         .group_heads = n_heads,
                         .scale = o->scale,
                         .selected = o->selected,
                         .queries = take_queries(e, n_heads, o->cache.width)};
    const size_t kept_bytes = e->scratch_bytes;
    const int32_t slice_rows = slice_rows_of(e, &a, &o->places);
    for (int32_t first = 0; first < e->op->n_rows; first += slice_rows) {
        const row_slice rows = slice_of(e, o->places, first, slice_rows);
        if (first == 0 && o->latents)
            launch_without_barrier(e);
        absorb_queries(e, &rows, a.queries);
        e->scratch_bytes = kept_bytes;
        e->products->attend(e, &a, &rows, a.queries);
        e->scratch_bytes = kept_bytes;
        encode_matmul(e,
                      (matmul){&o->value_up, a.queries, o->out + (size_t)first * n_heads * n_values,
                               rows.n_rows, .in_stride = n_heads * rank, .in_plane_stride = rank,
                               .out_stride = n_heads * n_values, .out_plane_stride = n_values});
        e->scratch_bytes = kept_bytes;
    }
}

/* ---- Grouped-query attention ---- */

static heads grouped_heads(const grouped_op *o, const head_inputs *from, int32_t n_heads) {
    heads h = heads_of(from->in, n_heads, o->head_dims);
    h.bias = from->bias;
    h.norm = from->norm;
    h.rope = from == &o->values ? (rope){0} : o->rope;
    h.steps.rope_halves = o->rope_halves;
    return h;
}

static void store_keys_and_values(encoding *e, size_t key_bytes) {
    const grouped_op *o = &e->op->grouped;
    const row_slice all = slice_of(e, o->places, 0, e->op->n_rows);
    heads keys = grouped_heads(o, &o->keys, o->n_groups);
    heads values = grouped_heads(o, &o->values, o->n_groups);
    store_in_cache(&keys, &o->cache);
    store_in_cache(&values, &o->cache);
    values.steps.out_skipped_bytes = key_bytes;
    prepare(e, &all, keys);
    launch_without_barrier(e);
    prepare(e, &all, values);
}

void encode_grouped(encoding *e) {
    const grouped_op *o = &e->op->grouped;
    const int32_t group_heads = o->n_heads / o->n_groups;
    const size_t key_bytes = quant_row_bytes(o->cache.type, o->head_dims);
    if (o->keys.in)
        store_keys_and_values(e, key_bytes);
    if (!o->queries.in)
        return;
    const attention a = {&o->cache,
                         .group_bytes = 2 * key_bytes,
                         .key_bytes = key_bytes,
                         .key_dims = o->head_dims,
                         .value_dims = o->head_dims,
                         .n_groups = o->n_groups,
                         .group_heads = group_heads,
                         .scale = o->scale,
                         .queries = take_queries(e, o->n_heads, o->head_dims)};
    const size_t kept_bytes = e->scratch_bytes;
    const int32_t slice_rows = slice_rows_of(e, &a, &o->places);
    for (int32_t first = 0; first < e->op->n_rows; first += slice_rows) {
        const row_slice rows = slice_of(e, o->places, first, slice_rows);
        const size_t skipped = (size_t)first * o->n_heads * o->head_dims;
        if (first == 0 && o->keys.in)
            launch_without_barrier(e);
        heads queries = grouped_heads(o, &o->queries, o->n_heads);
        queries.in += skipped;
        queries.out = a.queries;
        queries.steps.is_rotated = o->cache.rotated;
        queries.steps.group_heads = group_heads;
        queries.steps.out_row_bytes /= o->n_groups;
        queries.steps.out_group_bytes = rows.n_rows * queries.steps.out_row_bytes;
        prepare(e, &rows, queries);
        e->products->attend(e, &a, &rows, o->out + skipped);
        e->scratch_bytes = kept_bytes;
    }
}

/* ---- The indexer ---- */

static void store_index_keys(encoding *e, const row_slice *all) {
    const index_op *o = &e->op->index;
    heads keys = heads_of(o->keys, 1, o->cache.width);
    keys.steps.is_centred = true;
    keys.norm = (rms_norm){o->key_weight, o->key_eps};
    keys.shift = o->key_bias;
    keys.rope = o->rope;
    store_in_cache(&keys, &o->cache);
    prepare(e, all, keys);
}

static void store_pooled_keys(encoding *e) {
    const index_op *o = &e->op->index;
    const row_places *places = &o->places;
    const pool_arguments s = {.row_bytes = o->cache.row_bytes,
                              .width = o->cache.width,
                              .n_rows = e->op->n_rows,
                              .state_width = o->state.width,
                              .table_length = o->state.table_length,
                              .ring_rows = pool_ring_rows(o->state.undo_rows),
                              .eps = o->key_eps};
    launch_kernel(e, &(launch){KERNEL_pool_keys, .constants = {[CONSTANT_TYPE] = o->cache.type},
                               ARGUMENTS(s),
                               BUFFERS(o->cache.data, o->keys, o->gates, o->gate_bias,
                                       o->key_weight, o->key_bias, o->state.data, places->positions,
                                       places->tables, places->pages),
                               .shared_bytes = s.width * sizeof(float), .n_groups = {s.n_rows},
                               .n_threads = SIMD_LANES});
    launch_kernel(
        e, &(launch){KERNEL_keep_pool_inputs, ARGUMENTS(s),
                     BUFFERS(o->state.data, o->keys, o->gates, places->positions, places->tables),
                     .n_groups = {s.n_rows}, .n_threads = SIMD_LANES});
}

static void select_slice(encoding *e, const row_slice *rows, const float *queries,
                         uint32_t *sort_keys) {
    const index_op *o = &e->op->index;
    const row_places *places = &rows->places;
    const size_t first = rows->first;
    const int32_t n_keys = CEIL_DIV(places->max_length, index_key_span(o));
    const index_arguments s = {.row_bytes = o->cache.row_bytes,
                               .width = o->cache.width,
                               .n_heads = o->n_heads,
                               .score_stride = n_keys,
                               .span = index_key_span(o),
                               .max_keys = index_most_keys(o),
                               .top_k = o->selected.top_k,
                               .n_threads = launch_threads(n_keys, 4, LARGE_GROUP)};
    e->products->score(e, &s, rows, queries + first * s.n_heads * s.width, sort_keys);
    launch_kernel(
        e, &(launch){KERNEL_select_positions, ARGUMENTS(s),
                     BUFFERS(sort_keys, places->positions, o->selected.positions + first * s.top_k,
                             o->selected.counts + first),
                     .shared_bytes = SELECTION_WORDS * sizeof(uint32_t), .n_groups = {rows->n_rows},
                     .n_threads = s.n_threads});
}

void encode_index(encoding *e) {
    const index_op *o = &e->op->index;
    const row_slice all = slice_of(e, o->places, 0, e->op->n_rows);
    if (o->cache.pooled)
        store_pooled_keys(e);
    else
        store_index_keys(e, &all);
    if (!o->queries)
        return;
    const size_t n_rows = all.n_rows, length = CEIL_DIV(o->places.max_length, index_key_span(o));
    heads queries = heads_of(o->queries, o->n_heads, o->cache.width);
    queries.rope = o->rope;
    queries.out = launch_scratch(e, (n_rows * o->n_heads + QUERY_PADDING) * o->cache.width);
    launch_without_barrier(e);
    prepare(e, &all, queries);

    const size_t n_sort_keys = MIN(n_rows * length, MAX(length, SLICE_SCORES));
    const int32_t slice_rows = (int32_t)(n_sort_keys / length);
    uint32_t *sort_keys = launch_scratch(e, n_sort_keys);
    for (int32_t first = 0; first < all.n_rows; first += slice_rows) {
        const row_slice rows = slice_of(e, o->places, first, slice_rows);
        select_slice(e, &rows, queries.out, sort_keys);
        launch_yield(e);
    }
}
