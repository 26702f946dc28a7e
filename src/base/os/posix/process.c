#include "base/os/process.h"

#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#ifdef __APPLE__
#include <libproc.h>
#undef MIN /* base/sizes.h defines both. */
#undef MAX
#endif

#include "base/sizes.h"

char **os_start_program(char **arguments) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    return arguments;
}

const char *os_environment(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

void os_set_default_environment(const char *name, const char *value) {
    setenv(name, value, 0);
}

const char *os_home_folder(void) {
    return os_environment("HOME");
}

bool os_cache_folder(buffer *path) {
    const char *caches = os_environment("XDG_CACHE_HOME"), *home = os_home_folder();
    if (caches && caches[0] == '/') /* The XDG specification has a relative path ignored. */
        buffer_format(path, "%s/gloam", caches);
    else if (home)
        buffer_format(path, "%s/.cache/gloam", home);
    else
        return false;
    return true;
}

void os_host_name(char *name, size_t size) {
    memset(name, 0, size);
    gethostname(name, size - 1);
}

void os_allow_open_files(size_t count) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= count)
        return;
    limit.rlim_cur = MIN(limit.rlim_max, count);
    setrlimit(RLIMIT_NOFILE, &limit);
}

int64_t os_process_id(void) {
    return getpid();
}

int64_t os_parent_id(void) {
    return getppid();
}

bool os_runs_program(int64_t process, const char *name) {
    char program[PATH_MAX] = "";
#ifdef __APPLE__
    const bool is_known = proc_pidpath((int)process, program, sizeof program) > 0;
#else
    char link[64];
    snprintf(link, sizeof link, "/proc/%d/exe", (int)process);
    const bool is_known = readlink(link, program, sizeof program - 1) > 0;
#endif
    const char *slash = is_known ? strrchr(program, '/') : NULL;
    return slash && strcmp(slash + 1, name) == 0;
}

void os_terminate(int64_t process) {
    kill((pid_t)process, SIGTERM);
}
