#include "cli/models/converted.h"

#include <inttypes.h>

#include "base/os/file.h"
#include "base/random.h"
#include "base/units.h"
#include "cli/terminal/long_task.h"
#include "convert/convert.h"
#include "hub/settings.h"
#include "text/file.h"

#define CONVERSIONS "%s/gloam/converted"
#define SOURCE_FILE "source" /* It lies beside a conversion, and holds its checkpoint's path. */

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

/* The path of another file in a conversion's folder. An empty `name` gives the folder. */
static const char *beside(char sibling[static OS_MAX_PATH], const char *path, const char *name) {
    snprintf(sibling, OS_MAX_PATH, "%.*s/%s", (int)(strrchr(path, '/') - path), path, name);
    return sibling;
}

static gloam_status record_source(const char *path, const char *folder, gloam_error *error) {
    char source[OS_MAX_PATH];
    buffer real = {0};
    gloam_status status = os_real_path(&real, folder, error);
    if (status == GLOAM_OK)
        status = os_write_file(beside(source, path, SOURCE_FILE), real.data, real.length, OS_WAIT,
                               error);
    buffer_free(&real);
    return status;
}

static gloam_status write_conversion(const conversion *plan, const char *path, const char *folder,
                                     gloam_error *error) {
    TRY(os_make_parents(path, error));
    /* The folder is this conversion's alone, so any GGUF file in it is out of date. */
    char own_folder[OS_MAX_PATH];
    os_list_folder(beside(own_folder, path, ""), remove_if_gguf, NULL, NULL);
    TRY(record_source(path, folder, error));
    fprintf(stderr, "gloam: converting once, to %s (%s)\n", path, size_in_words(plan->bytes).text);
    long_task task;
    const gloam_status status =
        convert_write(plan, path, long_task_begin(&task, "Converting"), error);
    long_task_end(&task);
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
    buffer_format(path, CONVERSIONS "/%.100s-%016" PRIx64 "/%016" PRIx64 ".gguf", settings.home,
                  title, source, fingerprint);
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
        status = write_conversion(&plan, path->data, folder, error);
    convert_close(&plan);
    return status;
}

typedef struct {
    conversion_visitor *visit;
    void *user;
} listing;

static void list_file(void *user, const char *name, const char *path) {
    const listing *self = user;
    if (!has_suffix(name, ".gguf") || view_starts_with(view_of(name), view_of("mmproj-")))
        return;
    char source_path[OS_MAX_PATH];
    buffer source = {0};
    text_read_file(&source, beside(source_path, path, SOURCE_FILE), 1 << 20, NULL);
    self->visit(self->user, path, buffer_text(&source));
    buffer_free(&source);
}

static void list_folder(void *user, const char *name, const char *path) {
    (void)name;
    os_list_folder(path, list_file, user, NULL);
}

void converted_list(const char *home, conversion_visitor *visit, void *user) {
    buffer root = {0};
    buffer_format(&root, CONVERSIONS, home);
    os_list_folder(buffer_text(&root), list_folder, &(listing){visit, user}, NULL);
    buffer_free(&root);
}

gloam_status converted_remove(const char *path, gloam_error *error) {
    char folder[OS_MAX_PATH];
    return os_remove_all(beside(folder, path, ""), error);
}
