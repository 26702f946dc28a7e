/* Reading a mapped page that its file no longer has raises SIGBUS. This turns that signal into a
 * flag for the ranges that it guards, and passes every other SIGBUS to the program's handler. */
#ifndef GLOAM_BASE_OS_POSIX_BUS_ERRORS_H
#define GLOAM_BASE_OS_POSIX_BUS_ERRORS_H

#include <stdbool.h>
#include <stddef.h>

typedef struct guarded_range guarded_range;

/* After its first fault the whole range reads as zeros. Returns NULL if memory has run out. */
guarded_range *bus_errors_guard(const void *bytes, size_t size);
void bus_errors_release(guarded_range *); /* Accepts NULL. */
bool bus_errors_occurred(const guarded_range *);

/* Takes the signal back if the program has installed a handler or blocked it since. */
void bus_errors_rearm(void);

#endif
