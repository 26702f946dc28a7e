#include "cli/commands/serve.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/os/process.h"
#include "base/os/signals.h"
#include "cli/commands/commands.h"
#include "cli/models/catalog.h"
#include "cli/models/load.h"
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

gloam_status serve_cache_folder(buffer *folder, const options *args, gloam_error *error) {
    if (args->cache_folder && !args->cache_folder[0])
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "--cache-dir is empty; --cache-disk 0 turns the disk cache off");
    if (args->cache_folder)
        buffer_append_text(folder, args->cache_folder);
    else if (!os_cache_folder(folder))
        return FAIL(error, GLOAM_ERROR_INPUT,
                    "HOME is not set: give --cache-dir, or --cache-disk 0");
    return buffer_status(folder, error);
}

/* With saving off there is no folder, but gloam 0.1's unencrypted pages are deleted all the same.
 */
static gloam_status prepare_folder(buffer *folder, const options *args, gloam_error *error) {
    if (args->disk_gigabytes > 0)
        return serve_cache_folder(folder, args, error);
    if (serve_cache_folder(folder, args, NULL) == GLOAM_OK &&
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

static gloam_status read_keys(buffer *hashes, const options *args, gloam_error *error) {
    for (size_t i = 0; i < args->api_keys.count; i++)
        TRY(add_keys(hashes, view_of(args->api_keys.items[i]), "--api-key", error));
    if (args->api_key_file)
        TRY(read_key_file(hashes, args->api_key_file, error));
    const char *variable = hashes->length == 0 ? os_environment("GLOAM_API_KEY") : NULL;
    return variable ? add_keys(hashes, view_of(variable), "GLOAM_API_KEY", error) : GLOAM_OK;
}

static parameter_defaults defaults_of(const options *args, const gloam_model *model) {
    conversation chat = {0};
    conversation_set_effort(&chat, view_of(args->reasoning_effort));
    return (parameter_defaults){
        .tokenizer = model->tokenizer,
        .format = args->format ? chat_format_named(args->format) : model->chat_format,
        .how = sampling_of(args, model),
        .has_seed = args->seed >= 0,
        .effort = chat.effort,
        .thinking = strcmp(args->reasoning, "off") == 0 ? CHOICE_OFF : CHOICE_ON,
        .clear_thinking = args->clear_reasoning ? CHOICE_ON : CHOICE_OFF,
        .reasoning_budget = args->reasoning_budget};
}

gloam_status serve_load(loaded_model *loaded, const char *name, const options *args,
                        gloam_error *error) {
    TRY(load_whole_model(&loaded->model, name, args, error));
    loaded->defaults = defaults_of(args, loaded->model);
    if (args->model)
        load_print_notes(args, loaded->model);
    loaded->settings = engine_options_of(args);
    return load_engine(&loaded->engine, loaded->model, loaded->settings, error);
}

static gloam_status load_stored(loaded_model *loaded, const char *id, const void *args,
                                gloam_error *error) {
    buffer path = {0};
    gloam_status status = catalog_gguf(&path, id, error);
    if (status == GLOAM_OK)
        status = serve_load(loaded, path.data, args, error);
    buffer_free(&path);
    return status;
}

static gloam_status serve_stored(server *listener, const options *args, void *unused,
                                 gloam_error *error) {
    (void)unused;
    json_t *ids = json_array();
    const gloam_status status = catalog_list(ids, error);
    const size_t n_models = json_array_size(ids);
    json_decref(ids);
    TRY(status);
    log_line("models on disk: %zu; %s", n_models,
             n_models > 0 ? "each is loaded when a request names it" : "'gloam pull' gets one");
    const model_catalog catalog = {catalog_list, catalog_find, load_stored, args};
    return server_run_catalog(listener, &catalog, os_catch_signals(OS_INTERRUPT | OS_TERMINATE),
                              error);
}

static gloam_status serve_one(server *listener, const options *args, void *unused,
                              gloam_error *error) {
    (void)unused;
    loaded_model loaded = {0};
    gloam_status status = serve_load(&loaded, args->model, args, error);
    if (status == GLOAM_OK)
        status =
            server_run(listener, &loaded, os_catch_signals(OS_INTERRUPT | OS_TERMINATE), error);
    engine_close(loaded.engine);
    model_close(loaded.model);
    return status;
}

static gloam_status serve(server_runner *run, const options *args, ready_hook *on_ready, void *user,
                          const char *folder, const buffer *keys, gloam_error *error) {
    const server_options wanted = {.guard = {(const digest *)(void *)keys->data,
                                             keys->length / sizeof(digest), args->host,
                                             args->other_hosts.items, args->other_hosts.count,
                                             args->origins.items, args->origins.count},
                                   .alias = args->alias,
                                   .port = args->port,
                                   .max_waiting = args->max_waiting,
                                   .idle_seconds = args->idle_seconds,
                                   .disk = {folder, (size_t)(args->disk_gigabytes * 1e9),
                                            (double)args->cache_days * SECONDS_PER_DAY},
                                   .log = log_line,
                                   .on_ready = on_ready,
                                   .user = user};
    server *listener;
    TRY(server_create(&listener, &wanted, error));
    const gloam_status status = run(listener, args, user, error);
    server_free(listener);
    return status;
}

gloam_status serve_with(server_runner *run, const options *args, ready_hook *on_ready, void *user,
                        gloam_error *error) {
    buffer folder = {0}, keys = {0};
    gloam_status status = read_keys(&keys, args, error);
    if (status == GLOAM_OK)
        status = prepare_folder(&folder, args, error);
    if (status == GLOAM_OK)
        status = serve(run, args, on_ready, user, folder.data, &keys, error);
    buffer_free(&folder);
    buffer_free(&keys);
    return status;
}

gloam_status command_serve(const options *args, gloam_error *error) {
    if (!args->model && (args->alias || args->draft_model || args->mmproj))
        return FAIL(error, GLOAM_ERROR_INPUT, "%s is for one model: name it",
                    args->alias    ? "--alias"
                    : args->mmproj ? "--mmproj"
                                   : "--draft-model");
    return serve_with(args->model ? serve_one : serve_stored, args, NULL, NULL, error);
}

gloam_status command_clear_cache(const options *args, gloam_error *error) {
    buffer folder = {0};
    size_t n_bytes = 0;
    gloam_status status = serve_cache_folder(&folder, args, error);
    if (status == GLOAM_OK)
        status = folder_clear(&n_bytes, folder.data, error);
    if (status == GLOAM_OK)
        printf("Deleted %.1f MB of saved pages from %s\n", (double)n_bytes / 1e6, folder.data);
    buffer_free(&folder);
    return status;
}
