/* Launches flash attention, and the indexer's scores. */
#include "backend/metal/products.h"
#include "base/sizes.h"

enum { MAX_SPLITS = 64 };

_Static_assert((int)TILE_QUERIES <= QUERY_PADDING, "a tile reads past the last query");
_Static_assert(sizeof(selection_state) == SELECTION_WORDS * sizeof(uint32_t),
               "it is shared memory");

static int32_t tile_queries(int32_t n_queries) {
    const int32_t n_tiles = CEIL_DIV(n_queries, TILE_QUERIES);
    return ROUND_UP(CEIL_DIV(n_queries, n_tiles), BLOCK_SIDE);
}

static attend_arguments arguments_for(const encoding *e, const attention *a,
                                      const row_slice *rows) {
    const bool splits = e->op->pass == PASS_DECODE || e->op->n_rows <= FEW_ROWS;
    attend_arguments s = {.group_bytes = a->group_bytes,
                          .key_bytes = a->key_bytes,
                          .key_dims = a->key_dims,
                          .value_dims = a->value_dims,
                          .n_groups = a->n_groups,
                          .group_heads = a->group_heads,
                          .scale = a->scale};
    s.row_bytes = a->cache->row_bytes;
    s.is_rotated = a->cache->rotated;
    s.top_k = a->selected.positions ? a->selected.top_k : 0;
    s.n_rows = rows->n_rows;
    s.n_simds = CEIL_DIV(s.value_dims, KV_TILE_DIMS);
    const bool is_one_pack = !splits && !s.top_k;
    s.pack_queries = (is_one_pack ? s.n_rows : 1) * s.group_heads;
    s.tile_queries = is_one_pack ? TILE_QUERIES : tile_queries(s.group_heads);
    s.pack_tiles = CEIL_DIV(s.pack_queries, s.tile_queries);
    s.n_tiles = s.pack_tiles * (is_one_pack ? 1 : s.n_rows);
    s.max_splits = splits ? MAX_SPLITS : 1;
    const int32_t max_keys = s.top_k ? s.top_k : rows->places.max_length;
    s.n_splits = MIN(CEIL_DIV(max_keys, STEP_KEYS), s.max_splits);
    return s;
}

void metal_attend(encoding *e, const attention *a, const row_slice *rows, float *out) {
    const attend_arguments s = arguments_for(e, a, rows);
    const size_t n_partials = (size_t)s.n_groups * s.n_tiles * s.n_splits * s.tile_queries;
    float *partials = launch_scratch(e, n_partials * s.value_dims);
    float *softmaxes = launch_scratch(e, n_partials * 2);
    const row_places *places = &rows->places;
    const size_t first = rows->first;
    const int32_t *selected = s.top_k ? a->selected.positions + first * s.top_k : NULL;
    const int32_t *counts = s.top_k ? a->selected.counts + first : NULL;
    launch_kernel(e,
                  &(launch){KERNEL_attend_tiles,
                            .constants = {[CONSTANT_TYPE] = a->cache->type,
                                          [CONSTANT_UNROLLED] = s.tile_queries / BLOCK_SIDE},
                            ARGUMENTS(s),
                            BUFFERS(a->queries, a->cache->data, places->positions, places->tables,
                                    places->pages, selected, counts, partials, softmaxes),
                            .shared_bytes =
                                sizeof(softmax_state) + sizeof(float) * s.n_simds * KV_TILE_FLOATS,
                            .n_groups = {s.n_tiles, s.n_splits, s.n_groups},
                            .n_threads = s.n_simds * SIMD_LANES});
    launch_kernel(e, &(launch){KERNEL_merge_splits, ARGUMENTS(s),
                               BUFFERS(partials, softmaxes, places->positions, counts, out),
                               .n_groups = {s.n_rows * s.group_heads, s.n_groups},
                               .n_threads = launch_threads(s.value_dims, 4, SMALL_GROUP)});
    launch_yield(e);
}

void metal_score(encoding *e, const index_arguments *s, const row_slice *rows, const float *queries,
                 uint32_t *sort_keys) {
    const index_op *o = &e->op->index;
    const row_places *places = &rows->places;
    const size_t simd_floats = KV_TILE_FLOATS + TILE_QUERIES * BLOCK_SIDE;
    launch_kernel(
        e, &(launch){KERNEL_score_positions,
                     .constants = {[CONSTANT_TYPE] = o->cache.type,
                                   [CONSTANT_UNROLLED] =
                                       MIN(CEIL_DIV(s->n_heads, BLOCK_SIDE), QUERY_BLOCKS)},
                     ARGUMENTS(*s),
                     BUFFERS(queries, o->head_weights + (size_t)rows->first * s->n_heads,
                             o->cache.data, places->positions, places->tables, places->pages,
                             sort_keys),
                     .shared_bytes = sizeof(float) * simd_floats * SCORING_THREADS / SIMD_LANES,
                     .n_groups = {rows->n_rows, CEIL_DIV(s->score_stride, SCORING_KEYS)},
                     .n_threads = SCORING_THREADS});
}
