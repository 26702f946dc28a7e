#include "base/os/library.h"

#include <dlfcn.h>

gloam_status os_library_open(os_library **library, const char *name, gloam_error *error) {
    *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    return *library ? GLOAM_OK : FAIL(error, GLOAM_ERROR_IO, "cannot load %s: %s", name, dlerror());
}

void os_library_close(os_library *library) {
    if (library)
        dlclose(library);
}

void *os_library_symbol(os_library *library, const char *name) {
    return dlsym(library ? (void *)library : RTLD_DEFAULT, name);
}
