/* The experts, in two phases: gate, up and SiLU into the input of down; then down and the sum.
 *
 * A use is a pair of a row and one of its experts, the shared one included. Uses are numbered
 * expert by expert, so an expert is read once however many rows chose it, and never if none did. */
#include "backend/cpu/products.h"
#include "ops/matrices.h"

#include <string.h>

/* From this many uses on, their inputs of down outgrow a second-level cache. */
enum { MANY_USES = 128 };

/* The most columns that are summed at a time. */
enum { SUM_COLUMNS = 2048 };

/* An expert that is in use. */
typedef struct {
    const ffn *network;
    const input_rows *hidden; /* The hidden rows of all the network's experts. */
    int32_t first_hidden, first_use;
} expert_group;

typedef struct {
    const cpu_context *cpu;
    const experts_op *experts;
    int32_t n_rows, n_groups, n_uses;
    expert_group *groups;
    product *gates;     /* One for each group. */
    input_row *inputs;  /* One for each use of an expert. */
    int32_t *slot_uses; /* One for each active slot. The shared expert's uses come last. */
    input_rows normed, routed_hidden, shared_hidden;
    thread_floats tiles;
    float *outputs; /* Each use's, if there are many uses; otherwise NULL. */
} experts_args;

static bool has_shared(const experts_op *experts) {
    return experts->shared.gate.data != NULL;
}

static size_t most_groups(const experts_op *experts) {
    return (size_t)experts->routed.gate.n_planes + 1;
}

static size_t most_uses(const op *operation) {
    return (size_t)operation->n_rows * (operation->experts.routes.n_slots + 1);
}

static void plan_network(experts_args *args, input_rows *hidden, cpu_context *cpu,
                         const ffn *network, size_t n_uses) {
    if (n_uses == 0 || network->gate.n_out == 0)
        return;
    inputs_serve(&args->normed, &network->gate);
    inputs_serve(&args->normed, &network->up);
    *hidden = (input_rows){.n_rows = n_uses, .width = network->gate.n_out};
    inputs_serve(hidden, &network->down);
    inputs_plan(hidden, cpu);
}

static void add_group(experts_args *args, const ffn *network, const input_rows *hidden,
                      int32_t plane, int32_t n_uses) {
    const int32_t first = args->n_uses;
    args->groups[args->n_groups] =
        (expert_group){network, hidden, hidden == &args->routed_hidden ? first : 0, first};
    args->gates[args->n_groups++] = (product){.weights = &network->gate,
                                              .plane = plane,
                                              .rows = args->inputs + first,
                                              .n_rows = n_uses,
                                              .is_spread = network == &args->experts->shared};
    args->n_uses += n_uses;
}

static void group_rows(experts_args *args) {
    const experts_op *experts = args->experts;
    const int32_t n_slots = experts->routes.n_slots, *chosen = experts->routes.experts;
    int32_t counts[MAX_EXPERTS] = {0}, next_use[MAX_EXPERTS];
    for (int32_t slot = 0; slot < args->n_rows * n_slots; slot++)
        if (chosen[slot] != NO_EXPERT)
            counts[chosen[slot]]++;
    for (int32_t e = 0; e < experts->routed.gate.n_planes; e++) {
        next_use[e] = args->n_uses;
        if (counts[e] > 0)
            add_group(args, &experts->routed, &args->routed_hidden, e, counts[e]);
    }
    for (int32_t slot = 0; slot < args->n_rows * n_slots; slot++)
        if (chosen[slot] != NO_EXPERT) {
            args->slot_uses[slot] = next_use[chosen[slot]]++;
            args->inputs[args->slot_uses[slot]] = args->normed.rows[slot / n_slots];
        }
    if (has_shared(experts)) {
        memcpy(args->inputs + args->n_uses, args->normed.rows, args->n_rows * sizeof *args->inputs);
        add_group(args, &experts->shared, &args->shared_hidden, 0, args->n_rows);
    }
}

/* An odd number of cache lines, so that the uses' outputs do not compete for the same sets. */
static size_t output_stride(const experts_op *experts) {
    return ROUND_UP((size_t)experts->width, PANEL) + MAX_LANES;
}

/* False if there is nothing to run. */
static bool prepare(experts_args *args, cpu_context *cpu, const op *operation) {
    const experts_op *experts = &operation->experts;
    const size_t n_rows = operation->n_rows, n_routed = n_rows * experts->routes.n_slots;
    *args = (experts_args){.cpu = cpu,
                           .experts = experts,
                           .n_rows = operation->n_rows,
                           .normed = {.n_rows = n_rows, .width = experts->width}};
    plan_network(args, &args->routed_hidden, cpu, &experts->routed, n_routed);
    plan_network(args, &args->shared_hidden, cpu, &experts->shared, n_rows);
    inputs_prepare(&args->normed, cpu, experts->x, experts->norm);
    args->groups = cpu_take(cpu, most_groups(experts), sizeof(expert_group));
    args->gates = cpu_take(cpu, most_groups(experts), sizeof(product));
    args->inputs = cpu_take(cpu, most_uses(operation), sizeof(input_row));
    args->slot_uses = cpu_take(cpu, n_routed, sizeof(int32_t));
    /* A row may name an expert in every slot, and then both its gate and its up need that many. */
    args->tiles = cpu_take_per_thread(cpu, 2 * most_uses(operation) * PANEL);
    if (most_uses(operation) >= MANY_USES)
        args->outputs = cpu_take_floats(cpu, most_uses(operation) * output_stride(experts));
    if (cpu->scratch)
        group_rows(args);
    return args->n_groups > 0;
}

/* The first phase, for one panel of one expert's gate and up. */
static void gate_up_panel(void *context, const panel_step *step) {
    const experts_args *args = context;
    const kernel_set *kernels = args->cpu->kernels;
    const product *p = step->of;
    const expert_group *group = &args->groups[p - args->gates];
    const size_t n_values = (size_t)p->n_rows * PANEL;
    float *gates = floats_of(args->tiles, step->thread), *ups = gates + n_values;

    panel gate = panel_at(&group->network->gate, p->plane, step->first);
    panel up = panel_at(&group->network->up, p->plane, step->first);
    gate.next = up.data;
    up.next = step->next;
    const input_run *hidden =
        group->hidden->rows[group->first_hidden].runs[order_of(group->network->down.type)];
    up.results = group->hidden->has_values ? NULL : hidden + step->first / RUN;
    up.result_stride_bytes = group->hidden->width / RUN * sizeof *hidden;
    kernels->multiply(gates, &gate, p->rows, p->n_rows);
    kernels->multiply(ups, &up, p->rows, p->n_rows);
    kernels->activate(gates, ups, group->network->limit, n_values);
    for (size_t r = 0; r < (size_t)p->n_rows; r++)
        inputs_set(group->hidden, kernels, group->first_hidden + r, step->first, gates + r * PANEL,
                   gate.n_out);
}

static panel down_panel(const experts_args *args, int32_t group, int32_t first) {
    return panel_at(&args->groups[group].network->down, args->gates[group].plane, first);
}

/* Adds one row's uses, whose outputs lie `stride` apart, to `n` columns of x. */
static void add_outputs(float *x, int32_t n, const experts_args *args, int32_t row,
                        const float *outputs, size_t stride) {
    const kernel_set *kernels = args->cpu->kernels;
    const routing *routes = &args->experts->routes;
    float sums[SUM_COLUMNS];
    memset(sums, 0, n * sizeof *sums);
    for (int32_t slot = row * routes->n_slots; slot < (row + 1) * routes->n_slots; slot++)
        if (routes->experts[slot] != NO_EXPERT)
            kernels->add_scaled(sums, outputs + args->slot_uses[slot] * stride,
                                routes->weights[slot], n);
    if (has_shared(args->experts))
        kernels->add_scaled(sums, outputs + (args->n_uses - args->n_rows + row) * stride, 1, n);
    kernels->add_scaled(x, sums, 1, n);
}

static const input_row *hidden_of(const expert_group *group) {
    return group->hidden->rows + group->first_hidden;
}

/* The second phase for few uses. A task multiplies one panel of every expert's down, and adds up
 * its columns. */
static void down_and_sum(void *context, size_t task, size_t next, int thread) {
    const experts_args *args = context;
    const int32_t width = args->experts->width, first = (int32_t)task * PANEL;
    float *x = args->experts->x + first, *tile = floats_of(args->tiles, thread);
    for (int32_t g = 0; g < args->n_groups; g++) {
        const expert_group *group = &args->groups[g];
        panel down = down_panel(args, g, first);
        if (g + 1 < args->n_groups)
            down.next = down_panel(args, g + 1, first).data;
        else if (next != NO_TASK)
            down.next = down_panel(args, 0, (int32_t)next * PANEL).data;
        else
            down.next = pool_expected(args->cpu->pool, thread);
        args->cpu->kernels->multiply(tile + (size_t)group->first_use * PANEL, &down,
                                     hidden_of(group), args->gates[g].n_rows);
    }
    for (int32_t r = 0; r < args->n_rows; r++)
        add_outputs(x + (size_t)r * width, MIN(width - first, PANEL), args, r, tile, PANEL);
}

static void sum_row(void *context, size_t row, int thread) {
    (void)thread;
    const experts_args *args = context;
    const int32_t width = args->experts->width;
    for (int32_t first = 0; first < width; first += SUM_COLUMNS)
        add_outputs(args->experts->x + row * width + first, MIN(width - first, SUM_COLUMNS), args,
                    (int32_t)row, args->outputs + first, output_stride(args->experts));
}

/* With many uses, a task that read all of their inputs would be slow. Each expert's down is then a
 * product of its own, which takes the place of its gate, and the sums follow. */
static void run_down(experts_args *args) {
    thread_pool *pool = args->cpu->pool;
    if (!args->outputs) {
        pool_for_ranges(pool, CEIL_DIV(args->experts->width, PANEL), down_and_sum, args);
        return;
    }
    for (int32_t g = 0; g < args->n_groups; g++) {
        const expert_group *group = &args->groups[g];
        product *down = &args->gates[g];
        down->weights = &group->network->down;
        down->rows = hidden_of(group);
        down->out_stride = output_stride(args->experts);
        down->out = args->outputs + group->first_use * down->out_stride;
    }
    products_run(args->cpu, args->gates, args->n_groups, args->tiles);
    pool_for(pool, args->n_rows, sum_row, args);
}

void cpu_experts(cpu_context *cpu, const op *operation) {
    experts_args args;
    if (!prepare(&args, cpu, operation))
        return;
    const matrix first_down = matrix_plane(&args.groups->network->down, args.gates->plane);
    if (!args.outputs)
        products_expect(cpu, &first_down, 1);
    products_share(cpu, args.gates, args.n_groups, gate_up_panel, &args);
    products_expect_next(cpu);
    run_down(&args);
}

/* The baseline: gate and up are written to memory, each use's `stride` floats from the last. */
typedef struct {
    experts_args args;
    float *gates, *ups;
    size_t stride;
} unfused_args;

static void activate_use(void *context, size_t use, int thread) {
    (void)thread;
    const unfused_args *steps = context;
    const experts_args *args = &steps->args;
    const size_t n_routed = args->n_uses - (has_shared(args->experts) ? args->n_rows : 0);
    const input_rows *hidden = use < n_routed ? &args->routed_hidden : &args->shared_hidden;
    float *gates = steps->gates + use * steps->stride;
    const ffn *network = use < n_routed ? &args->experts->routed : &args->experts->shared;
    args->cpu->kernels->activate(gates, steps->ups + use * steps->stride, network->limit,
                                 ROUND_UP(hidden->width, PANEL));
    inputs_set(hidden, args->cpu->kernels, use < n_routed ? use : use - n_routed, 0, gates,
               (int32_t)hidden->width);
}

static void multiply_into(float *out, const unfused_args *steps, bool up) {
    const experts_args *args = &steps->args;
    for (int32_t g = 0; g < args->n_groups; g++) {
        const expert_group *group = &args->groups[g];
        args->gates[g].weights = up ? &group->network->up : &group->network->gate;
        args->gates[g].out = out + group->first_use * steps->stride;
        args->gates[g].out_stride = steps->stride;
    }
    products_run(args->cpu, args->gates, args->n_groups, args->tiles);
}

void cpu_experts_unfused(cpu_context *cpu, const op *operation) {
    const experts_op *experts = &operation->experts;
    unfused_args steps;
    steps.stride =
        ROUND_UP((size_t)MAX(experts->routed.gate.n_out, experts->shared.gate.n_out), PANEL);
    steps.gates = cpu_take_floats(cpu, most_uses(operation) * steps.stride);
    steps.ups = cpu_take_floats(cpu, most_uses(operation) * steps.stride);
    if (!prepare(&steps.args, cpu, operation))
        return;
    multiply_into(steps.gates, &steps, false);
    multiply_into(steps.ups, &steps, true);
    pool_for(cpu->pool, steps.args.n_uses, activate_use, &steps);
    run_down(&steps.args);
}
