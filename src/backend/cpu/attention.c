/* Latent attention in its absorbed form: all the heads use each cache row as it lies. */
#include "backend/cpu/products.h"
#include "backend/cpu/softmax.h"
#include "ops/formulas.h"

typedef struct {
    const workshop *shop;
    const attend_op *attend;
    size_t n_rows, n_heads;
    input_rows plain, mixed; /* the inputs of key_up and value_up: [n_heads, n_rows] */
    /* What rounding `mixed` to bytes lost. Trained latents have a large part that value_up cancels,
     * so with one rounding alone the output can be 2 % off. */
    input_rows lost;
    float *queries; /* [n_rows, n_heads, cache.width] */
    product *products;
    thread_floats spare, tiles;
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
    if (!job.lost.has_values)
        inputs_plan(&job.lost, shop);
    job.queries = cpu_take_floats(shop, n_rows * n_heads * attend->cache.width);
    job.products = cpu_take(shop, n_heads, sizeof(product));
    job.spare = cpu_take_per_thread(shop, attend->cache.width);
    job.tiles = cpu_take_per_thread(shop, n_rows * PANEL);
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
    float *spare = floats_of(job->spare, thread);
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

/* Makes a head's mix the input of value_up. */
static void finish_head(void *context, size_t row, size_t head, float *mixed) {
    const attention_job *job = context;
    const kernel_set *kernels = job->shop->kernels;
    const int32_t rank = job->attend->value_up.n_in;
    if (job->attend->cache.rotated)
        hadamard_apply(mixed, rank);
    const size_t input = head * job->n_rows + row;
    if (job->mixed.has_values) {
        inputs_set(&job->mixed, kernels, input, 0, mixed, rank);
        return;
    }
    const run_order order = order_of(job->attend->value_up.type);
    kernels->quantize(job->mixed.rows[input].runs[order], mixed, mixed, rank, order);
    inputs_set(&job->lost, kernels, input, 0, mixed, rank);
}

void cpu_attend(workshop *shop, const op *operation) {
    const attend_op *attend = &operation->attend;
    attention_job job = plan(shop, operation);
    softmax_job softmax = {
        .cache = &attend->cache,
        .places = &attend->places,
        .selected = attend->selected,
        .n_rows = job.n_rows,
        .n_groups = 1,
        .n_heads = job.n_heads,
        .widths = {attend->cache.width - attend->rope.n_dims, attend->rope.n_dims},
        .pass = operation->pass,
        .is_latent = true,
        .scale = attend->scale,
        .queries = job.queries,
        .finish = finish_head,
        .context = &job};
    if (job.n_heads > 0)
        softmax_plan(&softmax, shop);
    if (!shop->scratch)
        return;
    pool_for(shop->pool, job.n_rows, prepare_row, &job);
    if (!attend->queries)
        return;
    multiply_heads(job.queries, attend->cache.width, &job, &attend->key_up, &job.plain, false);
    if (attend->cache.rotated)
        pool_for(shop->pool, job.n_rows * job.n_heads, rotate_query, &job);
    softmax_run(&softmax);
    multiply_heads(attend->out, attend->value_up.n_out, &job, &attend->value_up, &job.mixed, false);
    if (!job.lost.has_values)
        multiply_heads(attend->out, attend->value_up.n_out, &job, &attend->value_up, &job.lost,
                       true);
}
