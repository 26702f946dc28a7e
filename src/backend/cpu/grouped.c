/* Grouped-query attention. A task takes one group of heads, which share its keys: in decode one row
 * over one span of them, and in prefill a block of rows over all of them. */
#include "backend/cpu/softmax.h"
#include "backend/formulas.h"

enum { BLOCK_ROWS = 8 };

typedef struct {
    const workshop *shop;
    const grouped_op *grouped;
    size_t n_rows, n_groups, group_heads;
    float *queries;        /* [n_rows, n_heads, head_dims] */
    input_row *query_rows; /* [n_groups, n_rows, group_heads] */
    softmax_states states; /* of each span, or of each thread's block */
    thread_floats spare, tiles;
} grouped_job;

static grouped_job plan(workshop *shop, const op *operation) {
    const grouped_op *grouped = &operation->grouped;
    const size_t n_rows = operation->n_rows, n_groups = grouped->n_groups, n = grouped->head_dims;
    grouped_job job = {.shop = shop,
                       .grouped = grouped,
                       .n_rows = n_rows,
                       .n_groups = n_groups,
                       .group_heads = grouped->n_heads / n_groups};
    job.queries = cpu_take_floats(shop, n_rows * grouped->n_heads * n);
    job.query_rows = cpu_take(shop, n_rows * grouped->n_heads, sizeof(input_row));
    job.states = operation->pass == PASS_DECODE
                     ? softmax_plan(shop, n_rows * n_groups * MAX_SPANS, job.group_heads, n)
                     : softmax_plan(shop, shop->n_threads, BLOCK_ROWS * job.group_heads, n);
    job.spare = cpu_take_per_thread(shop, MAX(decoded_key_floats(2 * n), n + grouped->cache.width));
    job.tiles = cpu_take_per_thread(shop, job.states.n_heads * PANEL);
    return job;
}

static input_row *queries_of(const grouped_job *job, size_t row, size_t group) {
    return job->query_rows + (group * job->n_rows + row) * job->group_heads;
}

static void prepare_row(void *context, size_t row, int thread) {
    const grouped_job *job = context;
    const grouped_op *grouped = job->grouped;
    float *turns = floats_of(job->spare, thread), *entry = turns + grouped->head_dims;
    rope_turns(turns, grouped->rope, grouped->places.positions[row]);
    grouped_entry(entry, grouped, (int32_t)row, turns);
    cache_store(&grouped->cache, &grouped->places, (int32_t)row, entry);
    if (!grouped->queries.in)
        return;
    float *query = job->queries + row * grouped->n_heads * grouped->head_dims;
    grouped_queries(query, grouped, (int32_t)row, turns);
    for (size_t group = 0; group < job->n_groups; group++)
        for (size_t h = 0; h < job->group_heads; h++, query += grouped->head_dims)
            queries_of(job, row, group)[h] = (input_row){.values = query};
}

/* The state's heads are the group's in `row`, and then in the rows after it. */
static void add_keys(const running_softmax *state, const grouped_job *job, size_t row, size_t group,
                     int32_t first, int32_t end, int thread) {
    const grouped_op *grouped = job->grouped;
    const key_source keys = {.cache = &grouped->cache,
                             .places = &grouped->places,
                             .row = (int32_t)row,
                             .first_column = (int32_t)group * 2 * grouped->head_dims,
                             .n_columns = 2 * grouped->head_dims,
                             .key_width = grouped->head_dims,
                             .first_value = grouped->head_dims,
                             .scale = grouped->scale};
    softmax_add(state, job->shop->kernels, queries_of(job, row, group), &keys, first, end,
                floats_of(job->spare, thread), floats_of(job->tiles, thread));
}

static float *output_of(const grouped_job *job, size_t row, size_t group, size_t head) {
    return job->grouped->out +
           ((row * job->n_groups + group) * job->group_heads + head) * job->grouped->head_dims;
}

/* All rows of the block take the keys that its first row sees, and then each its few others. The
 * last blocks, which have the most keys, go first. */
static void attend_block(void *context, size_t task, int thread) {
    const grouped_job *job = context;
    const size_t group = task % job->n_groups, n_heads = job->group_heads;
    const size_t first =
        (CEIL_DIV(job->n_rows, BLOCK_ROWS) - 1 - task / job->n_groups) * BLOCK_ROWS;
    const size_t n_rows = MIN(job->n_rows - first, BLOCK_ROWS);
    const int32_t n_common = job->grouped->places.positions[first] + 1;
    running_softmax all = softmax_begin(&job->states, thread);
    all.n_heads = (int32_t)(n_rows * n_heads);
    add_keys(&all, job, first, group, 0, n_common, thread);
    for (size_t r = 0; r < n_rows; r++) {
        const size_t at = r * n_heads;
        const running_softmax own = {all.peaks + at, all.totals + at, all.sums + at * all.width,
                                     (int32_t)n_heads, all.width};
        add_keys(&own, job, first + r, group, n_common, n_common + (int32_t)r, thread);
        for (size_t h = 0; h < n_heads; h++)
            softmax_finish(output_of(job, first + r, group, h), job->shop->kernels, &job->states,
                           thread, 1, at + h);
    }
}

static void attend_span(void *context, size_t task, int thread) {
    const grouped_job *job = context;
    const size_t row = task / MAX_SPANS / job->n_groups, group = task / MAX_SPANS % job->n_groups;
    const int32_t n_keys = job->grouped->places.positions[row] + 1, span = keys_per_span(n_keys);
    const int32_t first = (int32_t)(task % MAX_SPANS) * span;
    if (first >= n_keys)
        return;
    const running_softmax state = softmax_begin(&job->states, task);
    add_keys(&state, job, row, group, first, MIN(first + span, n_keys), thread);
}

static void merge_spans(void *context, size_t task, int thread) {
    (void)thread;
    const grouped_job *job = context;
    const size_t row = task / job->n_groups;
    const int32_t n_keys = job->grouped->places.positions[row] + 1, span = keys_per_span(n_keys);
    for (size_t h = 0; h < job->group_heads; h++)
        softmax_finish(output_of(job, row, task % job->n_groups, h), job->shop->kernels,
                       &job->states, task * MAX_SPANS, CEIL_DIV(n_keys, span), h);
}

void cpu_grouped(workshop *shop, const op *operation) {
    grouped_job job = plan(shop, operation);
    if (!shop->scratch)
        return;
    pool_for(shop->pool, job.n_rows, prepare_row, &job);
    if (!job.grouped->queries.in)
        return;
    if (operation->pass == PASS_DECODE) {
        pool_for(shop->pool, job.n_rows * job.n_groups * MAX_SPANS, attend_span, &job);
        pool_for(shop->pool, job.n_rows * job.n_groups, merge_spans, &job);
    } else {
        pool_for(shop->pool, CEIL_DIV(job.n_rows, BLOCK_ROWS) * job.n_groups, attend_block, &job);
    }
}
