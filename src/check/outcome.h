/* The two sides of a comparison, and how it came out. All their data is on the host. */
#ifndef GLOAM_CHECK_OUTCOME_H
#define GLOAM_CHECK_OUTCOME_H

#include <stdarg.h>
#include <stdio.h>

#include "check/expectation.h"

typedef struct {
    const op_data *start, *expected, *actual;
    int32_t row_stride;    /* Rows that row_is_sampled leaves out need only be finite. */
    double tolerance;      /* The relative L2 error that a row may have. */
    double route_slack;    /* How far scores may move, if the two sides had different inputs. */
    expectation *rounding; /* Says what rounding adds to the tolerance. It may be NULL. */
} comparison;

typedef struct {
    double worst_error;
    size_t n_near_ties;
    char fault[512]; /* Empty if the two sides agree. */
} outcome;

/* Records a fault, unless there is one already. */
__attribute__((format(printf, 2, 3))) static inline void outcome_fail(outcome *v,
                                                                      const char *format, ...) {
    if (v->fault[0])
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(v->fault, sizeof v->fault, format, arguments);
    va_end(arguments);
}

#endif
