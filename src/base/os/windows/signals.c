/* The console's events stand for signals: Ctrl-C for OS_INTERRUPT, Ctrl-Break for OS_TERMINATE, and
 * the closing of its window, or of the user's session, for OS_TERMINATE and OS_HANGUP alike. */
#include "base/os/signals.h"

#include <stdlib.h>
#include <windows.h>

#include "base/os/thread.h"

static atomic_int awaited; /* The signals that are to be caught, and have not come yet. */
static atomic_bool has_caught;

/* Windows calls it on a new thread. If it declines an event, the process ends. */
static BOOL WINAPI handle_event(DWORD event) {
    const bool is_key = event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT;
    const int signals = event == CTRL_C_EVENT ? OS_INTERRUPT
                        : is_key              ? OS_TERMINATE
                                              : OS_TERMINATE | OS_HANGUP;
    if (!(atomic_fetch_and(&awaited, ~signals) & signals))
        return FALSE;
    has_caught = true;
    /* After a closing, the process ends when this returns, or else in about five seconds. */
    if (!is_key)
        Sleep(INFINITE);
    return TRUE;
}

static void install(void) {
    SetConsoleCtrlHandler(handle_event, TRUE);
}

/* A process that was started to ignore Ctrl-C is never told of it, whatever `which` says. */
const atomic_bool *os_catch_signals(int which) {
    static os_once_flag once;
    os_once(&once, install);
    has_caught = false;
    awaited = which;
    return &has_caught;
}

void os_release_signals(void) {
    awaited = 0;
}

void os_resend_signal(void) {
    if (has_caught)
        exit((int)STATUS_CONTROL_C_EXIT);
}
