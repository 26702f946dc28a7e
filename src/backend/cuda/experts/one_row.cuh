/* `experts` for one row, where a layer is so small that launches take much of its time. */
#pragma once

#include "backend/cuda/experts/router_results.cuh"

bool suits_one_row(const Device &, const op &);

/* It has one for each hidden value. They take no more scratch memory than the strips' buffers. */
inline int one_row_mailboxes(const experts_op &o) {
    return (o.routes.n_slots + (o.shared.gate.data ? 1 : 0)) * o.routed.gate.n_out;
}

/* `route` is needed only if the router's results are not empty. */
void launch_one_row(Device &, const op &, const route_op &route, const RouterResults &);
