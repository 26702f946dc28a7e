/* Matrix products: preparing their inputs, and sharing their panels among the threads. */
#ifndef GLOAM_BACKEND_CPU_PRODUCTS_H
#define GLOAM_BACKEND_CPU_PRODUCTS_H

#include "backend/cpu/cpu.h"

/* Rows in the forms that some matrices need. */
typedef struct {
    input_row *rows;
    size_t n_rows, width;
    bool has_values, has_runs[N_RUN_ORDERS];
} input_rows;

static inline void inputs_serve(input_rows *inputs, const matrix *weights) {
    if (is_float_type(weights->type))
        inputs->has_values = true;
    else
        inputs->has_runs[order_of(weights->type)] = true;
}

/* Takes the memory for n_rows, width and the forms that are set, and points the rows at it. */
void inputs_plan(input_rows *, cpu_context *);

/* Sets `n` values of a row from `column`, a multiple of RUN, on. */
void inputs_set(const input_rows *, const kernel_set *, size_t row, size_t column,
                const float *values, int32_t n);

/* Plans the inputs and, if the context has memory, sets row r to norm(in[r]). */
void inputs_prepare(input_rows *, cpu_context *, const float *in, rms_norm);

/* One plane of a matrix times some rows. */
typedef struct {
    const matrix *weights;
    int32_t plane;
    const input_row *rows;
    int32_t n_rows;
    /* Only for a loop's last product: each thread starts with an equal part of it. That suits one
     * whose panels take longer than the others'. */
    bool is_spread;
    size_t first_task; /* Set by products_share. */

    /* The rest is for products_run. */
    const input_row *remainders; /* Second rows whose products are added to the first, or NULL. */
    float *out;                  /* Its rows lie `out_stride` apart. */
    size_t out_stride;
    bool accumulate;
} product;

/* The panel of a plane that starts at row `first`. */
panel panel_at(const matrix *, int32_t plane, int32_t first);

typedef struct {
    const product *of;
    int32_t first; /* The panel's first row. */
    int thread;
    const uint8_t *next; /* The panel that this thread will probably read next, or NULL. */
} panel_step;

typedef void panel_task(void *context, const panel_step *);

/* Calls `task` for each panel of each product. A thread takes consecutive panels, and then helps
 * the others with theirs. */
void products_share(const cpu_context *, product *, size_t n_products, panel_task *, void *context);

/* Writes each product's `out`. `tiles` has room for PANEL floats for each of a product's rows. */
void products_run(const cpu_context *, product *, size_t n_products, thread_floats tiles);

/* Announces that every plane of these matrices will be multiplied after the next loop, so that each
 * thread can fetch its first panels during its last one, and while it waits. */
void products_expect(const cpu_context *, const matrix *, size_t n_matrices);

/* The same for the first matrices of the next operation, if they are known. */
void products_expect_next(const cpu_context *);

#endif
