/* Comparing the keys or the experts that an operation chose. They may differ only at a near tie,
 * which is shown by working out their scores again in double precision. */
#ifndef GLOAM_CHECK_CHOICES_H
#define GLOAM_CHECK_CHOICES_H

#include "check/outcome.h"

gloam_status compare_selections(outcome *, const comparison *, gloam_error *);
gloam_status compare_routes(outcome *, const comparison *, gloam_error *);

#endif
