#include "base/os/library.h"

#include <stdlib.h>

#include "base/os/windows/system.h"
#include "base/sizes.h"

#include <psapi.h>

/* It searches the program's folder and the system's, and never the current one. */
gloam_status os_library_open(os_library **library, const char *name, gloam_error *error) {
    *library = NULL;
    wchar_t *wide = utf16_of(name);
    if (!wide)
        return FAIL_MEMORY(error);
    *library = (os_library *)LoadLibraryExW(wide, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    const gloam_status status = *library ? GLOAM_OK : fail_with_last_error(error, "load", name);
    free(wide);
    return status;
}

void os_library_close(os_library *library) {
    if (library)
        FreeLibrary((HMODULE)library);
}

void *os_library_symbol(os_library *library, const char *name) {
    if (library)
        return (void *)GetProcAddress((HMODULE)library, name);
    HMODULE modules[1024];
    DWORD n_bytes = 0;
    EnumProcessModules(GetCurrentProcess(), modules, sizeof modules, &n_bytes);
    void *symbol = NULL;
    for (size_t i = 0; !symbol && i < MIN(n_bytes, sizeof modules) / sizeof(HMODULE); i++)
        symbol = (void *)GetProcAddress(modules[i], name);
    return symbol;
}
