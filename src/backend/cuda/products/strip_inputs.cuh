/* The inputs of a decode product, which a block rounds to F16 in its shared memory. */
#pragma once

#include "backend/cuda/products/half_rows.cuh"
#include "backend/cuda/products/precomputed.cuh"
#include "backend/cuda/products/strip_layout.cuh"

/* It bypasses the L1 cache, which is only sure to be current after a wait. */
DEVICE float4 load_inputs(const float *from) {
    return __ldcg((const float4 *)from);
}

/* A job rounds one tile of one row, and a warp does AT_ONCE jobs together so that their loads
 * overlap. The constructor plans the warp's first jobs, and reads only the norm's weights.
 *
 * source(row) is the address of a row's F32 values: in the card's memory, unless FROM_SHARED. */
template <int AT_ONCE, bool FROM_SHARED, class Source>
class StripInputs {
    struct Job {
        InputTile tile;
        const float *from; /* The lane's first value. */
        int n_left;        /* The row's values from there on. */
        Half *to;
        float *scale;
    };

    const StripLayout &layout;
    const Divisor &n_tiles;
    const rms_norm norm;
    const Source source;
    const int width, n_jobs;
    int next;
    Job jobs[AT_ONCE];

    DEVICE Job plan(int index) const {
        const int row = n_tiles.quotient(index), tile = index - row * n_tiles.value;
        const int column = tile * TILE_COLUMNS + lane_index() * 4;
        const float *from = source(row) + column;
        uint8_t *halves = shared_memory() + row * layout.row_bytes;
        return {InputTile(tile, width, norm, [](int) { return float4{}; }),
                FROM_SHARED ? precomputed_shared(from) : precomputed(from),
                precomputed(width - column),
                precomputed_shared((Half *)halves + tile * TILE_COLUMNS),
                precomputed_shared(layout.scales_of(row, tile))};
    }

    DEVICE bool has_job(int i) const {
        return next + i * warp_count() < n_jobs;
    }

    DEVICE void plan_jobs() {
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (has_job(i))
                jobs[i] = plan(next + i * warp_count());
    }

    DEVICE static float4 load(const Job &job, int offset) {
        if (job.n_left <= offset)
            return {};
        return FROM_SHARED ? load_4(job.from + offset) : load_inputs(job.from + offset);
    }

  public:
    DEVICE StripInputs(const StripLayout &l, const Divisor &row_tiles, int row_width, int n_rows,
                       const rms_norm &its_norm, Source row_source)
        : layout(l), n_tiles(row_tiles), norm(its_norm), source(row_source), width(row_width),
          n_jobs(n_rows * row_tiles.value), next(uniform_warp_index()), jobs() {
        plan_jobs();
    }

    DEVICE void stage() {
#pragma unroll 1
        while (has_job(0)) {
#pragma unroll
            for (Job &job : jobs)
                job.tile.refill({load(job, 0), load(job, TILE_COLUMNS / 2)});
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                if (i > 0 && !has_job(i))
                    break;
                const TileScale scale = jobs[i].tile.round(norm, jobs[i].to, TILE_COLUMNS);
                jobs[i].scale[0] = scale.back, jobs[i].scale[QUAD] = scale.squares;
            }
            next += AT_ONCE * warp_count();
            if (!has_job(0))
                break;
            plan_jobs();
        }
    }
};
