/* Files and folders. Paths are UTF-8, and every error names the path and the cause. A slash
 * separates names on every system, and on Windows so does a backslash. */
#ifndef GLOAM_BASE_OS_FILE_H
#define GLOAM_BASE_OS_FILE_H

#include <stdio.h>

#include "base/buffer.h"
#include "base/os/file_info.h"

enum { OS_MAX_PATH = 4096 };

/* The part of a path after its last separator. */
const char *os_file_name(const char *path);

/* These follow symbolic links. A real path has no separators but slashes. */
os_file_info os_path_info(const char *path);
bool os_exists(const char *path);
gloam_status os_real_path(buffer *absolute, const char *path, gloam_error *);

/* Removes a file or a link. Returns false if it did not. */
bool os_remove(const char *path);

/* Removes a file, a link, or a folder with all that it holds. It follows no link. */
gloam_status os_remove_all(const char *path, gloam_error *);

/* Gives a file a new name in one step, replacing any file of that name. */
gloam_status os_rename(const char *from, const char *to, gloam_error *);

bool os_set_modified(const char *path, int64_t modified_ns);

/* Makes `path` a link to the file `target`, which is relative to the link's folder. A link that is
 * already right is left in place. The link is symbolic, except on Windows, where that takes a
 * privilege. It fails with GLOAM_ERROR_UNSUPPORTED on a file system without links. */
gloam_status os_set_link(const char *path, const char *target, gloam_error *);

/* Creates the missing folders above `path`. */
gloam_status os_make_parents(const char *path, gloam_error *);

/* Creates a folder if it is missing, and closes it to other users. Fails if it is not ours. */
gloam_status os_make_private_folder(const char *path, gloam_error *);

/* Calls `visit` with the name and the path of each entry but "." and "..", in no fixed order. It
 * may remove the entry. */
typedef void os_folder_visitor(void *user, const char *name, const char *path);
gloam_status os_list_folder(const char *path, os_folder_visitor *visit, void *user, gloam_error *);

/* The room on the disk that would hold `path`. The second call fails, with both figures, unless
 * `bytes` fit in it. */
gloam_status os_free_disk_bytes(uint64_t *bytes, const char *path, gloam_error *);
gloam_status os_check_room(const char *path, size_t bytes, gloam_error *);

/* Opens a file, a pipe or a device as a binary stream for reading. */
gloam_status os_open_stream(FILE **, const char *path, gloam_error *);

/* An open file. */
typedef struct os_file os_file;

/* The flags of the calls below. With none, the file is opened for reading. */
enum {
    OS_WRITE = 1,   /* Also for writing. A missing file is created, and an existing one kept. */
    OS_PRIVATE = 2, /* A new file is closed to other users, and a symbolic link is refused. */
    OS_DURABLE = 4, /* A replacement reaches the disk before it takes its name. */
    OS_WAIT = 8 /* A replacement waits for another writer of the same path, and does not fail. */
};

gloam_status os_file_open(os_file **, const char *path, int flags, gloam_error *);
void os_file_close(os_file *); /* Accepts NULL. */
os_file_info os_file_info_of(const os_file *);

/* Reads fewer than `size` bytes only at the end of the file. */
gloam_status os_file_read(size_t *n_read, os_file *, uint64_t offset, void *bytes, size_t size,
                          gloam_error *);
gloam_status os_file_write(os_file *, uint64_t offset, const void *bytes, size_t size,
                           gloam_error *);
gloam_status os_file_resize(os_file *, uint64_t size, gloam_error *);
gloam_status os_file_sync(os_file *, gloam_error *);

/* Takes an exclusive lock, which lasts until the file is closed or the process ends. Returns false
 * if another holds it and `wait` is false. A file system without locks grants every request. */
bool os_file_lock(os_file *, bool wait);

/* Atomic replacement. The bytes go to PATH.partial, which takes the name `path` at the commit and
 * is removed if it is closed before. What a killed process left there is discarded. */
#define OS_PARTIAL_SUFFIX ".partial"
gloam_status os_replacement_open(os_file **, const char *path, int flags, gloam_error *);
gloam_status os_replacement_commit(os_file *, gloam_error *); /* Close the file afterwards. */

/* A whole replacement in one call. */
gloam_status os_write_file(const char *path, const void *bytes, size_t size, int flags,
                           gloam_error *);

#endif
