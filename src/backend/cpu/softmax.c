/* In decode, a task takes one row's group of heads over one span of its keys. The spans depend only
 * on the row's own number of keys, and are merged in order. In prefill, a task takes a block of
 * rows over all their keys, in tiles that start at multiples of KEY_BLOCK. So in both, a row's bits
 * do not depend on the other rows of its pass. */
#include "backend/cpu/softmax.h"

#include <string.h>

/* The queries and sums of BLOCK_HEADS latent heads fill half a megabyte of second-level cache. */
enum { MAX_SPANS = 32, BLOCK_HEADS = 160, LEAST_BLOCKS = 32 };

static int32_t value_width(const softmax_job *job) {
    return job->widths[job->is_latent ? 0 : 1];
}

static size_t n_query_parts(const softmax_job *job) {
    return job->is_latent ? N_KEY_PARTS : 1;
}

static size_t state_floats(const softmax_job *job, size_t n_heads) {
    return ROUND_UP(n_heads * (job->sum_floats + 2), MAX_LANES);
}

void softmax_plan(softmax_job *job, workshop *shop) {
    const size_t n_threads = shop->n_threads;
    const size_t most_rows = job->selected.positions ? 1 : MAX(BLOCK_HEADS / job->n_heads, 1);
    const size_t most_heads = most_rows * job->n_heads;
    const bool is_decode = job->pass == PASS_DECODE;
    const size_t n_head_groups = job->n_rows * job->n_groups;
    const size_t n_spans = is_decode ? n_head_groups * MAX_SPANS : 0;
    job->shop = shop;
    job->block_rows = is_decode ? 1 : MIN(MAX(n_head_groups / LEAST_BLOCKS, 1), most_rows);
    /* With fewer rows than threads, the threads share out each row's heads. */
    job->block_heads = job->block_rows > 1
                           ? job->n_heads
                           : CEIL_DIV(job->n_heads, CEIL_DIV(n_threads, n_head_groups));
    job->state_heads = job->block_rows * job->n_heads;
    job->sum_floats = ROUND_UP((size_t)value_width(job), WIDEST_STRIP);
    job->states = cpu_take_floats(shop, MAX(n_spans * state_floats(job, job->n_heads),
                                            n_threads * state_floats(job, most_heads)));
    for (size_t i = 0; i < N_KEY_PARTS; i++) {
        job->query_terms[i] = terms_plan(shop, n_threads, most_heads, job->widths[i], job->cache);
        job->key_terms[i] = terms_plan(shop, n_threads, KEY_BLOCK, job->widths[i], job->cache);
    }
    job->scores = terms_plan(shop, n_threads, most_heads, KEY_BLOCK, job->cache);
    job->spare = cpu_take_per_thread(shop, (size_t)job->widths[0] + job->widths[1]);
}

static running_softmax state_at(const softmax_job *job, size_t index) {
    float *sums = job->states + index * state_floats(job, job->state_heads);
    float *peaks = sums + job->state_heads * job->sum_floats;
    return (running_softmax){peaks, peaks + job->state_heads, sums, job->sum_floats, job->scale};
}

/* One thread's work on heads of one group in some consecutive rows. */
typedef struct {
    size_t row, n_rows, group, first_head, n_heads;
    int thread;
    running_softmax state;
    term_rows queries[N_KEY_PARTS];
} head_block;

/* Empties the block's state, and takes its queries. */
static void begin_block(head_block *block, const softmax_job *job, size_t state) {
    const size_t n_heads = block->n_rows * block->n_heads;
    const size_t width = job->widths[0] + (job->is_latent ? job->widths[1] : 0);
    block->state = state_at(job, state);
    memset(block->state.sums, 0, state_floats(job, job->state_heads) * sizeof(float));
    for (size_t i = 0; i < N_KEY_PARTS; i++)
        block->queries[i] = terms_at(&job->query_terms[i], block->thread, n_heads);
    for (size_t h = 0; h < n_heads; h++) {
        const size_t group = (block->row + h / block->n_heads) * job->n_groups + block->group;
        const float *query =
            job->queries + (group * job->n_heads + block->first_head + h % block->n_heads) * width;
        block->state.peaks[h] = -INFINITY;
        for (size_t i = 0; i < n_query_parts(job); query += job->widths[i++])
            job->shop->kernels->set_terms(&block->queries[i], (int32_t)h, TYPE_F32, query);
    }
}

static head_block row_of_block(head_block block, size_t r) {
    const size_t first = r * block.n_heads;
    block.row += r;
    block.n_rows = 1;
    block.state.peaks += first;
    block.state.totals += first;
    block.state.sums += first * block.state.stride;
    for (term_rows *part = block.queries; part < block.queries + N_KEY_PARTS; part++) {
        part->terms += first * part->stride;
        part->scales += first;
        part->n_rows = (int32_t)block.n_heads;
    }
    return block;
}

/* Takes in the keys from `first` to `end` of the block's first row. */
static void add_keys(const head_block *block, const softmax_job *job, int32_t first, int32_t end) {
    const kernel_set *kernels = job->shop->kernels;
    const selection *selected = &job->selected;
    const int32_t n_columns = job->widths[0] + job->widths[1];
    const key_source from = {.cache = job->cache,
                             .places = job->places,
                             .row = (int32_t)block->row,
                             .positions = selected->positions
                                              ? selected->positions + block->row * selected->top_k
                                              : NULL,
                             .first_column = (int32_t)block->group * n_columns,
                             .n_columns = n_columns};
    const term_rows scores = terms_at(&job->scores, block->thread, block->queries->n_rows);
    term_rows parts[N_KEY_PARTS];
    for (size_t i = 0; i < N_KEY_PARTS; i++)
        parts[i] = terms_at(&job->key_terms[i], block->thread, 0);
    key_list keys;
    for (keys_find(&keys, &from, first, end); keys.n_keys > 0;) {
        keys_load(parts, N_KEY_PARTS, kernels, &from, &keys, floats_of(job->spare, block->thread));
        first += KEY_BLOCK;
        keys_find(&keys, &from, first, end);
        kernels->score(&scores, block->queries, parts, n_query_parts(job), &keys);
        kernels->mix(&block->state, &scores, &parts[job->is_latent ? 0 : 1], &keys);
    }
}

/* Hands on the result of `head`, which is at `place` in each of `count` consecutive states. */
static void finish_head(const softmax_job *job, size_t row, size_t head, size_t first_state,
                        size_t count, size_t place, int thread) {
    float peak = -INFINITY, total = 0, factors[MAX_SPANS];
    for (size_t i = 0; i < count; i++)
        peak = fmaxf(peak, state_at(job, first_state + i).peaks[place]);
    for (size_t i = 0; i < count; i++) {
        const running_softmax state = state_at(job, first_state + i);
        factors[i] = expf(state.peaks[place] - peak);
        total += factors[i] * state.totals[place];
    }
    float *values = floats_of(job->spare, thread);
    memset(values, 0, value_width(job) * sizeof *values);
    for (size_t i = 0; i < count; i++)
        job->shop->kernels->add_scaled(
            values, state_at(job, first_state + i).sums + place * job->sum_floats,
            factors[i] / total, value_width(job));
    job->finish(job->context, row, head, values);
}

static int32_t count_keys(const softmax_job *job, size_t row) {
    return job->selected.positions ? job->selected.counts[row] : job->places->positions[row] + 1;
}

static size_t n_head_parts(const softmax_job *job) {
    return CEIL_DIV(job->n_heads, job->block_heads);
}

/* All rows of the block take the whole tiles that its first row sees, and then each takes its other
 * keys. The last blocks, which have the most keys, go first. */
static void attend_block(void *context, size_t task, int thread) {
    const softmax_job *job = context;
    const size_t first_head = task % n_head_parts(job) * job->block_heads;
    task /= n_head_parts(job);
    const size_t n_blocks = CEIL_DIV(job->n_rows, job->block_rows);
    const size_t first = (n_blocks - 1 - task / job->n_groups) * job->block_rows;
    head_block block = {.row = first,
                        .n_rows = MIN(job->n_rows - first, job->block_rows),
                        .group = task % job->n_groups,
                        .first_head = first_head,
                        .n_heads = MIN(job->n_heads - first_head, job->block_heads),
                        .thread = thread};
    const int32_t n_common = count_keys(job, first) / KEY_BLOCK * KEY_BLOCK;
    begin_block(&block, job, thread);
    add_keys(&block, job, 0, n_common);
    for (size_t r = 0; r < block.n_rows; r++) {
        const head_block own = row_of_block(block, r);
        add_keys(&own, job, n_common, count_keys(job, own.row));
        for (size_t h = 0; h < block.n_heads; h++)
            finish_head(job, own.row, block.group * job->n_heads + first_head + h, thread, 1,
                        r * block.n_heads + h, thread);
    }
}

static int32_t keys_per_span(int32_t n_keys) {
    return ROUND_UP(CEIL_DIV(n_keys, MAX_SPANS), KEY_BLOCK);
}

static void attend_span(void *context, size_t task, int thread) {
    const softmax_job *job = context;
    head_block block = {.row = task / MAX_SPANS / job->n_groups,
                        .n_rows = 1,
                        .group = task / MAX_SPANS % job->n_groups,
                        .n_heads = job->n_heads,
                        .thread = thread};
    const int32_t n_keys = count_keys(job, block.row), span = keys_per_span(n_keys);
    const int32_t first = (int32_t)(task % MAX_SPANS) * span;
    if (first >= n_keys)
        return;
    begin_block(&block, job, task);
    add_keys(&block, job, first, MIN(first + span, n_keys));
}

static void merge_spans(void *context, size_t task, int thread) {
    const softmax_job *job = context;
    const size_t row_heads = job->n_groups * job->n_heads, row = task / row_heads;
    const int32_t n_keys = count_keys(job, row), span = keys_per_span(n_keys);
    finish_head(job, row, task % row_heads, task / job->n_heads * MAX_SPANS, CEIL_DIV(n_keys, span),
                task % job->n_heads, thread);
}

void softmax_run(softmax_job *job) {
    thread_pool *pool = job->shop->pool;
    if (job->pass == PASS_PREFILL) {
        pool_for(pool, CEIL_DIV(job->n_rows, job->block_rows) * job->n_groups * n_head_parts(job),
                 attend_block, job);
        return;
    }
    pool_for(pool, job->n_rows * job->n_groups * MAX_SPANS, attend_span, job);
    pool_for(pool, job->n_rows * job->n_groups * job->n_heads, merge_spans, job);
}
