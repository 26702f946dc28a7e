/* The lightning indexer. Rows go in groups of a fixed size, so that the scores in memory never grow
 * with the batch. The threads share a group's keys, and its rows share each decoded key. */
#include "backend/cpu/keys.h"
#include "ops/formulas.h"

enum { GROUP_ROWS = 16, TASK_KEYS = 8 * KEY_BLOCK };

typedef struct {
    const kernel_set *kernels;
    const index_op *index;
    int32_t first_row, n_rows; /* The rows of the group. */
    size_t total_stride;
    float *totals;          /* Each key's score, for each row of the group. */
    term_room queries;      /* Room for each row of the group. */
    term_room keys, scores; /* Room for each thread. */
    thread_floats spare;
} index_args;

static void store_key(void *context, size_t row, int thread) {
    const index_args *args = context;
    float *key = floats_of(args->spare, thread);
    const cache_rows *cache = &args->index->cache;
    if (!cache_stores_at(cache, args->index->places.positions[row]))
        return;
    (cache->pooled ? index_pool_key : index_key)(key, args->index, (int32_t)row);
    cache_store(cache, &args->index->places, (int32_t)row, key);
}

/* How many keys a row must score: none if it will select them all. */
static int32_t keys_to_score(const index_args *args, int32_t member) {
    const int32_t length = args->index->places.positions[args->first_row + member] + 1;
    const int32_t n_keys = length / index_key_span(args->index);
    return n_keys > index_most_keys(args->index) ? n_keys : 0;
}

static void prepare_queries(void *context, size_t member, int thread) {
    const index_args *args = context;
    if (keys_to_score(args, (int32_t)member) == 0)
        return;
    const term_rows queries = terms_at(&args->queries, member, args->index->n_heads);
    float *query = floats_of(args->spare, thread);
    for (int32_t h = 0; h < queries.n_rows; h++) {
        index_query(query, args->index, args->first_row + (int32_t)member, h);
        args->kernels->set_terms(&queries, h, TYPE_F32, query);
    }
}

/* A block of single keys lies within a page, which rows of several sequences may share. Its keys
 * past a row's own are scored too, and ignored. A block of pooled keys spans several pages, so it
 * is loaded for each sequence, and only as far as that has pages. */
static void score_block(const index_args *args, int32_t first, int thread) {
    const index_op *index = args->index;
    const term_rows scores = terms_at(&args->scores, thread, index->n_heads);
    term_rows keys = terms_at(&args->keys, thread, 0);
    const void *loaded = NULL;
    key_list list = {0};
    for (int32_t member = 0; member < args->n_rows; member++) {
        const int32_t row = args->first_row + member, end = keys_to_score(args, member);
        if (first >= end)
            continue;
        const int32_t table = index->places.tables[row];
        const void *stored = index->cache.pooled
                                 ? index->places.pages + table
                                 : cache_row(&index->cache, &index->places, row, first);
        if (stored != loaded) {
            const key_source from = {&index->cache, &index->places, row, .n_columns = keys.width};
            int32_t block_end = index->cache.pooled ? end : first + KEY_BLOCK;
            for (int32_t later = member + 1; index->cache.pooled && later < args->n_rows; later++)
                if (index->places.tables[args->first_row + later] == table)
                    block_end = MAX(block_end, keys_to_score(args, later));
            keys_find(&list, &from, first, block_end);
            keys_load(&keys, 1, args->kernels, &from, &list, floats_of(args->spare, thread));
            keys_find(&list, &from, first + KEY_BLOCK, end);
            loaded = stored;
        }
        const term_rows queries = terms_at(&args->queries, member, index->n_heads);
        args->kernels->score(&scores, &queries, &keys, 1, &list);
        args->kernels->add_heads(args->totals + member * args->total_stride + first, &scores,
                                 index->head_weights + (size_t)row * index->n_heads);
    }
}

static void score_keys(void *context, size_t task, int thread) {
    for (int32_t k = 0; k < TASK_KEYS; k += KEY_BLOCK)
        score_block(context, (int32_t)task * TASK_KEYS + k, thread);
}

static void select_keys(void *context, size_t member, int thread) {
    (void)thread;
    const index_args *args = context;
    index_select(args->index, args->first_row + (int32_t)member,
                 args->totals + member * args->total_stride);
}

static void run_wave(thread_pool *pool, index_args *args) {
    int32_t n_keys = 0;
    for (int32_t member = 0; member < args->n_rows; member++)
        n_keys = MAX(n_keys, keys_to_score(args, member));
    pool_for(pool, args->n_rows, prepare_queries, args);
    pool_for(pool, CEIL_DIV(n_keys, TASK_KEYS), score_keys, args);
    pool_for(pool, args->n_rows, select_keys, args);
}

void cpu_index(cpu_context *cpu, const op *operation) {
    const index_op *index = &operation->index;
    const size_t group_rows = MIN(operation->n_rows, GROUP_ROWS);
    const cache_rows *cache = &index->cache;
    index_args args = {.kernels = cpu->kernels,
                       .index = index,
                       .total_stride = ROUND_UP((size_t)index->places.max_length, KEY_BLOCK)};
    args.totals = cpu_take_floats(cpu, group_rows * args.total_stride);
    args.queries = terms_plan(cpu, group_rows, index->n_heads, cache->width, cache);
    args.keys = terms_plan(cpu, cpu->n_threads, KEY_BLOCK, cache->width, cache);
    args.scores = terms_plan(cpu, cpu->n_threads, index->n_heads, KEY_BLOCK, cache);
    args.spare = cpu_take_per_thread(cpu, (size_t)index_key_span(index) * cache->width);
    if (!cpu->scratch)
        return;

    pool_for(cpu->pool, operation->n_rows, store_key, &args);
    if (cache->pooled)
        index_update_state(index, operation->n_rows);
    for (; index->queries && args.first_row < operation->n_rows; args.first_row += GROUP_ROWS) {
        args.n_rows = MIN(operation->n_rows - args.first_row, GROUP_ROWS);
        run_wave(cpu->pool, &args);
    }
}
