/* Opening and mapping files, as far as that is the same on every system. */
#include <stdlib.h>
#include <string.h>

#include "base/os/clock.h"
#include "base/os/native.h"
#include "base/os/thread.h"

static const double SECOND_LOOK_SECONDS = 0.02;

static gloam_status open_file(os_file **opened, const char *path, int flags, bool is_replacement,
                              gloam_error *error) {
    const size_t path_bytes = strlen(path) + 1;
    os_file *file = *opened = calloc(1, sizeof *file + path_bytes);
    if (!file)
        return FAIL_MEMORY(error);
    file->flags = flags;
    memcpy(file->path, path, path_bytes);
    if (is_replacement)
        buffer_format(&file->partial_path, "%s" OS_PARTIAL_SUFFIX, path);
    gloam_status status = buffer_status(&file->partial_path, error);
    if (status == GLOAM_OK)
        status = is_replacement ? native_create_partial(file, error) : native_open(file, error);
    if (status != GLOAM_OK) {
        buffer_free(&file->partial_path);
        free(file);
        *opened = NULL;
    }
    return status;
}

gloam_status os_file_open(os_file **file, const char *path, int flags, gloam_error *error) {
    return open_file(file, path, flags, false, error);
}

gloam_status os_replacement_open(os_file **file, const char *path, int flags, gloam_error *error) {
    return open_file(file, path, flags, true, error);
}

typedef struct mapping_watch {
    native_view *view;
    uint8_t *header;
    os_mutex lock;
    const char *fault; /* What happened to the file, once a check has failed. */
    char path[];
} mapping_watch;

gloam_status os_map_file(mapped_file *file, const char *path, gloam_error *error) {
    const size_t path_bytes = strlen(path) + 1;
    *file = (mapped_file){.watch = calloc(1, sizeof(mapping_watch) + path_bytes)};
    if (!file->watch)
        return FAIL_MEMORY(error);
    memcpy(file->watch->path, path, path_bytes);
    os_mutex_init(&file->watch->lock);
    const gloam_status status = native_map(&file->watch->view, file, path, error);
    if (status != GLOAM_OK)
        os_unmap_file(file);
    return status;
}

void os_unmap_file(mapped_file *file) {
    mapping_watch *watch = file->watch;
    if (!watch)
        return;
    if (watch->view)
        native_unmap(watch->view, file);
    os_mutex_destroy(&watch->lock);
    free(watch->header);
    free(watch);
    *file = (mapped_file){0};
}

gloam_status os_check_mapping(const mapped_file *file, gloam_error *error) {
    if (!file->bytes)
        return GLOAM_OK;
    mapping_watch *watch = file->watch;
    os_lock(&watch->lock);
    if (native_find_fault(watch->view, file) && !watch->fault) {
        /* A rename that is under way shows its new time of change before its new name. */
        clock_sleep(SECOND_LOOK_SECONDS);
        watch->fault = native_find_fault(watch->view, file);
    }
    const char *fault = watch->fault;
    os_unlock(&watch->lock);
    if (fault)
        return FAIL(error, GLOAM_ERROR_IO,
                    "%s %s while it was in use, and must be loaded again; to replace a file that "
                    "is in use, rename the new one over it",
                    watch->path, fault);
    return GLOAM_OK;
}

const uint8_t *os_copy_header(const mapped_file *file, size_t size) {
    uint8_t *copy = file->watch->header = malloc(size);
    if (copy)
        memcpy(copy, file->bytes, size);
    os_evict(file->bytes, size);
    return copy;
}
