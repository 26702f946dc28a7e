/* An operation together with its data, on the host or in a back end. Copies between the two use
 * only the calls of backend.h. */
#ifndef GLOAM_CHECK_OP_DATA_H
#define GLOAM_CHECK_OP_DATA_H

#include "backend/backend.h"
#include "ops/matrices.h"

typedef struct {
    op_buffer at[MAX_BUFFERS];
    size_t count;
} buffer_list;

/* With only its first three fields set, it is a view, and owns nothing. */
typedef struct {
    op op;
    op_extent extent;
    backend *home; /* The back end that holds the data, or NULL for the host. */
    void *blocks[MAX_BUFFERS];
    matrix uploads[MAX_MATRICES];
} op_data;

/* Lists the buffers that are present and pass the filter. */
buffer_list op_data_buffers(const op_data *, unsigned filter);

/* Makes a view of an operation in a back end, and reads its extent from its page tables. */
gloam_status op_data_view(op_data *, backend *, const op *, gloam_error *);

/* Returns a view of one row of a host operation. */
op_data op_data_row(const op_data *, int32_t row);

/* Gives the buffers that pass the filter new, unset memory at `home`, and shares the rest with
 * `like`. The caller closes it, after a failure too. */
gloam_status op_data_open(op_data *, backend *home, const op_data *like, unsigned filter,
                          gloam_error *);
void op_data_close(op_data *);

/* Copies the buffers that pass the filter. One side at least is the host. */
gloam_status op_data_copy(op_data *to, const op_data *from, unsigned filter, gloam_error *);

/* Calls op_data_open and then op_data_copy. */
gloam_status op_data_clone(op_data *, backend *home, const op_data *from, unsigned filter,
                           gloam_error *);

/* Replaces the host matrices of an operation in a back end by uploaded ones. */
gloam_status op_data_upload(op_data *, gloam_error *);

/* Runs an operation that lies in a back end with this variant, and waits. */
gloam_status op_data_run(const op_data *, const variant *, bool replayed, gloam_error *);

#endif
