/* Hyper-connections. The weights have too few rows to share among threads, so the threads share
 * their columns: each takes a slice of every stream, updates it and multiplies it. */
#include <string.h>

#include "backend/cpu/cpu.h"
#include "ops/formulas.h"
#include "ops/reference.h"

enum { SLICE = 256, GROUP_ROWS = 16, SQUARES = N_MIXING /* the column of a tile that has them */ };

typedef struct {
    const kernel_set *kernels;
    const streams_op *o;
    size_t n_rows, n_slices;
    float *sums; /* [n_rows, n_slices, PANEL] */
} streams_args;

static void step_slice(const streams_args *args, size_t row, size_t first, int32_t n) {
    const streams_op *o = args->o;
    const size_t width = o->width, bytes = n * sizeof(float);
    float *streams = o->streams + row * N_STREAMS * width + first;
    const float *x = o->x + row * width + first, *mixing = o->mixing + row * N_MIXING;
    for (size_t j = 0; j < N_STREAMS && o->step == STREAMS_START; j++)
        memcpy(streams + j * width, x, bytes);
    if (o->step != STREAMS_UPDATE)
        return;
    float added[SLICE] = {0}, mixed[N_STREAMS][SLICE] = {{0}};
    for (size_t i = 0; i < N_STREAMS; i++)
        args->kernels->add_scaled(added, streams + i * width, -mixing[MIXING_PRE + i], n);
    args->kernels->add_scaled(added, x, 1, n);
    for (size_t j = 0; j < N_STREAMS; j++) {
        args->kernels->add_scaled(mixed[j], added, mixing[MIXING_POST + j], n);
        for (size_t i = 0; i < N_STREAMS; i++)
            args->kernels->add_scaled(mixed[j], streams + i * width,
                                      mixing[MIXING_C + i * N_STREAMS + j], n);
    }
    for (size_t j = 0; j < N_STREAMS; j++)
        memcpy(streams + j * width, mixed[j], bytes);
}

static void run_slice(void *context, size_t task, int thread) {
    (void)thread;
    const streams_args *args = context;
    const streams_op *o = args->o;
    const size_t width = o->width, slice = task % args->n_slices, first = slice * SLICE;
    const size_t first_row = task / args->n_slices * GROUP_ROWS;
    const size_t n_rows = MIN(args->n_rows - first_row, GROUP_ROWS);
    const int32_t n = (int32_t)MIN(width - first, SLICE);
    for (size_t r = 0; r < n_rows; r++)
        step_slice(args, first_row + r, first, n);
    for (size_t i = 0; o->weights && i < N_STREAMS; i++) {
        const panel weights = {(const uint8_t *)(o->weights + i * width + first), TYPE_F32, n,
                               N_MIXING, .row_bytes = N_STREAMS * width * sizeof(float)};
        input_row inputs[GROUP_ROWS];
        float tile[GROUP_ROWS][PANEL];
        for (size_t r = 0; r < n_rows; r++)
            inputs[r].values = o->streams + ((first_row + r) * N_STREAMS + i) * width + first;
        args->kernels->multiply(tile[0], &weights, inputs, (int32_t)n_rows);
        for (size_t r = 0; r < n_rows; r++) {
            float *sums = args->sums + ((first_row + r) * args->n_slices + slice) * PANEL;
            tile[r][SQUARES] = ref_dot(inputs[r].values, inputs[r].values, n);
            for (size_t m = 0; m <= SQUARES; m++)
                sums[m] = (i ? sums[m] : 0) + tile[r][m];
        }
    }
}

static void finish_row(void *context, size_t row, int thread) {
    (void)thread;
    const streams_args *args = context;
    const streams_op *o = args->o;
    const size_t width = o->width;
    float sums[SQUARES + 1] = {0};
    if (o->weights) {
        for (size_t slice = 0; slice < args->n_slices; slice++)
            args->kernels->add_scaled(sums, args->sums + (row * args->n_slices + slice) * PANEL, 1,
                                      SQUARES + 1);
        streams_coefficients(sums, o, sums[SQUARES]);
        memcpy(o->mixing + row * N_MIXING, sums, N_MIXING * sizeof *sums);
    }
    float *x = memset(o->x + row * width, 0, width * sizeof *x);
    for (size_t i = 0; i < N_STREAMS; i++)
        args->kernels->add_scaled(x, o->streams + (row * N_STREAMS + i) * width,
                                  o->weights ? sums[MIXING_PRE + i] : 1.0F / N_STREAMS, o->width);
}

void cpu_streams(cpu_context *cpu, const op *operation) {
    const streams_op *o = &operation->streams;
    streams_args args = {cpu->kernels, o, operation->n_rows, CEIL_DIV(o->width, SLICE), NULL};
    args.sums = cpu_take_floats(cpu, args.n_rows * args.n_slices * PANEL);
    if (!cpu->scratch)
        return;
    pool_for(cpu->pool, CEIL_DIV(args.n_rows, GROUP_ROWS) * args.n_slices, run_slice, &args);
    pool_for(cpu->pool, args.n_rows, finish_row, &args);
}
