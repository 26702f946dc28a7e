/* Latent attention in its absorbed form: all the heads use each cache row as it lies. */
#include "backend/cpu/products.h"
#include "backend/cpu/softmax.h"
#include "ops/formulas.h"

typedef struct {
    const cpu_context *cpu;
    const attend_op *attend;
    size_t n_rows, n_heads;
    input_rows plain, mixed; /* The inputs of key_up and value_up, each [n_heads, n_rows]. */
    /* What rounding `mixed` to bytes lost. Trained latents have a large part that value_up cancels,
     * so with one rounding alone the output can be 2 % off. */
    input_rows lost;
    float *queries; /* [n_rows, n_heads, cache.width] */
    product *products;
    thread_floats spare, tiles;
} attention_args;

static attention_args plan(cpu_context *cpu, const op *operation) {
    const attend_op *attend = &operation->attend;
    const size_t n_rows = operation->n_rows, n_heads = attend->key_up.n_planes;
    attention_args args = {.cpu = cpu,
                           .attend = attend,
                           .n_rows = n_rows,
                           .n_heads = n_heads,
                           .plain = {.n_rows = n_heads * n_rows, .width = attend->key_up.n_in},
                           .mixed = {.n_rows = n_heads * n_rows, .width = attend->value_up.n_in}};
    inputs_serve(&args.plain, &attend->key_up);
    inputs_serve(&args.mixed, &attend->value_up);
    inputs_plan(&args.plain, cpu);
    args.lost = args.mixed;
    inputs_plan(&args.mixed, cpu);
    if (!args.lost.has_values)
        inputs_plan(&args.lost, cpu);
    args.queries = cpu_take_floats(cpu, n_rows * n_heads * attend->cache.width);
    args.products = cpu_take(cpu, n_heads, sizeof(product));
    args.spare = cpu_take_per_thread(cpu, attend->cache.width);
    args.tiles = cpu_take_per_thread(cpu, n_rows * PANEL);
    return args;
}

static void turn_pairs(float *out, const float *in, const float *turns, int32_t n) {
    for (int32_t i = 0; i < n; i += 2) {
        out[i] = in[i] * turns[i] - in[i + 1] * turns[i + 1];
        out[i + 1] = in[i] * turns[i + 1] + in[i + 1] * turns[i];
    }
}

/* Stores the row's latent, and makes all of its queries but what key_up gives. */
static void prepare_row(void *context, size_t row, int thread) {
    const attention_args *args = context;
    const attend_op *attend = args->attend;
    float *spare = floats_of(args->spare, thread);
    if (attend->latents) {
        attend_latent(spare, attend, (int32_t)row);
        cache_store(&attend->cache, &attend->places, (int32_t)row, spare);
    }
    if (!attend->queries)
        return;
    const size_t n_plain = attend->key_up.n_in, n_turned = attend->rope.n_dims;
    rope_turns(spare, attend->rope, attend->places.positions[row]);
    for (size_t h = 0; h < args->n_heads; h++) {
        const size_t i = row * args->n_heads + h;
        const float *query = attend->queries + i * (n_plain + n_turned);
        float *absorbed = args->queries + i * attend->cache.width;
        inputs_set(&args->plain, args->cpu->kernels, h * args->n_rows + row, 0, query,
                   (int32_t)n_plain);
        turn_pairs(absorbed + attend->key_up.n_out, query + n_plain, spare, attend->rope.n_dims);
    }
}

/* out[row][head] = that head's plane times its input; heads lie `width` floats apart. */
static void multiply_heads(float *out, size_t width, const attention_args *args,
                           const matrix *weights, const input_rows *inputs,
                           const input_row *remainders) {
    for (size_t h = 0; h < args->n_heads; h++)
        args->products[h] =
            (product){.weights = weights,
                      .plane = (int32_t)h,
                      .rows = inputs->rows + h * args->n_rows,
                      .n_rows = (int32_t)args->n_rows,
                      .remainders = remainders ? remainders + h * args->n_rows : NULL,
                      .out = out + h * width,
                      .out_stride = args->n_heads * width};
    products_run(args->cpu, args->products, args->n_heads, args->tiles);
}

/* Rotated rows are used as they lie: turning the queries, and the mixes back, is far less work. */
static void rotate_query(void *context, size_t query, int thread) {
    (void)thread;
    const attention_args *args = context;
    const int32_t width = args->attend->cache.width;
    hadamard_apply(args->queries + query * width, width);
}

/* Makes a head's mix the input of value_up. */
static void finish_head(void *context, size_t row, size_t head, float *mixed) {
    const attention_args *args = context;
    const kernel_set *kernels = args->cpu->kernels;
    const int32_t rank = args->attend->value_up.n_in;
    if (args->attend->cache.rotated)
        hadamard_apply(mixed, rank);
    const size_t input = head * args->n_rows + row;
    if (args->mixed.has_values) {
        inputs_set(&args->mixed, kernels, input, 0, mixed, rank);
        return;
    }
    const run_order order = order_of(args->attend->value_up.type);
    kernels->quantize(args->mixed.rows[input].runs[order], mixed, mixed, rank, order);
    inputs_set(&args->lost, kernels, input, 0, mixed, rank);
}

void cpu_attend(cpu_context *cpu, const op *operation) {
    const attend_op *attend = &operation->attend;
    attention_args args = plan(cpu, operation);
    softmax_args softmax = {
        .cache = &attend->cache,
        .places = &attend->places,
        .selected = attend->selected,
        .n_rows = args.n_rows,
        .n_groups = 1,
        .n_heads = args.n_heads,
        .widths = {attend->cache.width - attend->rope.n_dims, attend->rope.n_dims},
        .pass = operation->pass,
        .is_latent = true,
        .scale = attend->scale,
        .queries = args.queries,
        .finish = finish_head,
        .context = &args};
    if (args.n_heads > 0)
        softmax_plan(&softmax, cpu);
    if (!cpu->scratch)
        return;
    pool_for(cpu->pool, args.n_rows, prepare_row, &args);
    if (!attend->queries)
        return;
    if (cpu->next)
        products_expect(cpu, &attend->value_up, 1);
    multiply_heads(args.queries, attend->cache.width, &args, &attend->key_up, &args.plain, NULL);
    if (attend->cache.rotated)
        pool_for(cpu->pool, args.n_rows * args.n_heads, rotate_query, &args);
    softmax_run(&softmax);
    products_expect_next(cpu);
    multiply_heads(attend->out, attend->value_up.n_out, &args, &attend->value_up, &args.mixed,
                   args.lost.has_values ? NULL : args.lost.rows);
}
