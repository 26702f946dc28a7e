/* The search, compiled once per instruction set. The including file defines LANES, a vector type
 * `lanes`, `lanes_min` and `lanes_max` with the meaning of a < b ? a : b and a > b ? a : b,
 * `lanes_sqrt`, and KERNELS, the name of the result. */
#include <math.h>

#include "quant/search/tile.h"

#define INLINE static inline __attribute__((always_inline))

typedef int32_t integers __attribute__((vector_size(sizeof(lanes)), may_alias));

/* The lanes of a tile's row that start at group `first`. */
#define AT(row) (*(lanes *)((row) + first))

typedef enum { SYMMETRIC, ASYMMETRIC, NON_LINEAR } grid_kind;

typedef struct {
    lanes scale, offset, error;
} candidate;

/* Weighted sums over a group, of its levels q and of its errors r, which are counted in levels. */
typedef struct {
    lanes rr, rq, qq, r, q;
} moments;

INLINE lanes broadcast(float value) {
    return value - (lanes){0};
}

INLINE lanes choose(integers condition, lanes yes, lanes no) {
    return (lanes)((condition & (integers)yes) | (~condition & (integers)no));
}

INLINE lanes magnitude(lanes x) {
    return lanes_max(x, -x);
}

INLINE lanes reciprocal(lanes x) {
    return choose(magnitude(x) > 1e-20F, 1 / x, broadcast(0));
}

/* Floats near 2^23 have no fraction, so adding that number rounds to an integer. */
INLINE lanes round_between(lanes x, int low, int high) {
    return lanes_min(lanes_max(x, broadcast((float)low)), broadcast((float)high)) + 0x1.8p23F -
           0x1.8p23F;
}

INLINE float boundary_below(const search_grid *grid, int code) {
    return 0.5F * (float)(grid->table[code - 1] + grid->table[code]);
}

INLINE lanes nearest_level(lanes x, const search_grid *grid, grid_kind kind) {
    if (kind != NON_LINEAR)
        return round_between(x, grid->lowest, grid->highest);
    lanes level = broadcast(grid->table[0]);
#pragma GCC unroll 16
    for (int code = 1; code < 16; code++)
        level = choose(x >= boundary_below(grid, code), broadcast(grid->table[code]), level);
    return level;
}

INLINE moments measure(const search_tile *tile, int first, const search_grid *grid, grid_kind kind,
                       candidate c) {
    const lanes inverse = reciprocal(c.scale);
    moments sum = {0};
    for (int i = 0; i < grid->group_weights; i++) {
        lanes value = AT(tile->values[i]);
        if (kind == ASYMMETRIC)
            value += c.offset;
        const lanes exact = value * inverse, q = nearest_level(exact, grid, kind), r = exact - q;
        const lanes wr = AT(tile->importance[i]) * r, wq = AT(tile->importance[i]) * q;
        sum = (moments){sum.rr + wr * r, sum.rq + wr * q, sum.qq + wq * q, sum.r + wr, sum.q + wq};
    }
    return sum;
}

/* An error that is NaN never wins. */
INLINE void keep_better(candidate *best, candidate c) {
    const integers wins = c.error < best->error;
    *best = (candidate){choose(wins, c.scale, best->scale), choose(wins, c.offset, best->offset),
                        choose(wins, c.error, best->error)};
}

/* Rounds the weights with this scale, and returns the least-squares scale for those levels. */
INLINE candidate try_scale(const search_tile *tile, int first, const search_grid *grid,
                           grid_kind kind, lanes scale) {
    const moments m = measure(tile, first, grid, kind, (candidate){.scale = scale});
    const lanes stretch = m.rq / m.qq;
    return (candidate){scale + scale * stretch, broadcast(0),
                       scale * scale * (m.rr - stretch * m.rq)};
}

INLINE candidate fit_scale(const search_tile *tile, int first, const search_grid *grid,
                           grid_kind kind, lanes extreme) {
    candidate best = {extreme / (float)grid->lowest, broadcast(0), broadcast(INFINITY)};
    for (int i = 0; i < grid->n_margins; i++) {
        const float margin = grid->first_margin + (float)i * grid->margin_step;
        keep_better(&best,
                    try_scale(tile, first, grid, kind, extreme / ((float)grid->lowest + margin)));
        if (kind == NON_LINEAR) /* Its levels are not symmetric, so both signs are tried. */
            keep_better(&best, try_scale(tile, first, grid, kind,
                                         extreme / ((float)grid->highest - margin)));
    }
    return best;
}

/* `total` is the sum of the importance. A K type's offsets cannot be negative. */
INLINE candidate fit_range(const search_tile *tile, int first, const search_grid *grid, lanes low,
                           lanes high, lanes total) {
    const lanes least_offset = broadcast(grid->block_groups > 1 ? 0 : -INFINITY);
    low = lanes_min(low, -least_offset);
    candidate best = {(high - low) / (float)grid->highest, -low, broadcast(INFINITY)};
    for (int i = 0; i < grid->n_margins; i++)
        for (int j = 0; j < grid->n_margins; j++) {
            const float below = grid->first_margin + (float)i * grid->margin_step;
            const float above = grid->first_margin + (float)j * grid->margin_step;
            const lanes scale = (high - low) / ((float)grid->highest - below - above);
            const candidate c = {.scale = scale, .offset = scale * below - low};
            const moments m = measure(tile, first, grid, ASYMMETRIC, c);

            const lanes spread = total * m.qq - m.q * m.q;
            const lanes free_shift = (m.qq * m.r - m.q * m.rq) / spread;
            const lanes shift = lanes_min(free_shift, (c.offset - least_offset) / scale);
            const lanes stretch = (m.rq - shift * m.q) / m.qq;
            const lanes error =
                m.rr - stretch * (m.rq - shift * m.q) + shift * (shift * total - 2 * m.r);
            const integers is_sound = spread > 1e-3F * total * total;
            keep_better(&best,
                        (candidate){scale + scale * stretch, c.offset - scale * shift,
                                    choose(is_sound, scale * scale * error, broadcast(INFINITY))});
        }
    return best;
}

/* Gives large weights more importance, or the search would clip them and shrink the whole product.
 * Returns the sum of the importance. */
INLINE lanes weight_by_magnitude(search_tile *tile, int first, int n_weights) {
    lanes squares = broadcast(1e-30F), total = broadcast(0);
    for (int i = 0; i < n_weights; i++)
        squares += AT(tile->values[i]) * AT(tile->values[i]);
    const lanes per_square = (float)n_weights / squares;
    for (int i = 0; i < n_weights; i++) {
        AT(tile->importance[i]) *=
            lanes_sqrt(1 + AT(tile->values[i]) * AT(tile->values[i]) * per_square);
        total += AT(tile->importance[i]);
    }
    return total;
}

static void fit(search_tile *tile, const search_grid *grid) {
    for (int first = 0; first < TILE_GROUPS; first += LANES) {
        const lanes total = weight_by_magnitude(tile, first, grid->group_weights);
        lanes low = AT(tile->values[0]), high = low;
        for (int i = 1; i < grid->group_weights; i++) {
            low = lanes_min(low, AT(tile->values[i]));
            high = lanes_max(high, AT(tile->values[i]));
        }
        const lanes extreme = choose(high > -low, high, low);
        const candidate best = grid->has_offset ? fit_range(tile, first, grid, low, high, total)
                               : grid->table    ? fit_scale(tile, first, grid, NON_LINEAR, extreme)
                                                : fit_scale(tile, first, grid, SYMMETRIC, extreme);
        AT(tile->scale) = best.scale;
        AT(tile->offset) = best.offset;
    }
}

/* Finds the best codes near the fitted scale and offset. */
INLINE candidate search_scale_codes(const search_tile *tile, int first, const search_grid *grid,
                                    grid_kind kind) {
    const int low = grid->lowest_scale_code, high = grid->highest_scale_code;
    const int offset_reach = kind == ASYMMETRIC ? 1 : 0;
    const lanes super_scale = AT(tile->super_scale), super_offset = AT(tile->super_offset);
    const lanes ideal = AT(tile->scale) * reciprocal(super_scale);
    const lanes per_offset = reciprocal(super_offset);
    candidate best = {round_between(ideal, low, high),
                      round_between(AT(tile->offset) * per_offset, 0, high), broadcast(INFINITY)};
    for (int i = -2; i <= 2; i++) {
        const lanes s = round_between(ideal + (float)i, low, high), scale = s * super_scale;
        /* This offset keeps the middle level where the fit put it. */
        const lanes centred =
            AT(tile->offset) + (scale - AT(tile->scale)) * (0.5F * (float)grid->highest);
        for (int j = -offset_reach; j <= offset_reach; j++) {
            const lanes m = round_between(centred * per_offset + (float)j, 0, high);
            const candidate c = {.scale = scale, .offset = m * super_offset};
            const lanes error = scale * scale * measure(tile, first, grid, kind, c).rr;
            /* Errors are counted in levels, which a scale of zero lacks. It wins only where it is
             * the nearest code. */
            const lanes of_zero =
                choose(magnitude(ideal) < 0.5F, broadcast(0), broadcast(INFINITY));
            keep_better(&best, (candidate){s, m, choose(scale == 0, of_zero, error)});
        }
    }
    return best;
}

INLINE void quantize_lanes(search_tile *tile, int first, const search_grid *grid, grid_kind kind) {
    const candidate scale_codes = grid->block_groups > 1
                                      ? search_scale_codes(tile, first, grid, kind)
                                      : (candidate){.scale = broadcast(1), .offset = broadcast(1)};
    *(integers *)(tile->scale_code + first) = __builtin_convertvector(scale_codes.scale, integers);
    *(integers *)(tile->offset_code + first) =
        __builtin_convertvector(scale_codes.offset, integers);
    const lanes inverse = reciprocal(scale_codes.scale * AT(tile->super_scale));
    const lanes offset = scale_codes.offset * AT(tile->super_offset);
    for (int i = 0; i < grid->group_weights; i++) {
        const lanes exact = (AT(tile->values[i]) + offset) * inverse;
        integers codes = {0};
        for (int code = 1; kind == NON_LINEAR && code < 16; code++)
            codes -= exact >= boundary_below(grid, code);
        if (kind != NON_LINEAR)
            codes =
                __builtin_convertvector(nearest_level(exact, grid, kind), integers) - grid->lowest;
        *(integers *)(tile->codes[i] + first) = codes;
    }
}

static void quantize(search_tile *tile, const search_grid *grid) {
    for (int first = 0; first < TILE_GROUPS; first += LANES)
        if (grid->has_offset)
            quantize_lanes(tile, first, grid, ASYMMETRIC);
        else if (grid->table)
            quantize_lanes(tile, first, grid, NON_LINEAR);
        else
            quantize_lanes(tile, first, grid, SYMMETRIC);
}

const search_kernels KERNELS = {fit, quantize};
