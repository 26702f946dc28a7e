#include "base/os/signals.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/sizes.h"

/* In the order of their bits in the header. */
static const int stop_signals[] = {SIGINT, SIGTERM, SIGHUP};

/* A handler can reach only globals. */
static struct sigaction earlier_actions[COUNT_OF(stop_signals)];
static volatile sig_atomic_t caught_signal;
static atomic_bool has_caught, has_continued;
static _Atomic(const char *) watchdog_message;

static void note_stop(int number) {
    caught_signal = number;
    has_caught = true;
}

const atomic_bool *os_catch_signals(int which) {
    const struct sigaction once = {.sa_handler = note_stop,
                                   .sa_flags = (int)(SA_RESTART | SA_RESETHAND)};
    caught_signal = 0;
    has_caught = false;
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        sigaction(stop_signals[i], NULL, &earlier_actions[i]);
        const bool stays_ignored =
            (which & OS_UNLESS_IGNORED) && earlier_actions[i].sa_handler == SIG_IGN;
        if ((which & 1 << i) && !stays_ignored)
            sigaction(stop_signals[i], &once, NULL);
    }
    return &has_caught;
}

void os_release_signals(void) {
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        sigaction(stop_signals[i], &earlier_actions[i], NULL);
}

void os_resend_signal(void) {
    if (caught_signal)
        raise(caught_signal);
}

void os_ignore_terminate(void) {
    signal(SIGTERM, SIG_IGN);
}

static void note_continue(int number) {
    (void)number;
    has_continued = true;
}

atomic_bool *os_catch_continue(void) {
    sigaction(SIGCONT, &(struct sigaction){.sa_handler = note_continue, .sa_flags = SA_RESTART},
              NULL);
    return &has_continued;
}

static void give_up(int number) {
    (void)number;
    const char *message = watchdog_message;
    _exit(write(STDERR_FILENO, message, strlen(message)) < 0 ? 2 : EXIT_FAILURE);
}

void os_set_watchdog(unsigned seconds, const char *message) {
    if (seconds > 0) {
        watchdog_message = message;
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = give_up}, NULL);
    }
    alarm(seconds);
}
