#ifndef GLOAM_BASE_CLOCK_H
#define GLOAM_BASE_CLOCK_H

/* Seconds from an arbitrary start, on a clock that never goes back. */
double clock_seconds(void);

#endif
