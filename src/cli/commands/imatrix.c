#include "base/os/file.h"
#include "base/sizes.h"
#include "cli/commands/commands.h"
#include "cli/models/load.h"
#include "cli/terminal/input.h"
#include "cli/terminal/long_task.h"
#include "convert/convert.h"

typedef struct {
    buffer text;
    gloam_model *model;
    token_list tokens;
    engine *engine;
} imatrix_inputs;

static gloam_status collect(imatrix_inputs *c, const options *args, gloam_error *error) {
    TRY(input_read_file(&c->text, args->file, error));
    TRY(load_model(&c->model, args->model, NULL, &args->engine, error));
    TRY(convert_check_target(args->output, c->model->file, error));
    TRY(os_check_room(args->output, 1, error));
    TRY(tokenizer_encode_windows(&c->tokens, c->model->tokenizer, view_of_buffer(&c->text),
                                 (size_t)args->engine.context, error));
    if (c->tokens.count == 0)
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is empty", args->file);

    calibration text = {.tokens = c->tokens.ids,
                        .window = MIN(c->tokens.count, (size_t)args->engine.context),
                        .dataset = os_file_name(args->file)};
    text.n_windows = c->tokens.count / text.window;
    if (args->max_windows > 0)
        text.n_windows = MIN(text.n_windows, (size_t)args->max_windows);
    const engine_options settings = {.backend = "cpu",
                                     .n_threads = args->engine.n_threads,
                                     .context = (int32_t)text.window,
                                     .draft = c->model->config.has_mtp};
    TRY(load_engine(&c->engine, c->model, settings, error));

    long_task task;
    text.progress = long_task_begin(&task, "Collecting");
    const gloam_status status = importance_collect(args->output, c->engine, c->model, &text, error);
    long_task_end(&task);
    if (status == GLOAM_OK)
        puts(args->output);
    return status;
}

gloam_status command_imatrix(const options *args, gloam_error *error) {
    imatrix_inputs c = {0};
    const gloam_status status = collect(&c, args, error);
    engine_close(c.engine);
    token_list_free(&c.tokens);
    model_close(c.model);
    buffer_free(&c.text);
    return status;
}
