/* The calls of base/os/file.h that work on names. Windows cannot delete or replace a file that is
 * mapped, but it can rename one. So such a file is moved aside, under a name that listings skip,
 * and goes when its last user closes it. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "base/os/clock.h"
#include "base/os/windows/system.h"
#include "base/sizes.h"

#define ASIDE_PREFIX ".gloam-deleted-"

/* Virus scanners and indexers hold each new file for a moment. */
enum { MAX_RETRIES = 40 };
static const double RETRY_SECONDS = 0.05;

typedef struct {
    char text[OS_MAX_PATH];
} path_text;

const char *os_file_name(const char *path) {
    const char *name = path[0] && path[1] == ':' ? path + 2 : path;
    for (const char *c = name; *c; c++)
        if (*c == '/' || *c == '\\')
            name = c + 1;
    return name;
}

static path_text sibling_of(const char *path, const char *name) {
    path_text sibling;
    snprintf(sibling.text, sizeof sibling.text, "%.*s%s", (int)(os_file_name(path) - path), path,
             name);
    return sibling;
}

os_file_info os_path_info(const char *path) {
    HANDLE file = open_existing(path, FILE_READ_ATTRIBUTES, 0);
    if (file == INVALID_HANDLE_VALUE) {
        const DWORD cause = GetLastError();
        const bool is_missing = cause == ERROR_FILE_NOT_FOUND || cause == ERROR_PATH_NOT_FOUND ||
                                cause == ERROR_INVALID_NAME;
        return (os_file_info){.kind = is_missing ? OS_MISSING : OS_INACCESSIBLE};
    }
    const os_file_info info = file_info_of(file);
    CloseHandle(file);
    return info;
}

bool os_exists(const char *path) {
    const os_file_kind kind = os_path_info(path).kind;
    return kind != OS_MISSING && kind != OS_INACCESSIBLE;
}

gloam_status os_real_path(buffer *absolute, const char *path, gloam_error *error) {
    HANDLE file = open_existing(path, FILE_READ_ATTRIBUTES, 0);
    if (file == INVALID_HANDLE_VALUE)
        return fail_with_last_error(error, "open", path);
    native_path real;
    const DWORD length = GetFinalPathNameByHandleW(file, real.text, COUNT_OF(real.text), 0);
    CloseHandle(file);
    if (length == 0 || length >= COUNT_OF(real.text)) /* RAM disks and the like cannot say. */
        real = native_path_of(path);
    for (wchar_t *c = real.text; *c; c++)
        *c = *c == L'\\' ? L'/' : *c;
    const bool is_remote = wcsncmp(real.text, L"//?/UNC/", 8) == 0;
    char *text = utf8_of(real.text + (is_remote ? 8 : 4));
    if (!text)
        return FAIL_MEMORY(error);
    buffer_format(absolute, "%s%s", is_remote ? "//" : "", text);
    free(text);
    return buffer_status(absolute, error);
}

static bool move(const char *from, const char *to, DWORD flags) {
    return MoveFileExW(native_path_of(from).text, native_path_of(to).text, flags);
}

static bool move_aside(path_text *aside, const char *path) {
    static atomic_uint n_moved;
    char name[64];
    snprintf(name, sizeof name, ASIDE_PREFIX "%lu-%u", GetCurrentProcessId(), n_moved++);
    *aside = sibling_of(path, name);
    return move(path, aside->text, 0);
}

static bool delete_at_last_close(const char *path, DWORD sharing) {
    HANDLE file = CreateFileW(native_path_of(path).text, DELETE, sharing, NULL, OPEN_EXISTING,
                              FILE_FLAG_DELETE_ON_CLOSE | FILE_FLAG_OPEN_REPARSE_POINT, NULL);
    return file != INVALID_HANDLE_VALUE && CloseHandle(file);
}

bool os_remove(const char *path) {
    path_text aside;
    return delete_at_last_close(path, 0) ||
           (GetLastError() == ERROR_SHARING_VIOLATION && move_aside(&aside, path) &&
            delete_at_last_close(aside.text, SHARE_ALL));
}

typedef struct {
    gloam_status status;
    gloam_error *error;
} removal;

static void remove_entry(void *user, const char *name, const char *path) {
    (void)name;
    removal *self = user;
    if (self->status == GLOAM_OK)
        self->status = os_remove_all(path, self->error);
}

gloam_status os_remove_all(const char *path, gloam_error *error) {
    const DWORD attributes = GetFileAttributesW(native_path_of(path).text);
    if (attributes == INVALID_FILE_ATTRIBUTES || !(attributes & FILE_ATTRIBUTE_DIRECTORY))
        return os_remove(path) ? GLOAM_OK : fail_with_last_error(error, "remove", path);
    if (!(attributes & FILE_ATTRIBUTE_REPARSE_POINT)) {
        removal entries = {GLOAM_OK, error};
        TRY(os_list_folder(path, remove_entry, &entries, error));
        TRY(entries.status);
    }
    if (RemoveDirectoryW(native_path_of(path).text))
        return GLOAM_OK;
    if (GetLastError() == ERROR_DIR_NOT_EMPTY)
        SetLastError(ERROR_SHARING_VIOLATION); /* It holds a file that was moved aside. */
    return fail_with_last_error(error, "remove", path);
}

/* NTFS can replace a file that is open in one step, as long as it is not mapped. */
static bool rename_over_open_file(const char *from, const char *to) {
    enum { RENAME_INFO_EX = 22, REPLACE_AS_POSIX_DOES = 3 }; /* mingw-w64 10 hides these. */
    union {
        FILE_RENAME_INFO info;
        char room[sizeof(FILE_RENAME_INFO) + sizeof(native_path)];
    } request = {.info.Flags = REPLACE_AS_POSIX_DOES};
    const native_path target = native_path_of(to);
    request.info.FileNameLength = (DWORD)(wcslen(target.text) * sizeof(wchar_t));
    memcpy(request.room + offsetof(FILE_RENAME_INFO, FileName), target.text, sizeof target.text);
    HANDLE file = open_existing(from, DELETE, FILE_FLAG_OPEN_REPARSE_POINT);
    if (file == INVALID_HANDLE_VALUE)
        return false;
    const bool is_renamed = SetFileInformationByHandle(
        file, (FILE_INFO_BY_HANDLE_CLASS)RENAME_INFO_EX, &request, sizeof request);
    CloseHandle(file);
    return is_renamed;
}

static bool rename_over_mapped_file(const char *from, const char *to) {
    path_text aside;
    if (os_path_info(to).kind != OS_REGULAR) {
        SetLastError(ERROR_ACCESS_DENIED);
        return false;
    }
    if (!move_aside(&aside, to))
        return false;
    if (move(from, to, 0)) {
        delete_at_last_close(aside.text, SHARE_ALL);
        return true;
    }
    const DWORD cause = GetLastError();
    move(aside.text, to, 0);
    SetLastError(cause);
    return false;
}

gloam_status os_rename(const char *from, const char *to, gloam_error *error) {
    for (int n_retries = 0;; n_retries++) {
        if (move(from, to, MOVEFILE_REPLACE_EXISTING) ||
            (GetLastError() == ERROR_ACCESS_DENIED &&
             (rename_over_open_file(from, to) || rename_over_mapped_file(from, to))))
            return GLOAM_OK;
        if (GetLastError() != ERROR_SHARING_VIOLATION || n_retries == MAX_RETRIES)
            return fail_with_last_error(error, "write", to);
        clock_sleep(RETRY_SECONDS);
    }
}

bool os_set_modified(const char *path, int64_t modified_ns) {
    HANDLE file = open_existing(path, FILE_WRITE_ATTRIBUTES, FILE_FLAG_OPEN_REPARSE_POINT);
    if (file == INVALID_HANDLE_VALUE)
        return false;
    const FILETIME time = file_time_of(modified_ns);
    const bool is_set = SetFileTime(file, NULL, &time, &time);
    CloseHandle(file);
    return is_set;
}

static bool is_same_file(const char *path, const char *other) {
    const os_file_info a = os_path_info(path), b = os_path_info(other);
    return a.kind == OS_REGULAR && b.kind == OS_REGULAR && a.device == b.device &&
           a.inode == b.inode;
}

gloam_status os_set_link(const char *path, const char *target, gloam_error *error) {
    const path_text file = sibling_of(path, target);
    if (is_same_file(path, file.text))
        return GLOAM_OK;
    os_remove(path);
    if (CreateHardLinkW(native_path_of(path).text, native_path_of(file.text).text, NULL))
        return GLOAM_OK;
    const DWORD cause = GetLastError();
    fail_with_last_error(error, "write", path);
    if (cause == ERROR_INVALID_FUNCTION || cause == ERROR_NOT_SUPPORTED)
        return GLOAM_ERROR_UNSUPPORTED;
    /* Another process may have made the same link meanwhile. */
    return is_same_file(path, file.text) ? GLOAM_OK : GLOAM_ERROR_IO;
}

/* It climbs only as far as folders are missing, since a drive or a share cannot be created. */
gloam_status os_make_parents(const char *path, gloam_error *error) {
    path_text parent = sibling_of(path, "");
    const size_t length = strlen(parent.text);
    if (length == 0 || os_path_info(parent.text).kind == OS_FOLDER)
        return GLOAM_OK;
    parent.text[length - 1] = '\0';
    TRY(os_make_parents(parent.text, error));
    if (CreateDirectoryW(native_path_of(parent.text).text, NULL) ||
        GetLastError() == ERROR_ALREADY_EXISTS)
        return GLOAM_OK;
    return fail_with_last_error(error, "create", parent.text);
}

gloam_status os_list_folder(const char *path, os_folder_visitor *visit, void *user,
                            gloam_error *error) {
    char entry_path[OS_MAX_PATH + 4 * MAX_PATH];
    snprintf(entry_path, sizeof entry_path, "%s/*", path);
    WIN32_FIND_DATAW entry;
    HANDLE search = FindFirstFileExW(native_path_of(entry_path).text, FindExInfoBasic, &entry,
                                     FindExSearchNameMatch, NULL, 0);
    if (search == INVALID_HANDLE_VALUE) /* An empty drive has not even "." and "..". */
        return GetLastError() == ERROR_FILE_NOT_FOUND && os_path_info(path).kind == OS_FOLDER
                   ? GLOAM_OK
                   : fail_with_last_error(error, "open", path);
    gloam_status status = GLOAM_OK;
    do {
        char *name = utf8_of(entry.cFileName);
        if (!name) {
            status = FAIL_MEMORY(error);
        } else if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0 &&
                   strncmp(name, ASIDE_PREFIX, strlen(ASIDE_PREFIX)) != 0) {
            snprintf(entry_path, sizeof entry_path, "%s/%s", path, name);
            visit(user, name, entry_path);
        }
        free(name);
    } while (status == GLOAM_OK && FindNextFileW(search, &entry));
    FindClose(search);
    return status;
}

gloam_status os_free_disk_bytes(uint64_t *bytes, const char *path, gloam_error *error) {
    const path_text folder = sibling_of(path, "./");
    if (!os_exists(folder.text))
        return fail_with_last_error(error, "write", path);
    /* Some network file systems report no size at all. */
    ULARGE_INTEGER room, size;
    const bool is_known =
        GetDiskFreeSpaceExW(native_path_of(folder.text).text, &room, &size, NULL) && size.QuadPart;
    *bytes = is_known ? room.QuadPart : UINT64_MAX;
    return GLOAM_OK;
}
