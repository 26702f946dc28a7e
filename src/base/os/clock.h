/* Time. */
#ifndef GLOAM_BASE_OS_CLOCK_H
#define GLOAM_BASE_OS_CLOCK_H

#include <stddef.h>
#include <stdint.h>

/* Seconds from an arbitrary start, on a clock that never goes back. */
double clock_seconds(void);

/* The date, in nanoseconds since 1970. */
int64_t clock_date_ns(void);

/* The local date, as strftime writes it. The text is empty if it does not fit. */
void clock_format_date(char *text, size_t size, const char *format);

/* A signal may end the sleep early. */
void clock_sleep(double seconds);

#endif
