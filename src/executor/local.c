/* The executor whose one worker holds the whole model. */
#include <stdlib.h>

#include "executor/executor.h"
#include "executor/passes.h"

typedef struct {
    executor base;
    stage_summary summary;
} local_executor;

static gloam_status apply(cache_storage *storage, cache_command command, gloam_error *error) {
    return worker_apply(((executor *)storage)->worker, command, error);
}

static gloam_status load(executor *self, gloam_error *error) {
    return worker_load(self->worker, error);
}

static gloam_status start(executor *self, batch *current, gloam_error *error) {
    if (pass_is_mixed(current))
        return pass_start_mixed(self->worker, current, error);
    for (pass_kind pass = PASS_DECODE; pass <= PASS_PREFILL; pass++)
        if (current->n_rows[pass] > 0)
            TRY(pass_start(self->worker, current, pass, error));
    return GLOAM_OK;
}

static gloam_status finish(executor *self, batch *current, gloam_error *error) {
    return pass_finish(self->worker, current, error);
}

static gloam_status status(executor *self, gloam_error *error) {
    (void)self, (void)error;
    return GLOAM_OK;
}

static void close_executor(executor *self) {
    worker_close(self->worker);
    free(self);
}

gloam_status local_executor_open(executor **opened, const gloam_model *model,
                                 const engine_options *options, gloam_error *error) {
    worker *only;
    TRY(worker_create(&only, model, options, error));
    local_executor *self = malloc(sizeof *self);
    if (!self) {
        worker_close(only);
        return FAIL_MEMORY(error);
    }
    self->summary = worker_summary(only);
    self->base = (executor){.storage = {self->summary.cache_sizes, apply},
                            .worker = only,
                            .stages = &self->summary,
                            .load = load,
                            .start = start,
                            .finish = finish,
                            .status = status,
                            .close = close_executor};
    *opened = &self->base;
    return GLOAM_OK;
}
