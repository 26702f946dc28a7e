/* In decode, a task takes one row's group of heads over one span of its keys. The spans depend only
 * on the row's own number of keys, and are merged in order. In prefill, a task takes a block of
 * rows over all their keys, in tiles that start at multiples of KEY_BLOCK. So in both, a row's bits
 * do not depend on the other rows of its pass. */
#include "backend/cpu/softmax.h"

#include <string.h>

/* The queries and sums of BLOCK_HEADS latent heads fill half a megabyte of second-level cache. */
enum { MAX_SPANS = 32, BLOCK_HEADS = 160, LEAST_BLOCKS = 32 };

static int32_t value_width(const softmax_args *args) {
    return args->widths[args->is_latent ? 0 : 1];
}

static size_t n_query_parts(const softmax_args *args) {
    return args->is_latent ? N_KEY_PARTS : 1;
}

static size_t state_floats(const softmax_args *args, size_t n_heads) {
    return ROUND_UP(n_heads * (args->sum_floats + 2), MAX_LANES);
}

void softmax_plan(softmax_args *args, cpu_context *cpu) {
    const size_t n_threads = cpu->n_threads;
    const size_t most_rows = args->selected.positions ? 1 : MAX(BLOCK_HEADS / args->n_heads, 1);
    const size_t most_heads = most_rows * args->n_heads;
    const bool is_decode = args->pass == PASS_DECODE;
    const size_t n_head_groups = args->n_rows * args->n_groups;
    const size_t n_spans = is_decode ? n_head_groups * MAX_SPANS : 0;
    args->cpu = cpu;
    args->block_rows = is_decode ? 1 : MIN(MAX(n_head_groups / LEAST_BLOCKS, 1), most_rows);
    /* With fewer rows than threads, the threads share out each row's heads. */
    args->block_heads = args->block_rows > 1
                            ? args->n_heads
                            : CEIL_DIV(args->n_heads, CEIL_DIV(n_threads, n_head_groups));
    args->state_heads = args->block_rows * args->n_heads;
    /* An odd number of cache lines, so that heads do not compete for the same sets. */
    args->sum_floats = ROUND_UP((size_t)value_width(args), WIDEST_STRIP) + MAX_LANES;
    args->states = cpu_take_floats(cpu, MAX(n_spans * state_floats(args, args->n_heads),
                                            n_threads * state_floats(args, most_heads)));
    for (size_t i = 0; i < N_KEY_PARTS; i++) {
        args->query_terms[i] = terms_plan(cpu, n_threads, most_heads, args->widths[i], args->cache);
        args->key_terms[i] = terms_plan(cpu, n_threads, KEY_BLOCK, args->widths[i], args->cache);
    }
    args->scores = terms_plan(cpu, n_threads, most_heads, KEY_BLOCK, args->cache);
    args->visible_stride = ROUND_UP(most_heads, MAX_LANES);
    args->n_visible = cpu_take(cpu, n_threads * args->visible_stride, sizeof(int32_t));
    args->spare = cpu_take_per_thread(cpu, (size_t)args->widths[0] + args->widths[1]);
}

static running_softmax state_at(const softmax_args *args, size_t index) {
    float *sums = args->states + index * state_floats(args, args->state_heads);
    float *peaks = sums + args->state_heads * args->sum_floats;
    return (running_softmax){peaks, peaks + args->state_heads, sums, args->sum_floats, args->scale};
}

/* One thread's work on heads of one group in some consecutive rows. */
typedef struct {
    size_t row, n_rows, group, first_head, n_heads;
    int thread;
    running_softmax state;
    term_rows queries[N_KEY_PARTS];
} head_block;

/* Moves a state on by some heads. */
static running_softmax skip_heads(running_softmax state, size_t n_heads) {
    state.peaks += n_heads;
    state.totals += n_heads;
    state.sums += n_heads * state.stride;
    return state;
}

/* Gives the block a state, empties it, and takes the block's queries. */
static void begin_block(head_block *block, const softmax_args *args, running_softmax state) {
    const size_t n_heads = block->n_rows * block->n_heads;
    const size_t width = args->widths[0] + (args->is_latent ? args->widths[1] : 0);
    block->state = state;
    memset(state.sums, 0, n_heads * state.stride * sizeof(float));
    for (size_t i = 0; i < N_KEY_PARTS; i++)
        block->queries[i] = terms_at(&args->query_terms[i], block->thread, n_heads);
    for (size_t h = 0; h < n_heads; h++) {
        const size_t group = (block->row + h / block->n_heads) * args->n_groups + block->group;
        const float *query =
            args->queries +
            (group * args->n_heads + block->first_head + h % block->n_heads) * width;
        block->state.peaks[h] = -INFINITY;
        block->state.totals[h] = 0;
        for (size_t i = 0; i < n_query_parts(args); query += args->widths[i++])
            args->cpu->kernels->set_terms(&block->queries[i], (int32_t)h, TYPE_F32, query);
    }
}

static int32_t count_keys(const softmax_args *args, size_t row) {
    return args->selected.positions ? args->selected.counts[row] : args->places->positions[row] + 1;
}

/* The causal mask: how many of `n_keys` keys from `first` on each head of the block sees. */
static void count_visible(int32_t *n_visible, const head_block *block, const softmax_args *args,
                          int32_t first, int32_t n_keys) {
    for (size_t row = block->row; row < block->row + block->n_rows; row++)
        for (size_t h = 0; h < block->n_heads; h++)
            *n_visible++ = MIN(count_keys(args, row) - first, n_keys);
}

/* Takes in the keys from `first` to `end`. The rows of a block belong to one sequence. */
static void add_keys(const head_block *block, const softmax_args *args, int32_t first,
                     int32_t end) {
    const kernel_set *kernels = args->cpu->kernels;
    const selection *selected = &args->selected;
    const int32_t n_columns = args->widths[0] + args->widths[1];
    const key_source from = {.cache = args->cache,
                             .places = args->places,
                             .row = (int32_t)block->row,
                             .positions = selected->positions
                                              ? selected->positions + block->row * selected->top_k
                                              : NULL,
                             .first_column = (int32_t)block->group * n_columns,
                             .n_columns = n_columns};
    const term_rows scores = terms_at(&args->scores, block->thread, block->queries->n_rows);
    term_rows parts[N_KEY_PARTS];
    for (size_t i = 0; i < N_KEY_PARTS; i++)
        parts[i] = terms_at(&args->key_terms[i], block->thread, 0);
    int32_t *n_visible = args->n_visible + block->thread * args->visible_stride;
    key_list keys;
    for (keys_find(&keys, &from, first, end); keys.n_keys > 0;) {
        keys_load(parts, N_KEY_PARTS, kernels, &from, &keys, floats_of(args->spare, block->thread));
        count_visible(n_visible, block, args, first, keys.n_keys);
        first += KEY_BLOCK;
        keys_find(&keys, &from, first, end);
        kernels->score(&scores, block->queries, parts, n_query_parts(args), &keys);
        kernels->mix(&block->state, &scores, &parts[args->is_latent ? 0 : 1], n_visible, &keys);
    }
}

/* Hands on the result of `head`, which is at `place` in each of `count` consecutive states. */
static void finish_head(const softmax_args *args, size_t row, size_t head, size_t first_state,
                        size_t count, size_t place, int thread) {
    float peak = -INFINITY, total = 0, factors[MAX_SPANS];
    for (size_t i = 0; i < count; i++)
        peak = fmaxf(peak, state_at(args, first_state + i).peaks[place]);
    for (size_t i = 0; i < count; i++) {
        const running_softmax state = state_at(args, first_state + i);
        factors[i] = expf(state.peaks[place] - peak);
        total += factors[i] * state.totals[place];
    }
    float *values = floats_of(args->spare, thread);
    memset(values, 0, value_width(args) * sizeof *values);
    for (size_t i = 0; i < count; i++)
        args->cpu->kernels->add_scaled(
            values, state_at(args, first_state + i).sums + place * args->sum_floats,
            factors[i] / total, value_width(args));
    args->finish(args->context, row, head, values);
}

static size_t n_head_parts(const softmax_args *args) {
    return CEIL_DIV(args->n_heads, args->block_heads);
}

/* The last blocks, which have the most keys, go first. */
static void attend_block(void *context, size_t task, int thread) {
    const softmax_args *args = context;
    const size_t first_head = task % n_head_parts(args) * args->block_heads;
    task /= n_head_parts(args);
    const size_t n_blocks = CEIL_DIV(args->n_rows, args->block_rows);
    const size_t first = (n_blocks - 1 - task / args->n_groups) * args->block_rows;
    head_block block = {.row = first,
                        .n_rows = MIN(args->n_rows - first, args->block_rows),
                        .group = task % args->n_groups,
                        .first_head = first_head,
                        .n_heads = MIN(args->n_heads - first_head, args->block_heads),
                        .thread = thread};
    begin_block(&block, args, state_at(args, thread));
    add_keys(&block, args, 0, count_keys(args, first + block.n_rows - 1));
    for (size_t r = 0; r < block.n_rows; r++)
        for (size_t h = 0; h < block.n_heads; h++)
            finish_head(args, first + r, block.group * args->n_heads + first_head + h, thread, 1,
                        r * block.n_heads + h, thread);
}

static int32_t keys_per_span(int32_t n_keys) {
    return ROUND_UP(CEIL_DIV(n_keys, MAX_SPANS), KEY_BLOCK);
}

static void attend_span(void *context, size_t task, int thread) {
    const softmax_args *args = context;
    const size_t first_head = task % n_head_parts(args) * args->block_heads;
    task /= n_head_parts(args);
    const size_t group = task / args->n_spans, span = task % args->n_spans;
    head_block block = {.row = group / args->n_groups,
                        .n_rows = 1,
                        .group = group % args->n_groups,
                        .first_head = first_head,
                        .n_heads = MIN(args->n_heads - first_head, args->block_heads),
                        .thread = thread};
    const int32_t n_keys = count_keys(args, block.row), span_keys = keys_per_span(n_keys);
    const int32_t first = (int32_t)span * span_keys;
    if (first >= n_keys)
        return;
    begin_block(&block, args, skip_heads(state_at(args, group * MAX_SPANS + span), first_head));
    add_keys(&block, args, first, MIN(first + span_keys, n_keys));
}

static size_t count_spans(const softmax_args *args, size_t row) {
    const int32_t n_keys = count_keys(args, row);
    return CEIL_DIV(n_keys, keys_per_span(n_keys));
}

/* With fewer spans than threads, the threads share out each span's heads too. Each part converts
 * the keys again, so it has several heads. */
static void plan_spans(softmax_args *args) {
    enum { LEAST_HEADS = 5 };
    args->n_spans = 1;
    for (size_t row = 0; row < args->n_rows; row++)
        args->n_spans = MAX(args->n_spans, count_spans(args, row));
    const size_t n_all_spans = args->n_rows * args->n_groups * args->n_spans;
    const size_t n_parts = args->cpu->n_threads / MAX(n_all_spans, 1);
    args->block_heads = MAX(CEIL_DIV(args->n_heads, MAX(n_parts, 1)), LEAST_HEADS);
}

static void merge_spans(void *context, size_t task, int thread) {
    const softmax_args *args = context;
    const size_t row_heads = args->n_groups * args->n_heads, row = task / row_heads;
    finish_head(args, row, task % row_heads, task / args->n_heads * MAX_SPANS,
                count_spans(args, row), task % args->n_heads, thread);
}

void softmax_run(softmax_args *args) {
    thread_pool *pool = args->cpu->pool;
    if (args->pass == PASS_PREFILL) {
        pool_for(pool,
                 CEIL_DIV(args->n_rows, args->block_rows) * args->n_groups * n_head_parts(args),
                 attend_block, args);
        return;
    }
    plan_spans(args);
    pool_for(pool, args->n_rows * args->n_groups * args->n_spans * n_head_parts(args), attend_span,
             args);
    pool_for(pool, args->n_rows * args->n_groups * args->n_heads, merge_spans, args);
}
