/* `linear` in prefill, a chunk of 16 positions at a time, on tensor cores.
 *
 * With D_i the product of the decays from the chunk's middle to position i, let k+ = k D, q+ = q D
 * and k- = k / D. If M is the state decayed to the middle, and A_ij = k+_i . k-_j for j < i, then
 *
 *     U   = (1 + beta A)^-1 beta (V - K+ M)
 *     out = Q+ M + P U                        P_ij = q+_i . k-_j for j <= i
 *     M   = M + K-^T U
 *
 * One kernel works out all that does not need M, for every chunk at once. In the second, a block
 * walks through a head's chunks, and each warp keeps 16 columns of M in its registers. That leaves
 * multiprocessors free, so a long prompt is cut into stretches, and each is prepared while the one
 * before is walked.
 *
 * D can be as small as e^-48, and the state lasts for a whole context. So each operand is the sum
 * of two BF16 values, which have F32's range and together 16 bits. Chunks start at multiples of 16.
 */
#include "backend/cuda/hybrid/linear.cuh"

namespace {

/* A warp prepares a run of positions at once, and a block a tile. */
constexpr int RUN = 8, TILE = 2 * RUN;
constexpr int WARPS = MOST_DIMS / 16, STEPS = MOST_DIMS / 16;
constexpr int STRETCH_CHUNKS = 32;
constexpr float STEEPEST_DECAY = -6;
static_assert(TILE == 16 && WARPS == TILE / RUN * N_PARTS);

struct Tile {
    float4 vectors[TILE][N_PARTS][MOST_DIMS / 4]; /* Queries and keys have zeros past their end. */
    float betas[TILE];
};

/* With four channels to a lane, a warp prepares one part of RUN positions, from `start` of the
 * tile. Those outside the segment may get anything. */
DEVICE void prepare(Tile &tile, const Segment &s, int tile_first, int start, int part) {
    constexpr int BEFORE = CONV_TAPS - 1;
    const int first = tile_first + start, channel = lane_index() * 4;
    const bool exists = channel < s.n;
    float4 in[BEFORE + RUN];
#pragma unroll
    for (int i = 0; i < BEFORE + RUN; i++) {
        const int p = first + i - BEFORE;
        in[i] = {};
        if (exists && p >= 0 && p < s.end &&
            p >= (part == DECAYS ? max(first, s.first) : s.first - BEFORE))
            in[i] = load_4((p < s.first ? s.recent(p, part) : s.inputs(part) + s.index(p) * s.n) +
                           channel);
    }
    const size_t own = (size_t)s.head * s.n + (exists ? channel : 0);
    if (part == DECAYS) {
        const float4 bias = load_4(s.o.decay_bias + own);
        const float rate = s.o.rates[s.head];
#pragma unroll
        for (int i = 0; i < RUN; i++)
            tile.vectors[start + i][part][lane_index()] =
                decays_of(s.o, rate, in[BEFORE + i] + bias);
        if (lane_index() < min(RUN, s.end - first) && first + lane_index() >= s.first)
            tile.betas[start + lane_index()] = logistic(s.o.betas[s.index(first + lane_index())]);
        return;
    }
    const float4 *from = (const float4 *)s.taps(part) + own;
    const float4 taps[4] = {from[0], from[1], from[2], from[3]};
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        if (first + i >= s.end)
            break;
        tile.vectors[start + i][part][lane_index()] = convolve(s, part, taps, in + i);
    }
}

/* A warp writes the output of one position. */
DEVICE void write_output(const Segment &s, int position, const float *result, float4 z) {
    const int channel = lane_index() * 4;
    const bool exists = channel < s.n;
    const float4 out = gated_output(s, exists ? load_4(result + channel) : float4{},
                                    exists ? load_4(s.o.norm.weight + channel) : float4{}, z);
    if (exists)
        *(float4 *)(s.o.out + s.index(position) * s.n + channel) = out;
}

/* The whole block calls this once nothing reads the state's earlier contents. */
DEVICE void close_segment(const Segment &s) {
    const int row_quads = s.n / 4, first = max(s.first, s.end - s.at.n_recent);
    for (int i = threadIdx.x; i < (s.end - first) * N_LINEAR_INPUTS * row_quads; i += blockDim.x) {
        const int p = first + i / row_quads / N_LINEAR_INPUTS;
        const int part = i / row_quads % N_LINEAR_INPUTS, channel = i % row_quads * 4;
        *(float4 *)(s.recent(p, part) + channel) =
            load_4(s.inputs(part) + s.index(p) * s.n + channel);
    }
    if (threadIdx.x == 0)
        s.state[s.at.mark] = (float)(s.end % (s.o.state.undo_rows + 1));
}

/* Pairs of values, as the sums of a high and a low BF16 part. */
template <class Registers>
struct Parts {
    Registers high, low;
};

DEVICE Parts<uint32_t> split(float first, float second) {
    const uint32_t high = bf16_pair_from(first, second);
    return {high, bf16_pair_from(first - __uint_as_float(high << 16),
                                 second - __uint_as_float(high & 0xFFFF0000))};
}

/* The left operand that two neighbouring results of mma() make. */
DEVICE Parts<uint4> split(const float *c) {
    const Parts<uint32_t> x = split(c[0], c[1]), y = split(c[2], c[3]), z = split(c[4], c[5]),
                          w = split(c[6], c[7]);
    return {{x.high, y.high, z.high, w.high}, {x.low, y.low, z.low, w.low}};
}

/* c (16 x 16) += a b. Of b's registers, x and y are the first eight columns. */
DEVICE void multiply(float *c, const Parts<uint4> &a, const Parts<uint4> &b) {
    const auto add = [&](uint4 left, uint4 right) {
        mma_bf16(c, left, right.x, right.y), mma_bf16(c + 4, left, right.z, right.w);
    };
    add(a.low, b.high), add(a.high, b.low), add(a.high, b.high);
}

/* A row for each position. The padding spreads the banks. */
template <int COLUMNS>
struct SplitRows {
    Parts<uint32_t[TILE][COLUMNS / 2 + 4]> pairs;

    DEVICE void put(int row, int pair, float first, float second) {
        const Parts<uint32_t> both = split(first, second);
        pairs.high[row][pair] = both.high, pairs.low[row][pair] = both.low;
    }

    /* Sixteen of the columns, as an operand that is summed over them. */
    DEVICE Parts<uint4> left(int step) const {
        return load<false>(step, lane_index() / 8 % 2, lane_index() / 16);
    }
    DEVICE Parts<uint4> right(int step) const {
        return load<false>(step, lane_index() / 16, lane_index() / 8 % 2);
    }
    /* The same, to be summed over the positions. */
    DEVICE Parts<uint4> right_transposed(int step) const {
        return load<true>(step, lane_index() / 8 % 2, lane_index() / 16);
    }

  private:
    template <bool TRANSPOSED>
    DEVICE Parts<uint4> load(int step, int row_half, int column_half) const {
        const int row = row_half * 8 + lane_index() % 8, pair = step * 8 + column_half * 4;
        return {load_matrices<TRANSPOSED>(&pairs.high[row][pair]),
                load_matrices<TRANSPOSED>(&pairs.low[row][pair])};
    }
};

/* What the walk needs of one head's chunk. */
struct alignas(16) Chunk {
    SplitRows<MOST_DIMS> keys_plus, queries_plus, keys_minus;
    float values[TILE][MOST_DIMS + 4];
    float decays[2][MOST_DIMS];         /* One runs up to the middle, and one from there on. */
    SplitRows<TILE> solution, overlaps; /* (1 + beta A)^-1 beta, and P */
};
constexpr int CHUNK_PIECES = sizeof(Chunk) / sizeof(uint4);

struct Preparation {
    Chunk chunk;
    Tile tile;
    float keys_by_keys[TILE][TILE], solution[TILE][TILE];
};

/* A thread takes two channels from the middle to one end: of the keys, or of all the rest. */
DEVICE void apply_decays(Preparation &p, const Segment &s, int first) {
    const int pair = threadIdx.x % 64, half = threadIdx.x / 64 % 2;
    const bool has_keys = threadIdx.x < 128;
    float2 product = {1, 1};
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        const int t = half ? RUN + i : RUN - 1 - i;
        const auto input = [&](int part, float otherwise) {
            return first + t >= s.first && first + t < s.end
                       ? ((const float2 *)p.tile.vectors[t][part])[pair]
                       : float2{otherwise, otherwise};
        };
        const float2 decay = input(DECAYS, 1), further = {product.x * decay.x, product.y * decay.y};
        const float2 own = half ? further : product,
                     inverse = {__fdividef(1, own.x), __fdividef(1, own.y)};
        const float2 plus = half ? own : inverse, minus = half ? inverse : own;
        const float2 v = input(has_keys ? LINEAR_KEYS : LINEAR_QUERIES, 0);
        (has_keys ? p.chunk.keys_plus : p.chunk.queries_plus)
            .put(t, pair, v.x * plus.x, v.y * plus.y);
        if (has_keys)
            p.chunk.keys_minus.put(t, pair, v.x * minus.x, v.y * minus.y);
        else
            ((float2 *)p.chunk.values[t])[pair] = input(LINEAR_VALUES, 0);
        product = further;
    }
    if (has_keys)
        ((float2 *)p.chunk.decays[half])[pair] = product;
}

/* A warp finds the rows' products with keys_minus, as mma() leaves them. */
DEVICE void overlap(float (&c)[8], const SplitRows<MOST_DIMS> &rows, const Chunk &chunk) {
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        multiply(c, rows.left(step), chunk.keys_minus.right(step));
}

/* A warp calls this. Lane j finds column j by forward substitution. */
DEVICE void solve(Preparation &p, const Segment &s, int first) {
    const int lane = lane_index();
    float c[8] = {}, column[TILE];
    overlap(c, p.chunk.keys_plus, p.chunk);
#pragma unroll
    for (int i = 0; i < 8; i++)
        p.keys_by_keys[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] = c[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < TILE; i++) {
        float rest = i == lane;
#pragma unroll
        for (int j = 0; j < i; j++)
            rest = fmaf(-p.keys_by_keys[i][j], column[j], rest);
        column[i] = first + i >= s.first && first + i < s.end ? p.tile.betas[i] * rest : 0;
        if (lane < TILE)
            p.solution[i][lane] = column[i];
    }
    __syncwarp();
    for (int i = lane / 8; i < TILE; i += 4)
        p.chunk.solution.put(i, lane % 8, p.solution[i][lane % 8 * 2],
                             p.solution[i][lane % 8 * 2 + 1]);
}

/* A warp calls this. */
DEVICE void find_overlaps(Chunk &chunk) {
    float c[8] = {};
    overlap(c, chunk.queries_plus, chunk);
#pragma unroll
    for (int k = 0; k < 4; k++) {
        const int i = lane_index() / 4 + k % 2 * 8, pair = k / 2 * 4 + lane_index() % 4;
        chunk.overlaps.put(i, pair, 2 * pair <= i ? c[2 * k] : 0, 2 * pair < i ? c[2 * k + 1] : 0);
    }
}

/* The grid is (heads, chunks from `first_position` on). */
__global__ void __launch_bounds__(WARPS * 32, 3)
    prepare_chunks(const __grid_constant__ linear_op o, const __grid_constant__ head_state at,
                   int n_rows, int first_position, Chunk *chunks) {
    auto &p = *(Preparation *)shared_memory();
    const Segment s(o, at, blockIdx.x, 0, n_rows);
    const int first = first_position + blockIdx.y * TILE;
    if (first_position <= s.first)
        await_earlier_kernels();
    prepare(p.tile, s, first, warp_index() / N_PARTS * RUN, warp_index() % N_PARTS);
    __syncthreads();
    apply_decays(p, s, first);
    __syncthreads();
    const auto write_out = [&](int first_piece, int end_piece, int first_thread) {
        uint4 *to = (uint4 *)(chunks + blockIdx.x * gridDim.y + blockIdx.y);
        for (int i = first_piece + threadIdx.x - first_thread; i < end_piece;
             i += WARPS * 32 - first_thread)
            to[i] = ((const uint4 *)&p.chunk)[i];
    };
    constexpr int EARLY_PIECES = CHUNK_PIECES - 2 * sizeof(SplitRows<TILE>) / sizeof(uint4);
    if (warp_index() == 0)
        solve(p, s, first);
    else if (warp_index() == 1)
        find_overlaps(p.chunk);
    else
        write_out(0, EARLY_PIECES, 2 * 32);
    __syncthreads();
    write_out(EARLY_PIECES, CHUNK_PIECES, 0);
    /* A later stretch needs nothing of the walk beside it, but must not end before that has. */
    if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y)
        await_earlier_kernels();
}

struct Walk {
    Chunk chunks[2];
    float results[TILE][MOST_DIMS + 4];
};

/* A warp's 16 columns of M, transposed, as mma() leaves them. */
struct Columns {
    float m[STEPS][8] = {};

    /* Of one of eight results: a row of M or a position, and a column of M. */
    DEVICE static int across(int i) {
        return i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    }
    DEVICE static int column(int i) {
        return warp_index() * 16 + lane_index() / 4 + i / 2 % 2 * 8;
    }

    /* Calls use(value, its row, its column). */
    template <class Use>
    DEVICE void for_each(int n, Use use) {
#pragma unroll
        for (int step = 0; step < STEPS; step++)
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (step * 16 < n && warp_index() * 16 < n)
                    use(m[step][i], step * 16 + across(i), column(i));
    }

    DEVICE void load(const Segment &s, int n_replayed) {
        for_each(s.n, [&](float &value, int i, int j) { value = s.state[i * s.n + j]; });
#pragma unroll 1
        for (int p = s.first - n_replayed; p < s.first; p++) {
            const float *step = s.logged(p);
            for_each(s.n, [&](float &value, int i, int j) {
                value = fmaf(step[LOG_KEY * s.n + i], step[LOG_UPDATE * s.n + j],
                             __fmul_rn(value, step[LOG_DECAY * s.n + i]));
            });
        }
    }

    DEVICE void decay(int step, const float *by) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            m[step][i] *= by[step * 16 + across(i)];
    }

    DEVICE void take(const Chunk &chunk, float (&results)[TILE][MOST_DIMS + 4]) {
        float recalled[8] = {}, out[8] = {}, updates[8] = {};
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            decay(step, chunk.decays[0]);
            const Parts<uint4> own = split(m[step]);
            multiply(recalled, own, chunk.keys_plus.right(step));
            multiply(out, own, chunk.queries_plus.right(step));
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            recalled[i] = chunk.values[across(i)][column(i)] - recalled[i];
        /* Zero times a NaN is not zero, so one must bypass the products that mix positions. */
        int first_spoilt[2] = {TILE, TILE};
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (!(fabsf(recalled[i]) < INFINITY))
                recalled[i] = 0, first_spoilt[i / 2 % 2] = min(first_spoilt[i / 2 % 2], across(i));
        multiply(updates, split(recalled), chunk.solution.right(0));
        multiply(out, split(updates), chunk.overlaps.right(0));
#pragma unroll
        for (int &first : first_spoilt)
            first = -warp_reduce<4>(-first, Larger());
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (across(i) >= first_spoilt[i / 2 % 2])
                updates[i] = out[i] = NAN;
        const Parts<uint4> u = split(updates);
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            multiply(m[step], u, chunk.keys_minus.right_transposed(step));
            decay(step, chunk.decays[1]);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            results[across(i)][column(i)] = out[i];
    }
};

/* The grid is the heads. M passes through the state from one launch to the next. */
__global__ void __launch_bounds__(WARPS * 32, 1)
    walk_chunks(const __grid_constant__ linear_op o, const __grid_constant__ head_state at,
                int n_rows, int first_position, const Chunk *all_chunks, int n_chunks) {
    auto &walk = *(Walk *)shared_memory();
    const Segment s(o, at, blockIdx.x, 0, n_rows);
    const auto request = [&](int index) {
        const uint4 *from = (const uint4 *)(all_chunks + blockIdx.x * n_chunks + index);
        for (int i = threadIdx.x; i < CHUNK_PIECES && index < n_chunks; i += WARPS * 32)
            copy_async((uint4 *)&walk.chunks[index % 2] + i, from + i, true);
        copies_commit();
    };
    follow_previous_kernel();
    request(0), request(1);
    Columns columns;
    if (first_position > 0 || s.first > 0)
        columns.load(s, first_position > s.first ? 0 : s.n_replayed());

#pragma unroll 1
    for (int index = 0; index < n_chunks; index++) {
        const int first = first_position + index * TILE + warp_index() * 2;
        const auto exists = [&](int i) { return first + i >= s.first && first + i < s.end; };
        const float4 gates[2] = {exists(0) ? load_gates(s, first) : float4{},
                                 exists(1) ? load_gates(s, first + 1) : float4{}};
        copies_wait<1>();
        __syncthreads();
        columns.take(walk.chunks[index % 2], walk.results);
        __syncthreads();
        request(index + 2);
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (exists(i))
                write_output(s, first + i, walk.results[warp_index() * 2 + i], gates[i]);
    }
    columns.for_each(s.n, [&](float value, int i, int j) { s.state[i * s.n + j] = value; });
    if (first_position + n_chunks * TILE >= s.end)
        close_segment(s);
}

struct Buffers {
    Chunk *stretches[2]; /* They are used alternately. */

    Buffers(Scratch &scratch, const op &o) {
        const int n_chunks = o.n_rows / TILE + 2;
        const auto take = [&](int count) {
            return scratch.take<Chunk>((size_t)o.linear.n_heads * MIN(count, STRETCH_CHUNKS));
        };
        stretches[0] = take(n_chunks), stretches[1] = take(MAX(n_chunks - STRETCH_CHUNKS, 0));
    }
};

} // namespace

const char *linear_chunked_unsupported(const backend *base, const op *o) {
    if (!device_of(base).has_bf16)
        return "it needs an Ampere or later card";
    if (o->linear.head_dims % 16)
        return "it needs heads with a multiple of 16 dimensions";
    return o->linear.decay_bound < STEEPEST_DECAY ? "it needs a decay bound of -6 or more"
                                                  : linear_unsupported(base, o);
}

size_t linear_chunked_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_linear_chunked(backend *base, const op *o) {
    Device &device = device_of(base);
    const linear_op &what = o->linear;
    const head_state at = head_state_of(what.head_dims, what.state.undo_rows);
    Scratch scratch(device);
    const Buffers b(scratch, *o);
    const int end = what.places.max_length;
    for (int first = (end - o->n_rows) / TILE * TILE, iteration = 0; first < end;
         first += STRETCH_CHUNKS * TILE, iteration++) {
        const int n_chunks = MIN(CEIL_DIV(end - first, TILE), STRETCH_CHUNKS);
        Chunk *chunks = b.stretches[iteration % 2];
        device.launch(prepare_chunks, dim3(what.n_heads, n_chunks), WARPS * 32, sizeof(Preparation),
                      what, at, o->n_rows, first, chunks);
        device.launch(walk_chunks, what.n_heads, WARPS * 32, sizeof(Walk), what, at, o->n_rows,
                      first, (const Chunk *)chunks, n_chunks);
    }
}
