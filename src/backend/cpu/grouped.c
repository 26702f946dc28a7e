/* Grouped-query attention: the heads of a group share its keys and values. */
#include "backend/cpu/products.h"
#include "backend/cpu/softmax.h"
#include "ops/formulas.h"

#include <string.h>

typedef struct {
    const grouped_op *grouped;
    float *queries; /* [n_rows, n_heads, head_dims] */
    thread_floats spare;
} grouped_args;

static void prepare_row(void *context, size_t row, int thread) {
    const grouped_args *args = context;
    const grouped_op *grouped = args->grouped;
    float *turns = floats_of(args->spare, thread), *entry = turns + grouped->head_dims;
    rope_turns(turns, grouped->rope, grouped->places.positions[row]);
    if (grouped->keys.in) {
        grouped_entry(entry, grouped, (int32_t)row, turns);
        cache_store(&grouped->cache, &grouped->places, (int32_t)row, entry);
    }
    if (!grouped->queries.in)
        return;
    const int32_t width = grouped->n_heads * grouped->head_dims;
    float *queries = args->queries + row * width;
    grouped_queries(queries, grouped, (int32_t)row, turns);
    /* Rotating the queries, and the results back, is far less work than rotating each cache row. */
    if (grouped->cache.rotated)
        hadamard_apply(queries, width);
}

static void finish_head(void *context, size_t row, size_t head, float *values) {
    const grouped_op *grouped = ((const grouped_args *)context)->grouped;
    if (grouped->cache.rotated)
        hadamard_apply(values, grouped->head_dims);
    memcpy(grouped->out + (row * grouped->n_heads + head) * grouped->head_dims, values,
           grouped->head_dims * sizeof *values);
}

void cpu_grouped(cpu_context *cpu, const op *operation) {
    const grouped_op *grouped = &operation->grouped;
    const size_t n_rows = operation->n_rows, n = grouped->head_dims;
    grouped_args args = {.grouped = grouped};
    args.queries = cpu_take_floats(cpu, n_rows * grouped->n_heads * n);
    args.spare = cpu_take_per_thread(cpu, n + grouped->cache.width);
    softmax_args softmax = {.cache = &grouped->cache,
                            .places = &grouped->places,
                            .n_rows = n_rows,
                            .n_groups = grouped->n_groups,
                            .n_heads = grouped->n_heads / grouped->n_groups,
                            .widths = {grouped->head_dims, grouped->head_dims},
                            .pass = operation->pass,
                            .scale = grouped->scale,
                            .queries = args.queries,
                            .finish = finish_head,
                            .context = &args};
    softmax_plan(&softmax, cpu);
    if (!cpu->scratch)
        return;
    pool_for(cpu->pool, n_rows, prepare_row, &args);
    products_expect_next(cpu);
    if (grouped->queries.in)
        softmax_run(&softmax);
}
