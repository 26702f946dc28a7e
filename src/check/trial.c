#include "check/trial.h"

#include "backend/cost.h"
#include "backend/program.h"
#include "check/judge.h"

gloam_status trial_run(const mirror *m, const variant *chosen, bool replayed, gloam_error *error) {
    backend *device = m->home;
    op operation = m->op;
    operation.variant = chosen;
    program one = {.ops = &operation, .n_ops = 1, .capacity = 1, .replayed = replayed};
    TRY(device->reserve(device, program_scratch_bytes(&one, device), error));
    device->run(device, &one, NULL);
    const gloam_status status = device->finish(device, error);
    program_clear(&one, device);
    return status;
}

static gloam_status run_on(backend *ref, mirror view, gloam_error *error) {
    view.home = ref;
    TRY(selector_choose(&view.op, &(selector){.backend = ref}, error));
    return trial_run(&view, view.op.variant, false, error);
}

static gloam_status run_sampled_rows(backend *ref, const mirror *whole, int32_t row_stride,
                                     gloam_error *error) {
    if (row_stride == 1)
        return run_on(ref, *whole, error);
    mirror store_only = *whole;
    if (whole->op.kind == OP_INDEX)
        store_only.op.index.queries = NULL;
    if (whole->op.kind == OP_ATTEND)
        store_only.op.attend.queries = NULL;
    if (whole->op.kind == OP_GROUPED)
        store_only.op.grouped.queries.in = NULL;
    if (op_cache(&whole->op))
        TRY(run_on(ref, store_only, error));
    for (int32_t r = 0; r < whole->op.n_rows; r++)
        if (row_is_sampled(&whole->op, row_stride, r))
            TRY(run_on(ref, mirror_row(whole, r), error));
    return GLOAM_OK;
}

gloam_status trial_reference(mirror *expected, int32_t *row_stride, const mirror *start,
                             double max_flops, gloam_error *error) {
    const row_places *places = op_places(&start->op);
    const double flops = cost_of_op(&start->op, places ? places->max_length : 0).flops;
    /* Odd, so that the rows fall in different places of a kernel's tiles. */
    *row_stride = flops <= max_flops ? 1 : ((int32_t)(flops / max_flops) + 1) | 1;
    TRY(mirror_clone(expected, NULL, start, BUFFER_WRITTEN, error));
    backend *ref;
    TRY(ref_open(&ref, &(backend_options){0}, error));
    const gloam_status status = run_sampled_rows(ref, expected, *row_stride, error);
    ref->close(ref);
    return status;
}
