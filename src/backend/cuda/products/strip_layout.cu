/* The constants were measured on an H100. */
#include "backend/cuda/products/strip_layout.cuh"

namespace {

/* A block's static variables and the driver's take this. */
constexpr int RESERVED_SHARED = 3 << 10;
constexpr int HALF_WARPS = 16;                  /* With queues, they take half of the registers. */
constexpr int FEW_TILES = 64, MANY_TILES = 256; /* These are the tiles of a block. */
constexpr int MOST_DEPTH = 4, MOST_GATE_UP_DEPTH = 3;
constexpr int ALIGNMENT = 128; /* The queues need it. */

int whole_room(const Device &device) {
    return device.shared_limit - RESERVED_SHARED;
}

/* With many rows, the host cannot tell how many groups the routes will make. It then launches
 * smaller blocks, which run in several waves. */
bool runs_in_waves(const Device &device, const StripWork &work) {
    return work.n_rows * work.n_slots > device.n_multiprocessors / 4;
}

/* Up to 20 warps leave registers for a small kernel before or after. Other numbers pay in a long
 * kernel, or where they share out the tiles more evenly. */
int wanted_warps(const StripWork &work, int block_tiles) {
    if (work.queue_warps)
        return work.queue_warps;
    if (block_tiles > MANY_TILES)
        return 24;
    if (work.n_matrices > 1)
        return block_tiles <= FEW_TILES ? 12 : HALF_WARPS;
    if (block_tiles <= FEW_TILES)
        return CEIL_DIV(block_tiles, 24) < CEIL_DIV(block_tiles, 20) ? 24 : 20;
    return block_tiles > 2 * FEW_TILES && block_tiles % HALF_WARPS == 0 ? HALF_WARPS : 20;
}

} // namespace

void StripLayout::place_rows(const StripWork &work, int rows) {
    group_rows = rows;
    for (row_bits = 0; 1 << row_bits < rows;)
        row_bits++;
    /* Rows start in different banks. */
    row_bytes = work.n_tiles * TILE_COLUMNS * sizeof(Half) + 16;
    extra_at = rows * row_bytes;
    scales_at = extra_at + rows * work.extra_row_bytes;
    const int n_quads = CEIL_DIV(work.n_tiles, QUAD);
    row_scale_floats = n_quads * 2 * QUAD;
    quad_floats = work.n_matrices * STRIP_ROWS * QUAD << row_bits;
    strip_floats = work.adds_tiles ? n_quads * quad_floats : 0;
    sums_at = scales_at + rows * row_scale_floats * sizeof(float);
}

/* The sums get at most a quarter of what the rows leave, unless one strip needs more. */
void StripLayout::place_sums(int room) {
    const int strip_bytes = strip_floats * sizeof(float);
    const int most_strips = (room - sums_at) / 4 / MAX(strip_bytes, 1);
    const int n_rounds = CEIL_DIV(strips_per_block, MAX(most_strips, 1));
    strips_per_round = CEIL_DIV(strips_per_block, n_rounds);
    shared_bytes = arrivals_at = sums_at + strips_per_round * strip_bytes;
}

/* Returns how many tiles there is room for. */
int StripLayout::place_queues(const StripWork &work, int room, int n_warps) {
    place_sums(room);
    slot_bytes = work.bytes_per_tile;
    const int n_slots = (room - arrivals_at - ALIGNMENT) / (slot_bytes + (int)sizeof(Arrival<32>));
    const int block_tiles = strips_per_block * work.n_tiles * work.n_matrices;
    n_multipliers = MAX(MIN(MIN(n_warps, block_tiles), n_slots) / work.n_matrices, 1);
    n_multipliers *= work.n_matrices;
    const int most_depth = work.n_matrices > 1 ? MOST_GATE_UP_DEPTH : MOST_DEPTH;
    depth = MIN(MIN(CEIL_DIV(block_tiles, n_multipliers), n_slots / n_multipliers), most_depth);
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
    strips_per_block = MAX(strips_per_block, work.least_strips);
    copies = {device.overlaps, work.n_slots || work.n_rows <= group_rows ? READ_ONCE : READ_AGAIN};

    const int block_tiles = strips_per_block * work.n_tiles * work.n_matrices;
    const int n_input_tiles = group_rows * work.n_tiles;
    const auto warps = [&](int wanted) {
        return MAX(MIN(wanted, MAX(block_tiles, n_input_tiles)), work.least_warps);
    };
    if (block_tiles <= work.most_holding_warps && n_input_tiles <= 2 * HALF_WARPS) {
        strips_per_round = strips_per_block;
        shared_bytes = sums_at + strips_per_block * strip_floats * sizeof(float);
        depth = early_depth = 0;
        n_multipliers = warps(MAX(block_tiles, HALF_WARPS)), n_threads = 32 * n_multipliers;
        return;
    }

    /* A block that keeps to half of the shared memory lets another fetch weights meanwhile. */
    const int n_warps = warps(waves ? HALF_WARPS : wanted_warps(work, block_tiles));
    if (place_queues(work, half, n_warps) < (waves ? n_warps : block_tiles))
        place_queues(work, whole, n_warps);
    n_threads = 32 * n_warps, early_depth = MIN(depth, work.early_depth);

    /* Blocks start as the previous kernel's end, so two could land on a multiprocessor that falls
     * free early, and double the time. More than half of its registers or memory prevents that. */
    if (!waves && n_warps <= HALF_WARPS && block_tiles > n_warps && half < whole)
        shared_bytes = MAX(shared_bytes, half + RESERVED_SHARED);
}

int most_decode_inputs(const Device &device, int n_matrices) {
    const int queues = n_matrices * (HalfTile::BYTES + 2 * ALIGNMENT);
    const int per_tile =
        TILE_COLUMNS * sizeof(Half) + 2 * (2 + n_matrices * STRIP_ROWS) * sizeof(float);
    return (whole_room(device) - queues) / per_tile * TILE_COLUMNS;
}
