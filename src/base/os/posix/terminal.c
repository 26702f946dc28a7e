#include "base/os/terminal.h"

#include <errno.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <unistd.h>

bool os_is_terminal(FILE *stream) {
    return isatty(fileno(stream));
}

bool os_is_redirected(FILE *stream) {
    struct stat facts;
    return fstat(fileno(stream), &facts) == 0 &&
           (S_ISFIFO(facts.st_mode) || S_ISSOCK(facts.st_mode) || S_ISREG(facts.st_mode));
}

/* On macOS, poll() does not work on devices such as /dev/tty and /dev/null. */
bool os_await_input(FILE *stream, double seconds) {
    const int descriptor = fileno(stream);
    const long microseconds = (long)(seconds * 1e6);
    struct timeval limit = {microseconds / 1000000, (suseconds_t)(microseconds % 1000000)};
    fd_set input;
    FD_ZERO(&input);
    FD_SET(descriptor, &input);
    return select(descriptor + 1, &input, NULL, NULL, &limit) > 0;
}

bool os_pipe_was_closed(void) {
    return errno == EPIPE;
}
