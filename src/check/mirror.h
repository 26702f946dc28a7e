/* Copies of one operation's memory, on the host or in a back end, made through the seam alone. */
#ifndef GLOAM_CHECK_MIRROR_H
#define GLOAM_CHECK_MIRROR_H

#include "backend/backend.h"
#include "ops/matrices.h"

typedef struct {
    op_buffer at[MAX_BUFFERS];
    size_t count;
} buffer_list;

/* With only its first three fields set, a mirror is a view, and owns nothing. */
typedef struct {
    op op;
    op_extent extent;
    backend *home; /* NULL: the host */
    void *blocks[MAX_BUFFERS];
    matrix uploads[MAX_MATRICES];
} mirror;

/* The buffers that are present and pass the filter. */
buffer_list mirror_buffers(const mirror *, unsigned filter);

/* A view of an operation in a back end, whose extent is read from its tables. */
gloam_status mirror_view(mirror *, backend *, const op *, gloam_error *);

/* A view of one row of a host operation. */
mirror mirror_row(const mirror *, int32_t row);

/* Gives the buffers that pass the filter new, unset memory at `home`, and shares the rest with
 * `like`. The caller closes the mirror, after a failure too. */
gloam_status mirror_open(mirror *, backend *home, const mirror *like, unsigned filter,
                         gloam_error *);
void mirror_close(mirror *);

/* Copies the buffers that pass the filter. One side at least is the host. */
gloam_status mirror_copy(mirror *to, const mirror *from, unsigned filter, gloam_error *);

/* Opens and copies. */
gloam_status mirror_clone(mirror *, backend *home, const mirror *from, unsigned filter,
                          gloam_error *);

/* Replaces the host matrices of a mirror in a back end by uploaded ones. */
gloam_status mirror_upload(mirror *, gloam_error *);

#endif
