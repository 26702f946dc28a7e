/* The lightning indexer. Rows go in waves of a fixed size, so that the scores in memory never grow
 * with the batch. The threads share a wave's keys, and its rows share each decoded key. */
#include "backend/cpu/cpu.h"
#include "backend/formulas.h"

#include <string.h>

enum { WAVE_ROWS = 16, TASK_KEYS = 8 * PANEL };

typedef struct {
    const kernel_set *kernels;
    const index_op *index;
    int32_t first_row, n_rows; /* of the wave */
    size_t padded_heads, query_floats, score_stride;
    float *queries, *scores; /* for each row of the wave */
    thread_floats keys;
} index_job;

static void store_key(void *context, size_t row, int thread) {
    const index_job *job = context;
    float *key = floats_of(job->keys, thread);
    index_key(key, job->index, (int32_t)row);
    cache_store(&job->index->cache, &job->index->places, (int32_t)row, key);
}

/* How many keys a row must score: none if it will select them all. */
static int32_t keys_to_score(const index_job *job, int32_t member) {
    const int32_t length = job->index->places.positions[job->first_row + member] + 1;
    return length > job->index->selected.top_k ? length : 0;
}

static index_queries queries_of(const index_job *job, size_t member) {
    float *weights = job->queries + member * job->query_floats;
    return (index_queries){weights + job->padded_heads, weights, job->index->cache.width,
                           (int32_t)job->padded_heads};
}

static void prepare_queries(void *context, size_t member, int thread) {
    const index_job *job = context;
    const index_op *index = job->index;
    if (keys_to_score(job, (int32_t)member) == 0)
        return;
    const size_t row = job->first_row + member, width = index->cache.width;
    const index_queries prepared = queries_of(job, member);
    memset(prepared.weights, 0, job->query_floats * sizeof(float));
    memcpy(prepared.weights, index->head_weights + row * index->n_heads,
           index->n_heads * sizeof(float));
    float *query = floats_of(job->keys, thread);
    for (int32_t h = 0; h < index->n_heads; h++) {
        index_query(query, index, (int32_t)row, h);
        for (size_t i = 0; i < width; i++)
            prepared.queries[i * job->padded_heads + h] = query[i];
    }
}

/* A panel lies within a page. Its keys past a row's own are scored too, and ignored. */
static void score_panel(const index_job *job, int32_t first, float *keys) {
    const cache_rows *cache = &job->index->cache;
    const uint8_t *decoded = NULL;
    for (int32_t member = 0; member < job->n_rows; member++) {
        if (first >= keys_to_score(job, member))
            continue;
        const uint8_t *stored =
            cache_row(cache, &job->index->places, job->first_row + member, first);
        for (size_t k = 0; stored != decoded && k < PANEL; k++)
            job->kernels->decode(keys + k * cache->width, cache->type,
                                 stored + k * cache->row_bytes, cache->width);
        decoded = stored;
        const index_queries queries = queries_of(job, member);
        job->kernels->score(job->scores + member * job->score_stride + first, &queries, keys);
    }
}

static void score_keys(void *context, size_t task, int thread) {
    const index_job *job = context;
    for (int32_t k = 0; k < TASK_KEYS; k += PANEL)
        score_panel(job, (int32_t)task * TASK_KEYS + k, floats_of(job->keys, thread));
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
        select_top(positions, job->scores + member * job->score_stride, length, selected->top_k);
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
    index_job job = {.kernels = shop->kernels,
                     .index = index,
                     .padded_heads = ROUND_UP((size_t)index->n_heads, HEAD_GROUP),
                     .score_stride = ROUND_UP((size_t)index->places.max_length, PANEL)};
    job.query_floats = job.padded_heads * (index->cache.width + 1);
    job.queries = cpu_take_floats(shop, wave_rows * job.query_floats);
    job.scores = cpu_take_floats(shop, wave_rows * job.score_stride);
    job.keys = cpu_take_per_thread(shop, (size_t)PANEL * index->cache.width);
    if (!shop->scratch)
        return;

    pool_for(shop->pool, operation->n_rows, store_key, &job);
    for (; index->queries && job.first_row < operation->n_rows; job.first_row += WAVE_ROWS) {
        job.n_rows = MIN(operation->n_rows - job.first_row, WAVE_ROWS);
        run_wave(shop->pool, &job);
    }
}
