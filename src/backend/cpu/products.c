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

static size_t panels_in_plane(const matrix *weights) {
    return CEIL_DIV((size_t)weights->n_out, PANEL);
}

typedef struct {
    const thread_pool *pool;
    const product *products;
    size_t n_products, n_tasks, n_spread_tasks;
    panel_task *task;
    void *context;
} panel_loop;

/* The number of a task's panel, counted through the products in order. */
static size_t number_panel(const panel_loop *loop, size_t task) {
    if (loop->n_spread_tasks == 0)
        return task;
    const int owner = pool_range_owner(loop->pool, loop->n_tasks, task);
    const size_t place = task - pool_range_start(loop->pool, loop->n_tasks, owner);
    const size_t spread = pool_range_start(loop->pool, loop->n_spread_tasks, owner) + place;
    const size_t spread_end = pool_range_start(loop->pool, loop->n_spread_tasks, owner + 1);
    return spread < spread_end ? loop->n_tasks - loop->n_spread_tasks + spread : task - spread_end;
}

/* Returns the product that a task belongs to, and sets the first row of its panel. */
static const product *find_panel(int32_t *first, const panel_loop *loop, size_t task) {
    task = number_panel(loop, task);
    const product *found = loop->products;
    for (size_t n = loop->n_products; n > 1; n -= n / 2)
        found += found[n / 2].first_task <= task ? n / 2 : 0;
    *first = (int32_t)(task - found->first_task) * PANEL;
    return found;
}

static void run_panel(void *context, size_t task, size_t next, int thread) {
    const panel_loop *loop = context;
    panel_step step = {.thread = thread};
    step.of = find_panel(&step.first, loop, task);
    if (next == NO_TASK) {
        step.next = pool_expected(loop->pool, thread);
    } else {
        int32_t first;
        const product *of = find_panel(&first, loop, next);
        step.next = panel_at(of->weights, of->plane, first).data;
    }
    loop->task(loop->context, &step);
}

/* Work is counted in products of a weight and an input. Fetching and unpacking a weight costs as
 * much as UNPACKING_WORK of them, on Zen 4. Less than MIN_SHARED_WORK is quicker done alone. */
enum { UNPACKING_WORK = 4, MIN_SHARED_WORK = 1 << 18 };

void products_share(const cpu_context *cpu, product *products, size_t n_products, panel_task *task,
                    void *context) {
    size_t n_tasks = 0, work = 0;
    for (product *p = products; p < products + n_products; p++) {
        p->first_task = n_tasks;
        n_tasks += panels_in_plane(p->weights);
        work += (size_t)p->weights->n_out * p->weights->n_in * (p->n_rows + UNPACKING_WORK);
    }
    const product *last = products + n_products - 1;
    const size_t n_spread_tasks = last->is_spread ? n_tasks - last->first_task : 0;
    panel_loop loop = {cpu->pool, products, n_products, n_tasks, n_spread_tasks, task, context};
    if (work >= MIN_SHARED_WORK)
        pool_for_ranges(cpu->pool, n_tasks, run_panel, &loop);
    else
        for (size_t i = 0; i < n_tasks; i++)
            run_panel(&loop, i, NO_TASK, 0);
}

/* Half of the smallest second-level cache in use. */
static const size_t MOST_EXPECTED_BYTES = 256 << 10;

void products_expect(const cpu_context *cpu, const matrix *matrices, size_t n_matrices) {
    size_t n_tasks = 0, before = 0;
    for (size_t i = 0; i < n_matrices; i++)
        n_tasks += panels_in_plane(&matrices[i]) * matrices[i].n_planes;
    const matrix *weights = matrices;
    for (int thread = 0; (size_t)thread < MIN(cpu->n_threads, n_tasks); thread++) {
        const size_t task = pool_range_start(cpu->pool, n_tasks, thread);
        for (size_t n; task - before >= (n = panels_in_plane(weights) * weights->n_planes);
             weights++)
            before += n;
        const size_t in_plane = panels_in_plane(weights);
        const panel first = panel_at(weights, (int32_t)((task - before) / in_plane),
                                     (int32_t)((task - before) % in_plane * PANEL));
        const size_t bytes = CEIL_DIV(n_tasks, cpu->n_threads) * PANEL * first.row_bytes;
        pool_expect(cpu->pool, thread, first.data, MIN(bytes, MOST_EXPECTED_BYTES));
    }
}

void products_expect_next(const cpu_context *cpu) {
    const op *next = cpu->next;
    if (next && next->kind == OP_PROJECT) {
        products_expect(cpu, next->project.matrices, next->project.n_matrices);
    } else if (next && next->kind == OP_ATTEND && next->attend.queries) {
        products_expect(cpu, &next->attend.key_up, 1);
    } else if (next && next->kind == OP_ROUTE) {
        const size_t bytes = sizeof(float) * next->route.width * next->route.n_experts;
        const size_t share = bytes / cpu->n_threads;
        for (size_t thread = 0; thread < cpu->n_threads; thread++)
            pool_expect(cpu->pool, (int)thread,
                        (const uint8_t *)next->route.router + thread * share,
                        MIN(share, MOST_EXPECTED_BYTES));
    }
}

typedef struct {
    const kernel_set *kernels;
    thread_floats tiles;
} multiplication;

static void multiply_into(const multiplication *args, const panel_step *step, const panel *weights,
                          const input_row *rows, bool accumulate) {
    const product *p = step->of;
    float *tile = floats_of(args->tiles, step->thread);
    args->kernels->multiply(tile, weights, rows, p->n_rows);
    for (int32_t r = 0; r < p->n_rows; r++, tile += PANEL) {
        float *out = p->out + r * p->out_stride + step->first;
        if (accumulate)
            args->kernels->add_scaled(out, tile, 1, weights->n_out);
        else
            memcpy(out, tile, weights->n_out * sizeof *out);
    }
}

static void multiply_panel(void *context, const panel_step *step) {
    const product *p = step->of;
    panel weights = panel_at(p->weights, p->plane, step->first);
    weights.next = step->next;
    weights.results = p->out + step->first;
    weights.result_stride_bytes = p->out_stride * sizeof(float);
    multiply_into(context, step, &weights, p->rows, p->accumulate);
    weights.next = NULL;
    if (p->remainders)
        multiply_into(context, step, &weights, p->remainders, true);
}

void products_run(const cpu_context *cpu, product *products, size_t n_products,
                  thread_floats tiles) {
    products_share(cpu, products, n_products, multiply_panel,
                   &(multiplication){cpu->kernels, tiles});
}
