#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/os/process.h"
#include "cli/commands.h"
#include "cli/load.h"
#include "server/server.h"
#include "text/request.h"

static atomic_bool stop;

static void note_stop(int signal_number) {
    (void)signal_number;
    stop = true;
}

__attribute__((format(printf, 1, 2))) static void log_line(const char *format, ...) {
    char line[sizeof(gloam_error) + 256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "gloam: %s\n", line);
}

static gloam_status choose_folder(buffer *folder, const options *given, gloam_error *error) {
    if (given->cache_folder && !given->cache_folder[0])
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "--cache-dir is empty; --cache-disk 0 turns the disk cache off");
    if (given->cache_folder)
        buffer_append_text(folder, given->cache_folder);
    else if (!os_cache_folder(folder))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "HOME is not set: give --cache-dir, or --cache-disk 0");
    return buffer_status(folder, error);
}

static gloam_status choose_defaults(order_defaults *defaults, const options *given,
                                    const gloam_model *model, gloam_error *error) {
    conversation talk = {0};
    request_apply_effort(&talk, view_of(given->reasoning_effort));
    *defaults =
        (order_defaults){.tokenizer = model->tokenizer,
                         .format = model->chat_format,
                         .how = sampling_of(given, model),
                         .has_seed = given->seed >= 0,
                         .effort = talk.effort,
                         .clear_thinking = given->keep_reasoning ? CHOICE_OFF : CHOICE_DEFAULT,
                         .reasoning_budget = given->reasoning_budget};
    return given->format ? chat_format_named(&defaults->format, given->format, error) : GLOAM_OK;
}

static gloam_status serve(const options *given, const gloam_model *model, const char *folder,
                          gloam_error *error) {
    server_options wanted = {
        .guard = {given->api_key, given->host, given->other_hosts.items, given->other_hosts.count},
        .port = given->port,
        .max_waiting = given->max_waiting,
        .idle_seconds = given->idle_seconds,
        .disk = {folder, (size_t)(given->disk_gigabytes * 1e9)},
        .log = log_line};
    TRY(choose_defaults(&wanted.defaults, given, model, error));
    load_print_notes(given, model);
    server *listener;
    TRY(server_create(&listener, &wanted, error));
    const engine_options settings = engine_options_of(given);
    engine *runner = NULL;
    gloam_status status = load_engine(&runner, model, settings, error);
    if (status == GLOAM_OK) {
        /* The same signal again ends the program at once. */
        const struct sigaction drain = {.sa_handler = note_stop,
                                        .sa_flags = SA_RESTART | SA_RESETHAND};
        sigaction(SIGTERM, &drain, NULL);
        sigaction(SIGINT, &drain, NULL);
        signal(SIGXFSZ, SIG_IGN); /* a limit on files is one more way for a write to fail */
        status = server_run(listener, model, runner, &settings, &stop, error);
    }
    engine_close(runner);
    server_free(listener);
    return status;
}

gloam_status command_serve(const options *given, gloam_error *error) {
    if (given->api_key && !given->api_key[0])
        return FAIL(error, GLOAM_ERROR_INPUT, "--api-key is empty");
    buffer folder = {0};
    gloam_model *model = NULL;
    gloam_status status =
        given->disk_gigabytes > 0 ? choose_folder(&folder, given, error) : GLOAM_OK;
    if (status == GLOAM_OK)
        status = load_model(&model, given->model, given->draft_model, error);
    if (status == GLOAM_OK)
        status = serve(given, model, folder.data, error);
    model_close(model);
    buffer_free(&folder);
    return status;
}
