/* The experts, in two phases: gate, up and SiLU into the input of down; then down and the sum.
 *
 * A use is one row's passage through one expert, the shared one included. Uses are numbered expert
 * by expert, so an expert is read once however many rows chose it, and never if none did. */
#include "backend/cpu/products.h"

#include <string.h>

/* An expert that is in use. */
typedef struct {
    const ffn *network;
    const input_rows *hidden; /* of all the network's experts */
    int32_t first_hidden, first_use;
} expert_group;

typedef struct {
    const workshop *shop;
    const experts_op *experts;
    int32_t n_rows, n_groups, n_uses;
    expert_group *groups;
    product *gates;     /* for each group */
    input_row *inputs;  /* for each use */
    int32_t *slot_uses; /* for each slot that is on; the shared expert's uses are the last */
    input_rows normed, routed_hidden, shared_hidden;
    thread_floats tiles;
} experts_job;

static bool has_shared(const experts_op *experts) {
    return experts->shared.gate.data != NULL;
}

static size_t most_groups(const experts_op *experts) {
    return (size_t)experts->routed.gate.n_planes + 1;
}

static size_t most_uses(const op *operation) {
    return (size_t)operation->n_rows * (operation->experts.routes.n_slots + 1);
}

static void plan_network(experts_job *job, input_rows *hidden, workshop *shop, const ffn *network,
                         size_t n_uses) {
    if (n_uses == 0 || network->gate.n_out == 0)
        return;
    inputs_serve(&job->normed, &network->gate);
    inputs_serve(&job->normed, &network->up);
    *hidden = (input_rows){.n_rows = n_uses, .width = network->gate.n_out};
    inputs_serve(hidden, &network->down);
    inputs_plan(hidden, shop);
}

static void add_group(experts_job *job, const ffn *network, const input_rows *hidden, int32_t plane,
                      int32_t n_uses) {
    const int32_t first = job->n_uses;
    job->groups[job->n_groups] =
        (expert_group){network, hidden, hidden == &job->routed_hidden ? first : 0, first};
    job->gates[job->n_groups++] = (product){
        .weights = &network->gate, .plane = plane, .rows = job->inputs + first, .n_rows = n_uses};
    job->n_uses += n_uses;
}

static void group_rows(experts_job *job) {
    const experts_op *experts = job->experts;
    const int32_t n_slots = experts->routes.n_slots, *chosen = experts->routes.experts;
    int32_t counts[MAX_EXPERTS] = {0}, next_use[MAX_EXPERTS];
    for (int32_t slot = 0; slot < job->n_rows * n_slots; slot++)
        if (chosen[slot] != NO_EXPERT)
            counts[chosen[slot]]++;
    for (int32_t e = 0; e < MAX_EXPERTS; e++) {
        next_use[e] = job->n_uses;
        if (counts[e] > 0)
            add_group(job, &experts->routed, &job->routed_hidden, e, counts[e]);
    }
    for (int32_t slot = 0; slot < job->n_rows * n_slots; slot++)
        if (chosen[slot] != NO_EXPERT) {
            job->slot_uses[slot] = next_use[chosen[slot]]++;
            job->inputs[job->slot_uses[slot]] = job->normed.rows[slot / n_slots];
        }
    if (has_shared(experts)) {
        memcpy(job->inputs + job->n_uses, job->normed.rows, job->n_rows * sizeof *job->inputs);
        add_group(job, &experts->shared, &job->shared_hidden, 0, job->n_rows);
    }
}

/* False if there is nothing to run. */
static bool prepare(experts_job *job, workshop *shop, const op *operation) {
    const experts_op *experts = &operation->experts;
    const size_t n_rows = operation->n_rows, n_routed = n_rows * experts->routes.n_slots;
    *job = (experts_job){.shop = shop,
                         .experts = experts,
                         .n_rows = operation->n_rows,
                         .normed = {.n_rows = n_rows, .width = experts->width}};
    plan_network(job, &job->routed_hidden, shop, &experts->routed, n_routed);
    plan_network(job, &job->shared_hidden, shop, &experts->shared, n_rows);
    inputs_prepare(&job->normed, shop, experts->x, experts->norm);
    job->groups = cpu_take(shop, most_groups(experts), sizeof(expert_group));
    job->gates = cpu_take(shop, most_groups(experts), sizeof(product));
    job->inputs = cpu_take(shop, most_uses(operation), sizeof(input_row));
    job->slot_uses = cpu_take(shop, n_routed, sizeof(int32_t));
    /* A row may name an expert in every slot, and then both its gate and its up need that many. */
    job->tiles = cpu_take_per_thread(shop, 2 * most_uses(operation) * PANEL);
    if (shop->scratch)
        group_rows(job);
    return job->n_groups > 0;
}

/* The first phase, for one panel of one expert's gate and up. */
static void raise_panel(void *context, const panel_turn *turn) {
    const experts_job *job = context;
    const kernel_set *kernels = job->shop->kernels;
    const product *p = turn->of;
    const expert_group *group = &job->groups[p - job->gates];
    const size_t n_values = (size_t)p->n_rows * PANEL;
    float *gates = floats_of(job->tiles, turn->thread), *ups = gates + n_values;

    panel gate = panel_at(&group->network->gate, p->plane, turn->first);
    panel up = panel_at(&group->network->up, p->plane, turn->first);
    gate.next = up.data;
    up.next = panel_after(turn);
    kernels->multiply(gates, &gate, p->rows, p->n_rows);
    kernels->multiply(ups, &up, p->rows, p->n_rows);
    kernels->activate(gates, ups, n_values);
    for (size_t r = 0; r < (size_t)p->n_rows; r++)
        inputs_set(group->hidden, kernels, group->first_hidden + r, turn->first, gates + r * PANEL,
                   gate.n_out);
}

static panel down_panel(const experts_job *job, int32_t group, int32_t first) {
    return panel_at(&job->groups[group].network->down, job->gates[group].plane, first);
}

/* Adds one row's uses, whose outputs are rows of `tile`, to `n` columns of x. */
static void add_outputs(float *x, int32_t n, const experts_job *job, int32_t row,
                        const float *tile) {
    const kernel_set *kernels = job->shop->kernels;
    const routing *routes = &job->experts->routes;
    float sums[PANEL] = {0};
    for (int32_t slot = row * routes->n_slots; slot < (row + 1) * routes->n_slots; slot++)
        if (routes->experts[slot] != NO_EXPERT)
            kernels->add_scaled(sums, tile + (size_t)job->slot_uses[slot] * PANEL,
                                routes->weights[slot], n);
    if (has_shared(job->experts))
        kernels->add_scaled(sums, tile + (size_t)(job->n_uses - job->n_rows + row) * PANEL, 1, n);
    kernels->add_scaled(x, sums, 1, n);
}

/* The second phase, for one panel of every expert's down. */
static void lower_panel(void *context, const panel_turn *turn) {
    const experts_job *job = context;
    const size_t width = job->experts->width;
    float *tile = floats_of(job->tiles, turn->thread);
    for (int32_t g = 0; g < job->n_groups; g++) {
        const expert_group *group = &job->groups[g];
        panel down = down_panel(job, g, turn->first);
        down.next =
            g + 1 < job->n_groups ? down_panel(job, g + 1, turn->first).data : panel_after(turn);
        job->shop->kernels->multiply(tile + (size_t)group->first_use * PANEL, &down,
                                     group->hidden->rows + group->first_hidden,
                                     job->gates[g].n_rows);
    }
    const int32_t n = MIN(job->experts->width - turn->first, PANEL);
    for (int32_t r = 0; r < job->n_rows; r++)
        add_outputs(job->experts->x + r * width + turn->first, n, job, r, tile);
}

static void lower(experts_job *job) {
    /* The first expert's down stands for them all, with their work. */
    const product all = {.weights = &job->groups[0].network->down,
                         .plane = job->gates[0].plane,
                         .n_rows = job->n_uses};
    products_share(job->shop, &all, 1, lower_panel, job);
}

void cpu_experts(workshop *shop, const op *operation) {
    experts_job job;
    if (!prepare(&job, shop, operation))
        return;
    products_share(shop, job.gates, job.n_groups, raise_panel, &job);
    lower(&job);
}

/* The baseline: gate and up are written to memory, each use's `stride` floats from the last. */
typedef struct {
    experts_job job;
    float *gates, *ups;
    size_t stride;
} unfused_job;

static void activate_use(void *context, size_t use, int thread) {
    (void)thread;
    const unfused_job *steps = context;
    const experts_job *job = &steps->job;
    const size_t n_routed = job->n_uses - (has_shared(job->experts) ? job->n_rows : 0);
    const input_rows *hidden = use < n_routed ? &job->routed_hidden : &job->shared_hidden;
    float *gates = steps->gates + use * steps->stride;
    job->shop->kernels->activate(gates, steps->ups + use * steps->stride,
                                 ROUND_UP(hidden->width, PANEL));
    inputs_set(hidden, job->shop->kernels, use < n_routed ? use : use - n_routed, 0, gates,
               (int32_t)hidden->width);
}

static void multiply_into(float *out, const unfused_job *steps, bool up) {
    const experts_job *job = &steps->job;
    for (int32_t g = 0; g < job->n_groups; g++) {
        const expert_group *group = &job->groups[g];
        job->gates[g].weights = up ? &group->network->up : &group->network->gate;
        job->gates[g].out = out + group->first_use * steps->stride;
        job->gates[g].out_stride = steps->stride;
    }
    products_run(job->shop, job->gates, job->n_groups, job->tiles);
}

void cpu_experts_unfused(workshop *shop, const op *operation) {
    const experts_op *experts = &operation->experts;
    unfused_job steps;
    steps.stride =
        ROUND_UP((size_t)MAX(experts->routed.gate.n_out, experts->shared.gate.n_out), PANEL);
    steps.gates = cpu_take_floats(shop, most_uses(operation) * steps.stride);
    steps.ups = cpu_take_floats(shop, most_uses(operation) * steps.stride);
    if (!prepare(&steps.job, shop, operation))
        return;
    multiply_into(steps.gates, &steps, false);
    multiply_into(steps.ups, &steps, true);
    pool_for(shop->pool, steps.job.n_uses, activate_use, &steps);
    lower(&steps.job);
}
