#include "check/expectation.h"

#include <stdlib.h>

simulation rounding_of(const backend *device, const op *o) {
    return (simulation){.int8 = device->int8_ops >> o->kind & 1};
}

int32_t row_stride_for(const op *o, double max_flops) {
    if (op_layout_of(o, (op_extent){0}).state) /* Each row needs those before it. */
        return 1;
    const row_places *places = op_places(o);
    const double flops = cost_of_op(o, places ? places->max_length : 0).flops;
    /* It is odd, so that the rows fall in different places of a kernel's tiles. */
    return flops <= max_flops ? 1 : ((int32_t)(flops / max_flops) + 1) | 1;
}

static gloam_status run_reference(op_data *result, const expectation *e, simulation how,
                                  gloam_error *error) {
    TRY(op_data_clone(result, NULL, e->start, BUFFER_WRITTEN, error));
    if (e->row_stride == 1)
        return op_run_reference(&result->op, &how, error);
    if (op_cache(&result->op)) {
        op store_only = result->op;
        const buffer_list main_inputs = op_data_buffers(result, BUFFER_MAIN);
        for (size_t i = 0; i < main_inputs.count; i++)
            buffer_point(&store_only, &main_inputs.at[i], NULL);
        TRY(op_run_reference(&store_only, &how, error));
    }
    for (int32_t r = 0; r < result->op.n_rows; r++) {
        if (!row_is_sampled(&result->op, e->row_stride, r))
            continue;
        const op_data row = op_data_row(result, r);
        TRY(op_run_reference(&row.op, &how, error));
    }
    return GLOAM_OK;
}

gloam_status expectation_open(expectation *e, const op_data *start, simulation rounding,
                              int32_t row_stride, gloam_error *error) {
    *e = (expectation){.start = start, .rounding = rounding, .row_stride = row_stride};
    if (!(e->spreads = calloc((size_t)MAX_BUFFERS * start->op.n_rows, sizeof *e->spreads)))
        return FAIL_MEMORY(error);
    return run_reference(&e->result, e, (simulation){.keeps_cache = rounding.keeps_cache}, error);
}

void expectation_close(expectation *e) {
    op_data_close(&e->result);
    free(e->spreads);
    *e = (expectation){0};
}

/* Values that are not finite do not count towards the distance. */
static double distance(const float *a, const float *b, size_t n) {
    double squares = 0;
    for (size_t i = 0; i < n; i++) {
        const double difference = (double)a[i] - b[i];
        squares += isfinite(difference) ? difference * difference : 0;
    }
    return sqrt(squares);
}

gloam_status expectation_sample(expectation *e, gloam_error *error) {
    simulation how = e->rounding;
    how.int8_noise = e->n_samples > 0;
    how.noise = ++e->n_samples;
    op_data sample = {0};
    const gloam_status status = run_reference(&sample, e, how, error);
    const buffer_list outputs = op_data_buffers(e->start, BUFFER_WRITTEN | BUFFER_FLOATS);
    double *spread = e->spreads;
    for (const op_buffer *b = outputs.at; status == GLOAM_OK && b < outputs.at + outputs.count; b++)
        for (int32_t r = 0; r < sample.op.n_rows; r++, spread++)
            *spread = fmax(*spread,
                           distance(buffer_row(&sample.op, b, r), buffer_row(&e->result.op, b, r),
                                    b->row_bytes / sizeof(float)));
    op_data_close(&sample);
    return status;
}
