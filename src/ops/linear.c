/* Linear attention. The reference takes one position at a time. */
#include <string.h>

#include "ops/definition.h"
#include "ops/states.h"

static void list(op_layout *l, const op *operation) {
    static const char *const names[N_LINEAR_INPUTS] = {"queries", "keys", "values"};
    const linear_op *o = &operation->linear;
    const size_t width = (size_t)o->n_heads * o->head_dims;
    layout_state(l, &o->places, &o->state);
    for (size_t i = 0; i < N_LINEAR_INPUTS; i++) {
        layout_floats(l, names[i], &o->inputs[i], i == LINEAR_VALUES ? MAIN_ROWS_IN : ROWS_IN,
                      width);
        layout_floats(l, "taps", &o->taps[i], BUFFER_READ, width * CONV_TAPS);
    }
    layout_floats(l, "decays", &o->decays, ROWS_IN, width);
    layout_floats(l, "gates", &o->gates, ROWS_IN, width);
    layout_floats(l, "betas", &o->betas, ROWS_IN, o->n_heads);
    layout_floats(l, "decay bias", &o->decay_bias, BUFFER_READ, width);
    layout_floats(l, "rates", &o->rates, BUFFER_READ, o->n_heads);
    layout_floats(l, "norm", &o->norm.weight, BUFFER_READ, o->head_dims);
    layout_floats(l, "out", &o->out, ROWS_OUT, width);
}

static void describe(char *text, const op *operation) {
    const linear_op *o = &operation->linear;
    describe_format(text, " heads=%d:%d undo=%d", o->n_heads, o->head_dims, o->state.undo_rows);
}

/* Each sequence's M is read and written once. A row has three products with it. */
static op_cost cost(const op *operation, double length) {
    (void)length;
    const linear_op *o = &operation->linear;
    const double n_values = (double)o->n_heads * o->head_dims * o->head_dims;
    const double n_sequences = operation->pass == PASS_DECODE ? operation->n_rows : 1;
    return (op_cost){2 * n_sequences * n_values * sizeof(float), 6 * n_values * operation->n_rows};
}

static size_t scratch_floats(const op *operation) {
    const size_t n = operation->linear.head_dims;
    return n * (n + N_LINEAR_INPUTS + N_LOG_PARTS);
}

/* One head of one sequence. */
typedef struct {
    const linear_op *linear;
    size_t head, n;
    head_state at;
    float *state;
    float *memory;    /* M */
    float *convolved; /* [N_LINEAR_INPUTS, n] */
    float *step;      /* [N_LOG_PARTS, n] */
} head_work;

static size_t first_channel(const head_work *w, int32_t row) {
    return ((size_t)row * w->linear->n_heads + w->head) * w->n;
}

static float *recent_inputs(const head_work *w, int32_t position, size_t part) {
    const size_t slot = position % w->at.n_recent;
    return w->state + w->at.recent + (slot * N_LINEAR_INPUTS + part) * w->n;
}

static float *logged_step(const head_work *w, int32_t position) {
    return w->state + w->at.log + position % w->linear->state.undo_rows * w->n * N_LOG_PARTS;
}

static void convolve(const head_work *w, int32_t row, size_t part) {
    const int32_t position = w->linear->places.positions[row];
    const float *in = w->linear->inputs[part] + first_channel(w, row);
    memcpy(recent_inputs(w, position, part), in, w->n * sizeof *in);
    for (size_t i = 0; i < w->n; i++) {
        const float *taps = w->linear->taps[part] + (w->head * w->n + i) * CONV_TAPS;
        float sum = 0;
        for (int32_t back = 0; back < CONV_TAPS && back <= position; back++)
            sum += taps[CONV_TAPS - 1 - back] * recent_inputs(w, position - back, part)[i];
        w->convolved[part * w->n + i] = silu(sum);
    }
}

static void scale_to_length(float *values, size_t n, float length) {
    const float factor = length / sqrtf(ref_dot(values, values, (int32_t)n) + LINEAR_NORM_EPS);
    for (size_t i = 0; i < n; i++)
        values[i] *= factor;
}

static void apply_step(const head_work *w, const float *step) {
    const size_t n = w->n;
    for (size_t i = 0; i < n; i++)
        for (size_t j = 0; j < n; j++)
            w->memory[i * n + j] = w->memory[i * n + j] * step[LOG_DECAY * n + i] +
                                   step[LOG_KEY * n + i] * step[LOG_UPDATE * n + j];
}

static void find_step(const head_work *w, int32_t row) {
    const linear_op *o = w->linear;
    const size_t n = w->n;
    float *decay = w->step + LOG_DECAY * n, *update = w->step + LOG_UPDATE * n;
    float *key = memcpy(w->step + LOG_KEY * n, w->convolved + LINEAR_KEYS * n, n * sizeof *key);
    scale_to_length(key, n, 1);
    memcpy(update, w->convolved + LINEAR_VALUES * n, n * sizeof *update);
    for (size_t i = 0; i < n; i++) {
        const float z = o->decays[first_channel(w, row) + i] + o->decay_bias[w->head * n + i];
        decay[i] = expf(o->decay_bound * sigmoid(o->rates[w->head] * z));
        for (size_t j = 0; j < n; j++)
            update[j] -= key[i] * decay[i] * w->memory[i * n + j];
    }
    for (size_t j = 0; j < n; j++)
        update[j] *= sigmoid(o->betas[(size_t)row * o->n_heads + w->head]);
}

static void read_out(const head_work *w, int32_t row) {
    const size_t n = w->n, first = first_channel(w, row);
    float *query = w->convolved + LINEAR_QUERIES * n;
    float *out = memset(w->linear->out + first, 0, n * sizeof *out);
    scale_to_length(query, n, 1 / sqrtf((float)n));
    for (size_t i = 0; i < n; i++)
        for (size_t j = 0; j < n; j++)
            out[j] += query[i] * w->memory[i * n + j];
    rms_apply(out, out, (int32_t)n, w->linear->norm);
    for (size_t j = 0; j < n; j++)
        out[j] *= sigmoid(w->linear->gates[first + j]);
}

static void store_memory(const head_work *w, int32_t position) {
    memcpy(w->state, w->memory, w->n * w->n * sizeof *w->memory);
    w->state[w->at.mark] = (float)(position % (w->linear->state.undo_rows + 1));
}

static void run_segment(const head_work *w, pass_kind pass, int32_t first_row, int32_t n_rows) {
    const int32_t undo_rows = w->linear->state.undo_rows;
    const int32_t first = w->linear->places.positions[first_row], end = first + n_rows;
    const int32_t settled = end - undoable_rows(pass, n_rows, undo_rows);
    for (size_t i = 0; i < w->n * w->n; i++)
        w->memory[i] = first > 0 ? w->state[i] : 0;
    for (int32_t p = first - steps_to_replay(w->state[w->at.mark], first, undo_rows); p < first;
         p++)
        apply_step(w, logged_step(w, p));

    for (int32_t p = first, row = first_row; p < end; p++, row++) {
        if (p == settled)
            store_memory(w, p);
        for (size_t part = 0; part < N_LINEAR_INPUTS; part++)
            convolve(w, row, part);
        find_step(w, row);
        if (p >= settled)
            memcpy(logged_step(w, p), w->step, N_LOG_PARTS * w->n * sizeof *w->step);
        apply_step(w, w->step);
        read_out(w, row);
    }
    if (settled == end)
        store_memory(w, end);
}

/* Every back end keeps this operation in F32, so there is no rounding to simulate. */
static void reference(const op *operation, float *scratch, simulation *how) {
    (void)how;
    const linear_op *o = &operation->linear;
    head_work w = {o, .n = o->head_dims, .at = head_state_of(o->head_dims, o->state.undo_rows)};
    w.memory = ref_take(&scratch, w.n * w.n);
    w.convolved = ref_take(&scratch, N_LINEAR_INPUTS * w.n);
    w.step = scratch;
    for (int32_t row = 0, n_rows; row < operation->n_rows; row += n_rows) {
        n_rows = segment_length(&o->places, row, operation->n_rows);
        for (w.head = 0; w.head < (size_t)o->n_heads; w.head++) {
            w.state = state_of_row(&o->state, &o->places, row) + w.head * w.at.size;
            run_segment(&w, operation->pass, row, n_rows);
        }
    }
}

const op_definition linear_definition = {
    .name = "linear",
    .list = list,
    .describe = describe,
    .cost = cost,
    .reference = reference,
    .scratch_floats = scratch_floats,
    .tolerance = TOLERANCE_OF_F32,
    .example.linear = {.places = {OP_PRESENT, OP_PRESENT, NULL, 0},
                       /* Each head has the size that head_state_of gives. */
                       .state = {OP_PRESENT, 2 * (32 * 32 + 4 + 3 * 32 * (7 + 4)), .undo_rows = 4},
                       .n_heads = 2,
                       .head_dims = 32,
                       .inputs = {OP_PRESENT, OP_PRESENT, OP_PRESENT},
                       .taps = {OP_PRESENT, OP_PRESENT, OP_PRESENT},
                       .decays = OP_PRESENT,
                       .gates = OP_PRESENT,
                       .betas = OP_PRESENT,
                       .decay_bias = OP_PRESENT,
                       .rates = OP_PRESENT,
                       .decay_bound = -0.5F,
                       .norm = EXAMPLE_NORM,
                       .out = OP_PRESENT},
};
