/* Hyper-connections, which mix the residual streams around each sublayer. */
#include "ops/definition.h"

static void list(op_layout *l, const op *operation) {
    const streams_op *o = &operation->streams;
    const size_t n_all = (size_t)N_STREAMS * o->width;
    const unsigned if_updated = o->step == STREAMS_UPDATE ? BUFFER_READ : 0;
    if (o->step == STREAMS_KEEP) {
        layout_floats(l, "streams", &o->streams, MAIN_ROWS_IN, n_all);
        layout_floats(l, "x", &o->x, ROWS_OUT, o->width);
    } else {
        layout_floats(l, "streams", &o->streams, ROWS_OUT | if_updated, n_all);
        layout_floats(l, "x", &o->x, MAIN_ROWS_IN | BUFFER_WRITTEN, o->width);
    }
    layout_floats(l, "mixing", &o->mixing, (o->weights ? ROWS_OUT : ROWS_IN) | if_updated,
                  N_MIXING);
    layout_floats(l, "weights", &o->weights, BUFFER_READ, N_MIXING * n_all);
    layout_floats(l, "bias", &o->bias, BUFFER_READ, N_MIXING);
    layout_floats(l, "scales", &o->scales, BUFFER_READ, 3);
}

static void describe(char *text, const op *operation) {
    static const char *const steps[] = {"start", "keep", "update"};
    const streams_op *o = &operation->streams;
    describe_format(text, " width=%d %s", o->width, steps[o->step]);
    describe_flag(text, !o->weights, "mean");
}

static op_cost cost(const op *operation, double length) {
    (void)length;
    const streams_op *o = &operation->streams;
    const double n_weights = o->weights ? (double)N_MIXING * N_STREAMS * o->width : 0;
    return (op_cost){n_weights * sizeof(float), 2 * n_weights * operation->n_rows};
}

static void take_step(const streams_op *o, float *streams, const float *x, const float *mixing) {
    const size_t width = o->width;
    for (size_t c = 0; c < width && o->step == STREAMS_START; c++)
        for (size_t j = 0; j < N_STREAMS; j++)
            streams[j * width + c] = x[c];
    for (size_t c = 0; c < width && o->step == STREAMS_UPDATE; c++) {
        float old[N_STREAMS], input = 0;
        for (size_t i = 0; i < N_STREAMS; i++) {
            old[i] = streams[i * width + c];
            input += mixing[MIXING_PRE + i] * old[i];
        }
        for (size_t j = 0; j < N_STREAMS; j++) {
            float sum = mixing[MIXING_POST + j] * (x[c] - input);
            for (size_t i = 0; i < N_STREAMS; i++)
                sum += mixing[MIXING_C + i * N_STREAMS + j] * old[i];
            streams[j * width + c] = sum;
        }
    }
}

/* Every back end mixes in F32, so there is no rounding to simulate. */
static void reference(const op *operation, float *scratch, simulation *how) {
    (void)scratch, (void)how;
    const streams_op *o = &operation->streams;
    const size_t width = o->width, n_all = N_STREAMS * width;
    for (size_t r = 0; r < (size_t)operation->n_rows; r++) {
        float *streams = o->streams + r * n_all, *x = o->x + r * width;
        float *mixing = o->mixing + r * N_MIXING;
        take_step(o, streams, x, mixing);
        for (size_t i = 0; o->weights && i < N_MIXING; i++)
            mixing[i] = ref_dot(o->weights + i * n_all, streams, (int32_t)n_all);
        if (o->weights)
            streams_coefficients(mixing, o, ref_dot(streams, streams, (int32_t)n_all));
        for (size_t c = 0; c < width; c++) {
            x[c] = 0;
            for (size_t i = 0; i < N_STREAMS; i++)
                x[c] += (o->weights ? mixing[MIXING_PRE + i] : 1.0F / N_STREAMS) *
                        streams[i * width + c];
        }
    }
}

const op_definition streams_definition = {
    .name = "streams",
    .list = list,
    .describe = describe,
    .cost = cost,
    .reference = reference,
    .tolerance = TOLERANCE_OF_F32,
    .example.streams = {.step = STREAMS_UPDATE,
                        .width = 64,
                        .streams = OP_PRESENT,
                        .x = OP_PRESENT,
                        .mixing = OP_PRESENT,
                        .weights = OP_PRESENT,
                        .bias = OP_PRESENT,
                        .scales = OP_PRESENT,
                        .rms_eps = 1e-5F,
                        .eps = 1e-6F,
                        .n_iterations = 20},
};
