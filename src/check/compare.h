/* Whether one result of an operation agrees with another. */
#ifndef GLOAM_CHECK_COMPARE_H
#define GLOAM_CHECK_COMPARE_H

#include "check/outcome.h"

/* Compares a back end's result with the reference's, allowing for the back end's rounding. */
gloam_status compare_with_reference(outcome *, expectation *, const op_data *actual, gloam_error *);

/* Compares all that the operation writes. */
gloam_status compare_results(outcome *, const comparison *, gloam_error *);

/* Compares only the outputs that are floats. */
gloam_status compare_outputs(outcome *, const comparison *, gloam_error *);

/* Checks that the two have the same bits. */
outcome compare_bits(const op_data *expected, const op_data *actual);

#endif
