#include "base/os/windows/console.h"

#include <fcntl.h>
#include <io.h>
#include <stdlib.h>
#include <windows.h>

#include "base/os/clock.h"
#include "base/os/terminal.h"
#include "base/sizes.h"

static const double POLL_SECONDS = 0.002;

/* The console outlives the program, so it gets its settings back. */
static struct {
    UINT input_page, output_page;
    HANDLE screen;
    DWORD mode;
} earlier;

static HANDLE handle_of(FILE *stream) {
    const int descriptor = _fileno(stream);
    return descriptor < 0 ? INVALID_HANDLE_VALUE : (HANDLE)_get_osfhandle(descriptor);
}

static void restore(void) {
    SetConsoleCP(earlier.input_page);
    SetConsoleOutputCP(earlier.output_page);
    if (earlier.screen)
        SetConsoleMode(earlier.screen, earlier.mode);
}

/* As the first handler it is called last, when no other has caught the event. */
static BOOL WINAPI restore_before_ending(DWORD event) {
    (void)event;
    restore();
    return FALSE;
}

static void make_binary(FILE *stream) {
    if (_fileno(stream) >= 0)
        _setmode(_fileno(stream), _O_BINARY);
}

void console_prepare(void) {
    make_binary(stdin);
    make_binary(stdout);
    make_binary(stderr);
    setvbuf(stderr, NULL, _IONBF, 0);
    earlier.input_page = GetConsoleCP();
    earlier.output_page = GetConsoleOutputCP();
    if (!earlier.output_page)
        return;
    SetConsoleCP(CP_UTF8);
    SetConsoleOutputCP(CP_UTF8);
    HANDLE screen = handle_of(os_is_terminal(stdout) ? stdout : stderr);
    if (GetConsoleMode(screen, &earlier.mode)) {
        earlier.screen = screen;
        SetConsoleMode(
            screen, (earlier.mode | ENABLE_PROCESSED_OUTPUT | ENABLE_VIRTUAL_TERMINAL_PROCESSING) &
                        ~DISABLE_NEWLINE_AUTO_RETURN);
    }
    atexit(restore);
    SetConsoleCtrlHandler(restore_before_ending, TRUE);
}

/* _isatty would take NUL for a terminal. */
bool os_is_terminal(FILE *stream) {
    return GetConsoleMode(handle_of(stream), &(DWORD){0});
}

bool os_is_redirected(FILE *stream) {
    const DWORD type = GetFileType(handle_of(stream));
    return type == FILE_TYPE_DISK || type == FILE_TYPE_PIPE;
}

/* A console's queue also holds the releases of keys, and changes of focus. */
static bool has_typed_text(HANDLE console) {
    INPUT_RECORD events[64];
    DWORD n_events = 0;
    PeekConsoleInputW(console, events, COUNT_OF(events), &n_events);
    for (DWORD i = 0; i < n_events; i++)
        if (events[i].EventType == KEY_EVENT && events[i].Event.KeyEvent.bKeyDown &&
            events[i].Event.KeyEvent.uChar.UnicodeChar)
            return true;
    return false;
}

static bool has_input(FILE *stream) {
    HANDLE input = handle_of(stream);
    DWORD n_bytes = 0;
    if (os_is_terminal(stream))
        return has_typed_text(input);
    if (GetFileType(input) == FILE_TYPE_PIPE)
        return !PeekNamedPipe(input, NULL, 0, NULL, &n_bytes, NULL) || n_bytes > 0;
    return input != INVALID_HANDLE_VALUE;
}

/* Windows cannot wait on a pipe without reading it. */
bool os_await_input(FILE *stream, double seconds) {
    for (const double deadline = clock_seconds() + seconds; !has_input(stream);) {
        if (clock_seconds() >= deadline)
            return false;
        clock_sleep(POLL_SECONDS);
    }
    return true;
}

/* The C library gives EINVAL for the second of these. */
bool os_pipe_was_closed(void) {
    return _doserrno == ERROR_BROKEN_PIPE || _doserrno == ERROR_NO_DATA ||
           _doserrno == ERROR_PIPE_NOT_CONNECTED;
}
