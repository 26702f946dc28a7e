#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/os/process.h"
#include "base/os/signals.h"
#include "cli/commands/commands.h"
#include "cli/models/load.h"
#include "server/server.h"
#include "text/file.h"
#include "text/utf8.h"

enum { MAX_KEY_FILE_BYTES = 1 << 20, SECONDS_PER_DAY = 86400 };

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

/* With saving off there is no folder, but gloam 0.1's unencrypted pages are deleted all the same.
 */
static gloam_status prepare_folder(buffer *folder, const options *given, gloam_error *error) {
    if (given->disk_gigabytes > 0)
        return choose_folder(folder, given, error);
    if (choose_folder(folder, given, NULL) == GLOAM_OK &&
        folder_delete_unencrypted(folder->data, error) != GLOAM_OK)
        log_line("warning: %s", error->message);
    buffer_free(folder);
    return GLOAM_OK;
}

/* A source of keys that holds none is a mistake, which must not leave the server open. */
static gloam_status add_keys(buffer *hashes, text_view lines, const char *source,
                             gloam_error *error) {
    const size_t length_before = hashes->length;
    while (lines.length > 0) {
        const size_t end = view_find(lines, "\n");
        const text_view key = utf8_strip((text_view){lines.bytes, end});
        const digest hash = guard_hash_key(key);
        if (key.length > 0)
            buffer_append(hashes, &hash, sizeof hash);
        lines = view_from(lines, end + (end < lines.length));
    }
    TRY(buffer_status(hashes, error));
    return hashes->length > length_before ? GLOAM_OK
                                          : FAIL(error, GLOAM_ERROR_INPUT, "%s is empty", source);
}

/* Comments are blanked, so that a line such as "# Alice" does not become a key. */
static gloam_status read_key_file(buffer *hashes, const char *path, gloam_error *error) {
    buffer text = {0};
    gloam_status status = text_read_file(&text, path, MAX_KEY_FILE_BYTES, error);
    for (size_t i = 0; status == GLOAM_OK && i < text.length; i++) {
        i += strspn(text.data + i, " \t");
        const size_t length = strcspn(text.data + i, "\n");
        if (text.data[i] == '#')
            memset(text.data + i, ' ', length);
        i += length;
    }
    if (status == GLOAM_OK)
        status = add_keys(hashes, view_of_buffer(&text), path, error);
    buffer_free(&text);
    return status;
}

static gloam_status read_keys(buffer *hashes, const options *given, gloam_error *error) {
    for (size_t i = 0; i < given->api_keys.count; i++)
        TRY(add_keys(hashes, view_of(given->api_keys.items[i]), "--api-key", error));
    if (given->api_key_file)
        TRY(read_key_file(hashes, given->api_key_file, error));
    const char *variable = hashes->length == 0 ? os_environment("GLOAM_API_KEY") : NULL;
    return variable ? add_keys(hashes, view_of(variable), "GLOAM_API_KEY", error) : GLOAM_OK;
}

static gloam_status choose_defaults(parameter_defaults *defaults, const options *given,
                                    const gloam_model *model, gloam_error *error) {
    conversation talk = {0};
    conversation_set_effort(&talk, view_of(given->reasoning_effort));
    *defaults = (parameter_defaults){
        .tokenizer = model->tokenizer,
        .format = model->chat_format,
        .how = sampling_of(given, model),
        .has_seed = given->seed >= 0,
        .effort = talk.effort,
        .thinking = strcmp(given->reasoning, "off") == 0 ? CHOICE_OFF : CHOICE_ON,
        .clear_thinking = given->clear_reasoning ? CHOICE_ON : CHOICE_OFF,
        .reasoning_budget = given->reasoning_budget};
    return given->format ? chat_format_named(&defaults->format, given->format, error) : GLOAM_OK;
}

static gloam_status serve(const options *given, const gloam_model *model, const char *folder,
                          const buffer *keys, gloam_error *error) {
    server_options wanted = {.guard = {(const digest *)(void *)keys->data,
                                       keys->length / sizeof(digest), given->host,
                                       given->other_hosts.items, given->other_hosts.count,
                                       given->origins.items, given->origins.count},
                             .alias = given->alias,
                             .port = given->port,
                             .max_waiting = given->max_waiting,
                             .idle_seconds = given->idle_seconds,
                             .disk = {folder, (size_t)(given->disk_gigabytes * 1e9),
                                      (double)given->cache_days * SECONDS_PER_DAY},
                             .log = log_line};
    TRY(choose_defaults(&wanted.defaults, given, model, error));
    load_print_notes(given, model);
    server *listener;
    TRY(server_create(&listener, &wanted, error));
    const engine_options settings = engine_options_of(given);
    engine *runner = NULL;
    gloam_status status = load_engine(&runner, model, settings, error);
    if (status == GLOAM_OK) {
        os_ignore_write_signals();
        const atomic_bool *stop = os_catch_signals(OS_INTERRUPT | OS_TERMINATE);
        status = server_run(listener, model, runner, &settings, stop, error);
    }
    engine_close(runner);
    server_free(listener);
    return status;
}

gloam_status command_serve(const options *given, gloam_error *error) {
    buffer folder = {0}, keys = {0};
    gloam_model *model = NULL;
    gloam_status status = read_keys(&keys, given, error);
    if (status == GLOAM_OK)
        status = prepare_folder(&folder, given, error);
    if (status == GLOAM_OK)
        status = load_model(&model, given->model, given->draft_model, &given->engine, error);
    if (status == GLOAM_OK)
        status = serve(given, model, folder.data, &keys, error);
    model_close(model);
    buffer_free(&folder);
    buffer_free(&keys);
    return status;
}

gloam_status command_clear_cache(const options *given, gloam_error *error) {
    buffer folder = {0};
    size_t n_bytes = 0;
    gloam_status status = choose_folder(&folder, given, error);
    if (status == GLOAM_OK)
        status = folder_clear(&n_bytes, folder.data, error);
    if (status == GLOAM_OK)
        printf("Deleted %.1f MB of saved pages from %s\n", (double)n_bytes / 1e6, folder.data);
    buffer_free(&folder);
    return status;
}
