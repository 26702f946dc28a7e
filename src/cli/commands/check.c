#include "check/check.h"
#include "backend/open.h"
#include "base/sizes.h"
#include "check/model.h"
#include "cli/commands/commands.h"
#include "cli/models/load.h"
#include "cli/terminal/output.h"

/* The line is flushed, so that it survives a kernel that crashes or hangs. */
static void print_line(void *context, const char *line) {
    (void)context;
    puts(line);
    fflush(stdout);
}

static void name_device(const backend *device, const gloam_error *passed_over) {
    if (passed_over->message[0])
        fprintf(stderr, "not on the GPU: %s\n", passed_over->message);
    fprintf(stderr, "checking %s (%s)\n", device->name, device->device);
}

static gloam_status run_on_kernels(check_report *report, const options *args, gloam_error *error) {
    if (args->depths.count || args->kernels.count)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s needs a MODEL",
                    args->depths.count ? "-d" : "--kernel, unlike --variant,");
    const backend_options settings = {.n_threads = args->engine.n_threads};
    gloam_error passed_over = {0};
    backend *device;
    TRY(backend_open(&device, &passed_over, args->engine.backend, &settings, error));
    name_device(device, &passed_over);
    const gloam_status status = args->time ? check_time(report, device, &args->filter, error)
                                           : check_kernels(report, device, &args->filter, error);
    device->close(device);
    return status;
}

static gloam_status run_on_model(check_report *report, const options *args, gloam_error *error) {
    const number_list *depths = &args->depths;
    engine_options settings = engine_options_of(args);
    settings.self_test = NULL; /* A faulty GPU is what the check is looking for. */
    settings.context = CHECK_MODEL_POSITIONS;
    for (size_t i = 0; i < depths->count; i++)
        settings.context = MAX(settings.context, depths->items[i] + args->max_tokens);
    gloam_model *model;
    TRY(load_model(&model, args->model, NULL, &args->engine, error));
    engine *loaded = NULL;
    gloam_status status = load_engine(&loaded, model, settings, error);
    if (status == GLOAM_OK)
        name_device(engine_backend(loaded), &engine_plan_of(loaded)->passed_over);
    if (status == GLOAM_OK && !depths->count)
        status = check_model(report, loaded, model, error);
    for (size_t i = 0; status == GLOAM_OK && i < depths->count; i++)
        status = check_depth(report, loaded, model, depths->items[i], args->max_tokens, error);
    engine_close(loaded);
    model_close(model);
    return status;
}

/* What `bench --profile` prints for the same model and flags. */
static gloam_status time_model(const options *args, gloam_error *error) {
    options timing = *args;
    timing.prompt_lengths = (number_list){{512}, 1};
    timing.generation_lengths = (number_list){{32}, 1};
    timing.sequence_counts = (number_list){{1}, 1};
    timing.depths.count = MAX(timing.depths.count, 1); /* Without -d, this adds a depth of 0. */
    timing.repetitions = 1;
    timing.profile = true;
    return command_bench(&timing, error);
}

gloam_status command_check(const options *args, gloam_error *error) {
    check_report report = {.print = print_line, .verbose = args->verbose};
    TRY(args->model ? run_on_model(&report, args, error) : run_on_kernels(&report, args, error));
    if (args->model || !args->time)
        printf("%zu passed, %zu failed, %zu skipped\n", report.n_passed, report.n_failed,
               report.n_skipped);
    if (report.n_failed)
        return FAIL(error, GLOAM_ERROR_NUMERIC, "%zu of the checks failed", report.n_failed);
    return args->model && args->time ? time_model(args, error) : GLOAM_OK;
}
