/* One head of linear attention, a position at a time. M stays in the cache from one to the next. */
#ifndef GLOAM_BACKEND_CPU_KERNELS_LINEAR_H
#define GLOAM_BACKEND_CPU_KERNELS_LINEAR_H

#include "backend/cpu/kernels/floats.h"
#include "ops/states.h"

enum { MEMORY_VECTORS = 4 }; /* This many columns of M are worked on together. */

/* The vectors of the scratch memory have zeros from `n` up to `stride`. */
typedef struct {
    const linear_op *linear;
    size_t head, n, stride;
    head_state at;
    float *state;
    float *taps;      /* [N_LINEAR_INPUTS, CONV_TAPS, stride] */
    float *convolved; /* [N_LINEAR_INPUTS, stride] */
    float *step;      /* [N_LOG_PARTS, stride] */
    float *decayed_key, *out;
} linear_head;

/* The vector at `i` of a row of `n`, with zeros after its end. */
INLINE floats load_within(const float *row, size_t i, size_t n) {
    return i + LANES <= n ? load(row + i) : load_rest(TYPE_F32, row, (ptrdiff_t)i, (ptrdiff_t)n);
}

INLINE floats sigmoids(floats z) {
    return 1 / (1 + exponential(-z));
}

static float *recent_inputs(const linear_head *w, int32_t position, size_t part) {
    const size_t slot = position % w->at.n_recent;
    return w->state + w->at.recent + (slot * N_LINEAR_INPUTS + part) * w->n;
}

static float *logged_step(const linear_head *w, int32_t position) {
    return w->state + w->at.log + position % w->linear->state.undo_rows * w->n * N_LOG_PARTS;
}

static void arrange_taps(const linear_head *w) {
    for (size_t part = 0; part < N_LINEAR_INPUTS; part++) {
        const float *taps = w->linear->taps[part] + w->head * w->n * CONV_TAPS;
        for (size_t back = 0; back < CONV_TAPS; back++)
            for (size_t i = 0; i < w->stride; i++)
                w->taps[(part * CONV_TAPS + back) * w->stride + i] =
                    i < w->n ? taps[i * CONV_TAPS + CONV_TAPS - 1 - back] : 0;
    }
}

/* Returns the sum of the result's squares. */
static float convolve(const linear_head *w, size_t channel, int32_t position, size_t part) {
    const float *inputs[CONV_TAPS];
    const int32_t n_taps = MIN(position + 1, CONV_TAPS);
    memcpy(recent_inputs(w, position, part), w->linear->inputs[part] + channel,
           w->n * sizeof(float));
    for (int32_t back = 0; back < n_taps; back++)
        inputs[back] = recent_inputs(w, position - back, part);
    floats squares = splat(0);
    for (size_t i = 0; i < w->n; i += LANES) {
        floats sum = splat(0);
        for (int32_t back = 0; back < n_taps; back++)
            sum = multiply_add(load(w->taps + (part * CONV_TAPS + back) * w->stride + i),
                               load_within(inputs[back], i, w->n), sum);
        sum *= sigmoids(sum);
        squares = multiply_add(sum, sum, squares);
        store(w->convolved + part * w->stride + i, sum);
    }
    return add_lanes(squares);
}

/* The query, the values, and all of the step but its update. */
static void prepare_position(const linear_head *w, size_t channel, int32_t position) {
    const linear_op *o = w->linear;
    const size_t n = w->n, stride = w->stride;
    float factors[N_LINEAR_INPUTS];
    for (size_t part = 0; part < N_LINEAR_INPUTS; part++)
        factors[part] = 1 / sqrtf(convolve(w, channel, position, part) + LINEAR_NORM_EPS);
    factors[LINEAR_QUERIES] /= sqrtf((float)n);
    float *query = w->convolved + LINEAR_QUERIES * stride;
    for (size_t i = 0; i < n; i += LANES) {
        const floats z =
            load_within(o->decays + channel, i, n) + load_within(o->decay_bias + w->head * n, i, n);
        const floats decay = exponential(o->decay_bound * sigmoids(o->rates[w->head] * z));
        const floats key = load(w->convolved + LINEAR_KEYS * stride + i) * factors[LINEAR_KEYS];
        store(query + i, load(query + i) * factors[LINEAR_QUERIES]);
        store(w->step + LOG_DECAY * stride + i, decay);
        store(w->step + LOG_KEY * stride + i, key);
        store(w->decayed_key + i, key * decay);
    }
}

/* Where M lies, before and after a step. The two may be the same. */
typedef struct {
    const float *from;
    float *to;
} memory_move;

/* The update, for n_vectors of M's columns from `first`. */
INLINE void find_update(const linear_head *w, memory_move m, float beta, size_t first,
                        int n_vectors) {
    floats sums[MEMORY_VECTORS] = {{0}};
    for (size_t i = 0; i < w->n; i++)
        FOR_UNROLLED (ptrdiff_t v = 0; v < n_vectors; v++)
            sums[v] = multiply_add(splat(w->decayed_key[i]),
                                   load(m.from + i * w->stride + first + v * LANES), sums[v]);
    FOR_UNROLLED (ptrdiff_t v = 0; v < n_vectors; v++)
        store(w->step + LOG_UPDATE * w->stride + first + v * LANES,
              beta *
                  (load(w->convolved + LINEAR_VALUES * w->stride + first + v * LANES) - sums[v]));
}

/* Applies the step to those columns, and multiplies the result by the query. */
INLINE void apply_step(const linear_head *w, memory_move m, size_t first, int n_vectors) {
    const float *decay = w->step + LOG_DECAY * w->stride, *key = w->step + LOG_KEY * w->stride;
    const float *query = w->convolved + LINEAR_QUERIES * w->stride;
    floats updates[MEMORY_VECTORS], sums[MEMORY_VECTORS] = {{0}};
    FOR_UNROLLED (ptrdiff_t v = 0; v < n_vectors; v++)
        updates[v] = load(w->step + LOG_UPDATE * w->stride + first + v * LANES);
    for (size_t i = 0, n = w->n; i < n; i++) {
        const floats d = splat(decay[i]), k = splat(key[i]), q = splat(query[i]);
        FOR_UNROLLED (ptrdiff_t v = 0; v < n_vectors; v++) {
            const size_t column = first + v * LANES;
            const floats value =
                multiply_add(k, updates[v], d * load(m.from + i * w->stride + column));
            store(m.to + i * w->stride + column, value);
            sums[v] = multiply_add(q, value, sums[v]);
        }
    }
    FOR_UNROLLED (ptrdiff_t v = 0; v < n_vectors; v++)
        store(w->out + first + v * LANES, sums[v]);
}

/* With `beta`, it finds the step's update first. */
static void take_step(const linear_head *w, memory_move m, const float *beta) {
    size_t first = 0;
    for (; first + (size_t)MEMORY_VECTORS * LANES <= w->n;
         first += (size_t)MEMORY_VECTORS * LANES) {
        if (beta)
            find_update(w, m, *beta, first, MEMORY_VECTORS);
        apply_step(w, m, first, MEMORY_VECTORS);
    }
    for (; first < w->n; first += LANES) {
        if (beta)
            find_update(w, m, *beta, first, 1);
        apply_step(w, m, first, 1);
    }
}

static void write_output(const linear_head *w, size_t channel) {
    normalize(w->out, w->out, w->linear->norm, (int32_t)w->n);
    for (size_t i = 0; i < w->n; i += LANES)
        store(w->out + i,
              load(w->out + i) * sigmoids(load_within(w->linear->gates + channel, i, w->n)));
    memcpy(w->linear->out + channel, w->out, w->n * sizeof(float));
}

static void copy_rows(float *to, size_t to_stride, const float *from, size_t from_stride,
                      size_t n_rows, size_t n) {
    for (size_t i = 0; to != from && i < n_rows; i++)
        memcpy(to + i * to_stride, from + i * from_stride, n * sizeof *to);
}

static void run_linear_head(const op *operation, size_t head, int32_t first_row, int32_t n_rows,
                            float *scratch) {
    const linear_op *o = &operation->linear;
    const size_t n = o->head_dims, stride = ROUND_UP(n, LANES);
    const int32_t undo_rows = o->state.undo_rows, first = o->places.positions[first_row];
    const int32_t end = first + n_rows;
    const int32_t settled = end - undoable_rows(operation->pass, n_rows, undo_rows);
    linear_head w = {o, head, n, stride, head_state_of(o->head_dims, undo_rows), .taps = scratch};
    w.state = state_of_row(&o->state, &o->places, first_row) + head * w.at.size;
    w.convolved = w.taps + stride * N_LINEAR_INPUTS * CONV_TAPS;
    w.step = w.convolved + stride * N_LINEAR_INPUTS;
    w.decayed_key = w.step + stride * N_LOG_PARTS;
    w.out = w.decayed_key + stride;
    float *copy = w.out + stride;
    memset(w.convolved, 0, (copy - w.convolved + (stride > n ? n * stride : 0)) * sizeof *copy);
    arrange_taps(&w);

    /* Settled steps change M where it is stored, unless its rows are not whole vectors. */
    float *memory = stride == n ? w.state : copy;
    memory_move move = {memory, memory};
    if (first == 0)
        memset(w.state, 0, n * n * sizeof *w.state);
    copy_rows(memory, stride, w.state, n, n, n);
    for (int32_t p = first - steps_to_replay(w.state[w.at.mark], first, undo_rows); p < first;
         p++) {
        copy_rows(w.step, stride, logged_step(&w, p), n, N_LOG_PARTS, n);
        take_step(&w, move, NULL);
    }
    for (int32_t p = first;; p++) {
        if (p == settled) {
            copy_rows(w.state, n, memory, stride, n, n);
            w.state[w.at.mark] = (float)(p % (undo_rows + 1));
            move.to = copy;
        }
        if (p == end)
            return;
        const size_t index = (size_t)(first_row + p - first) * o->n_heads + head;
        const float beta = 1 / (1 + expf(-o->betas[index]));
        prepare_position(&w, index * n, p);
        take_step(&w, move, &beta);
        move.from = move.to;
        if (p >= settled)
            copy_rows(logged_step(&w, p), n, w.step, stride, N_LOG_PARTS, n);
        write_output(&w, index * n);
    }
}

#endif
