/* An operation describes itself: its memory, its cost, its shape in words and its scalar reference.
 * Checks, timings, the pager and the `ref` back end all work from that description. */
#ifndef GLOAM_OPS_DEFINITION_H
#define GLOAM_OPS_DEFINITION_H

#include "ops/cost.h"
#include "ops/layout.h"
#include "ops/reference.h"

enum { OP_TEXT_BYTES = 320 };

/* The relative L2 error that a row may have before the rounding of operands is counted. */
#define TOLERANCE_OF_F32 1e-4 /* For long sums and exponentials in F32. */
#define TOLERANCE_OF_F16 1e-3 /* For a result that passes through F16 once. */

typedef struct {
    const char *name;
    /* Lists its buffers and matrices. It follows no pointer. */
    void (*list)(op_layout *, const op *);
    /* Appends its shape to a line of text. */
    void (*describe)(char *text, const op *);
    /* See cost_of_op. If it is NULL, the cost is that of the operation's matrices. */
    op_cost (*cost)(const op *, double length);

    /* Computes it on the host, in scalar F32. This defines the operation. */
    void (*reference)(const op *, float *scratch, simulation *);
    size_t (*scratch_floats)(const op *); /* NULL means none. */
    double tolerance;

    /* A small instance, with OP_PRESENT for each pointer. `gloam check` fills it with random data,
     * and builds its other cases from it. */
    op example;
} op_definition;

#define DECLARE_DEFINITION(KIND, name) extern const op_definition name##_definition;
FOR_EACH_OP(DECLARE_DEFINITION)

/* ---- Examples ---- */

extern const char op_present;
#define OP_PRESENT ((void *)&op_present)

#define EXAMPLE_NORM                                                                               \
    { OP_PRESENT, 1e-5F }
#define EXAMPLE_PLACES                                                                             \
    { OP_PRESENT, OP_PRESENT, OP_PRESENT, 0 }
#define EXAMPLE_CACHE(width)                                                                       \
    { OP_PRESENT, TYPE_F16, width, .row_bytes = sizeof(uint16_t) * (width) }
#define EXAMPLE_MATRIX(n_in, n_out, n_planes)                                                      \
    { OP_PRESENT, TYPE_F16, n_in, n_out, n_planes, sizeof(uint16_t) * (n_in) * (n_out), false }

/* ---- Descriptions ---- */

/* Each of these appends to a line of OP_TEXT_BYTES. */
void describe_format(char *text, const char *format, ...) __attribute__((format(printf, 2, 3)));
void describe_flag(char *text, bool is_set, const char *word);
void describe_matrix(char *text, const char *role, const matrix *);
void describe_cache(char *text, const cache_rows *, const rope *);

#endif
