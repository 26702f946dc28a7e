/* Compares the keys or the experts that an operation chose. Two choices may differ only at a near
 * tie, which is confirmed by computing their scores again in double precision. */
#ifndef GLOAM_CHECK_CHOICES_H
#define GLOAM_CHECK_CHOICES_H

#include "check/outcome.h"

gloam_status compare_selections(outcome *, const comparison *, gloam_error *);
gloam_status compare_routes(outcome *, const comparison *, gloam_error *);

#endif
