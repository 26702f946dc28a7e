#include "base/os/terminal.h"

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/os/process.h"

bool os_is_terminal(FILE *stream) {
    return isatty(fileno(stream));
}

bool os_is_redirected(FILE *stream) {
    struct stat facts;
    return fstat(fileno(stream), &facts) == 0 &&
           (S_ISFIFO(facts.st_mode) || S_ISSOCK(facts.st_mode) || S_ISREG(facts.st_mode));
}

bool os_await_input(FILE *stream, double seconds) {
    struct pollfd input = {.fd = fileno(stream), .events = POLLIN};
    return poll(&input, 1, (int)(seconds * 1000)) > 0 && !(input.revents & POLLNVAL);
}

bool os_shows_colour(FILE *stream) {
    return os_is_terminal(stream) && !os_environment("NO_COLOR");
}
