/* `linear` in prefill, a position at a time, with M in registers.
 *
 * A block prepares a tile of positions in parallel, and then walks through them. M's columns are
 * independent, so eight lanes walk with each pair of them and never wait for the others. Two blocks
 * share a head, to fill the card, and a second kernel does what needs both halves. */
#include "backend/cuda/hybrid/linear.cuh"

namespace {

constexpr int COLUMN_LANES = 8, OWN_QUADS = MOST_DIMS / COLUMN_LANES / 4;
constexpr int FINISHING_WARPS = 8;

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

    /* Takes position t of the tile. */
    DEVICE void step(const Tile &tile, int t, float4 *results) {
        float4 keys[OWN_QUADS], queries[OWN_QUADS];
#pragma unroll
        for (int q = 0; q < OWN_QUADS; q++) {
            decay(q, tile.vectors[t][DECAYS][quad(q)]);
            keys[q] = tile.vectors[t][LINEAR_KEYS][quad(q)];
            queries[q] = tile.vectors[t][LINEAR_QUERIES][quad(q)];
        }
        const float2 values = ((const float2 *)tile.vectors[t][LINEAR_VALUES])[column / 2];
        const float2 recalled = times(keys);
        const float2 update = {tile.betas[t] * (values.x - recalled.x),
                               tile.betas[t] * (values.y - recalled.y)};
#pragma unroll
        for (int q = 0; q < OWN_QUADS; q++)
            add(q, keys[q], update);
        const float2 result = times(queries);
        if (lane_index() % COLUMN_LANES == 0)
            ((float2 *)results)[column / 2] = result;
    }
};

/* Grid: heads, halves of a head. */
__global__ void __launch_bounds__(2 * MOST_DIMS)
    walk(const __grid_constant__ linear_op o, const __grid_constant__ head_state at, int n_rows) {
    __shared__ Tile tile;
    __shared__ float4 results[TILE][MOST_DIMS / 4];
    const Segment s(o, at, blockIdx.x, 0, n_rows);
    take_turn();
    const int n_columns = s.n / 2, first_column = blockIdx.y * n_columns;
    Memory memory;
    memory.column = first_column + threadIdx.x / COLUMN_LANES * 2;
    if (s.first > 0)
        memory.load(s);
    for (int p = s.first - s.n_replayed(); p < s.first; p++)
        memory.replay(s, p);

    for (int first = s.first; first < s.end; first += TILE) {
        const int count = min(TILE, s.end - first);
        for (int job = warp_index(); job / N_PARTS * RUN < count; job += warp_count())
            prepare<RUN>(tile, s, first, job / N_PARTS * RUN, job % N_PARTS);
        __syncthreads();
        for (int t = 0; t < count; t++)
            memory.step(tile, t, results[t]);
        __syncthreads();
        const int channel = first_column + lane_index() * 4;
        for (int t = warp_index(); t < count && lane_index() * 4 < n_columns; t += warp_count())
            *(float4 *)(o.out + s.index(first + t) * s.n + channel) = results[t][channel / 4];
        __syncthreads();
    }
    memory.store(s);
}

/* Grid: heads, positions. */
__global__ void finish_prefill(const __grid_constant__ linear_op o,
                               const __grid_constant__ head_state at, int n_rows) {
    const Segment s(o, at, blockIdx.x, 0, n_rows);
    const int position = s.first + blockIdx.y * FINISHING_WARPS + warp_index();
    take_turn();
    if (position < s.end)
        write_output(s, position, o.out + s.index(position) * s.n, load_gates(s, position));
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
    if (o->pass == PASS_DECODE)
        return launch_linear_decode(device, what, at, o->n_rows);
    device.launch(walk, dim3(what.n_heads, 2), what.head_dims / 4 * COLUMN_LANES, 0, what, at,
                  o->n_rows);
    device.launch(finish_prefill, dim3(what.n_heads, CEIL_DIV(o->n_rows, FINISHING_WARPS)),
                  FINISHING_WARPS * 32, 0, what, at, o->n_rows);
}
