/* The lightning indexer. Rows go in waves of a fixed size, so that the scores in memory never grow
 * with the batch. The threads share a wave's keys, and its rows share each decoded key. */
#include "backend/cpu/keys.h"
#include "ops/formulas.h"

enum { WAVE_ROWS = 16, TASK_KEYS = 8 * KEY_BLOCK };

typedef struct {
    const kernel_set *kernels;
    const index_op *index;
    int32_t first_row, n_rows; /* of the wave */
    size_t total_stride;
    float *totals;          /* each key's score, for each row of the wave */
    term_room queries;      /* for each row of the wave */
    term_room keys, scores; /* for each thread */
    thread_floats spare;
} index_job;

static void store_key(void *context, size_t row, int thread) {
    const index_job *job = context;
    float *key = floats_of(job->spare, thread);
    index_key(key, job->index, (int32_t)row);
    cache_store(&job->index->cache, &job->index->places, (int32_t)row, key);
}

/* How many keys a row must score: none if it will select them all. */
static int32_t keys_to_score(const index_job *job, int32_t member) {
    const int32_t length = job->index->places.positions[job->first_row + member] + 1;
    return length > job->index->selected.top_k ? length : 0;
}

static void prepare_queries(void *context, size_t member, int thread) {
    const index_job *job = context;
    if (keys_to_score(job, (int32_t)member) == 0)
        return;
    const term_rows queries = terms_at(&job->queries, member, job->index->n_heads);
    float *query = floats_of(job->spare, thread);
    for (int32_t h = 0; h < queries.n_rows; h++) {
        index_query(query, job->index, job->first_row + (int32_t)member, h);
        job->kernels->set_terms(&queries, h, TYPE_F32, query);
    }
}

/* A block lies within a page. Its keys past a row's own are scored too, and ignored. */
static void score_block(const index_job *job, int32_t first, int thread) {
    const index_op *index = job->index;
    const term_rows scores = terms_at(&job->scores, thread, index->n_heads);
    term_rows keys = terms_at(&job->keys, thread, 0);
    const void *loaded = NULL;
    key_list list = {0};
    for (int32_t member = 0; member < job->n_rows; member++) {
        const int32_t row = job->first_row + member, end = keys_to_score(job, member);
        if (first >= end)
            continue;
        const void *stored = cache_row(&index->cache, &index->places, row, first);
        if (stored != loaded) {
            const key_source from = {&index->cache, &index->places, row, .n_columns = keys.width};
            keys_find(&list, &from, first, first + KEY_BLOCK);
            keys_load(&keys, 1, job->kernels, &from, &list, floats_of(job->spare, thread));
            keys_find(&list, &from, first + KEY_BLOCK, end);
            loaded = stored;
        }
        const term_rows queries = terms_at(&job->queries, member, index->n_heads);
        job->kernels->score(&scores, &queries, &keys, 1, &list);
        job->kernels->add_heads(job->totals + member * job->total_stride + first, &scores,
                                index->head_weights + (size_t)row * index->n_heads);
    }
}

static void score_keys(void *context, size_t task, int thread) {
    for (int32_t k = 0; k < TASK_KEYS; k += KEY_BLOCK)
        score_block(context, (int32_t)task * TASK_KEYS + k, thread);
}

static void select_keys(void *context, size_t member, int thread) {
    (void)thread;
    const index_job *job = context;
    const selection *selected = &job->index->selected;
    const size_t row = job->first_row + member;
    const int32_t length = job->index->places.positions[row] + 1;
    int32_t *positions = selected->positions + row * selected->top_k;
    selected->counts[row] = MIN(length, selected->top_k);
    if (length > selected->top_k)
        select_top(positions, job->totals + member * job->total_stride, length, selected->top_k);
    else
        for (int32_t i = 0; i < length; i++)
            positions[i] = i;
}

static void run_wave(thread_pool *pool, index_job *job) {
    int32_t n_keys = 0;
    for (int32_t member = 0; member < job->n_rows; member++)
        n_keys = MAX(n_keys, keys_to_score(job, member));
    pool_for(pool, job->n_rows, prepare_queries, job);
    pool_for(pool, CEIL_DIV(n_keys, TASK_KEYS), score_keys, job);
    pool_for(pool, job->n_rows, select_keys, job);
}

void cpu_index(workshop *shop, const op *operation) {
    const index_op *index = &operation->index;
    const size_t wave_rows = MIN(operation->n_rows, WAVE_ROWS);
    const cache_rows *cache = &index->cache;
    index_job job = {.kernels = shop->kernels,
                     .index = index,
                     .total_stride = ROUND_UP((size_t)index->places.max_length, KEY_BLOCK)};
    job.totals = cpu_take_floats(shop, wave_rows * job.total_stride);
    job.queries = terms_plan(shop, wave_rows, index->n_heads, cache->width, cache);
    job.keys = terms_plan(shop, shop->n_threads, KEY_BLOCK, cache->width, cache);
    job.scores = terms_plan(shop, shop->n_threads, index->n_heads, KEY_BLOCK, cache);
    job.spare = cpu_take_per_thread(shop, cache->width);
    if (!shop->scratch)
        return;

    pool_for(shop->pool, operation->n_rows, store_key, &job);
    for (; index->queries && job.first_row < operation->n_rows; job.first_row += WAVE_ROWS) {
        job.n_rows = MIN(operation->n_rows - job.first_row, WAVE_ROWS);
        run_wave(shop->pool, &job);
    }
}
