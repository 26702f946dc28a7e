#include "base/os/windows/system.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "base/sizes.h"

static const int64_t TICKS_BEFORE_1970 = 116444736000000000;

wchar_t *utf16_of(const char *text) {
    const int length = MultiByteToWideChar(CP_UTF8, 0, text, -1, NULL, 0);
    wchar_t *wide = malloc((size_t)length * sizeof *wide);
    if (wide)
        MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, length);
    return wide;
}

char *utf8_of(const wchar_t *text) {
    const int size = WideCharToMultiByte(CP_UTF8, 0, text, -1, NULL, 0, NULL, NULL);
    char *narrow = malloc((size_t)size);
    if (narrow)
        WideCharToMultiByte(CP_UTF8, 0, text, -1, narrow, size, NULL, NULL);
    return narrow;
}

/* Windows does not resolve ".." or "/" in a path that has the prefix, so that is done first. */
native_path native_path_of(const char *path) {
    native_path native = {0};
    wchar_t given[OS_MAX_PATH], full[OS_MAX_PATH - 8];
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, given, COUNT_OF(given)))
        return native;
    const DWORD length = GetFullPathNameW(given, COUNT_OF(full), full, NULL);
    if (length == 0 || length >= COUNT_OF(full))
        return native;
    if (wcsncmp(full, L"\\\\?\\", 4) == 0 || wcsncmp(full, L"\\\\.\\", 4) == 0)
        wcscpy(native.text, full);
    else if (wcsncmp(full, L"\\\\", 2) == 0)
        wcscat(wcscpy(native.text, L"\\\\?\\UNC"), full + 1);
    else
        wcscat(wcscpy(native.text, L"\\\\?\\"), full);
    return native;
}

HANDLE open_existing(const char *path, DWORD access, DWORD flags) {
    return CreateFileW(native_path_of(path).text, access, SHARE_ALL, NULL, OPEN_EXISTING,
                       FILE_FLAG_BACKUP_SEMANTICS | flags, NULL);
}

/* The commonest causes are put in the words that they have on other systems. */
static const char *common_cause(DWORD code) {
    switch (code) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND: return strerror(ENOENT);
    case ERROR_ACCESS_DENIED: return strerror(EACCES);
    case ERROR_DISK_FULL: return strerror(ENOSPC);
    case ERROR_SHARING_VIOLATION: return "another process is using it";
    case WSAEADDRINUSE: return "Address already in use";
    default: return NULL;
    }
}

gloam_status fail_with_last_error(gloam_error *error, const char *verb, const char *name) {
    const DWORD code = GetLastError();
    if (common_cause(code))
        return FAIL(error, GLOAM_ERROR_IO, "cannot %s %s: %s", verb, name, common_cause(code));
    wchar_t message[256] = L"";
    FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS |
                       FORMAT_MESSAGE_MAX_WIDTH_MASK,
                   NULL, code, 0, message, COUNT_OF(message), NULL);
    char *cause = utf8_of(message);
    error_format(error, "cannot %s %s: %s(error %lu)", verb, name, cause ? cause : "", code);
    free(cause);
    return GLOAM_ERROR_IO;
}

static uint64_t join_halves(DWORD high, DWORD low) {
    return (uint64_t)high << 32 | low;
}

int64_t nanoseconds_of(FILETIME time) {
    return (int64_t)((join_halves(time.dwHighDateTime, time.dwLowDateTime) - TICKS_BEFORE_1970) *
                     100);
}

FILETIME file_time_of(int64_t nanoseconds) {
    const uint64_t ticks = nanoseconds / 100 + TICKS_BEFORE_1970;
    return (FILETIME){(DWORD)ticks, (DWORD)(ticks >> 32)};
}

os_file_info file_info_of(HANDLE file) {
    const DWORD type = GetFileType(file);
    if (type == FILE_TYPE_CHAR || type == FILE_TYPE_PIPE)
        return (os_file_info){.kind = OS_SPECIAL};
    BY_HANDLE_FILE_INFORMATION facts;
    FILE_BASIC_INFO times;
    if (!GetFileInformationByHandle(file, &facts) ||
        !GetFileInformationByHandleEx(file, FileBasicInfo, &times, sizeof times))
        return (os_file_info){.kind = OS_INACCESSIBLE};
    /* FAT keeps no time of change. */
    const FILETIME changed =
        times.ChangeTime.QuadPart
            ? (FILETIME){times.ChangeTime.LowPart, (DWORD)times.ChangeTime.HighPart}
            : facts.ftLastWriteTime;
    return (os_file_info){.kind = facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY ? OS_FOLDER
                                                                                    : OS_REGULAR,
                          .size = join_halves(facts.nFileSizeHigh, facts.nFileSizeLow),
                          .modified_ns = nanoseconds_of(facts.ftLastWriteTime),
                          .changed_ns = nanoseconds_of(changed),
                          .device = facts.dwVolumeSerialNumber,
                          .inode = join_halves(facts.nFileIndexHigh, facts.nFileIndexLow),
                          .n_names = facts.nNumberOfLinks};
}
