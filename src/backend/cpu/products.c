#include "backend/cpu/products.h"

#include <string.h>

void inputs_plan(input_rows *inputs, cpu_context *cpu) {
    const size_t n_values = inputs->has_values ? inputs->width : 0;
    inputs->rows = cpu_take(cpu, inputs->n_rows, sizeof(input_row));
    float *values = cpu_take_floats(cpu, inputs->n_rows * n_values);
    for (size_t r = 0; cpu->scratch && r < inputs->n_rows; r++)
        inputs->rows[r].values = values + r * n_values;
    for (run_order order = 0; order < N_RUN_ORDERS; order++) {
        const size_t n_runs = inputs->has_runs[order] ? inputs->width / RUN : 0;
        input_run *runs = cpu_take(cpu, inputs->n_rows * n_runs, sizeof(input_run));
        for (size_t r = 0; cpu->scratch && r < inputs->n_rows; r++)
            inputs->rows[r].runs[order] = runs + r * n_runs;
    }
}

void inputs_set(const input_rows *inputs, const kernel_set *kernels, size_t row, size_t column,
                const float *values, int32_t n) {
    if (inputs->has_values)
        memcpy(inputs->rows[row].values + column, values, n * sizeof *values);
    for (run_order order = 0; order < N_RUN_ORDERS; order++)
        if (inputs->has_runs[order])
            kernels->quantize(inputs->rows[row].runs[order] + column / RUN, NULL, values, n, order);
}

typedef struct {
    const kernel_set *kernels;
    const input_rows *inputs;
    const float *in;
    rms_norm norm;
    thread_floats normed;
} preparation;

static void prepare_row(void *context, size_t row, int thread) {
    const preparation *args = context;
    const int32_t width = (int32_t)args->inputs->width;
    const float *values = args->in + row * width;
    if (args->norm.weight) {
        args->kernels->normalize(floats_of(args->normed, thread), values, args->norm, width);
        values = floats_of(args->normed, thread);
    }
    inputs_set(args->inputs, args->kernels, row, 0, values, width);
}

void inputs_prepare(input_rows *inputs, cpu_context *cpu, const float *in, rms_norm norm) {
    inputs_plan(inputs, cpu);
    preparation args = {cpu->kernels, inputs, in, norm, cpu_take_per_thread(cpu, inputs->width)};
    if (cpu->scratch)
        pool_for(cpu->pool, inputs->n_rows, prepare_row, &args);
}

panel panel_at(const matrix *weights, int32_t plane, int32_t first) {
    const size_t row_bytes = quant_row_bytes(weights->type, weights->n_in);
    const uint8_t *data = weights->data;
    return (panel){.data = data + plane * weights->plane_bytes + first * row_bytes,
                   .type = weights->type,
                   .n_in = weights->n_in,
                   .n_out = MIN(weights->n_out - first, PANEL),
                   .row_bytes = row_bytes};
}

const uint8_t *panel_after(const panel_step *step) {
    return step->next ? panel_at(step->next->weights, step->next->plane, step->next_first).data
                      : NULL;
}

/* Work is counted in products of a weight and an input. Fetching and unpacking a weight costs as
 * much as this many of them, on Zen 4. A task with less than MIN_TASK_WORK costs more to hand out
 * than it saves. */
enum { UNPACKING_WORK = 4, MIN_TASK_WORK = 1 << 18 };

static size_t panel_work(const product *p) {
    return (size_t)PANEL * p->weights->n_in * (p->n_rows + UNPACKING_WORK);
}

static size_t product_work(const product *p) {
    return panel_work(p) * CEIL_DIV(p->weights->n_out, PANEL);
}

typedef struct {
    const product *products;
    size_t work, n_threads, n_rounds;
    panel_task *task;
    void *context;
} panel_sharing;

/* A round has a task for each thread, and takes half of the work left; the last takes it all. */
static size_t task_start(const panel_sharing *args, size_t task) {
    const size_t round = task / args->n_threads;
    if (round == args->n_rounds)
        return args->work;
    const size_t left = args->work >> round, later = round + 1 < args->n_rounds ? left / 2 : 0;
    return args->work - left + (left - later) * (task % args->n_threads) / args->n_threads;
}

/* A panel belongs to the task in which its work starts. It runs only when the next panel is known,
 * so that it can prefetch that one. */
static void run_panels(void *context, size_t task, int thread) {
    const panel_sharing *args = context;
    const size_t start = task_start(args, task), end = task_start(args, task + 1);
    panel_step step = {.thread = thread};
    size_t before = 0;
    for (const product *p = args->products; before < end; before += product_work(p++)) {
        const size_t each = panel_work(p);
        const size_t stop = MIN(end - before, product_work(p));
        for (size_t i = start > before ? CEIL_DIV(start - before, each) : 0; i * each < stop; i++) {
            step.next = p;
            step.next_first = (int32_t)i * PANEL;
            if (step.of)
                args->task(args->context, &step);
            step = (panel_step){.of = p, .first = step.next_first, .thread = thread};
        }
    }
    if (step.of)
        args->task(args->context, &step);
}

void products_share(const cpu_context *cpu, const product *products, size_t n_products,
                    panel_task *task, void *context) {
    panel_sharing args = {products, 0, cpu->n_threads, 1, task, context};
    size_t smallest = SIZE_MAX;
    for (size_t i = 0; i < n_products; i++) {
        args.work += product_work(&products[i]);
        smallest = MIN(smallest, panel_work(&products[i]));
    }
    if (args.work < MIN_TASK_WORK)
        args.n_threads = 1;
    smallest = MAX(smallest, MIN_TASK_WORK);
    while (args.n_threads > 1 && (args.work >> args.n_rounds) / args.n_threads >= smallest)
        args.n_rounds++;
    pool_for(cpu->pool, args.n_rounds * args.n_threads, run_panels, &args);
}

typedef struct {
    const kernel_set *kernels;
    thread_floats tiles;
} multiplication;

static void multiply_panel(void *context, const panel_step *step) {
    const multiplication *args = context;
    const product *p = step->of;
    float *tile = floats_of(args->tiles, step->thread);
    panel weights = panel_at(p->weights, p->plane, step->first);
    weights.next = panel_after(step);
    args->kernels->multiply(tile, &weights, p->rows, p->n_rows);
    for (int32_t r = 0; r < p->n_rows; r++, tile += PANEL) {
        float *out = p->out + r * p->out_stride + step->first;
        if (p->accumulate)
            args->kernels->add_scaled(out, tile, 1, weights.n_out);
        else
            memcpy(out, tile, weights.n_out * sizeof *out);
    }
}

void products_run(const cpu_context *cpu, const product *products, size_t n_products,
                  thread_floats tiles) {
    products_share(cpu, products, n_products, multiply_panel,
                   &(multiplication){cpu->kernels, tiles});
}
