#include "cli/models/converted.h"

#include <inttypes.h>

#include "base/os/file.h"
#include "base/random.h"
#include "base/units.h"
#include "cli/terminal/long_job.h"
#include "convert/convert.h"
#include "hub/settings.h"

static bool has_suffix(const char *name, const char *suffix) {
    return view_ends_with(view_of(name), view_of(suffix));
}

static void add_to_fingerprint(void *sum, const char *name, const char *path) {
    if (!has_suffix(name, ".json") && !has_suffix(name, ".jinja") &&
        !has_suffix(name, ".safetensors"))
        return;
    const os_file_info file = os_path_info(path);
    /* A copy can keep the time of modification, but never the time of change. */
    *(uint64_t *)sum += random_hash(random_at(file.size, file.changed_ns), name);
}

static void remove_if_gguf(void *unused, const char *name, const char *path) {
    (void)unused;
    if (has_suffix(name, ".gguf"))
        os_remove(path);
}

/* A conversion's folder holds nothing else, so any GGUF file in it is out of date. */
static void remove_conversions(const char *path) {
    char folder[OS_MAX_PATH];
    snprintf(folder, sizeof folder, "%.*s", (int)(strrchr(path, '/') - path), path);
    os_list_folder(folder, remove_if_gguf, NULL, NULL);
}

static gloam_status write_conversion(const conversion *plan, const char *path, gloam_error *error) {
    TRY(os_make_parents(path, error));
    remove_conversions(path);
    fprintf(stderr, "gloam: converting once, to %s (%s)\n", path, size_in_words(plan->bytes).text);
    long_job job;
    const gloam_status status =
        convert_write(plan, path, long_job_begin(&job, "Converting"), error);
    long_job_end(&job);
    return status;
}

/* The name changes with gloam's version, and when a file that conversion may read changes. */
static gloam_status name_conversion(buffer *path, const char *folder, const char *title,
                                    const char *mix, gloam_error *error) {
    hub_settings settings;
    TRY(hub_settings_read(&settings, error));
    uint64_t fingerprint = random_hash(0, GLOAM_VERSION);
    TRY(os_list_folder(folder, add_to_fingerprint, &fingerprint, error));
    buffer real = {0};
    const gloam_status status = os_real_path(&real, folder, error);
    const uint64_t source = random_hash(random_hash(0, buffer_text(&real)), mix ? mix : "");
    buffer_free(&real);
    TRY(status);
    buffer_format(path, "%s/gloam/converted/%.100s-%016" PRIx64 "/%016" PRIx64 ".gguf",
                  settings.home, title, source, fingerprint);
    return buffer_status(path, error);
}

gloam_status converted_path(buffer *path, const char *folder, const char *title, const char *mix,
                            gloam_error *error) {
    TRY(name_conversion(path, folder, title, mix, error));
    if (os_exists(path->data))
        return GLOAM_OK;
    const convert_options how = {.name = title, .mix = mix};
    conversion plan;
    gloam_status status = convert_plan(&plan, folder, &how, error);
    if (status == GLOAM_OK)
        status = write_conversion(&plan, path->data, error);
    convert_close(&plan);
    return status;
}
