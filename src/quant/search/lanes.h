/* The search, compiled once per instruction set. The including file defines LANES, a vector type
 * `lanes`, `lesser` and `greater` with the meaning of a < b ? a : b and a > b ? a : b, `root`, and
 * KERNELS, the name of the result. */
#include <math.h>

#include "quant/search/tile.h"

#define INLINE static inline __attribute__((always_inline))

typedef int32_t integers __attribute__((vector_size(sizeof(lanes)), may_alias));

/* The lanes of a tile's row that start at group `first`. */
#define AT(row) (*(lanes *)((row) + first))

typedef enum { CENTRED, SHIFTED, TABULATED } grid_kind;

typedef struct {
    lanes scale, offset, error;
} candidate;

/* Weighted sums over a group, of its levels q and of its errors r, which are counted in levels. */
typedef struct {
    lanes rr, rq, qq, r, q;
} moments;

INLINE lanes all(float value) {
    return value - (lanes){0};
}

INLINE lanes choose(integers condition, lanes yes, lanes no) {
    return (lanes)((condition & (integers)yes) | (~condition & (integers)no));
}

INLINE lanes magnitude(lanes x) {
    return greater(x, -x);
}

INLINE lanes reciprocal(lanes x) {
    return choose(magnitude(x) > 1e-20F, 1 / x, all(0));
}

/* Floats this large are whole numbers, so the addition rounds. */
INLINE lanes round_between(lanes x, int low, int high) {
    return lesser(greater(x, all((float)low)), all((float)high)) + 0x1.8p23F - 0x1.8p23F;
}

INLINE float boundary_below(const search_grid *grid, int code) {
    return 0.5F * (float)(grid->table[code - 1] + grid->table[code]);
}

INLINE lanes nearest_level(lanes x, const search_grid *grid, grid_kind kind) {
    if (kind != TABULATED)
        return round_between(x, grid->lowest, grid->highest);
    lanes level = all(grid->table[0]);
#pragma GCC unroll 16
    for (int code = 1; code < 16; code++)
        level = choose(x >= boundary_below(grid, code), all(grid->table[code]), level);
    return level;
}

INLINE moments measure(const search_tile *tile, int first, const search_grid *grid, grid_kind kind,
                       candidate c) {
    const lanes inverse = reciprocal(c.scale);
    moments sum = {0};
    for (int i = 0; i < grid->group_weights; i++) {
        lanes value = AT(tile->values[i]);
        if (kind == SHIFTED)
            value += c.offset;
        const lanes exact = value * inverse, q = nearest_level(exact, grid, kind), r = exact - q;
        const lanes wr = AT(tile->emphasis[i]) * r, wq = AT(tile->emphasis[i]) * q;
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

/* The levels that a scale gives, and then the least-squares scale for those levels. */
INLINE candidate try_scale(const search_tile *tile, int first, const search_grid *grid,
                           grid_kind kind, lanes scale) {
    const moments m = measure(tile, first, grid, kind, (candidate){.scale = scale});
    const lanes stretch = m.rq / m.qq;
    return (candidate){scale + scale * stretch, all(0), scale * scale * (m.rr - stretch * m.rq)};
}

INLINE candidate fit_scale(const search_tile *tile, int first, const search_grid *grid,
                           grid_kind kind, lanes extreme) {
    candidate best = {extreme / (float)grid->lowest, all(0), all(INFINITY)};
    for (int i = 0; i < grid->n_slacks; i++) {
        const float slack = grid->first_slack + (float)i * grid->slack_step;
        keep_better(&best,
                    try_scale(tile, first, grid, kind, extreme / ((float)grid->lowest + slack)));
        if (kind == TABULATED) /* its two sides differ throughout, so either may fit better */
            keep_better(&best, try_scale(tile, first, grid, kind,
                                         extreme / ((float)grid->highest - slack)));
    }
    return best;
}

/* `total` is the sum of the emphasis. Offsets that are multiples of a unit cannot be negative. */
INLINE candidate fit_range(const search_tile *tile, int first, const search_grid *grid, lanes low,
                           lanes high, lanes total) {
    const lanes least_offset = all(grid->block_groups > 1 ? 0 : -INFINITY);
    low = lesser(low, -least_offset);
    candidate best = {(high - low) / (float)grid->highest, -low, all(INFINITY)};
    for (int i = 0; i < grid->n_slacks; i++)
        for (int j = 0; j < grid->n_slacks; j++) {
            const float below = grid->first_slack + (float)i * grid->slack_step;
            const float above = grid->first_slack + (float)j * grid->slack_step;
            const lanes scale = (high - low) / ((float)grid->highest - below - above);
            const candidate c = {.scale = scale, .offset = scale * below - low};
            const moments m = measure(tile, first, grid, SHIFTED, c);

            const lanes spread = total * m.qq - m.q * m.q;
            const lanes free_shift = (m.qq * m.r - m.q * m.rq) / spread;
            const lanes shift = lesser(free_shift, (c.offset - least_offset) / scale);
            const lanes stretch = (m.rq - shift * m.q) / m.qq;
            const lanes error =
                m.rr - stretch * (m.rq - shift * m.q) + shift * (shift * total - 2 * m.r);
            const integers is_sound = spread > 1e-3F * total * total;
            keep_better(&best, (candidate){scale + scale * stretch, c.offset - scale * shift,
                                           choose(is_sound, scale * scale * error, all(INFINITY))});
        }
    return best;
}

/* Large weights count for more, or the search would clip them and shrink the whole product. */
INLINE lanes emphasize(search_tile *tile, int first, int n_weights) {
    lanes squares = all(1e-30F), total = all(0);
    for (int i = 0; i < n_weights; i++)
        squares += AT(tile->values[i]) * AT(tile->values[i]);
    const lanes per_square = (float)n_weights / squares;
    for (int i = 0; i < n_weights; i++) {
        AT(tile->emphasis[i]) *= root(1 + AT(tile->values[i]) * AT(tile->values[i]) * per_square);
        total += AT(tile->emphasis[i]);
    }
    return total;
}

static void fit(search_tile *tile, const search_grid *grid) {
    for (int first = 0; first < TILE_GROUPS; first += LANES) {
        const lanes total = emphasize(tile, first, grid->group_weights);
        lanes low = AT(tile->values[0]), high = low;
        for (int i = 1; i < grid->group_weights; i++) {
            low = lesser(low, AT(tile->values[i]));
            high = greater(high, AT(tile->values[i]));
        }
        const lanes extreme = choose(high > -low, high, low);
        const candidate best = grid->has_offset ? fit_range(tile, first, grid, low, high, total)
                               : grid->table    ? fit_scale(tile, first, grid, TABULATED, extreme)
                                                : fit_scale(tile, first, grid, CENTRED, extreme);
        AT(tile->scale) = best.scale;
        AT(tile->offset) = best.offset;
    }
}

/* The best multiples near the fitted scale and offset. */
INLINE candidate search_multiples(const search_tile *tile, int first, const search_grid *grid,
                                  grid_kind kind) {
    const int low = grid->lowest_multiple, high = grid->highest_multiple;
    const int offset_reach = kind == SHIFTED ? 1 : 0;
    const lanes scale_unit = AT(tile->scale_unit), offset_unit = AT(tile->offset_unit);
    const lanes ideal = AT(tile->scale) * reciprocal(scale_unit);
    const lanes per_offset = reciprocal(offset_unit);
    candidate best = {round_between(ideal, low, high),
                      round_between(AT(tile->offset) * per_offset, 0, high), all(INFINITY)};
    for (int i = -2; i <= 2; i++) {
        const lanes s = round_between(ideal + (float)i, low, high), scale = s * scale_unit;
        /* This offset keeps the middle level where the fit put it. */
        const lanes centred =
            AT(tile->offset) + (scale - AT(tile->scale)) * (0.5F * (float)grid->highest);
        for (int j = -offset_reach; j <= offset_reach; j++) {
            const lanes m = round_between(centred * per_offset + (float)j, 0, high);
            const candidate c = {.scale = scale, .offset = m * offset_unit};
            const lanes error = scale * scale * measure(tile, first, grid, kind, c).rr;
            /* A scale of zero has no levels to count errors in: it stands only if it is nearest. */
            const lanes of_zero = choose(magnitude(ideal) < 0.5F, all(0), all(INFINITY));
            keep_better(&best, (candidate){s, m, choose(scale == 0, of_zero, error)});
        }
    }
    return best;
}

INLINE void settle_lanes(search_tile *tile, int first, const search_grid *grid, grid_kind kind) {
    const candidate multiples = grid->block_groups > 1
                                    ? search_multiples(tile, first, grid, kind)
                                    : (candidate){.scale = all(1), .offset = all(1)};
    *(integers *)(tile->scale_multiple + first) =
        __builtin_convertvector(multiples.scale, integers);
    *(integers *)(tile->offset_multiple + first) =
        __builtin_convertvector(multiples.offset, integers);
    const lanes inverse = reciprocal(multiples.scale * AT(tile->scale_unit));
    const lanes offset = multiples.offset * AT(tile->offset_unit);
    for (int i = 0; i < grid->group_weights; i++) {
        const lanes exact = (AT(tile->values[i]) + offset) * inverse;
        integers codes = {0};
        for (int code = 1; kind == TABULATED && code < 16; code++)
            codes -= exact >= boundary_below(grid, code);
        if (kind != TABULATED)
            codes =
                __builtin_convertvector(nearest_level(exact, grid, kind), integers) - grid->lowest;
        *(integers *)(tile->codes[i] + first) = codes;
    }
}

static void settle(search_tile *tile, const search_grid *grid) {
    for (int first = 0; first < TILE_GROUPS; first += LANES)
        if (grid->has_offset)
            settle_lanes(tile, first, grid, SHIFTED);
        else if (grid->table)
            settle_lanes(tile, first, grid, TABULATED);
        else
            settle_lanes(tile, first, grid, CENTRED);
}

const search_kernels KERNELS = {fit, settle};
