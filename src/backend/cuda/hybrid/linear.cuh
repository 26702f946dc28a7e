/* What the kernels of `linear` share: the inputs' convolutions and norms, and the output's. */
#pragma once

#include "backend/cuda/hybrid/hybrid.cuh"

constexpr int MOST_DIMS = 128;
constexpr int DECAYS = N_LINEAR_INPUTS, N_PARTS = DECAYS + 1;

/* One head of one segment. */
struct Segment {
    const linear_op &o;
    const head_state &at;
    int head, n, first_row, first, end; /* The last two are positions. */
    float *state;

    DEVICE Segment(const linear_op &linear, const head_state &layout, int its_head, int row,
                   int n_rows)
        : o(linear), at(layout), head(its_head), n(o.head_dims), first_row(row),
          first(o.places.positions[row]), end(first + n_rows),
          state(state_of(o.state, o.places, row) + (size_t)head * at.size) {}

    DEVICE size_t index(int position) const {
        return (size_t)(first_row + position - first) * o.n_heads + head;
    }
    DEVICE float *recent(int position, int part) const {
        return state + at.recent + (position % at.n_recent * N_LINEAR_INPUTS + part) * n;
    }
    DEVICE float *logged(int position) const {
        return state + at.log + position % o.state.undo_rows * N_LOG_PARTS * n;
    }
    /* This must agree with steps_to_replay(). */
    DEVICE int n_replayed() const {
        const float mark = state[at.mark];
        const int period = o.state.undo_rows + 1,
                  stored = mark >= 0 && mark <= (float)(period - 1) ? (int)mark : 0;
        return min((first + period - stored) % period, first);
    }
    DEVICE const float *taps(int part) const {
        return part == LINEAR_QUERIES ? o.taps[LINEAR_QUERIES]
               : part == LINEAR_KEYS  ? o.taps[LINEAR_KEYS]
                                      : o.taps[LINEAR_VALUES];
    }
    DEVICE const float *inputs(int part) const {
        return part == LINEAR_QUERIES  ? o.inputs[LINEAR_QUERIES]
               : part == LINEAR_KEYS   ? o.inputs[LINEAR_KEYS]
               : part == LINEAR_VALUES ? o.inputs[LINEAR_VALUES]
                                       : o.decays;
    }
};

DEVICE float convolved(float4 taps, float a, float b, float c, float d) {
    const float sum = add_dot(0, taps, {a, b, c, d});
    return sum * logistic(sum);
}

/* With four channels to a lane, a warp makes a query, key or value from its last four inputs. */
DEVICE float4 convolve(const Segment &s, int part, const float4 (&taps)[4], const float4 *in) {
    const float4 a = in[0], b = in[1], c = in[2], d = in[3];
    const float4 v = {
        convolved(taps[0], a.x, b.x, c.x, d.x), convolved(taps[1], a.y, b.y, c.y, d.y),
        convolved(taps[2], a.z, b.z, c.z, d.z), convolved(taps[3], a.w, b.w, c.w, d.w)};
    if (part == LINEAR_VALUES)
        return v;
    return v * rsqrtf((warp_sum(add_dot(0, v, v)) + LINEAR_NORM_EPS) *
                      (part == LINEAR_QUERIES ? (float)s.n : 1));
}

/* `z` includes the bias. */
DEVICE float4 decays_of(const linear_op &o, float rate, float4 z) {
    const auto decay = [&](float of) { return __expf(o.decay_bound * logistic(rate * of)); };
    return {decay(z.x), decay(z.y), decay(z.z), decay(z.w)};
}

/* A warp calls this, and each lane gets four channels. */
DEVICE float4 load_gates(const Segment &s, int position) {
    const int channel = lane_index() * 4;
    return channel < s.n ? load_4(s.o.gates + s.index(position) * s.n + channel) : float4{};
}

/* A warp applies the norm and the gate to a result, which has zeros past its end. */
DEVICE float4 gated_output(const Segment &s, float4 result, float4 weights, float4 z) {
    return result * norm_factor(s.o.norm, warp_sum(add_dot(0, result, result)), s.n) * weights *
           float4{logistic(z.x), logistic(z.y), logistic(z.z), logistic(z.w)};
}
