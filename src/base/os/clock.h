/* Time. */
#ifndef GLOAM_BASE_OS_CLOCK_H
#define GLOAM_BASE_OS_CLOCK_H

#include <stdint.h>

/* Seconds from an arbitrary start, on a clock that never goes back. */
double clock_seconds(void);

/* The date, in nanoseconds since 1970. */
int64_t clock_date_ns(void);

/* A signal may end the sleep early. */
void clock_sleep(double seconds);

#endif
