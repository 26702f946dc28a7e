#include "base/os/terminal.h"

#include <unistd.h>

#include "base/os/process.h"

bool os_is_terminal(FILE *stream) {
    return isatty(fileno(stream));
}

bool os_shows_colour(FILE *stream) {
    return os_is_terminal(stream) && !os_environment("NO_COLOR");
}
