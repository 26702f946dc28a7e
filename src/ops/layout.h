/* The memory that an operation reads and writes. */
#ifndef GLOAM_OPS_LAYOUT_H
#define GLOAM_OPS_LAYOUT_H

#include "ops/ops.h"

enum { MAX_BUFFERS = 20, MAX_MATRICES = 6 };

/* These are a buffer's properties. A buffer passes a filter if it has all of the filter's bits. */
enum {
    BUFFER_ANY = 0,
    BUFFER_READ = 1,
    BUFFER_WRITTEN = 2,
    BUFFER_PER_ROW = 4, /* It has a row for each row of the operation. */
    BUFFER_FLOATS = 8,
    /* The main input, in which checks put NaNs, outliers and huge values. An operation with a cache
     * only stores its rows when this input is absent. */
    BUFFER_MAIN = 16,
    BUFFER_STATE = 32, /* It has a row of floats for each sequence. */

    ROWS_IN = BUFFER_PER_ROW | BUFFER_READ,
    ROWS_OUT = BUFFER_PER_ROW | BUFFER_WRITTEN,
    MAIN_ROWS_IN = ROWS_IN | BUFFER_MAIN
};

typedef struct {
    const char *name;
    size_t field; /* The offset of its pointer in an `op`. */
    unsigned properties;
    size_t n_rows, row_bytes, stride_bytes;
} op_buffer;

/* The sizes that follow from an operation's data, and not from its arguments. */
typedef struct {
    size_t n_page_entries, n_cache_rows, n_source_rows, n_states;
} op_extent;

/* Only what is present is listed. */
typedef struct {
    const op *op;
    op_extent extent;
    op_buffer buffers[MAX_BUFFERS];
    struct {
        matrix *weights;
        bool is_routed; /* Only the planes that `routes` names are read. */
    } matrices[MAX_MATRICES];
    size_t n_buffers, n_matrices;

    /* The buffers whose contents have a structure. Each may be NULL. */
    const int32_t *indices; /* One for each row, from lowest_index and below index_bound. */
    int32_t lowest_index, index_bound;
    row_places *places;
    const struct rope *rope;
    const cache_rows *cache;
    bool stores_rows; /* It writes the cache rows at its own positions. */
    state_rows *state;
    const selection *selected;
    const routing *routes;
    bool chooses; /* It writes `selected` or `routes`, where other operations read them. */
} op_layout;

/* `field` is the address of the pointer within the operation. The caller may adjust the result. */
op_buffer *layout_bytes(op_layout *, const char *name, const void *field, unsigned properties,
                        size_t row_bytes);
op_buffer *layout_floats(op_layout *, const char *name, const void *field, unsigned properties,
                         size_t n_columns);
void layout_integers(op_layout *, const char *name, const void *field, unsigned properties,
                     size_t n_columns);
void layout_indices(op_layout *, const char *name, const int32_t *const *field, int32_t lowest,
                    int32_t bound);
void layout_matrix(op_layout *, const matrix *, bool is_routed);
void layout_cache(op_layout *, const row_places *, const rope *, const cache_rows *,
                  bool stores_rows);
/* Call it after layout_cache. */
void layout_state(op_layout *, const row_places *, const state_rows *);
void layout_selection(op_layout *, const selection *, unsigned properties);
void layout_routes(op_layout *, const routing *, unsigned properties);

size_t buffer_bytes(const op_buffer *);
void *buffer_row(const op *, const op_buffer *, size_t row);
void buffer_point(op *, const op_buffer *, void *address);

#endif
