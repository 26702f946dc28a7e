/* Signals from the user and the system. They belong to the whole process, so only programs call
 * these functions, from their main thread, and the library never does. */
#ifndef GLOAM_BASE_OS_SIGNALS_H
#define GLOAM_BASE_OS_SIGNALS_H

#include <stdatomic.h>
#include <stdbool.h>

enum {
    OS_INTERRUPT = 1, /* Ctrl-C. */
    OS_TERMINATE = 2,
    OS_HANGUP = 4,
    OS_UNLESS_IGNORED = 8 /* A signal that the process ignores, as under nohup, stays ignored. */
};

/* From now on these signals set the returned flag, which starts as false. The same signal a second
 * time ends the process. Calls do not nest. */
const atomic_bool *os_catch_signals(int which);

/* Gives the signals back the effect that they had before. */
void os_release_signals(void);

/* After os_release_signals, lets the signal that was caught, if any, have that effect. */
void os_resend_signal(void);

/* ---- Only gloam-mpi uses the rest, so Windows lacks it. ---- */

void os_ignore_terminate(void);

/* Sets the returned flag each time the process continues after it was suspended. */
atomic_bool *os_catch_continue(void);

/* Ends the process with a failure after this many seconds, and prints `message`, which must stay
 * valid until then. Zero seconds cancel that. */
void os_set_watchdog(unsigned seconds, const char *message);

#endif
