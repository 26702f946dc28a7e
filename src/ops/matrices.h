/* The matrices that operations read, as they lie in the host's memory. */
#ifndef GLOAM_OPS_MATRICES_H
#define GLOAM_OPS_MATRICES_H

#include "base/pager.h"
#include "ops/table.h"

/* The matrices that are present; returns their number. */
size_t op_matrices(matrix *found[MAX_MATRICES], op *);

/* One plane as a matrix of its own. */
matrix matrix_plane(const matrix *, int32_t plane);

/* Of its rows, without what may lie between its planes. */
size_t matrix_bytes(const matrix *);

/* These tell a pager, or NULL, of what is about to be read. An operation's inputs must be ready:
 * they say which experts, and which rows of a table. */
void page_in_matrix(pager *, const matrix *);
void page_in_expert(pager *, const ffn *routed, int32_t expert);
void page_in_op(pager *, const op *);

#endif
