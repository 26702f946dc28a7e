#include "base/os/child.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os/posix/descriptor.h"
#include "base/os/process.h"

#ifdef __APPLE__
extern char **environ;
#endif

bool os_has_program(const char *name) {
    for (const char *folder = os_environment("PATH"); folder;) {
        const size_t length = strcspn(folder, ":");
        char path[OS_MAX_PATH];
        snprintf(path, sizeof path, "%.*s%s%s", (int)length, folder, length ? "/" : "", name);
        if (os_path_info(path).kind == OS_REGULAR && access(path, X_OK) == 0)
            return true;
        folder = folder[length] ? folder + length + 1 : NULL;
    }
    return false;
}

static bool is_replaced(const char *variable, const char *const *replacements) {
    for (; *replacements; replacements++)
        if (strncmp(variable, *replacements, strcspn(*replacements, "=") + 1) == 0)
            return true;
    return false;
}

/* Appends an array of pointers, which ends in NULL. */
static void merge_environment(buffer *merged, const char *const *variables) {
    for (char **own = environ; *own; own++)
        if (!is_replaced(*own, variables))
            buffer_append(merged, (const void *)own, sizeof *own);
    do
        buffer_append(merged, (const void *)variables, sizeof *variables);
    while (*variables++);
}

/* A child inherits what is ignored, so it gets those signals back. Returns an errno. */
static int spawn(pid_t *child, char *const *arguments, char *const *environment) {
    sigset_t restored;
    sigemptyset(&restored);
    const int ignored[] = {SIGINT, SIGQUIT, SIGPIPE, SIGXFSZ};
    for (size_t i = 0; i < sizeof ignored / sizeof *ignored; i++) {
        signal(ignored[i], SIG_IGN);
        sigaddset(&restored, ignored[i]);
    }
    signal(SIGCHLD, SIG_DFL); /* If it is ignored, the child's status is thrown away. */
    posix_spawnattr_t settings;
    posix_spawnattr_init(&settings);
    posix_spawnattr_setsigdefault(&settings, &restored);
    posix_spawnattr_setflags(&settings, POSIX_SPAWN_SETSIGDEF);
    const int cause = posix_spawnp(child, arguments[0], NULL, &settings, arguments, environment);
    posix_spawnattr_destroy(&settings);
    return cause;
}

gloam_status os_child_start(int64_t *process, const char *const *arguments,
                            const char *const *variables, gloam_error *error) {
    buffer environment = {0};
    merge_environment(&environment, variables);
    pid_t child = 0;
    const int cause = environment.failed ? ENOMEM
                                         : spawn(&child, (char *const *)arguments,
                                                 (char *const *)environment.data);
    buffer_free(&environment);
    if (cause != 0)
        return FAIL(error, GLOAM_ERROR_IO, "cannot start %s: %s", arguments[0], strerror(cause));
    *process = child;
    return GLOAM_OK;
}

bool os_child_has_ended(int *exit_status, int64_t process) {
    int status = 0;
    if (waitpid((pid_t)process, &status, WNOHANG) == 0)
        return false;
    *exit_status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    return true;
}

int os_divert_errors(const char *path) {
    const int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0600);
    if (file < 0)
        return -1;
    const int earlier = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
    if (earlier >= 0)
        dup2(file, STDERR_FILENO);
    close(file);
    return earlier;
}

void os_restore_errors(int saved_stderr) {
    if (saved_stderr < 0)
        return;
    dup2(saved_stderr, STDERR_FILENO);
    close(saved_stderr);
}
