/* What follows from the definitions, for an operation of any kind. */
#ifndef GLOAM_OPS_TABLE_H
#define GLOAM_OPS_TABLE_H

#include "base/error.h"
#include "ops/definition.h"

const op_definition *op_definition_of(op_kind);
const char *op_kind_name(op_kind);     /* "project" */
const char *pass_kind_name(pass_kind); /* "decode" */

/* Writes one line that states an operation's whole shape. */
void op_describe(char text[OP_TEXT_BYTES], const op *);

/* The layout points into the operation. A zero extent will do, unless the sizes of the cache, the
 * page tables or a gathered input are wanted. */
op_layout op_layout_of(const op *, op_extent);

/* These return NULL for an operation that has none. */
row_places *op_places(const op *);
const cache_rows *op_cache(const op *);

/* These follow no pointer. In decode, every row is of its own sequence and sees `length` positions.
 * In prefill `length` is ignored, since max_length is exact. */
op_cost cost_of_op(const op *, double length);
op_cost cost_of_ops(const op *, size_t n_ops, double length);

/* Returns the scratch memory that the reference needs. */
size_t op_reference_bytes(const op *);

/* Runs the reference on an operation in the host's memory, with scratch memory of its own. */
gloam_status op_run_reference(const op *, simulation *, gloam_error *);

#endif
