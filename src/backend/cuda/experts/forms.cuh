/* Which kernels serve an `experts` of few rows, and so what its router must leave for them. */
#pragma once

#include "backend/cuda/experts/one_row.cuh"

bool experts_suit_strips(const Device &, const op &);

/* They are empty unless this `route` leaves the choice to the `experts` after it. */
RouterResults router_results(const Device &, const op *route);
