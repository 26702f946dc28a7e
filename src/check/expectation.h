/* What a sound kernel should give: the reference's result, and how far rounding may move it.
 *
 * That distance depends on the data. An outlier coarsens the 8-bit scale of its 31 neighbours, and
 * a product whose terms cancel keeps their errors. So it is measured: the reference runs again with
 * the back end's rounding simulated, and each output row notes how far it moved. */
#ifndef GLOAM_CHECK_EXPECTATION_H
#define GLOAM_CHECK_EXPECTATION_H

#include "check/op_data.h"

typedef struct {
    const op_data *start;
    simulation rounding;
    op_data result;
    /* Only the rows that row_is_sampled names have results. The cache has all. */
    int32_t row_stride;
    int32_t n_samples;
    double *spreads; /* [outputs that are floats, n_rows]: the largest L2 distance of any sample. */
} expectation;

static inline bool row_is_sampled(const op *o, int32_t row_stride, int32_t row) {
    return row % row_stride == 0 || row == o->n_rows - 1;
}

/* Returns the rounding that a back end is allowed in this operation. */
simulation rounding_of(const backend *, const op *);

/* Returns a stride between checked rows that keeps the reference within `max_flops`. */
int32_t row_stride_for(const op *, double max_flops);

/* Runs the reference on a host operation, which must outlive the expectation. The caller closes it,
 * after a failure too. Threads may work on different expectations at once. */
gloam_status expectation_open(expectation *, const op_data *start, simulation rounding,
                              int32_t row_stride, gloam_error *);
void expectation_close(expectation *);

/* Takes one more sample of the rounding. In the first, 8-bit inputs round exactly as on the CPU. */
gloam_status expectation_sample(expectation *, gloam_error *);

#endif
