/* The constants were measured on an H100. */
#include "backend/cuda/products/strip_layout.cuh"

namespace {

constexpr int RESERVED_SHARED = 3 << 10; /* a block's static variables, and the driver's */
constexpr int WAVE_WARPS = 16;           /* half of a multiprocessor's registers */
constexpr int MANY_TILES = 256;          /* of a block: then its neighbours in time hardly matter */
constexpr int MOST_DEPTH = 4;
constexpr int ALIGNMENT = 128; /* of the queues */

int whole_room(const Device &device) {
    return device.shared_limit - RESERVED_SHARED;
}

/* Among many rows, the host cannot tell how many groups the routes make. Smaller blocks then run in
 * several waves. */
bool runs_in_waves(const Device &device, const StripWork &work) {
    return work.n_rows * work.n_slots > device.n_multiprocessors / 4;
}

/* Blocks of more than half the registers cannot pile up on one multiprocessor, and those of 20 or
 * 24 warps still leave room for a small kernel before or after. */
int wanted_warps(const StripWork &work, int block_tiles) {
    if (block_tiles > MANY_TILES)
        return MOST_STRIP_WARPS;
    return work.in_pairs ? 8 : block_tiles > 20 && block_tiles <= 32 ? 24 : 20;
}

} // namespace

void StripLayout::place_rows(const StripWork &work, int rows) {
    group_rows = rows;
    for (row_bits = 1; 1 << row_bits < rows;)
        row_bits++;
    row_bytes = work.n_tiles * TILE_COLUMNS * sizeof(Half) + 16; /* rows start in different banks */
    extra_at = rows * row_bytes;
    scales_at = extra_at + rows * work.extra_row_bytes;
    sums_at = scales_at + (work.n_tiles * sizeof(float2) << row_bits);
}

/* The sums get at most a quarter of what the rows leave, unless one strip needs more. */
void StripLayout::place_sums(const StripWork &work, int room) {
    const int strip_bytes = work.n_matrices * work.n_tiles * STRIP_ROWS * sizeof(float) << row_bits;
    const int n_rounds = CEIL_DIV(strips_per_block, MAX((room - sums_at) / 4 / strip_bytes, 1));
    strips_per_round = CEIL_DIV(strips_per_block, n_rounds);
    shared_bytes = arrivals_at = sums_at + strips_per_round * strip_bytes;
}

/* Returns how many tiles there is room for. */
int StripLayout::place_queues(const StripWork &work, int room, int n_warps) {
    place_sums(work, room);
    slot_bytes = work.bytes_per_tile;
    const int n_slots = (room - arrivals_at - ALIGNMENT) / (slot_bytes + (int)sizeof(Arrival<32>));
    const int block_tiles = strips_per_block * work.n_tiles * work.n_matrices;
    n_multipliers = MAX(MIN(MIN(n_warps, block_tiles), n_slots) / work.n_matrices, 1);
    n_multipliers *= work.n_matrices;
    depth = MIN(MIN(CEIL_DIV(block_tiles, n_multipliers), n_slots / n_multipliers), MOST_DEPTH);
    slots_at = ROUND_UP(arrivals_at + n_multipliers * depth * sizeof(Arrival<32>), ALIGNMENT);
    shared_bytes = slots_at + n_multipliers * depth * slot_bytes;
    return n_slots;
}

StripLayout::StripLayout(const Device &device, const StripWork &work) : n_tiles(work.n_tiles) {
    const int whole = whole_room(device), half = whole > 128 << 10 ? whole / 2 : whole;
    const bool waves = runs_in_waves(device, work);
    place_rows(work, MIN(work.n_rows, GROUP_ROWS));
    /* Each group decodes the weights again, so rows get all that the sums and queues can spare. */
    const int rows_room = waves ? half / 2 : whole / 8 * (work.n_matrices == 1 ? 5 : 4);
    while (group_rows > 1 && sums_at > rows_room)
        place_rows(work, group_rows - 1);
    const int n_all_groups = n_groups(work.n_rows) * work.n_planes + work.n_rows * work.n_slots;
    const int n_places = device.n_multiprocessors * (waves ? 4 : 1);
    strips_per_block = CEIL_DIV(MAX(work.n_strips, 1), MAX(n_places / MAX(n_all_groups, 1), 1));
    copies = {device.overlaps, work.n_slots || work.n_rows <= group_rows ? READ_ONCE : READ_AGAIN};

    const int block_tiles = strips_per_block * work.n_tiles * work.n_matrices;
    const int busy_warps = MAX(block_tiles, group_rows * work.n_tiles);
    const auto warps = [&](int wanted) { return MAX(MIN(wanted, busy_warps), work.least_warps); };
    if (work.may_hold && busy_warps <= MOST_HOLDING_WARPS) {
        place_sums(work, whole);
        depth = 0, n_multipliers = warps(busy_warps), n_threads = 32 * n_multipliers;
        return;
    }

    /* A block that keeps to half of the shared memory lets another fetch weights meanwhile. */
    int n_warps = warps(waves ? WAVE_WARPS : wanted_warps(work, block_tiles));
    const bool shares = waves || (work.in_pairs && block_tiles <= MANY_TILES);
    if (place_queues(work, half, n_warps) < (shares ? n_warps : block_tiles))
        place_queues(work, whole, n_warps);
    n_threads = 32 * n_warps;
}

int most_decode_inputs(const Device &device, int n_matrices) {
    const int queues = n_matrices * (HalfTile::BYTES + 2 * ALIGNMENT);
    const int per_tile =
        TILE_COLUMNS * sizeof(Half) + 2 * (2 + n_matrices * STRIP_ROWS) * sizeof(float);
    return (whole_room(device) - queues) / per_tile * TILE_COLUMNS;
}
