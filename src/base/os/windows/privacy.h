/* Files and folders that only this user can open. */
#ifndef GLOAM_BASE_OS_WINDOWS_PRIVACY_H
#define GLOAM_BASE_OS_WINDOWS_PRIVACY_H

#include "base/os/windows/system.h"

/* CreateFileW, with the flag OS_PRIVATE honoured if `flags` has it. */
HANDLE create_file(const char *path, DWORD access, DWORD sharing, DWORD disposition, int flags);

#endif
