/* The operations that are one matrix product, or one small step for each row. */
#include "backend/cpu/products.h"
#include "ops/formulas.h"

typedef struct {
    const kernel_set *kernels;
    const op *operation;
    const float *products; /* The router's logits. */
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

/* Every panel reads all of its inputs, so they go in groups that stay in the second-level cache. A
 * narrow matrix, which has too few panels for the threads, gets still more groups, as long as each
 * is worth unpacking a panel for. */
static int32_t count_row_groups(const cpu_context *cpu, const project_op *project, int32_t n_rows) {
    enum { PANELS_PER_THREAD = 2, LEAST_ROWS = 16, GROUP_INPUTS = 512 << 10, GROUP_ROWS = 64 };
    const int32_t most_rows = MAX(GROUP_INPUTS / project->matrices[0].n_in, GROUP_ROWS);
    int32_t n_panels = 0;
    for (int32_t i = 0; i < project->n_matrices; i++)
        n_panels += CEIL_DIV(project->matrices[i].n_out, PANEL) * project->matrices[i].n_planes;
    const int32_t wanted = PANELS_PER_THREAD * (int32_t)cpu->n_threads / MAX(n_panels, 1);
    return MAX(MIN(wanted, n_rows / LEAST_ROWS), CEIL_DIV(n_rows, most_rows));
}

/* The planes of a matrix give consecutive outputs. */
static void project_rows(cpu_context *cpu, const project_op *project, int32_t n_rows) {
    input_rows inputs = {.n_rows = n_rows, .width = project->matrices[0].n_in};
    const int32_t n_groups = count_row_groups(cpu, project, n_rows);
    size_t n_products = 0;
    for (int32_t i = 0; i < project->n_matrices; i++) {
        inputs_serve(&inputs, &project->matrices[i]);
        n_products += (size_t)n_groups * project->matrices[i].n_planes;
    }
    inputs_prepare(&inputs, cpu, project->in, project->norm);
    const thread_floats tiles = cpu_take_per_thread(cpu, (size_t)n_rows * PANEL);
    product *products = cpu_take(cpu, n_products, sizeof(product)), *next = products;
    if (!cpu->scratch)
        return;

    const int32_t group_rows = ROUND_UP(CEIL_DIV(n_rows, n_groups), 4);
    for (int32_t first = 0; first < n_rows; first += group_rows)
        for (int32_t i = 0; i < project->n_matrices; i++) {
            const matrix *weights = &project->matrices[i];
            const size_t n_planes = weights->n_planes, n_out = weights->n_out;
            for (size_t plane = 0; plane < n_planes; plane++)
                *next++ = (product){.weights = weights,
                                    .plane = (int32_t)plane,
                                    .rows = inputs.rows + first,
                                    .n_rows = MIN(n_rows - first, group_rows),
                                    .out = project->outs[i] + (first * n_planes + plane) * n_out,
                                    .out_stride = n_planes * n_out,
                                    .accumulate = project->accumulate};
        }
    products_expect_next(cpu);
    products_run(cpu, products, next - products, tiles);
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
    /* In decode it is cut into thin planes, so that all threads read it. */
    enum { PLANE_ROWS = 4 };
    const bool is_cut = operation->pass == PASS_DECODE && route->n_experts % PLANE_ROWS == 0;
    const int32_t n_out = is_cut ? PLANE_ROWS : route->n_experts;
    const project_op router = {.in = route->in,
                               .norm = route->norm,
                               .n_matrices = 1,
                               .matrices = {{.data = route->router,
                                             .type = TYPE_F32,
                                             .n_in = route->width,
                                             .n_out = n_out,
                                             .n_planes = route->n_experts / n_out,
                                             .plane_bytes = sizeof(float) * route->width * n_out}},
                               .outs = {products}};
    project_rows(cpu, &router, operation->n_rows);
    if (cpu->scratch)
        pool_for(cpu->pool, operation->n_rows, choose_experts,
                 &(row_args){cpu->kernels, operation, products});
}
