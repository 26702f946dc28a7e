/* A product in the megakernel. It works as products/strip.cuh does, and gives the same bits.
 *
 * A small product takes as long as one warp's chain of instructions from the inputs to the results.
 * So before it looks for the inputs, each warp decodes its first tile into registers and works out
 * its addresses. Its other tiles come through a queue in shared memory. */
#pragma once

#include "backend/cuda/attention/merge.cuh"
#include "backend/cuda/clamp.cuh"
#include "backend/cuda/experts/choice.cuh"
#include "backend/cuda/megakernel/steps.cuh"
#include "backend/cuda/products/strip.cuh"

/* The barriers of each warp's queue, which stay in shared memory from job to job. */
struct Queues {
    Arrival<32> arrivals[MEGA_WARPS][MOST_QUEUED_TILES];
    uint32_t phases[MEGA_WARPS]; /* Each barrier has a bit. */
    int chosen;

    DEVICE void prepare() {
        phases[warp_index()] = 0;
        if (lane_index() < MOST_QUEUED_TILES)
            arrivals[warp_index()][lane_index()].prepare(1, without_bulk());
    }
};

/* A warp calls this. */
DEVICE void prefetch_weights(const ProductStep &s, Job job) {
    if (s.norm.weight && job.part == 0 && job.group == 0)
        warp_prefetch((const uint8_t *)s.norm.weight, s.weights->n_in * sizeof(float),
                      without_bulk());
    if (s.plane != ProductStep::OF_GROUP)
        return;
    const int n_tiles = min(s.job_tiles, s.plane_tiles - (int)job.part * s.job_tiles);
#pragma unroll 1
    for (int i = 0; i < s.n_matrices; i++)
        warp_prefetch(s.weights[i].strip(job.group, job.part * s.strips_per_job),
                      min(n_tiles * s.weights[i].bytes_per_tile, s.most_prefetch_bytes),
                      without_bulk());
}

/* A warp calls this. Returns the expert that has this rank among the keys. */
template <int PER_LANE>
DEVICE int expert_of_rank(const uint32_t *all_keys, int n_experts, int rank) {
    uint32_t keys[PER_LANE];
    receive_all([&](Peek &peek) {
#pragma unroll
        for (int i = 0, e = lane_index(); i < PER_LANE; i++, e += 32)
            keys[i] = e < n_experts ? peek(all_keys + e) : 0;
    });
    int expert;
#pragma unroll 1
    do
        expert = take_best(keys);
    while (rank-- > 0);
    return expert;
}

/* A warp's share of rounding one tile of one row of the inputs. */
struct InputPlace {
    const float4 *from;
    Half *to;
    int n_left; /* The row's columns from the lane's first on. */

    DEVICE void fetch(float4 (&x)[2], Peek &peek) const {
        x[0] = n_left > 0 ? peek(from) : float4{};
        x[1] = n_left > 128 ? peek(from + 32) : float4{};
    }
};

class ProductJob {
    const ProductStep &s;
    const Job job;
    Queues &queues;
    const int warp, lane = lane_index();
    uint8_t *const shared = held_shared_memory();
    const int pair_bit = s.n_matrices - 1; /* With two matrices, the warps alternate. */
    const Weights &own = s.weights[warp & pair_bit];
    const int n_rows = s.n_rows.value, n_columns = s.n_columns.value;

    /* The warp has every `stride`th of the job's tiles of its matrix. */
    const int n_tiles = min(s.job_tiles, s.plane_tiles - (int)job.part * s.job_tiles);
    const int first_tile = warp >> pair_bit, stride = MEGA_WARPS >> pair_bit;
    const uint8_t *source = nullptr; /* Where its latest request starts. */

    DEVICE uint8_t *queue_slot(int index) const {
        return shared + s.queues_at + (index * MEGA_WARPS + warp) * s.slot_bytes;
    }
    DEVICE void request(int slot, int bytes) {
        source += stride * bytes;
        queues.arrivals[warp][slot].copy(queue_slot(slot), source, bytes, without_bulk());
    }

    DEVICE int find_plane() const {
        if (s.plane == ProductStep::OF_GROUP)
            return job.group;
        if (s.plane == ProductStep::CHOSEN)
            return (int)receive(&s.slots[job.group].expert);
        if (warp == 0) {
            const int row = s.groups_per_input.quotient(job.group), n = s.n_experts;
            const int rank = job.group - row * s.groups_per_input.value;
            queues.chosen = n <= 64
                                ? expert_of_rank<2>(s.keys + row * n, n, rank)
                                : expert_of_rank<MOST_MEGA_EXPERTS / 32>(s.keys + row * n, n, rank);
        }
        __syncthreads();
        return queues.chosen;
    }

    DEVICE void fetch_tiles(DecodedTile &held, int plane) {
        const int bytes = own.bytes_per_tile;
        const uint8_t *first = own.data + plane * own.plane_bytes +
                               (size_t)(job.part * s.job_tiles + first_tile) * bytes;
        source = first;
        if (first_tile + stride < n_tiles) {
            /* Otherwise the first tile would arrive after the queued ones. */
            warp_prefetch(first, bytes, without_bulk());
#pragma unroll 1
            for (int i = 0; i < s.depth && first_tile + (i + 1) * stride < n_tiles; i++)
                request(i, bytes);
        }
        held.decode(own.type, own, first, READ_ONCE);
    }

    DEVICE void prefetch_down(int expert) const {
        const size_t first = (size_t)job.part * s.down_job_bytes;
        if (first < s.down_plane_bytes)
            warp_prefetch(s.down + expert * s.down_plane_bytes + first,
                          min(min((int)(s.down_plane_bytes - first), s.down_job_bytes),
                              s.most_prefetch_bytes),
                          without_bulk());
    }

    /* The last warps come first, as they are the likeliest to have no weights to decode. Each waits
     * for two tiles at a time. */
    DEVICE void stage_inputs() const {
        const int n_all = n_rows * n_columns, width = own.n_in;
        const rms_norm norm = s.norm;
        const auto column_of = [&](int index) {
            return index - s.n_columns.quotient(index) * n_columns;
        };
        const auto place_of = [&](int index) {
            const int row = s.n_columns.quotient(index), first = column_of(index) * TILE_COLUMNS;
            const int at = s.groups_per_input.quotient(job.group) * s.in_group_stride +
                           row * s.in_stride + first;
            return InputPlace{(const float4 *)(s.in + at) + lane,
                              (Half *)(shared + row * s.row_bytes) + first,
                              index < n_all ? width - first - lane * 4 : 0};
        };
        const auto empty_tile = [&](int index) {
            return InputTile(column_of(index), width, norm, [](int) { return float4{}; });
        };
#pragma unroll 1
        for (int index = MEGA_WARPS - 1 - warp; index < n_all; index += 2 * MEGA_WARPS) {
            TileScale *scales = (TileScale *)(shared + s.scales_at) + index;
            const InputPlace first = place_of(index), second = place_of(index + MEGA_WARPS);
            InputTile tile = empty_tile(index);
            float4 x[2][2];
            receive_all([&](Peek &peek) { first.fetch(x[0], peek), second.fetch(x[1], peek); });
            tile.refill(x[0]);
            scales[0] = tile.round(norm, first.to, TILE_COLUMNS);
            if (index + MEGA_WARPS >= n_all)
                break;
            tile = empty_tile(index + MEGA_WARPS);
            tile.refill(x[1]);
            scales[MEGA_WARPS] = tile.round(norm, second.to, TILE_COLUMNS);
        }
    }

    /* Each tile of each matrix has 16 sums for each row, with outputs g and g + 8 side by side. */
    DEVICE void store_sums(float *to, float4 c) const {
        if (lane % 4 * 2 < n_rows)
            *(float2 *)to = {c.x, c.z};
        if (lane % 4 * 2 + 1 < n_rows)
            *(float2 *)(to + STRIP_ROWS) = {c.y, c.w};
    }

    DEVICE void multiply_queued(const uint8_t *inputs, int column, float *sums) {
        const int depth = s.depth, last_requester = n_tiles - depth * stride;
        const int advance = stride - s.n_columns.quotient(stride) * n_columns;
        uint32_t phases = queues.phases[warp];
        int slot = 0;
        with_scaled_tile(own, [&](auto tile) {
#pragma unroll 1
            for (int index = first_tile + stride; index < n_tiles; index += stride) {
                sums += MEGA_WARPS * n_rows * STRIP_ROWS, column += advance;
                column -= column >= n_columns ? n_columns : 0;
                queues.arrivals[warp][slot].await(phases >> slot & 1);
                phases ^= 1 << slot;
                tile.load(queue_slot(slot), 0);
                store_sums(sums,
                           multiply_tile(tile, inputs + column * (TILE_COLUMNS * sizeof(Half))));
                __syncwarp();
                if (index < last_requester)
                    request(slot, tile.bytes());
                slot = slot + 1 == depth ? 0 : slot + 1;
            }
        });
        queues.phases[warp] = phases;
    }

    /* A thread's one output of one row. */
    struct Result {
        const float *sums; /* NULL if it has none */
        const TileScale *scales;
        int at;
    };

    DEVICE Result own_result() const {
        const int pair = threadIdx.x / STRIP_ROWS, strip = s.n_rows.quotient(pair),
                  row = pair - strip * n_rows;
        const int output = (job.part * s.strips_per_job + strip) * STRIP_ROWS + lane % STRIP_ROWS;
        if (strip * n_columns >= n_tiles || output >= own.n_out)
            return {nullptr, nullptr, 0};
        const int head = job.group;
        const int place = s.query_scale != 0
                              ? (head / 8 * 8 * MOST_WIDTH + operand_place(head, output)) / 2
                              : job.group * s.out_group_stride + output;
        return {(const float *)(shared + s.sums_at) +
                    ((strip * n_columns << pair_bit) * n_rows + row) * STRIP_ROWS + lane % 8 * 2 +
                    lane / 8 % 2,
                (const TileScale *)(shared + s.scales_at) + row * n_columns,
                row * s.out_stride + place};
    }

    DEVICE float add_tiles(const Result &r) const {
        constexpr int AT_ONCE = 8;
        const int second = pair_bit * n_rows * STRIP_ROWS, step = n_rows * STRIP_ROWS + second;
        const rms_norm norm = s.norm;
        const int width = own.n_in;
        const float limit = s.limit;
        float gate = 0, up = 0, squares = 0;
#pragma unroll 1
        for (int first = 0; first < n_columns; first += AT_ONCE) {
            TileScale scales[AT_ONCE];
            float2 sums[AT_ONCE];
#pragma unroll
            for (int i = 0, tile = first; i < AT_ONCE; i++, tile++) {
                scales[i] = tile < n_columns ? r.scales[tile] : TileScale{};
                sums[i] = tile < n_columns
                              ? float2{r.sums[tile * step], r.sums[tile * step + second]}
                              : float2{};
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                squares += scales[i].squares;
                gate = fmaf(sums[i].x, scales[i].back, gate),
                up = fmaf(sums[i].y, scales[i].back, up);
            }
        }
        const float factor = norm_factor(norm, squares, width);
        gate = __fmul_rn(gate, factor);
        return pair_bit ? swiglu(gate, __fmul_rn(up, factor), limit) : gate;
    }

  public:
    DEVICE ProductJob(const ProductStep &step, Job which, Queues &all, int own_warp)
        : s(step), job(which), queues(all), warp(own_warp) {}

    DEVICE void run() {
        const int plane = find_plane();
        if (plane == NO_EXPERT)
            return;
        DecodedTile held;
        if (first_tile < n_tiles)
            fetch_tiles(held, plane);
        else
            held = {};
        if (warp == 0 && s.down)
            prefetch_down(plane);

        const int column = first_tile - s.n_columns.quotient(first_tile) * n_columns;
        const uint8_t *inputs = shared + min(lane % 8, n_rows - 1) * s.row_bytes + lane / 8 * 16;
        float *sums = (float *)(shared + s.sums_at) + (warp * n_rows + lane % 4 * 2) * STRIP_ROWS +
                      lane / 4 * 2;
        const Result result = own_result();
        const float *residual = result.sums && s.residual ? s.residual + result.at : nullptr;
        Peek early;
        const float before = residual ? early(residual) : 0;
        stage_inputs();
        __syncthreads();

        if (first_tile < n_tiles)
            store_sums(sums, multiply_tile(held, inputs + column * (TILE_COLUMNS * sizeof(Half))));
        if (first_tile + stride < n_tiles)
            multiply_queued(inputs, column, sums);
        float *out = s.out + result.at;
        const float query_scale = s.query_scale;
        __syncthreads();

        const float value = result.sums ? add_tiles(result) : 0;
        if (query_scale != 0) {
            const float next = __shfl_xor_sync(ALL_LANES, value, 1);
            if (result.sums && lane % 2 == 0)
                store_live((Halves *)out, halves_from(value * query_scale, next * query_scale));
        } else if (result.sums) {
            post(out, residual ? __fadd_rn(early.highest == NOT_POSTED ? receive(residual) : before,
                                           value)
                               : value);
        }
    }
};
