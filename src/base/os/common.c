/* The calls that are made of the others, and so are the same on every system. */
#include "base/os/file.h"
#include "base/os/mapping.h"
#include "base/os/process.h"
#include "base/os/terminal.h"

gloam_status os_write_file(const char *path, const void *bytes, size_t size, int flags,
                           gloam_error *error) {
    os_file *file;
    TRY(os_replacement_open(&file, path, flags, error));
    gloam_status status = os_file_write(file, 0, bytes, size, error);
    if (status == GLOAM_OK)
        status = os_replacement_commit(file, error);
    os_file_close(file);
    return status;
}

gloam_status os_check_room(const char *path, size_t bytes, gloam_error *error) {
    uint64_t room;
    TRY(os_free_disk_bytes(&room, path, error));
    if (room < bytes)
        return FAIL(error, GLOAM_ERROR_IO,
                    "not enough space for %s: %.3f GB are needed, and %.3f GB are free", path,
                    (double)bytes / 1e9, (double)room / 1e9);
    return GLOAM_OK;
}

bool os_mapping_is_of(const mapped_file *file, const char *path) {
    const os_file_info other = os_path_info(path);
    return other.kind == OS_REGULAR && other.device == file->info.device &&
           other.inode == file->info.inode;
}

bool os_shows_colour(FILE *stream) {
    return os_is_terminal(stream) && !os_environment("NO_COLOR");
}
