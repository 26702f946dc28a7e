/* Whether one result of an operation agrees with another. Every mirror here is on the host. */
#ifndef GLOAM_CHECK_JUDGE_H
#define GLOAM_CHECK_JUDGE_H

#include "check/expectation.h"

typedef struct {
    const mirror *start, *expected, *actual;
    int32_t row_stride;    /* rows that `row_is_sampled` leaves out need only be finite */
    double tolerance;      /* of a row's relative L2 error */
    double route_slack;    /* how far scores may move, if the two sides had different inputs */
    expectation *rounding; /* what rounding adds to the tolerance; or NULL */
} comparison;

typedef struct {
    double worst_error;
    size_t n_near_ties;
    char fault[512]; /* empty if they agree */
} verdict;

/* Compares a back end's result with the reference's, allowing for the back end's rounding. */
gloam_status judge_with_reference(verdict *, expectation *, const mirror *actual, gloam_error *);

gloam_status judge_results(verdict *, const comparison *, gloam_error *);

/* The two must have the same bits. */
verdict judge_bits(const mirror *expected, const mirror *actual);

/* Records a fault, unless there is one already. */
void verdict_fail(verdict *, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Parts of judge_results: for outputs that are floats, and for choices, which may differ at near
 * ties. */
gloam_status judge_outputs(verdict *, const comparison *, gloam_error *);
gloam_status judge_selections(verdict *, const comparison *, gloam_error *);
gloam_status judge_routes(verdict *, const comparison *, gloam_error *);

#endif
