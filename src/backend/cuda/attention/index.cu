/* `index`: store the keys, score them straight from the cache on tensor cores, and select. */
#include "backend/cuda/attention/index.cuh"

namespace {

constexpr int WARPS = 4;

/* Rows are scored a few at a time, so that their scores take no more room than this. */
constexpr size_t SCORE_ROOM = 18 << 20;

DEVICE void layer_norm(float (&values)[MOST_RUNS], const index_op &o) {
    const int width = o.cache.width;
    float sum = 0, squares = 0;
#pragma unroll
    for (const float value : values)
        sum += value;
    const float mean = warp_sum(sum) / width;
#pragma unroll
    for (int run = 0; run < MOST_RUNS; run++)
        if (run * 32 + lane_index() < width)
            squares += (values[run] - mean) * (values[run] - mean);
    const float factor = rsqrtf(warp_sum(squares) / width + o.key_eps);
#pragma unroll
    for (int run = 0; run < MOST_RUNS; run++)
        if (const int i = run * 32 + lane_index(); i < width)
            values[run] = (values[run] - mean) * factor * o.key_weight[i] + o.key_bias[i];
}

/* A warp applies RoPE to one vector of a row: its key, which it stores, or one head's query. */
__global__ void prepare(const __grid_constant__ index_op o, Half *queries) {
    const size_t row = blockIdx.x;
    const int head = blockIdx.y * WARPS + warp_index() - 1, width = o.cache.width;
    const int position = o.places.positions[row];
    uint8_t *key = cache_row(o.cache, o.places.pages + o.places.tables[row], position);
    const auto rotation_of = [&](int run) {
        return Rotation(o.rope, position, run * 32 + lane_index());
    };
    const Rotation rotations[MOST_RUNS] = {rotation_of(0), rotation_of(1), rotation_of(2),
                                           rotation_of(3)};
    if (head < 0 && lane_index() * 4 < width) {
        prefetch_line((const uint8_t *)(o.key_weight + lane_index() * 4));
        prefetch_line((const uint8_t *)(o.key_bias + lane_index() * 4));
    }
    follow_previous_kernel();
    if (head >= (o.queries ? o.n_heads : 0))
        return;

    const size_t query = (row * o.n_heads + max(head, 0)) * width;
    const float *from = head < 0 ? o.keys + row * width : o.queries + query;
    float values[MOST_RUNS];
#pragma unroll
    for (int run = 0; run < MOST_RUNS; run++)
        values[run] = run * 32 + lane_index() < width ? from[run * 32 + lane_index()] : 0;
    if (head < 0)
        layer_norm(values, o);
#pragma unroll
    for (int run = 0; run < MOST_RUNS; run++)
        values[run] = rotations[run].warp_apply(values[run]);
#pragma unroll 1
    for (int i = lane_index(); i < ROUND_UP(width, 32); i += 32) {
        const float value = values[0];
        values[0] = values[1], values[1] = values[2], values[2] = values[3];
        if (head < 0)
            warp_cache_store(o.cache, key, i, value);
        else if (i < width)
            queries[query + i] = half_from(value);
    }
}

/* Up to HEADS_AT_ONCE heads of a row, as right operands. */
struct Heads {
    uint4 queries[HEADS_AT_ONCE / 8][MOST_RUNS];
    float weights[HEADS_AT_ONCE / 8][2];

    DEVICE Heads(const index_op &o, const Half *all, size_t row, int first) {
        const int width = o.cache.width, t = lane_index() % 4;
#pragma unroll
        for (int eight = 0; eight < HEADS_AT_ONCE / 8; eight++) {
            const int head = first + eight * 8 + lane_index() / 4;
#pragma unroll
            for (int run = 0; run < MOST_RUNS; run++)
                queries[eight][run] =
                    head < o.n_heads && run * 32 + t * 8 < width
                        ? *(const uint4 *)(all + (row * o.n_heads + head) * width + run * 32 +
                                           t * 8)
                        : uint4{};
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int scored = first + eight * 8 + t * 2 + i;
                weights[eight][i] =
                    scored < o.n_heads ? o.head_weights[row * o.n_heads + scored] : 0;
            }
        }
    }

    /* The scores of a lane's two keys. */
    DEVICE float2 score(const uint4 (&keys)[2][MOST_RUNS]) const {
        float dots[HEADS_AT_ONCE / 8][4] = {}, sums[2] = {};
#pragma unroll
        for (int run = 0; run < MOST_RUNS; run++) {
            const uint4 a = keys[0][run], b = keys[1][run];
#pragma unroll
            for (int eight = 0; eight < HEADS_AT_ONCE / 8; eight++)
                mma(dots[eight], {a.x, b.x, a.y, b.y}, queries[eight][run].x,
                    queries[eight][run].y);
#pragma unroll
            for (int eight = 0; eight < HEADS_AT_ONCE / 8; eight++)
                mma(dots[eight], {a.z, b.z, a.w, b.w}, queries[eight][run].z,
                    queries[eight][run].w);
        }
#pragma unroll
        for (int eight = 0; eight < HEADS_AT_ONCE / 8; eight++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[i / 2] = fmaf(fmaxf(dots[eight][i], 0), weights[eight][i % 2], sums[i / 2]);
        return {warp_sum<4>(sums[0]), warp_sum<4>(sums[1])};
    }
};

/* A warp scores a stretch of keys for one row. In prefill, those of a block take the same stretch
 * for neighbouring rows, and find it in the L1 cache. In decode it `streams` from main memory. */
__global__ void __launch_bounds__(WARPS * 32, 3)
    score(const __grid_constant__ index_op o, const __grid_constant__ Scoring s, int keys_per_warp,
          bool streams) {

    const int job = blockIdx.x * WARPS + warp_index(), row = s.first_row + job % s.n_rows;
    const int first_key = job / s.n_rows * keys_per_warp, t = lane_index() % 4;
    const IndexKeys all(o, row);
    const int end_key = min(first_key + keys_per_warp, all.count);
    const auto prefetch = [&](int first) {
        if (streams && first < end_key)
            warp_prefetch(all.at(first), 16 * o.cache.row_bytes);
    };
    prefetch(first_key), prefetch(first_key + 16);
    follow_previous_kernel();

    uint32_t *scores = s.scores + (size_t)(row - s.first_row) * s.stride;
    for (int head = 0; head < o.n_heads && first_key < end_key; head += HEADS_AT_ONCE) {
        const Heads heads(o, s.queries, row, head);
        with_cache_type(o.cache.type, [&](auto type) {
#pragma unroll 1
            for (int first = first_key; first < end_key; first += 16) {
                prefetch(first + 32);
                const uint8_t *rows = all.at(first);
                uint4 keys[2][MOST_RUNS];
#pragma unroll
                for (int i = 0; i < 2 * MOST_RUNS; i++) {
                    const int key = min(i % 2 * 8 + lane_index() / 4, end_key - 1 - first);
                    const int column = min(i / 2 * 32 + t * 8, o.cache.width - 8);
                    keys[i % 2][i / 2] = cache_load_8(type, rows + key * o.cache.row_bytes, column);
                }
                const float2 both = heads.score(keys);
                const int key = first + t * 8 + lane_index() / 4;
                if (t >= 2 || key >= end_key)
                    continue;
                const float sum = (t ? both.y : both.x) + (head ? __uint_as_float(scores[key]) : 0);
                scores[key] =
                    head + HEADS_AT_ONCE < o.n_heads ? __float_as_uint(sum) : sort_key(sum);
            }
        });
    }
}

void launch_mma(Device &device, const op &o, const Scoring &s) {
    /* Loading a row's queries costs as much as 32 keys: take more where there are many. */
    const int share = s.n_rows * s.stride / (device.n_multiprocessors * WARPS * 3);
    const int keys_per_warp = MIN(ROUND_UP(share + 1, 32), 512);
    device.keep_l1_cache((const void *)score);
    device.launch(score, CEIL_DIV(s.n_rows * CEIL_DIV(s.stride, keys_per_warp), WARPS), WARPS * 32,
                  0, o.index, s, keys_per_warp, o.pass == PASS_DECODE);
}

size_t score_stride(const op &o) {
    return ROUND_UP(CEIL_DIV(o.index.places.max_length, o.index.cache.pooled ? POOL_SIZE : 1), 16);
}
size_t score_room(const op &o) {
    return o.index.queries ? MIN(o.n_rows * score_stride(o), MAX(SCORE_ROOM, score_stride(o))) : 0;
}

struct Buffers {
    Half *queries;
    ScoreBuffers scored;

    Buffers(Scratch &scratch, const op &o)
        : queries(scratch.take<Half>((size_t)o.n_rows * o.index.n_heads * o.index.cache.width)),
          scored(index_score_buffers(scratch, o)) {}
};

} // namespace

ScoreBuffers index_score_buffers(Scratch &scratch, const op &o) {
    return {scratch, score_room(o), (int)score_stride(o)};
}

void score_and_select(Device &device, const op &o, Cores cores, const Half *queries,
                      const ScoreBuffers &scored, const selection &selected,
                      const int32_t *last_keys) {
    const int stride = scored.stride, n_iterations = CEIL_DIV(o.n_rows, score_room(o) / stride);
    const int rows_at_once = CEIL_DIV(o.n_rows, n_iterations);
    for (int first = 0; first < o.n_rows; first += rows_at_once) {
        const int n_rows = MIN(rows_at_once, o.n_rows - first);
        const Scoring scoring = {queries, scored.scores, stride, first, n_rows};
        cores == Cores::WGMMA ? launch_index_wgmma(device, o.index, scoring)
                              : launch_mma(device, o, scoring);
        const selection rows = {selected.positions + (size_t)first * selected.top_k,
                                selected.counts + first, selected.top_k};
        launch_select(device, scored, rows, last_keys + first, n_rows);
    }
}

const char *index_unsupported(const backend *, const op *o) {
    if (o->index.cache.width > MOST_RUNS * 32 || o->index.cache.width % 8)
        return "indexer heads must have a multiple of 8 values, up to 128";
    return o->index.selected.top_k > MOST_TOP_K ? "it selects at most 4096 keys" : nullptr;
}

size_t index_bytes(const backend *base, const op *o) {
    return bytes_of<Buffers>(base, o);
}

void run_index(Device &device, const op &o, Cores cores) {
    const index_op &what = o.index;
    Scratch scratch(device);
    const Buffers b(scratch, o);
    const int n_vectors = 1 + (what.queries ? what.n_heads : 0);
    device.launch(prepare, dim3(o.n_rows, CEIL_DIV(n_vectors, WARPS)), WARPS * 32, 0, what,
                  b.queries);
    if (what.queries)
        score_and_select(device, o, cores, b.queries, b.scored, what.selected,
                         what.places.positions);
}
