/* The calls of base/os/file.h that work on open files. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/os/native.h"
#include "base/os/posix/descriptor.h"
#include "base/sizes.h"

enum { MAX_TRANSFER_BYTES = 1 << 30 }; /* macOS refuses 2 GiB in one call. */

gloam_status os_open_stream(FILE **stream, const char *path, gloam_error *error) {
    *stream = fopen(path, "rbe");
    return *stream ? GLOAM_OK : FAIL_ERRNO(error, "open", path);
}

/* Without O_NONBLOCK, opening a named pipe would wait for its other end. */
static int open_descriptor(const char *path, int mode, int flags) {
    const bool is_private = flags & OS_PRIVATE;
    return open(path, mode | O_CLOEXEC | O_NONBLOCK | (is_private ? O_NOFOLLOW : 0),
                is_private ? 0600 : 0666);
}

gloam_status native_open(os_file *file, gloam_error *error) {
    const bool writes = file->flags & OS_WRITE;
    file->descriptor =
        open_descriptor(file->path, writes ? O_RDWR | O_CREAT : O_RDONLY, file->flags);
    return file->descriptor >= 0 ? GLOAM_OK
                                 : FAIL_ERRNO(error, writes ? "write" : "open", file->path);
}

void os_file_close(os_file *file) {
    if (!file)
        return;
    if (file->partial_path.length > 0)
        unlink(file->partial_path.data);
    close(file->descriptor);
    buffer_free(&file->partial_path);
    free(file);
}

os_file_info os_file_info_of(const os_file *file) {
    struct stat facts;
    return fstat(file->descriptor, &facts) == 0 ? file_info_of(&facts)
                                                : (os_file_info){.kind = OS_INACCESSIBLE};
}

gloam_status os_file_read(size_t *n_read, os_file *file, uint64_t offset, void *bytes, size_t size,
                          gloam_error *error) {
    for (*n_read = 0; *n_read < size;) {
        const ssize_t n = pread(file->descriptor, (char *)bytes + *n_read,
                                MIN(size - *n_read, MAX_TRANSFER_BYTES), (off_t)(offset + *n_read));
        if (n < 0 && errno != EINTR)
            return FAIL_ERRNO(error, "read", file->path);
        if (n == 0)
            break;
        *n_read += MAX(n, 0);
    }
    return GLOAM_OK;
}

gloam_status os_file_write(os_file *file, uint64_t offset, const void *bytes, size_t size,
                           gloam_error *error) {
    for (size_t done = 0; done < size;) {
        const ssize_t n = pwrite(file->descriptor, (const char *)bytes + done,
                                 MIN(size - done, MAX_TRANSFER_BYTES), (off_t)(offset + done));
        if (n < 0 && errno != EINTR)
            return FAIL_ERRNO(error, "write", file->path);
        done += MAX(n, 0);
    }
    return GLOAM_OK;
}

gloam_status os_file_resize(os_file *file, uint64_t size, gloam_error *error) {
    return ftruncate(file->descriptor, (off_t)size) == 0 ? GLOAM_OK
                                                         : FAIL_ERRNO(error, "write", file->path);
}

gloam_status os_file_sync(os_file *file, gloam_error *error) {
#ifdef __APPLE__ /* There, fsync leaves data in the drive's cache. Some file systems have no more. \
                  */
    if (fcntl(file->descriptor, F_FULLFSYNC) == 0)
        return GLOAM_OK;
#endif
    return fsync(file->descriptor) == 0 ? GLOAM_OK : FAIL_ERRNO(error, "write", file->path);
}

bool os_file_lock(os_file *file, bool wait) {
    while (flock(file->descriptor, LOCK_EX | (wait ? 0 : LOCK_NB)) != 0)
        if (errno != EINTR)
            return errno != EWOULDBLOCK;
    return true;
}

static bool has_name(const os_file *file, const char *path) {
    const os_file_info own = os_file_info_of(file), named = os_path_info(path);
    return own.device == named.device && own.inode == named.inode;
}

/* A writer holds the lock of its partial file, so one that is not locked was left by a process that
 * died. Only the holder of the lock renames or removes the file. */
gloam_status native_create_partial(os_file *file, gloam_error *error) {
    const char *partial = file->partial_path.data;
    for (;;) {
        file->descriptor = open_descriptor(partial, O_RDWR | O_CREAT | O_EXCL, file->flags);
        const bool existed = file->descriptor < 0 && errno == EEXIST;
        if (existed)
            file->descriptor = open_descriptor(partial, O_RDWR | O_NOFOLLOW, file->flags);
        if (file->descriptor < 0 && existed && errno == ENOENT)
            continue;
        if (file->descriptor < 0)
            return FAIL_ERRNO(error, "write", existed ? partial : file->path);

        gloam_status status = GLOAM_OK;
        if (!os_file_lock(file, file->flags & OS_WAIT)) {
            status = FAIL(error, GLOAM_ERROR_IO, "another process is writing %s", file->path);
        } else if (has_name(file, partial)) {
            if (!existed)
                return GLOAM_OK;
            if (unlink(partial) != 0)
                status = FAIL_ERRNO(error, "remove", partial);
        }
        close(file->descriptor);
        TRY(status);
    }
}

gloam_status os_replacement_commit(os_file *file, gloam_error *error) {
    if (file->flags & OS_DURABLE)
        TRY(os_file_sync(file, error));
    TRY(os_rename(file->partial_path.data, file->path, error));
    buffer_free(&file->partial_path);
    return GLOAM_OK;
}
