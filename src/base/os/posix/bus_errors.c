#include "base/os/posix/bus_errors.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

/* The handler walks the list without a lock, so entries are reused and never freed. */
struct guarded_range {
    guarded_range *next;
    _Atomic(const void *) bytes; /* NULL in an unused entry. */
    atomic_size_t size;
    atomic_bool has_faulted;
};

static _Atomic(guarded_range *) ranges;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t n_guarded;

/* A handler that the program installs over ours may pass signals on to ours. If the same function
 * then took the signal back, the two would call each other for ever. So there are two functions,
 * each of which passes on to the handler that it displaced. */
enum { N_HANDLERS = 2 };
static struct sigaction displaced[N_HANDLERS];
static int n_installed;

static bool absorb(const siginfo_t *info) {
    if (info->si_code != BUS_ADRERR && info->si_code != BUS_OBJERR && info->si_code != BUS_ADRALN)
        return false; /* A process sent it, so it has no address. */
    for (guarded_range *range = ranges; range; range = range->next) {
        const void *bytes = range->bytes;
        const size_t size = range->size;
        if (!bytes || (uintptr_t)info->si_addr - (uintptr_t)bytes >= size || bytes != range->bytes)
            continue;
        range->has_faulted = true;
        return mmap((void *)bytes, size, PROT_READ,
                    MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED;
    }
    return false;
}

static void handle(const struct sigaction *next, siginfo_t *info, void *context) {
    const int saved_errno = errno;
    const bool is_absorbed = absorb(info);
    errno = saved_errno;
    if (is_absorbed)
        return;
    if (next->sa_handler == SIG_DFL || next->sa_handler == SIG_IGN ||
        (next->sa_flags & SA_RESETHAND)) {
        sigaction(SIGBUS, next, NULL);
        raise(SIGBUS);
    } else if (next->sa_flags & SA_SIGINFO) {
        next->sa_sigaction(SIGBUS, info, context);
    } else {
        next->sa_handler(SIGBUS);
    }
}

static void first_handler(int number, siginfo_t *info, void *context) {
    (void)number;
    handle(&displaced[0], info, context);
}

static void second_handler(int number, siginfo_t *info, void *context) {
    (void)number;
    handle(&displaced[1], info, context);
}

static void (*const handlers[N_HANDLERS])(int, siginfo_t *, void *) = {first_handler,
                                                                       second_handler};

/* Which of our handlers this is, or -1. */
static int handler_index(const struct sigaction *action) {
    for (int i = 0; i < N_HANDLERS; i++)
        if (action->sa_sigaction == handlers[i])
            return i;
    return -1;
}

static void install(void) {
    struct sigaction current;
    sigaction(SIGBUS, NULL, &current);
    int index = handler_index(&current);
    /* A program that saves and restores a handler with signal() loses its flags. */
    const bool is_in_place = index >= 0 && (current.sa_flags & SA_SIGINFO);
    if (index < 0) {
        const bool may_pass_on = current.sa_handler != SIG_DFL && current.sa_handler != SIG_IGN;
        index = may_pass_on ? n_installed : 0;
        if (index == N_HANDLERS)
            return;
        displaced[index] = current;
    }
    n_installed = index + 1;
    /* Go requires SA_ONSTACK of every handler in its process. */
    const struct sigaction ours = {.sa_sigaction = handlers[index],
                                   .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
    if (!is_in_place)
        sigaction(SIGBUS, &ours, NULL);
}

/* Leaves the signal as the program set it, so that the library can be unloaded. */
static void uninstall(void) {
    struct sigaction current;
    sigaction(SIGBUS, NULL, &current);
    const int index = handler_index(&current);
    if (index >= 0) {
        sigaction(SIGBUS, &displaced[index], NULL);
        n_installed = index;
    }
}

void bus_errors_rearm(void) {
    /* A fault in a thread that blocks the signal ends the process without any handler. */
    sigset_t bus;
    sigemptyset(&bus);
    sigaddset(&bus, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &bus, NULL);
    pthread_mutex_lock(&lock);
    install();
    pthread_mutex_unlock(&lock);
}

guarded_range *bus_errors_guard(const void *bytes, size_t size) {
    pthread_mutex_lock(&lock);
    guarded_range *range = ranges;
    while (range && range->bytes)
        range = range->next;
    if (!range && (range = calloc(1, sizeof *range))) {
        range->next = ranges;
        ranges = range;
    }
    if (range) {
        range->has_faulted = false;
        range->size = size;
        range->bytes = bytes;
        n_guarded++;
    }
    pthread_mutex_unlock(&lock);
    if (range)
        bus_errors_rearm();
    return range;
}

void bus_errors_release(guarded_range *range) {
    if (!range)
        return;
    pthread_mutex_lock(&lock);
    range->bytes = NULL;
    if (--n_guarded == 0)
        uninstall();
    pthread_mutex_unlock(&lock);
}

bool bus_errors_occurred(const guarded_range *range) {
    return range->has_faulted;
}
