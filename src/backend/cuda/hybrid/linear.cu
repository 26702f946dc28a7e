/* `linear`, a position at a time, with M in registers.
 *
 * A block prepares a tile of positions in parallel, and then walks through them. M's columns are
 * independent, so eight lanes walk with each pair of them and never wait for the others. In decode
 * a block has a whole head. In prefill two blocks share it, to fill the card, and a second kernel
 * does what needs both halves. */
#include "backend/cuda/hybrid/hybrid.cuh"

namespace {

constexpr int MOST_DIMS = 128, COLUMN_LANES = 8, OWN_QUADS = MOST_DIMS / COLUMN_LANES / 4;
constexpr int RUN = 8, TILE = 2 * RUN; /* positions that a warp, and a block, prepares at once */
constexpr int DECAYS = N_LINEAR_INPUTS, N_PARTS = DECAYS + 1;
constexpr int FINISHING_WARPS = 8;

/* One head of one segment. */
struct Segment {
    const linear_op &o;
    const head_state &at;
    int head, n, first_row, first, end; /* the last two are positions */
    float *state;

    DEVICE Segment(const linear_op &linear, const head_state &layout, int row, int n_rows)
        : o(linear), at(layout), head(blockIdx.x), n(o.head_dims), first_row(row),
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
    DEVICE const float *inputs(int part) const {
        return part == LINEAR_QUERIES  ? o.inputs[LINEAR_QUERIES]
               : part == LINEAR_KEYS   ? o.inputs[LINEAR_KEYS]
               : part == LINEAR_VALUES ? o.inputs[LINEAR_VALUES]
                                       : o.decays;
    }
};

struct Tile {
    float4 vectors[TILE][N_PARTS][MOST_DIMS / 4]; /* queries and keys have zeros past their end */
    float4 results[TILE][MOST_DIMS / 4];
    float betas[TILE];
};

DEVICE float convolved(float4 taps, float a, float b, float c, float d) {
    const float sum = add_dot(0, taps, {a, b, c, d});
    return sum * logistic(sum);
}

/* By a warp, with four channels to a lane: one part of RUN positions, from `start` of the tile. */
DEVICE void prepare(Tile &tile, const Segment &s, int tile_first, int start, int part) {
    constexpr int BEFORE = CONV_TAPS - 1;
    const int first = tile_first + start, channel = lane_index() * 4;
    const bool exists = channel < s.n;
    float4 in[BEFORE + RUN];
#pragma unroll
    for (int i = 0; i < BEFORE + RUN; i++) {
        const int p = first + i - BEFORE;
        in[i] = {};
        if (exists && p >= 0 && p < s.end && (part != DECAYS || i >= BEFORE))
            in[i] = load_4((p < s.first ? s.recent(p, part) : s.inputs(part) + s.index(p) * s.n) +
                           channel);
    }
    const size_t own = (size_t)s.head * s.n + (exists ? channel : 0);
    if (part == DECAYS) {
        const float4 bias = load_4(s.o.decay_bias + own);
        const float rate = s.o.rates[s.head], bound = s.o.decay_bound;
        const auto decay = [&](float z) { return __expf(bound * logistic(rate * z)); };
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            const float4 z = in[BEFORE + i] + bias;
            tile.vectors[start + i][part][lane_index()] = {decay(z.x), decay(z.y), decay(z.z),
                                                           decay(z.w)};
        }
        if (lane_index() < min(RUN, s.end - first))
            tile.betas[start + lane_index()] = logistic(s.o.betas[s.index(first + lane_index())]);
        return;
    }
    const float *all_taps = part == LINEAR_QUERIES ? s.o.taps[LINEAR_QUERIES]
                            : part == LINEAR_KEYS  ? s.o.taps[LINEAR_KEYS]
                                                   : s.o.taps[LINEAR_VALUES];
    const float4 *from = (const float4 *)all_taps + own;
    const float4 taps[4] = {from[0], from[1], from[2], from[3]};
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        if (first + i >= s.end)
            break;
        const float4 a = in[i], b = in[i + 1], c = in[i + 2], d = in[i + 3];
        float4 v = {convolved(taps[0], a.x, b.x, c.x, d.x), convolved(taps[1], a.y, b.y, c.y, d.y),
                    convolved(taps[2], a.z, b.z, c.z, d.z), convolved(taps[3], a.w, b.w, c.w, d.w)};
        if (part != LINEAR_VALUES)
            v = v * rsqrtf((warp_sum(add_dot(0, v, v)) + LINEAR_NORM_EPS) *
                           (part == LINEAR_QUERIES ? (float)s.n : 1));
        tile.vectors[start + i][part][lane_index()] = v;
    }
}

/* A lane's part of two columns of M: every eighth group of four rows. */
struct Memory {
    float4 quads[2][OWN_QUADS] = {};
    int column;

    DEVICE static int quad(int q) {
        return q * COLUMN_LANES + lane_index() % COLUMN_LANES;
    }

    DEVICE void load(const Segment &s) {
#pragma unroll
        for (int q = 0; q < OWN_QUADS; q++) {
            if (4 * quad(q) >= s.n)
                continue;
            const float *rows = s.state + 4 * quad(q) * s.n + column;
            const float2 a = *(const float2 *)rows, b = *(const float2 *)(rows + s.n),
                         c = *(const float2 *)(rows + 2 * s.n),
                         d = *(const float2 *)(rows + 3 * s.n);
            quads[0][q] = {a.x, b.x, c.x, d.x}, quads[1][q] = {a.y, b.y, c.y, d.y};
        }
    }

    DEVICE void store(const Segment &s) const {
#pragma unroll
        for (int q = 0; q < OWN_QUADS; q++) {
            if (4 * quad(q) >= s.n)
                continue;
            float *rows = s.state + 4 * quad(q) * s.n + column;
            const float4 left = quads[0][q], right = quads[1][q];
            *(float2 *)rows = {left.x, right.x};
            *(float2 *)(rows + s.n) = {left.y, right.y};
            *(float2 *)(rows + 2 * s.n) = {left.z, right.z};
            *(float2 *)(rows + 3 * s.n) = {left.w, right.w};
        }
    }

    /* A replayed step must round as the first did, so these two leave the compiler no choice. */
    DEVICE void decay(int q, float4 by) {
#pragma unroll
        for (int c = 0; c < 2; c++) {
            float4 &m = quads[c][q];
            m = {__fmul_rn(m.x, by.x), __fmul_rn(m.y, by.y), __fmul_rn(m.z, by.z),
                 __fmul_rn(m.w, by.w)};
        }
    }
    DEVICE void add(int q, float4 key, float2 update) {
#pragma unroll
        for (int c = 0; c < 2; c++) {
            float4 &m = quads[c][q];
            const float u = c ? update.y : update.x;
            m = {fmaf(key.x, u, m.x), fmaf(key.y, u, m.y), fmaf(key.z, u, m.z),
                 fmaf(key.w, u, m.w)};
        }
    }

    DEVICE void replay(const Segment &s, int position) {
        const float *step = s.logged(position);
        const float2 update = *(const float2 *)(step + LOG_UPDATE * s.n + column);
#pragma unroll
        for (int q = 0; q < OWN_QUADS; q++) {
            if (4 * quad(q) >= s.n)
                continue;
            decay(q, load_4(step + LOG_DECAY * s.n + 4 * quad(q)));
            add(q, load_4(step + LOG_KEY * s.n + 4 * quad(q)), update);
        }
    }

    /* The two columns times a vector. */
    DEVICE float2 times(const float4 (&vector)[OWN_QUADS]) const {
        float sums[2][2] = {};
#pragma unroll
        for (int q = 0; q < OWN_QUADS; q++)
#pragma unroll
            for (int c = 0; c < 2; c++)
                sums[c][q % 2] = add_dot(sums[c][q % 2], quads[c][q], vector[q]);
        return {warp_sum<COLUMN_LANES>(sums[0][0] + sums[0][1]),
                warp_sum<COLUMN_LANES>(sums[1][0] + sums[1][1])};
    }

    /* Takes position t of the tile. Its update replaces its values. */
    DEVICE void step(Tile &tile, int t) {
        float4 keys[OWN_QUADS], queries[OWN_QUADS];
#pragma unroll
        for (int q = 0; q < OWN_QUADS; q++) {
            decay(q, tile.vectors[t][DECAYS][quad(q)]);
            keys[q] = tile.vectors[t][LINEAR_KEYS][quad(q)];
            queries[q] = tile.vectors[t][LINEAR_QUERIES][quad(q)];
        }
        float2 *own = (float2 *)tile.vectors[t][LINEAR_VALUES] + column / 2;
        const float2 values = *own, recalled = times(keys);
        const float2 update = {tile.betas[t] * (values.x - recalled.x),
                               tile.betas[t] * (values.y - recalled.y)};
#pragma unroll
        for (int q = 0; q < OWN_QUADS; q++)
            add(q, keys[q], update);
        const float2 result = times(queries);
        if (lane_index() % COLUMN_LANES == 0) {
            *own = update;
            ((float2 *)tile.results[t])[column / 2] = result;
        }
    }
};

/* By a warp: the norm and the gate of one position's result, which may be its output. */
DEVICE void write_output(const Segment &s, int position, const float *result) {
    const int channel = lane_index() * 4;
    const float4 v = channel < s.n ? load_4(result + channel) : float4{};
    const float factor = norm_factor(s.o.norm, warp_sum(add_dot(0, v, v)), s.n);
    if (channel >= s.n)
        return;
    const size_t place = s.index(position) * s.n + channel;
    const float4 z = load_4(s.o.gates + place);
    *(float4 *)(s.o.out + place) =
        v * factor * load_4(s.o.norm.weight + channel) *
        float4{logistic(z.x), logistic(z.y), logistic(z.z), logistic(z.w)};
}

/* By a block, once nothing reads the state's earlier contents. */
DEVICE void close_segment(const Segment &s, int settled) {
    const int row_quads = s.n / 4, first = max(s.first, s.end - s.at.n_recent);
    for (int i = threadIdx.x; i < (s.end - first) * N_LINEAR_INPUTS * row_quads; i += blockDim.x) {
        const int p = first + i / row_quads / N_LINEAR_INPUTS;
        const int part = i / row_quads % N_LINEAR_INPUTS, channel = i % row_quads * 4;
        *(float4 *)(s.recent(p, part) + channel) =
            load_4(s.inputs(part) + s.index(p) * s.n + channel);
    }
    if (threadIdx.x == 0)
        s.state[s.at.mark] = (float)(settled % (s.o.state.undo_rows + 1));
}

/* Grid: heads; and the rows in decode, or the halves of a head in prefill. */
template <bool DECODES>
__global__ void __launch_bounds__(DECODES ? 4 * MOST_DIMS : 2 * MOST_DIMS)
    walk(const __grid_constant__ linear_op o, const __grid_constant__ head_state at, int n_all) {
    __shared__ Tile tile;
    const int row = DECODES ? blockIdx.y : 0;
    int n_rows = DECODES ? 1 : n_all;
    while (row + n_rows < n_all && !row_starts_segment(o.places, row + n_rows))
        n_rows++;
    const Segment s(o, at, row, n_rows);
    take_turn();
    if (!row_starts_segment(o.places, row))
        return;
    const int undo_rows = o.state.undo_rows;
    const int settled = DECODES ? max(s.first, s.end - undo_rows) : s.end;
    const int n_columns = DECODES ? s.n : s.n / 2,
              first_column = DECODES ? 0 : blockIdx.y * n_columns;

    Memory memory;
    memory.column = first_column + threadIdx.x / COLUMN_LANES * 2;
    if (s.first > 0)
        memory.load(s);
    const float mark = s.state[at.mark]; /* as in steps_to_replay */
    const int stored = mark >= 0 && mark <= (float)undo_rows ? (int)mark : 0;
    const int n_replayed = min((s.first + undo_rows + 1 - stored) % (undo_rows + 1), s.first);
    for (int p = s.first - n_replayed; p < s.first; p++)
        memory.replay(s, p);

    for (int first = s.first; first < s.end; first += TILE) {
        const int count = min(TILE, s.end - first);
        for (int job = warp_index(); job / N_PARTS * RUN < count; job += warp_count())
            prepare(tile, s, first, job / N_PARTS * RUN, job % N_PARTS);
        __syncthreads();
        for (int t = 0; t < count; t++) {
            if (DECODES && first + t == settled)
                memory.store(s);
            memory.step(tile, t);
        }
        __syncthreads();
        for (int t = warp_index(); t < count; t += warp_count()) {
            const int p = first + t, channel = first_column + lane_index() * 4;
            const bool is_own = lane_index() * 4 < n_columns;
            if (DECODES)
                write_output(s, p, (const float *)tile.results[t]);
            else if (is_own)
                *(float4 *)(o.out + s.index(p) * s.n + channel) = tile.results[t][channel / 4];
            if (p < settled || !is_own)
                continue;
            float *step = s.logged(p) + channel;
            *(float4 *)(step + LOG_DECAY * s.n) = tile.vectors[t][DECAYS][lane_index()];
            *(float4 *)(step + LOG_KEY * s.n) = tile.vectors[t][LINEAR_KEYS][lane_index()];
            *(float4 *)(step + LOG_UPDATE * s.n) = tile.vectors[t][LINEAR_VALUES][lane_index()];
        }
        __syncthreads();
    }
    if (DECODES)
        close_segment(s, settled);
    else
        memory.store(s);
}

/* Grid: heads, positions. */
__global__ void finish_prefill(const __grid_constant__ linear_op o,
                               const __grid_constant__ head_state at, int n_rows) {
    const Segment s(o, at, 0, n_rows);
    const int position = s.first + blockIdx.y * FINISHING_WARPS + warp_index();
    take_turn();
    if (position < s.end)
        write_output(s, position, o.out + s.index(position) * s.n);
    if (blockIdx.y == 0)
        close_segment(s, s.end);
}

} // namespace

const char *linear_unsupported(const backend *, const op *o) {
    return o->linear.head_dims > MOST_DIMS || o->linear.head_dims % 16
               ? "heads must have a multiple of 16 dimensions, up to 128"
               : nullptr;
}

void run_linear(backend *base, const op *o) {
    Device &device = device_of(base);
    const linear_op &what = o->linear;
    const head_state at = head_state_of(what.head_dims, what.state.undo_rows);
    const int n_threads = what.head_dims / 2 * COLUMN_LANES;
    if (o->pass == PASS_DECODE) {
        device.launch(walk<true>, dim3(what.n_heads, o->n_rows), n_threads, 0, what, at, o->n_rows);
        return;
    }
    device.launch(walk<false>, dim3(what.n_heads, 2), n_threads / 2, 0, what, at, o->n_rows);
    device.launch(finish_prefill, dim3(what.n_heads, CEIL_DIV(o->n_rows, FINISHING_WARPS)),
                  FINISHING_WARPS * 32, 0, what, at, o->n_rows);
}
