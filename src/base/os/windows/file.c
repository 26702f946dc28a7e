/* The calls of base/os/file.h that work on open files. */
#include <fcntl.h>
#include <io.h>
#include <stdlib.h>

#include "base/os/clock.h"
#include "base/os/native.h"
#include "base/os/windows/privacy.h"
#include "base/sizes.h"

enum { MAX_TRANSFER_BYTES = 16 << 20, MAX_REFUSALS = 20 };

static const double RETRY_SECONDS = 0.01;

/* A lock keeps others from reading its range, so it lies past the end of any file. */
static const uint64_t LOCKED_OFFSET = 1ULL << 62;

gloam_status os_open_stream(FILE **stream, const char *path, gloam_error *error) {
    *stream = NULL;
    if (os_path_info(path).kind == OS_FOLDER)
        return FAIL(error, GLOAM_ERROR_IO, "cannot read %s: Is a directory", path);
    HANDLE handle = create_file(path, GENERIC_READ, SHARE_ALL, OPEN_EXISTING, 0);
    if (handle == INVALID_HANDLE_VALUE)
        return fail_with_last_error(error, "open", path);
    const int descriptor = _open_osfhandle((intptr_t)handle, _O_RDONLY | _O_NOINHERIT);
    if (descriptor < 0)
        CloseHandle(handle);
    else if (!(*stream = _fdopen(descriptor, "rb")))
        _close(descriptor);
    return *stream ? GLOAM_OK : FAIL(error, GLOAM_ERROR_IO, "cannot open %s: too many files", path);
}

gloam_status native_open(os_file *file, gloam_error *error) {
    const bool writes = file->flags & OS_WRITE;
    file->handle = create_file(file->path, GENERIC_READ | (writes ? GENERIC_WRITE : 0), SHARE_ALL,
                               writes ? OPEN_ALWAYS : OPEN_EXISTING, file->flags);
    return file->handle != INVALID_HANDLE_VALUE
               ? GLOAM_OK
               : fail_with_last_error(error, writes ? "write" : "open", file->path);
}

static bool delete_at_close(HANDLE file) {
    FILE_DISPOSITION_INFO deletion = {TRUE};
    return SetFileInformationByHandle(file, FileDispositionInfo, &deletion, sizeof deletion);
}

void os_file_close(os_file *file) {
    if (!file)
        return;
    if (file->partial_path.length > 0)
        delete_at_close(file->handle);
    if (file->handle != INVALID_HANDLE_VALUE)
        CloseHandle(file->handle);
    buffer_free(&file->partial_path);
    free(file);
}

os_file_info os_file_info_of(const os_file *file) {
    return file_info_of(file->handle);
}

static OVERLAPPED position_at(uint64_t offset) {
    return (OVERLAPPED){.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
}

gloam_status os_file_read(size_t *n_read, os_file *file, uint64_t offset, void *bytes, size_t size,
                          gloam_error *error) {
    for (*n_read = 0; *n_read < size;) {
        OVERLAPPED position = position_at(offset + *n_read);
        DWORD n = 0;
        if (!ReadFile(file->handle, (char *)bytes + *n_read,
                      (DWORD)MIN(size - *n_read, MAX_TRANSFER_BYTES), &n, &position) &&
            GetLastError() != ERROR_HANDLE_EOF)
            return fail_with_last_error(error, "read", file->path);
        if (n == 0)
            break;
        *n_read += n;
    }
    return GLOAM_OK;
}

gloam_status os_file_write(os_file *file, uint64_t offset, const void *bytes, size_t size,
                           gloam_error *error) {
    for (size_t done = 0; done < size;) {
        OVERLAPPED position = position_at(offset + done);
        DWORD n = 0;
        if (!WriteFile(file->handle, (const char *)bytes + done,
                       (DWORD)MIN(size - done, MAX_TRANSFER_BYTES), &n, &position))
            return fail_with_last_error(error, "write", file->path);
        done += n;
    }
    return GLOAM_OK;
}

gloam_status os_file_resize(os_file *file, uint64_t size, gloam_error *error) {
    FILE_END_OF_FILE_INFO end = {.EndOfFile.QuadPart = (LONGLONG)size};
    return SetFileInformationByHandle(file->handle, FileEndOfFileInfo, &end, sizeof end)
               ? GLOAM_OK
               : fail_with_last_error(error, "write", file->path);
}

gloam_status os_file_sync(os_file *file, gloam_error *error) {
    return FlushFileBuffers(file->handle) ? GLOAM_OK
                                          : fail_with_last_error(error, "write", file->path);
}

/* huggingface_hub locks the first byte of an empty file, so the lock of one covers that too. */
bool os_file_lock(os_file *file, bool wait) {
    const uint64_t start = file_info_of(file->handle).size == 0 ? 0 : LOCKED_OFFSET;
    const uint64_t length = LOCKED_OFFSET + 1 - start;
    OVERLAPPED position = position_at(start);
    return LockFileEx(file->handle,
                      LOCKFILE_EXCLUSIVE_LOCK | (wait ? 0 : LOCKFILE_FAIL_IMMEDIATELY), 0,
                      (DWORD)length, (DWORD)(length >> 32), &position) ||
           GetLastError() != ERROR_LOCK_VIOLATION;
}

static HANDLE open_partial(const os_file *file, DWORD disposition) {
    return create_file(file->partial_path.data, GENERIC_READ | GENERIC_WRITE | DELETE,
                       FILE_SHARE_READ | FILE_SHARE_DELETE, disposition, file->flags);
}

/* A writer lets nobody else write its partial file, so one that opens was left by a process that
 * died. Access is refused for a moment while another writer deletes such a file. */
gloam_status native_create_partial(os_file *file, gloam_error *error) {
    for (int n_refusals = 0;;) {
        file->handle = open_partial(file, CREATE_NEW);
        if (file->handle != INVALID_HANDLE_VALUE)
            return GLOAM_OK;
        const bool exists = GetLastError() == ERROR_FILE_EXISTS;
        HANDLE stale = exists ? open_partial(file, OPEN_EXISTING) : INVALID_HANDLE_VALUE;
        const DWORD cause = GetLastError();
        if (stale != INVALID_HANDLE_VALUE) {
            const gloam_status status =
                delete_at_close(stale) && n_refusals++ < MAX_REFUSALS
                    ? GLOAM_OK
                    : fail_with_last_error(error, "remove", file->partial_path.data);
            CloseHandle(stale);
            TRY(status);
        } else if (cause == ERROR_SHARING_VIOLATION) {
            if (!(file->flags & OS_WAIT))
                return FAIL(error, GLOAM_ERROR_IO, "another process is writing %s", file->path);
        } else if (!(exists || cause == ERROR_ACCESS_DENIED) || n_refusals++ >= MAX_REFUSALS) {
            return fail_with_last_error(error, "write", file->path);
        }
        clock_sleep(RETRY_SECONDS);
    }
}

gloam_status os_replacement_commit(os_file *file, gloam_error *error) {
    if (file->flags & OS_DURABLE)
        TRY(os_file_sync(file, error));
    TRY(os_rename(file->partial_path.data, file->path, error));
    buffer_free(&file->partial_path);
    /* Nobody can map a file that is still open for writing. */
    CloseHandle(file->handle);
    file->handle = INVALID_HANDLE_VALUE;
    return GLOAM_OK;
}
