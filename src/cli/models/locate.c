#include "cli/models/locate.h"

#include <ctype.h>

#include "backend/open.h"
#include "base/os/memory.h"
#include "base/os/terminal.h"
#include "base/sizes.h"
#include "cli/arguments/suggest.h"
#include "cli/models/converted.h"
#include "cli/models/demo.h"
#include "cli/terminal/long_task.h"
#include "hub/hub.h"

static void log_line(const char *message) {
    /* On a terminal, the line replaces the progress bar. */
    fprintf(stderr, "%sgloam: %s\n", os_is_terminal(stderr) ? "\r\033[K" : "", message);
}

static size_t within_cap(size_t bytes, size_t cap) {
    return cap > 0 ? MIN(bytes, cap) : bytes;
}

static gloam_status measure(free_memory *memory, const void *machine, gloam_error *error) {
    const engine_options *limits = machine;
    backend *device;
    TRY(backend_open(&device, NULL, limits->backend, &(backend_options){.n_threads = 1}, error));
    *memory = (free_memory){.host_bytes = within_cap(os_free_bytes(), limits->ram_bytes)};
    if (!device->host_memory)
        memory->gpu_bytes = within_cap(device->free_bytes(device), limits->vram_bytes);
    if (device->most_allocation_bytes > 0)
        *memory = (free_memory){.gpu_bytes = MIN(memory->gpu_bytes, memory->host_bytes)};
    device->close(device);
    return GLOAM_OK;
}

/* The ranks of a cluster must agree on a quant, so none of them chooses by its own machine. */
static hub_options fitted_to(const engine_options *limits) {
    return (hub_options){.measure = limits->open_executor ? NULL : measure, .machine = limits};
}

static gloam_status status_of(const located_model *found, gloam_error *error) {
    return found->title.failed || found->mix.failed ? FAIL_MEMORY(error)
                                                    : buffer_status(&found->path, error);
}

static gloam_status locate_on_hub(located_model *found, const char *text, hub_options how,
                                  gloam_error *error) {
    hub_name name;
    hub_settings settings;
    TRY(hub_parse_name(&name, text, error));
    TRY(hub_settings_read(&settings, error));
    long_task task;
    how.progress = long_task_begin(&task, "Downloading");
    how.log = log_line;
    const gloam_status status = hub_locate(&found->path, &name, &settings, &how, error);
    long_task_end(&task);
    TRY(status);
    buffer_append_text(&found->title, strchr(name.repository, '/') + 1);
    for (const char *c = name.quant; *c; c++)
        buffer_format(&found->mix, "%c", toupper((unsigned char)*c));
    return status_of(found, error);
}

gloam_status locate_newest(located_model *found, const char *name, const engine_options *limits,
                           gloam_error *error) {
    hub_options how = fitted_to(limits);
    how.wants_newest = true;
    return locate_on_hub(found, name, how, error);
}

/* A path that does not exist may be a mistyped short name, which is then suggested. */
static gloam_status check_exists(const char *name, gloam_error *error) {
    if (strcmp(name, DEMO_MODEL) == 0 || os_path_info(name).kind != OS_MISSING)
        return GLOAM_OK;
    suggestion s = {.typed = view_of(name)};
    suggestion_consider(&s, DEMO_MODEL);
    for (size_t i = 0; hub_short_name(i); i++)
        suggestion_consider(&s, hub_short_name(i));
    if (s.nearest.length && !view_ends_with(s.typed, view_of(".gguf")))
        return suggestion_fail(&s, "model", error);
    return FAIL(
        error, GLOAM_ERROR_IO,
        "cannot open %s: No such file or directory; a model on Hugging Face is named hf:OWNER/REPO",
        name);
}

static gloam_status locate(located_model *found, const char *name, hub_options how,
                           gloam_error *error) {
    if (hub_is_name(name) && !os_exists(name))
        return locate_on_hub(found, name, how, error);
    TRY(check_exists(name, error));
    buffer_append_text(&found->path, name);
    buffer real = {0};
    if (os_real_path(&real, name, NULL) == GLOAM_OK)
        buffer_append_text(&found->title, strrchr(real.data, '/') + 1);
    buffer_free(&real);
    return status_of(found, error);
}

gloam_status locate_files(located_model *found, const char *name, gloam_error *error) {
    return locate(found, name, (hub_options){.any_architecture = true}, error);
}

gloam_status locate_gguf(located_model *found, const char *name, const engine_options *limits,
                         gloam_error *error) {
    TRY(locate(found, name, fitted_to(limits), error));
    if (!convert_is_folder(buffer_text(&found->path)))
        return GLOAM_OK;
    buffer converted = {0};
    const gloam_status status =
        converted_path(&converted, found->path.data, buffer_text(&found->title),
                       found->mix.length > 0 ? found->mix.data : NULL, error);
    buffer_free(&found->path);
    found->path = converted;
    return status;
}

void located_free(located_model *found) {
    buffer_free(&found->path);
    buffer_free(&found->title);
    buffer_free(&found->mix);
}
