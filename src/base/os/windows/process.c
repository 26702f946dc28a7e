#include "base/os/process.h"

#include <corecrt_startup.h>
#include <stdlib.h>
#include <string.h>

#include "base/os/windows/console.h"
#include "base/os/windows/system.h"
#include "base/sizes.h"

#ifdef __MINGW32__                  /* Version 10 does not declare it. */
int _configure_wide_argv(int mode); // NOLINT
#endif

enum { WITHOUT_WILDCARDS = 1 };

/* Otherwise Windows 11 moves a program to the slow cores while its window is in the background. */
static void refuse_throttling(void) {
    PROCESS_POWER_THROTTLING_STATE state = {PROCESS_POWER_THROTTLING_CURRENT_VERSION,
                                            PROCESS_POWER_THROTTLING_EXECUTION_SPEED, 0};
    SetProcessInformation(GetCurrentProcess(), ProcessPowerThrottling, &state, sizeof state);
}

/* The arguments of main are in the system's code page, which lacks most characters. */
char **os_start_program(char **arguments) {
    console_prepare();
    refuse_throttling();
    _configure_wide_argv(WITHOUT_WILDCARDS);
    arguments = calloc((size_t)__argc + 1, sizeof *arguments);
    for (int i = 0; arguments && i < __argc; i++)
        if (!(arguments[i] = utf8_of(__wargv[i])))
            abort();
    if (!arguments)
        abort();
    return arguments;
}

/* Callers keep the values that they are given, so each distinct one is stored for good. */
static const char *intern(char *value) {
    static SRWLOCK lock = SRWLOCK_INIT;
    static buffer values; /* Pointers. */
    char *known = NULL;
    AcquireSRWLockExclusive(&lock);
    for (size_t i = 0; !known && i < values.length / sizeof value; i++)
        if (strcmp(((char **)values.data)[i], value) == 0)
            known = ((char **)values.data)[i];
    if (known)
        free(value);
    else
        buffer_append(&values, (const void *)&value, sizeof value);
    ReleaseSRWLockExclusive(&lock);
    return known ? known : value;
}

const char *os_environment(const char *name) {
    enum { MAX_VALUE_LENGTH = 32768 }; /* Windows' own limit. */
    wchar_t wide_value[MAX_VALUE_LENGTH], *wide_name = utf16_of(name);
    const DWORD length =
        wide_name ? GetEnvironmentVariableW(wide_name, wide_value, MAX_VALUE_LENGTH) : 0;
    free(wide_name);
    char *value = length > 0 && length < MAX_VALUE_LENGTH ? utf8_of(wide_value) : NULL;
    return value ? intern(value) : NULL;
}

void os_set_default_environment(const char *name, const char *value) {
    if (!os_environment(name))
        _putenv_s(name, value);
}

const char *os_home_folder(void) {
    return os_environment("USERPROFILE");
}

bool os_cache_folder(buffer *path) {
    const char *caches = os_environment("LOCALAPPDATA");
    if (caches)
        buffer_format(path, "%s\\gloam", caches);
    return caches != NULL;
}

/* Windows allows millions of handles. */
void os_allow_open_files(size_t count) {
    (void)count;
}

int64_t os_process_id(void) {
    return GetCurrentProcessId();
}

/* Windows has no way to ask a console program, so this ends it at once. */
void os_terminate(int64_t process) {
    HANDLE handle = OpenProcess(PROCESS_TERMINATE, FALSE, (DWORD)process);
    if (handle) {
        TerminateProcess(handle, EXIT_FAILURE);
        CloseHandle(handle);
    }
}
