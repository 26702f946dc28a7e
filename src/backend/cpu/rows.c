/* The operations that are one matrix product, or one small step for each row. */
#include "backend/cpu/products.h"
#include "ops/formulas.h"

typedef struct {
    const kernel_set *kernels;
    const op *operation;
    const float *products; /* the router's */
} row_args;

static void for_each_row(const cpu_context *cpu, const op *operation, pool_task *task) {
    if (cpu->scratch)
        pool_for(cpu->pool, operation->n_rows, task, &(row_args){cpu->kernels, operation, NULL});
}

static void embed_row(void *context, size_t row, int thread) {
    (void)thread;
    const row_args *args = context;
    const embed_op *embed = &args->operation->embed;
    const panel token = panel_at(&embed->table, 0, MAX(embed->tokens[row], 0));
    float *out = embed->out + row * token.n_in;
    args->kernels->decode(out, token.type, token.data, token.n_in);
    for (size_t i = 0; embed->scale != 1 && i < (size_t)token.n_in; i++)
        out[i] *= embed->scale;
}

void cpu_embed(cpu_context *cpu, const op *operation) {
    for_each_row(cpu, operation, embed_row);
}

static void normalize_row(void *context, size_t row, int thread) {
    (void)thread;
    const row_args *args = context;
    const normalize_op *normalize = &args->operation->normalize;
    const size_t source = normalize->sources ? (size_t)normalize->sources[row] : row;
    args->kernels->normalize(normalize->out + row * normalize->out_stride,
                             normalize->in + source * normalize->width, normalize->norm,
                             normalize->width);
}

void cpu_normalize(cpu_context *cpu, const op *operation) {
    for_each_row(cpu, operation, normalize_row);
}

static void epilogue_row(void *context, size_t row, int thread) {
    (void)thread;
    epilogue_apply(&((const row_args *)context)->operation->epilogue, (int32_t)row);
}

void cpu_epilogue(cpu_context *cpu, const op *operation) {
    for_each_row(cpu, operation, epilogue_row);
}

static void sample_row(void *context, size_t row, int thread) {
    (void)thread;
    sample_choose(&((const row_args *)context)->operation->sample, (int32_t)row);
}

void cpu_sample(cpu_context *cpu, const op *operation) {
    for_each_row(cpu, operation, sample_row);
}

/* A narrow matrix, such as the router, has too few panels for the threads. Then the inputs are
 * divided as well, into groups that are still worth unpacking a panel for. */
static int32_t count_row_groups(const cpu_context *cpu, const project_op *project, int32_t n_rows) {
    enum { PANELS_PER_THREAD = 2, LEAST_ROWS = 16 };
    int32_t n_panels = 0;
    for (int32_t i = 0; i < project->n_matrices; i++)
        n_panels += CEIL_DIV(project->matrices[i].n_out, PANEL);
    const int32_t wanted = PANELS_PER_THREAD * (int32_t)cpu->n_threads / MAX(n_panels, 1);
    return MAX(MIN(wanted, n_rows / LEAST_ROWS), 1);
}

static void project_rows(cpu_context *cpu, const project_op *project, int32_t n_rows) {
    input_rows inputs = {.n_rows = n_rows, .width = project->matrices[0].n_in};
    for (int32_t i = 0; i < project->n_matrices; i++)
        inputs_serve(&inputs, &project->matrices[i]);
    inputs_prepare(&inputs, cpu, project->in, project->norm);
    const thread_floats tiles = cpu_take_per_thread(cpu, (size_t)n_rows * PANEL);
    const size_t n_groups = count_row_groups(cpu, project, n_rows);
    const size_t n_products = n_groups * project->n_matrices;
    product *products = cpu_take(cpu, n_products, sizeof(product));
    if (!cpu->scratch)
        return;

    for (size_t i = 0; i < n_products; i++) {
        const matrix *weights = &project->matrices[i / n_groups];
        const size_t group = i % n_groups, first = n_rows * group / n_groups;
        products[i] = (product){.weights = weights,
                                .rows = inputs.rows + first,
                                .n_rows = (int32_t)(n_rows * (group + 1) / n_groups - first),
                                .out = project->outs[i / n_groups] + first * weights->n_out,
                                .out_stride = weights->n_out,
                                .accumulate = project->accumulate};
    }
    products_run(cpu, products, n_products, tiles);
}

void cpu_project(cpu_context *cpu, const op *operation) {
    project_rows(cpu, &operation->project, operation->n_rows);
}

static void choose_experts(void *context, size_t row, int thread) {
    (void)thread;
    const row_args *args = context;
    const route_op *route = &args->operation->route;
    route_choose(route, (int32_t)row, args->products + row * route->n_experts);
}

void cpu_route(cpu_context *cpu, const op *operation) {
    const route_op *route = &operation->route;
    float *products = cpu_take_floats(cpu, (size_t)operation->n_rows * route->n_experts);
    const project_op router = {.in = route->in,
                               .norm = route->norm,
                               .n_matrices = 1,
                               .matrices = {{.data = route->router,
                                             .type = TYPE_F32,
                                             .n_in = route->width,
                                             .n_out = route->n_experts}},
                               .outs = {products}};
    project_rows(cpu, &router, operation->n_rows);
    if (cpu->scratch)
        pool_for(cpu->pool, operation->n_rows, choose_experts,
                 &(row_args){cpu->kernels, operation, products});
}
