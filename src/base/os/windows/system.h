/* What the Windows implementations share: UTF-16, errors and the facts about a handle. */
#ifndef GLOAM_BASE_OS_WINDOWS_SYSTEM_H
#define GLOAM_BASE_OS_WINDOWS_SYSTEM_H

#include <windows.h>

#include "base/os/file.h"

enum { SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE };

/* The caller frees these. They are NULL if memory has run out. */
wchar_t *utf16_of(const char *text);
char *utf8_of(const wchar_t *text);

/* An absolute path in the form that is exempt from the limit of 260 characters. It is empty, and so
 * names nothing, if the path is too long or is not UTF-8. */
typedef struct {
    wchar_t text[OS_MAX_PATH];
} native_path;

native_path native_path_of(const char *path);

/* Opens a file or a folder that exists, and keeps nobody else from it. */
HANDLE open_existing(const char *path, DWORD access, DWORD flags);

/* Describes the thread's last error, as "cannot VERB NAME: CAUSE", and returns GLOAM_ERROR_IO. */
gloam_status fail_with_last_error(gloam_error *, const char *verb, const char *name);

/* FILETIME counts tenths of a microsecond from 1601. */
int64_t nanoseconds_of(FILETIME);
FILETIME file_time_of(int64_t nanoseconds);

os_file_info file_info_of(HANDLE);

#endif
