#include "support/scratch.h"

#include <inttypes.h>

#include "base/os/clock.h"
#include "base/os/file.h"
#include "base/os/process.h"
#include "support/test.h"

static char folder[256];
static gloam_error error;

int scratch_create(void **state) {
    (void)state;
    const char *parent = os_environment(os_environment("TMPDIR") ? "TMPDIR" : "TEMP");
    snprintf(folder, sizeof folder, "%s/gloam 暮 %" PRIx64 "-%" PRIx64, parent ? parent : "/tmp",
             os_process_id(), clock_date_ns());
    return os_make_private_folder(folder, NULL) == GLOAM_OK ? 0 : -1;
}

int scratch_remove(void **state) {
    (void)state;
    return os_remove_all(folder, NULL) == GLOAM_OK ? 0 : -1;
}

scratch_name scratch_path(const char *name) {
    scratch_name path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static os_file *open_for_writing(const char *name) {
    os_file *file;
    assert_ok(os_file_open(&file, scratch_path(name).text, OS_WRITE, &error), &error);
    return file;
}

scratch_name scratch_write_at(const char *name, uint64_t offset, const void *bytes, size_t size) {
    os_file *file = open_for_writing(name);
    assert_ok(os_file_write(file, offset, bytes, size, &error), &error);
    os_file_close(file);
    return scratch_path(name);
}

void scratch_resize(const char *name, uint64_t size) {
    os_file *file = open_for_writing(name);
    assert_ok(os_file_resize(file, size, &error), &error);
    os_file_close(file);
}

scratch_name scratch_write(const char *name, const void *bytes, size_t size) {
    scratch_resize(name, 0);
    return scratch_write_at(name, 0, bytes, size);
}

static void count_file(void *count, const char *name, const char *path) {
    (void)name, (void)path;
    ++*(size_t *)count;
}

size_t scratch_count_files(void) {
    size_t count = 0;
    assert_ok(os_list_folder(folder, count_file, &count, &error), &error);
    return count;
}
