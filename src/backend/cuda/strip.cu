/* How a decode product is laid out. The constants were measured on an H100. */
#include "backend/cuda/strip.cuh"

namespace {

/* A light product takes at most half of each multiprocessor, and its successor gets ready in the
 * rest. Any other gains more from having all the warps. */
constexpr int HALF_WARPS = MOST_STRIP_THREADS / 64;
constexpr size_t LIGHT_TILES = 18;       /* for each multiprocessor */
constexpr int RESERVED_SHARED = 3 << 10; /* a block's static variables, and the driver's */

struct Spread {
    int n_warps, strips_per_block;
};

/* One block for each multiprocessor. Among many rows, though, the host cannot tell how many groups
 * the routes make: smaller blocks then run in several waves. */
Spread spread(const Device &device, const StripWork &work, int n_strips, int n_groups) {
    const int n_places = device.n_multiprocessors;
    const auto strips_among = [&](int n_blocks) {
        return CEIL_DIV(n_strips, MAX(n_blocks / n_groups, 1));
    };
    if (work.n_slots && n_groups > n_places / 4)
        return {HALF_WARPS, strips_among(4 * n_places)};
    const size_t n_tiles = (size_t)n_groups * n_strips * work.n_tiles * work.n_matrices;
    return {n_tiles > LIGHT_TILES * n_places ? 2 * HALF_WARPS : work.light_warps,
            strips_among(n_places)};
}

} // namespace

StripLayout::StripLayout(const Device &device, const StripWork &work) : n_tiles(work.n_tiles) {
    /* The parts are those that give each warp one when there is a single row. */
    const Spread single = spread(device, work, work.n_strips, work.n_planes + work.n_slots);
    const int most_parts = single.n_warps / (single.strips_per_block * work.n_matrices);
    tiles_per_part = CEIL_DIV(work.n_tiles, MAX(most_parts, 1));
    n_parts = CEIL_DIV(work.n_tiles, tiles_per_part);

    const auto spread_for = [&](int rows) {
        const int n_groups = CEIL_DIV(work.n_rows, rows);
        return spread(device, work, work.n_strips + work.n_extra_strips,
                      n_groups * work.n_planes + work.n_rows * work.n_slots);
    };
    const auto room_for = [&](const Spread &s) {
        const int whole = device.shared_limit - RESERVED_SHARED;
        return s.n_warps <= HALF_WARPS && whole > 128 << 10 ? whole / 2 : whole;
    };
    row_bytes = work.n_tiles * TILE_COLUMNS * sizeof(Half) + 16; /* rows start in different banks */
    group_rows = MIN(work.n_rows, GROUP_ROWS);
    while (group_rows > 1 && group_rows * row_bytes > room_for(spread_for(group_rows)) * 3 / 4)
        group_rows--;
    for (row_bits = 0; 1 << row_bits < group_rows;)
        row_bits++;
    const Spread s = spread_for(group_rows);

    extra_at = group_rows * row_bytes;
    backs_at = extra_at + group_rows * work.extra_row_bytes;
    squares_at = backs_at + work.n_tiles * GROUP_ROWS * sizeof(float);
    sums_at = squares_at + (work.n_tiles + 1) * GROUP_ROWS * sizeof(float);
    const int parts_per_strip = work.n_matrices * n_parts.value;
    const int strip_bytes = parts_per_strip * group_rows * STRIP_ROWS * sizeof(float);
    const int most_strips = MAX((room_for(s) - sums_at) / strip_bytes, 1);
    strips_per_block = CEIL_DIV(s.strips_per_block, CEIL_DIV(s.strips_per_block, most_strips));
    shared_bytes = sums_at + strips_per_block * strip_bytes;

    const int block_parts = strips_per_block * parts_per_strip;
    const int busy_warps = MAX(block_parts, CEIL_DIV(group_rows * work.n_tiles, 2));
    n_threads = 32 * ROUND_UP(MIN(s.n_warps, busy_warps), work.warp_multiple);
    const int with_decoded = shared_bytes + block_parts * DecodedTile::BYTES;
    const bool decodes = work.n_matrices == 1 && !work.n_slots && tiles_per_part == 1 &&
                         block_parts <= s.n_warps && with_decoded <= room_for(s);
    decoded_at = decodes ? shared_bytes : 0;
    shared_bytes = decodes ? with_decoded : shared_bytes;

    policy = (work.n_slots || work.n_rows <= group_rows) ? READ_ONCE : READ_AGAIN;
}
