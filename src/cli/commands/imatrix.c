#include "base/os/file.h"
#include "base/sizes.h"
#include "cli/commands/commands.h"
#include "cli/models/load.h"
#include "cli/terminal/input.h"
#include "cli/terminal/long_job.h"
#include "convert/convert.h"

typedef struct {
    buffer text;
    gloam_model *model;
    token_list tokens;
    engine *engine;
} collection;

static gloam_status collect(collection *c, const options *given, gloam_error *error) {
    TRY(input_read_file(&c->text, given->file, error));
    TRY(load_model(&c->model, given->model, NULL, &given->engine, error));
    TRY(convert_check_target(given->output, c->model->file, error));
    TRY(os_check_room(given->output, 1, error));
    TRY(tokenizer_encode_windows(&c->tokens, c->model->tokenizer, view_of_buffer(&c->text),
                                 (size_t)given->engine.context, error));
    if (c->tokens.count == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is empty", given->file);

    const char *slash = strrchr(given->file, '/');
    calibration text = {.tokens = c->tokens.ids,
                        .window = MIN(c->tokens.count, (size_t)given->engine.context),
                        .dataset = slash ? slash + 1 : given->file};
    text.n_windows = c->tokens.count / text.window;
    if (given->max_windows > 0)
        text.n_windows = MIN(text.n_windows, (size_t)given->max_windows);
    const engine_options settings = {.backend = "cpu",
                                     .n_threads = given->engine.n_threads,
                                     .context = (int32_t)text.window,
                                     .draft = c->model->config.has_mtp};
    TRY(load_engine(&c->engine, c->model, settings, error));

    long_job job;
    text.progress = long_job_begin(&job, "Collecting");
    const gloam_status status =
        importance_collect(given->output, c->engine, c->model, &text, error);
    long_job_end(&job);
    if (status == GLOAM_OK)
        puts(given->output);
    return status;
}

gloam_status command_imatrix(const options *given, gloam_error *error) {
    collection c = {0};
    const gloam_status status = collect(&c, given, error);
    engine_close(c.engine);
    token_list_free(&c.tokens);
    model_close(c.model);
    buffer_free(&c.text);
    return status;
}
