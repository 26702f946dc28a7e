/* Latent attention in its absorbed form. A task takes one row over one span of its keys: it reads
 * PANEL cache rows at a time, and all the heads use them. */
#include "backend/cpu/products.h"
#include "backend/cpu/softmax.h"
#include "backend/formulas.h"

typedef struct {
    const workshop *shop;
    const attend_op *attend;
    size_t n_rows, n_heads;
    input_rows plain, mixed; /* the inputs of key_up and value_up: [n_heads, n_rows] */
    /* What rounding `mixed` to bytes lost. Trained latents have a large part that value_up cancels,
     * so with one rounding alone the output can be 2 % off. */
    input_rows lost;
    float *queries; /* [n_rows, n_heads, cache.width] */
    input_row *query_rows;
    softmax_states states; /* of each span, or of each thread when rows are not split */
    product *products;
    thread_floats keys, tiles;
} attention_job;

static attention_job plan(workshop *shop, const op *operation) {
    const attend_op *attend = &operation->attend;
    const size_t n_rows = operation->n_rows, n_heads = attend->key_up.n_planes;
    attention_job job = {.shop = shop,
                         .attend = attend,
                         .n_rows = n_rows,
                         .n_heads = n_heads,
                         .plain = {.n_rows = n_heads * n_rows, .width = attend->key_up.n_in},
                         .mixed = {.n_rows = n_heads * n_rows, .width = attend->value_up.n_in}};
    inputs_serve(&job.plain, &attend->key_up);
    inputs_serve(&job.mixed, &attend->value_up);
    inputs_plan(&job.plain, shop);
    job.lost = job.mixed;
    inputs_plan(&job.mixed, shop);
    if (job.lost.has_runs)
        inputs_plan(&job.lost, shop);
    job.queries = cpu_take_floats(shop, n_rows * n_heads * attend->cache.width);
    job.query_rows = cpu_take(shop, n_rows * n_heads, sizeof(input_row));
    const size_t n_states = MAX(MIN(n_rows, MAX_DECODE_ROWS) * MAX_SPANS, shop->n_threads);
    job.states = softmax_plan(shop, n_states, n_heads, attend->key_up.n_out);
    job.products = cpu_take(shop, n_heads, sizeof(product));
    job.keys = cpu_take_per_thread(shop, decoded_key_floats(attend->cache.width));
    job.tiles = cpu_take_per_thread(shop, MAX(n_rows, n_heads) * PANEL);
    return job;
}

static void turn_pairs(float *out, const float *in, const float *turns, int32_t n) {
    for (int32_t i = 0; i < n; i += 2) {
        out[i] = in[i] * turns[i] - in[i + 1] * turns[i + 1];
        out[i + 1] = in[i] * turns[i + 1] + in[i + 1] * turns[i];
    }
}

/* Stores the row's latent, and makes all of its queries but what key_up gives. */
static void prepare_row(void *context, size_t row, int thread) {
    const attention_job *job = context;
    const attend_op *attend = job->attend;
    float *spare = floats_of(job->keys, thread);
    if (attend->latents) {
        attend_latent(spare, attend, (int32_t)row);
        cache_store(&attend->cache, &attend->places, (int32_t)row, spare);
    }
    if (!attend->queries)
        return;
    const size_t n_plain = attend->key_up.n_in, n_turned = attend->rope.n_dims;
    rope_turns(spare, attend->rope, attend->places.positions[row]);
    for (size_t h = 0; h < job->n_heads; h++) {
        const size_t i = row * job->n_heads + h;
        const float *query = attend->queries + i * (n_plain + n_turned);
        float *absorbed = job->queries + i * attend->cache.width;
        job->query_rows[i] = (input_row){.values = absorbed};
        inputs_set(&job->plain, job->shop->kernels, h * job->n_rows + row, 0, query,
                   (int32_t)n_plain);
        turn_pairs(absorbed + attend->key_up.n_out, query + n_plain, spare, attend->rope.n_dims);
    }
}

/* out[row][head] = that head's plane times its input; heads lie `width` floats apart. */
static void multiply_heads(float *out, size_t width, const attention_job *job,
                           const matrix *weights, const input_rows *inputs, bool accumulate) {
    for (size_t h = 0; h < job->n_heads; h++)
        job->products[h] = (product){.weights = weights,
                                     .plane = (int32_t)h,
                                     .rows = inputs->rows + h * job->n_rows,
                                     .n_rows = (int32_t)job->n_rows,
                                     .out = out + h * width,
                                     .out_stride = job->n_heads * width,
                                     .accumulate = accumulate};
    products_run(job->shop, job->products, job->n_heads, job->tiles);
}

/* Rotated rows are used as they lie: turning the queries, and the mixes back, is far less work. */
static void rotate_query(void *context, size_t query, int thread) {
    (void)thread;
    const attention_job *job = context;
    const int32_t width = job->attend->cache.width;
    hadamard_apply(job->queries + query * width, width);
}

static int32_t count_keys(const attend_op *attend, size_t row) {
    return attend->selected.positions ? attend->selected.counts[row]
                                      : attend->places.positions[row] + 1;
}

static void attend_keys(const attention_job *job, size_t state_index, size_t row, int32_t first,
                        int32_t end, int thread) {
    const attend_op *attend = job->attend;
    const selection *selected = &attend->selected;
    const key_source keys = {
        .cache = &attend->cache,
        .places = &attend->places,
        .row = (int32_t)row,
        .positions = selected->positions ? selected->positions + row * selected->top_k : NULL,
        .n_columns = attend->cache.width,
        .key_width = attend->cache.width,
        .scale = attend->scale};
    const running_softmax state = softmax_begin(&job->states, state_index);
    softmax_add(&state, job->shop->kernels, job->query_rows + row * job->n_heads, &keys, first, end,
                floats_of(job->keys, thread), floats_of(job->tiles, thread));
}

/* Merges one head of `n_states` consecutive states into the input of value_up. */
static void finish_head(const attention_job *job, size_t row, size_t head, size_t first_state,
                        size_t n_states, int thread) {
    const kernel_set *kernels = job->shop->kernels;
    const int32_t rank = job->attend->value_up.n_in;
    float *mixed = floats_of(job->keys, thread);
    softmax_finish(mixed, kernels, &job->states, first_state, n_states, head);
    if (job->attend->cache.rotated)
        hadamard_apply(mixed, rank);
    const size_t input = head * job->n_rows + row;
    inputs_set(&job->mixed, kernels, input, 0, mixed, rank);
    if (!job->lost.has_runs)
        return;
    const input_run *run = job->mixed.rows[input].runs;
    for (float *values = mixed; values < mixed + rank; values += RUN, run++)
        for (size_t i = 0; i < RUN; i++)
            values[i] -= run->scale * (float)run->bytes[i];
    inputs_set(&job->lost, kernels, input, 0, mixed, rank);
}

/* The last rows, which have the most keys, go first. */
static void attend_row(void *context, size_t task, int thread) {
    const attention_job *job = context;
    const size_t row = job->n_rows - 1 - task;
    attend_keys(job, thread, row, 0, count_keys(job->attend, row), thread);
    for (size_t h = 0; h < job->n_heads; h++)
        finish_head(job, row, h, thread, 1, thread);
}

static void attend_span(void *context, size_t task, int thread) {
    const attention_job *job = context;
    const size_t row = task / MAX_SPANS;
    const int32_t n_keys = count_keys(job->attend, row), span = keys_per_span(n_keys);
    const int32_t first = (int32_t)(task % MAX_SPANS) * span;
    if (first < n_keys)
        attend_keys(job, task, row, first, MIN(first + span, n_keys), thread);
}

static void merge_spans(void *context, size_t task, int thread) {
    const attention_job *job = context;
    const size_t row = task / job->n_heads;
    const int32_t n_keys = count_keys(job->attend, row), span = keys_per_span(n_keys);
    finish_head(job, row, task % job->n_heads, row * MAX_SPANS, CEIL_DIV(n_keys, span), thread);
}

void cpu_attend(workshop *shop, const op *operation) {
    const attend_op *attend = &operation->attend;
    attention_job job = plan(shop, operation);
    if (!shop->scratch)
        return;
    pool_for(shop->pool, job.n_rows, prepare_row, &job);
    if (!attend->queries)
        return;
    multiply_heads(job.queries, attend->cache.width, &job, &attend->key_up, &job.plain, false);
    if (attend->cache.rotated)
        pool_for(shop->pool, job.n_rows * job.n_heads, rotate_query, &job);
    if (job.n_rows <= MAX_DECODE_ROWS) {
        pool_for(shop->pool, job.n_rows * MAX_SPANS, attend_span, &job);
        pool_for(shop->pool, job.n_rows * job.n_heads, merge_spans, &job);
    } else {
        pool_for(shop->pool, job.n_rows, attend_row, &job);
    }
    multiply_heads(attend->out, attend->value_up.n_out, &job, &attend->value_up, &job.mixed, false);
    if (job.lost.has_runs)
        multiply_heads(attend->out, attend->value_up.n_out, &job, &attend->value_up, &job.lost,
                       true);
}
