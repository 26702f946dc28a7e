/* The matrices that operations read, as they lie in the host's memory. */
#ifndef GLOAM_OPS_MATRICES_H
#define GLOAM_OPS_MATRICES_H

#include "base/pager.h"
#include "ops/table.h"

/* Lists the matrices that are present, and returns their number. */
size_t op_matrices(matrix *found[MAX_MATRICES], op *);

/* Returns one plane as a matrix of its own. */
matrix matrix_plane(const matrix *, int32_t plane);

/* Returns the size of its rows, without any gaps between its planes. */
size_t matrix_bytes(const matrix *);

/* These tell a pager, which may be NULL, what is about to be read. An operation's inputs must be
 * ready, since they say which experts and which rows of a table it reads. */
void page_in_matrix(pager *, const matrix *);
void page_in_expert(pager *, const ffn *routed, int32_t expert);
void page_in_op(pager *, const op *);

#endif
