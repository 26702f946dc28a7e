/* Linear attention and hyper-connections. */
#include "backend/shaders/operations.h"
#include "base/sizes.h"

void encode_linear(encoding *e) {
    const linear_op *o = &e->op->linear;
    const bool is_prefill = e->op->pass == PASS_PREFILL;
    const linear_arguments arguments = {.at = head_state_of(o->head_dims, o->state.undo_rows),
                                        .n_rows = e->op->n_rows,
                                        .n_heads = o->n_heads,
                                        .head_dims = o->head_dims,
                                        .is_prefill = is_prefill,
                                        .state_width = o->state.width,
                                        .table_length = o->state.table_length,
                                        .undo_rows = o->state.undo_rows,
                                        .decay_bound = o->decay_bound,
                                        .eps = o->norm.eps};
    const int32_t n_threads = COLUMN_LANES * o->head_dims;
    launch_kernel(
        e,
        &(launch){
            KERNEL_run_delta_rule, .constants = {[CONSTANT_UNROLLED] = o->head_dims / COLUMN_LANES},
            ARGUMENTS(arguments),
            BUFFERS(o->state.data, o->inputs[LINEAR_QUERIES], o->inputs[LINEAR_KEYS],
                    o->inputs[LINEAR_VALUES], o->decays, o->taps[LINEAR_QUERIES],
                    o->taps[LINEAR_KEYS], o->taps[LINEAR_VALUES], o->decay_bias, o->rates, o->betas,
                    o->gates, o->norm.weight, o->out, o->places.positions, o->places.tables),
            .shared_bytes = (n_threads + SIMD_LANES) * sizeof(float),
            .n_groups = {o->n_heads, is_prefill ? 1 : e->op->n_rows}, .n_threads = n_threads});
    launch_yield(e);
}

void encode_streams(encoding *e) {
    const streams_op *o = &e->op->streams;
    const int32_t n_rows = e->op->n_rows, n_all = N_STREAMS * o->width;
    const streams_arguments arguments = {.step = o->step,
                                         .width = o->width,
                                         .has_weights = o->weights != NULL,
                                         .n_iterations = o->n_iterations,
                                         .n_threads = launch_threads(o->width, 4, SMALL_GROUP),
                                         .rms_eps = o->rms_eps,
                                         .eps = o->eps};
    if (o->step != STREAMS_KEEP)
        launch_kernel(e,
                      &(launch){KERNEL_step_streams, ARGUMENTS(arguments),
                                BUFFERS(o->streams, o->x, o->mixing),
                                .n_groups = {CEIL_DIV(o->width / 4, ELEMENTWISE_THREADS), n_rows},
                                .n_threads = ELEMENTWISE_THREADS});
    float *products = launch_scratch(e, (size_t)n_rows * N_MIXING);
    const matrix weights = {o->weights, TYPE_F32, n_all, N_MIXING, .n_planes = 1};
    if (o->weights)
        encode_matmul(e, (matmul){&weights, o->streams, products, n_rows, .needs_f32 = true});
    launch_kernel(e, &(launch){KERNEL_mix_streams, ARGUMENTS(arguments),
                               BUFFERS(o->x, o->streams, products, o->bias, o->scales, o->mixing),
                               .shared_bytes = SIMD_LANES * sizeof(float), .n_groups = {n_rows},
                               .n_threads = arguments.n_threads});
}
