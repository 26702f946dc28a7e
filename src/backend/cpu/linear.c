/* Linear attention. A task is one head, of each segment in turn. */
#include "backend/cpu/cpu.h"
#include "ops/states.h"

typedef struct {
    const kernel_set *kernels;
    const op *operation;
    thread_floats scratch;
} linear_args;

static void run_head(void *context, size_t head, int thread) {
    const linear_args *args = context;
    const op *o = args->operation;
    for (int32_t row = 0, n_rows; row < o->n_rows; row += n_rows) {
        n_rows = segment_length(&o->linear.places, row, o->n_rows);
        args->kernels->run_linear_head(o, head, row, n_rows, floats_of(args->scratch, thread));
    }
}

void cpu_linear(cpu_context *cpu, const op *operation) {
    const linear_op *linear = &operation->linear;
    linear_args args = {cpu->kernels, operation,
                        cpu_take_per_thread(cpu, linear_scratch_floats(linear->head_dims))};
    if (cpu->scratch)
        pool_for(cpu->pool, linear->n_heads, run_head, &args);
}
