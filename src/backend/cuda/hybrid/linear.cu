/* `linear`, a position at a time. A block has one head of one segment, with M in registers.
 *
 * Only this kernel touches a layer's state in a step. So it loads M, replays the log and stores M
 * again while the kernels that make its inputs still run, and little is left for after the wait. */
#include "backend/cuda/hybrid/linear.cuh"

namespace {

constexpr int WARP_ROWS = 8, MOST_WARPS = MOST_DIMS / WARP_ROWS;

struct Shared {
    float4 vectors[N_PARTS][MOST_DIMS / 4]; /* All but the decays have zeros past their ends. */
    float4 times_key[MOST_WARPS][MOST_DIMS / 4], times_query[MOST_WARPS][MOST_DIMS / 4];
    float4 update[MOST_DIMS / 4];
};

/* The first N_PARTS warps make the vectors, and the others hold M. */
DEVICE int memory_warp() {
    return warp_index() - N_PARTS;
}

/* The values of a vector that belong to a warp's rows of M. */
struct RowValues {
    float at[WARP_ROWS];

    DEVICE explicit RowValues(const void *vector) {
        const float4 *own = (const float4 *)vector + memory_warp() * WARP_ROWS / 4;
        const float4 a = own[0], b = own[1];
        at[0] = a.x, at[1] = a.y, at[2] = a.z, at[3] = a.w;
        at[4] = b.x, at[5] = b.y, at[6] = b.z, at[7] = b.w;
    }
};

/* A warp has WARP_ROWS rows of M, and a lane four columns of them. */
struct Memory {
    float4 rows[WARP_ROWS] = {};

    DEVICE static float4 *stored(const Segment &s, int row) {
        return (float4 *)(s.state + (memory_warp() * WARP_ROWS + row) * s.n) + lane_index();
    }
    DEVICE void load(const Segment &s) {
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++)
            rows[r] = *stored(s, r);
    }
    DEVICE void store(const Segment &s) const {
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++)
            *stored(s, r) = rows[r];
    }

    /* A replayed step must round as the first did, so these two leave the compiler no choice. */
    DEVICE void decay(const RowValues &by) {
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++)
            rows[r] = {__fmul_rn(rows[r].x, by.at[r]), __fmul_rn(rows[r].y, by.at[r]),
                       __fmul_rn(rows[r].z, by.at[r]), __fmul_rn(rows[r].w, by.at[r])};
    }
    DEVICE void add(const RowValues &key, float4 update) {
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++)
            rows[r] = add_scaled(rows[r], update, key.at[r]);
    }

    /* These rows' part of M^T times a vector. */
    DEVICE float4 times(const RowValues &vector) const {
        float4 sum = {};
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++)
            sum = add_scaled(sum, rows[r], vector.at[r]);
        return sum;
    }
};

/* A warp makes one of each position's vectors, with four channels to a lane. */
struct Part {
    float4 taps[4] = {}; /* For the decays, the first is their bias. */
    float4 inputs[CONV_TAPS] = {};
    float rate;

    DEVICE static bool has_channels(const Segment &s) {
        return lane_index() * 4 < s.n;
    }

    DEVICE explicit Part(const Segment &s) : rate(s.o.rates[s.head]) {
        const int part = warp_index(), channel = lane_index() * 4, own = s.head * s.n + channel;
        if (!has_channels(s))
            return;
        if (part == DECAYS) {
            taps[0] = load_4(s.o.decay_bias + own);
            return;
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            taps[i] = ((const float4 *)s.taps(part))[own + i];
#pragma unroll
        for (int i = 1; i < CONV_TAPS; i++)
            if (const int position = s.first - CONV_TAPS + i; position >= 0)
                inputs[i] = load_4(s.recent(position, part) + channel);
    }

    DEVICE float4 next(const Segment &s, int position) {
        const int part = warp_index(), channel = lane_index() * 4;
        const float4 input =
            has_channels(s) ? load_4(s.inputs(part) + s.index(position) * s.n + channel) : float4{};
        if (part == DECAYS)
            return decays_of(s.o, rate, input + taps[0]);
        if (has_channels(s))
            *(float4 *)(s.recent(position, part) + channel) = input;
#pragma unroll
        for (int i = 0; i < CONV_TAPS; i++)
            inputs[i] = i + 1 < CONV_TAPS ? inputs[(i + 1) % CONV_TAPS] : input;
        return convolve(s, part, taps, inputs);
    }
};

/* Once the decayed M has been multiplied, a warp makes the update and the output. The query is to
 * see the updated M, which adds (key . query) update to its product. */
DEVICE void finish_step(Shared &shared, const Segment &s, int position, float beta, float4 gates,
                        float4 norm_weights) {
    const int lane = lane_index();
    const float overlap = warp_sum(
        add_dot(0, shared.vectors[LINEAR_KEYS][lane], shared.vectors[LINEAR_QUERIES][lane]));
    float4 recalled = {}, result = {};
#pragma unroll 4
    for (int warp = 0; warp < s.n / WARP_ROWS; warp++) {
        recalled = recalled + shared.times_key[warp][lane];
        result = result + shared.times_query[warp][lane];
    }
    const float4 update =
        add_scaled(shared.vectors[LINEAR_VALUES][lane], recalled, -1) * logistic(beta);
    shared.update[lane] = update;
    const float4 out = gated_output(s, add_scaled(result, update, overlap), norm_weights, gates);
    if (lane * 4 < s.n)
        ((float4 *)(s.o.out + s.index(position) * s.n))[lane] = out;
}

/* A warp calls this. */
DEVICE void log_vector(const Segment &s, int position, int log_part, const float4 *vector) {
    if (lane_index() * 4 < s.n)
        ((float4 *)(s.logged(position) + log_part * s.n))[lane_index()] = vector[lane_index()];
}

/* The two kinds of warps meet when a position's vectors are made, when M has multiplied them, and
 * when its update is known. Positions from `settled` on are logged, and not stored in M. */
DEVICE void make_vectors(Shared &shared, const Segment &s, int settled) {
    const int lane = lane_index(), warp = warp_index();
    Part part(s);
    const float4 norm_weights = lane * 4 < s.n ? load_4(s.o.norm.weight + lane * 4) : float4{};
    follow_previous_kernel();
#pragma unroll 1
    for (int p = s.first; p < s.end; p++) {
        const float beta = s.o.betas[s.index(p)];
        const float4 gates = load_gates(s, p);
        shared.vectors[warp][lane] = part.next(s, p);
        block_barrier();
        if (p >= settled && (warp == DECAYS || warp == LINEAR_KEYS))
            log_vector(s, p, warp == DECAYS ? LOG_DECAY : LOG_KEY, shared.vectors[warp]);
        if (p == s.first && warp == DECAYS && lane == 0)
            s.state[s.at.mark] = (float)(settled % (s.o.state.undo_rows + 1));
        block_barrier();
        if (warp == 0)
            finish_step(shared, s, p, beta, gates, norm_weights);
        if (warp == 0 && p >= settled)
            log_vector(s, p, LOG_UPDATE, shared.update);
        if (p + 1 < s.end || settled == s.end)
            block_barrier();
    }
}

DEVICE void hold_memory(Shared &shared, const Segment &s, int settled) {
    const int lane = lane_index(), warp = memory_warp();
    const bool has_columns = lane * 4 < s.n;
    Memory memory;
    if (has_columns && s.first > 0)
        memory.load(s);
#pragma unroll 1
    for (int p = s.first - s.n_replayed(); p < s.first && has_columns; p++) {
        const float *step = s.logged(p);
        memory.decay(RowValues(step + LOG_DECAY * s.n));
        memory.add(RowValues(step + LOG_KEY * s.n), load_4(step + LOG_UPDATE * s.n + lane * 4));
    }
#pragma unroll 1
    for (int p = s.first;; p++) {
        if (p == settled && has_columns)
            memory.store(s);
        if (p == s.end)
            return;
        if (p == s.first)
            follow_previous_kernel();
        block_barrier();
        memory.decay(RowValues(shared.vectors[DECAYS]));
        const RowValues key(shared.vectors[LINEAR_KEYS]);
        shared.times_key[warp][lane] = memory.times(key);
        shared.times_query[warp][lane] = memory.times(RowValues(shared.vectors[LINEAR_QUERIES]));
        block_barrier();
        if (p + 1 == s.end && settled < s.end)
            return;
        block_barrier();
        memory.add(key, shared.update[lane]);
    }
}

/* Its bound on threads keeps it to 64 registers, so that it fits beside the kernels before it.
 * Grid: heads, and in decode the rows. */
__global__ void __launch_bounds__(1024)
    linear_steps(const __grid_constant__ linear_op o, const __grid_constant__ head_state at,
                 int n_all, pass_kind pass) {
    __shared__ Shared shared;
    const int row = blockIdx.y;
    if (!row_starts_segment(o.places, row))
        return;
    if (pass == PASS_PREFILL)
        await_earlier_kernels(); /* The kernel before may be this one, with the same state. */
    int n_rows = pass == PASS_DECODE ? 1 : n_all;
    while (row + n_rows < n_all && !row_starts_segment(o.places, row + n_rows))
        n_rows++;
    const Segment s(o, at, blockIdx.x, row, n_rows);
    const int settled = pass == PASS_DECODE ? max(s.first, s.end - o.state.undo_rows) : s.end;
    if (uniform_warp_index() < N_PARTS)
        make_vectors(shared, s, settled);
    else
        hold_memory(shared, s, settled);
}

} // namespace

const char *linear_unsupported(const backend *, const op *o) {
    return o->linear.head_dims > MOST_DIMS || o->linear.head_dims % WARP_ROWS
               ? "heads must have a multiple of 8 dimensions, up to 128"
               : nullptr;
}

void run_linear(backend *base, const op *o) {
    const linear_op &what = o->linear;
    const dim3 grid(what.n_heads, o->pass == PASS_DECODE ? o->n_rows : 1);
    device_of(base).launch(linear_steps, grid, (N_PARTS + what.head_dims / WARP_ROWS) * 32, 0, what,
                           head_state_of(what.head_dims, what.state.undo_rows), o->n_rows, o->pass);
}
