/* The constants were measured on an H100. */
#include "backend/cuda/products/product_layout.cuh"

namespace {

/* The driver takes a little for each block. */
int half_room(const Device &device) {
    return device.shared_limit / 2 - (1 << 10);
}

} // namespace

bool ProductLayout::fits(const Device &device, int n_row_stages, int n_weight_stages) {
    row_stages = n_row_stages, weight_stages = n_weight_stages;
    weights_at = row_stages * rows * TILE_ROW_BYTES;
    scales_at = weights_at + weight_stages * n_groups * GROUP_WARPS * slot_bytes;
    barriers_at = scales_at + row_stages * rows * (int)sizeof(RowTarget);
    shared_bytes = barriers_at + (int)sizeof(ProductBarriers);
    return shared_bytes <= device.shared_limit;
}

int ProductLayout::count_columns(const ProductPart &part) const {
    return CEIL_DIV(part.weights->n_strips, n_groups * GROUP_WARPS / (part.gated ? 2 : 1));
}

int ProductLayout::count_items(const ProductPart &part) const {
    return count_columns(part) * (part.groups.blocks ? part.groups.n_blocks
                                                     : CEIL_DIV(part.n_rows, rows) * part.n_planes);
}

/* Tiles of under four bits take longer to decode than to read, which a second block hides. Each
 * needs room for three stages of rows and two of weights. */
int ProductLayout::blocks_per_multiprocessor(const Device &device) const {
    ProductLayout trial = *this;
    const bool fit = trial.fits(device, 3, 2) && trial.shared_bytes <= half_room(device);
    return rows == ROW_STEP && slot_bytes < 4 * PLANE_BYTES && fit ? 2 : 1;
}

/* In cycles. A tile takes as long as the slowest of all warps' instructions, one warp's chain of
 * them, and the way from the L2 cache. */
double ProductLayout::estimate(const Device &device, const Product &p) const {
    const bool by_wgmma = cores == Cores::WGMMA;
    const int bytes = rows * TILE_ROW_BYTES + n_groups * GROUP_WARPS * slot_bytes;
    const int all = n_groups * (by_wgmma ? 400 + 7 * rows : 16 * rows);
    const int chain = by_wgmma                ? 900 + 7 * rows
                      : rows <= FEW_ITEM_ROWS ? 800 + 8 * rows
                                              : 1100 + 16 * rows;
    const int per_tile = std::max({all, chain, bytes / (by_wgmma ? 44 : 28)});
    const int per_item = p.parts[0].weights->n_tiles * per_tile + 200 + 8 * rows;
    int n_items = 0;
    for (int i = 0; i < p.n_parts; i++)
        n_items += count_items(p.parts[i]);
    const int n_waves = CEIL_DIV(n_items, device.n_multiprocessors);
    return (double)n_waves * per_item;
}

/* The smallest shape fits every card. */
void ProductLayout::choose_shape(const Device &device, const Product &p) {
    ProductLayout trial = *this;
    const int fewest_rows = MAX(p.item_rows, ROW_STEP),
              most_rows = p.item_rows ? p.item_rows : most_item_rows(cores);
    rows = fewest_rows, n_groups = 1;
    double least = INFINITY;
    for (trial.n_groups = MOST_GROUPS; trial.n_groups > 0; trial.n_groups--)
        for (const int trial_rows : ITEM_ROWS) {
            trial.rows = trial_rows;
            if (trial_rows < fewest_rows || trial_rows > most_rows || !trial.fits(device, 2, 1))
                continue;
            if (const double cycles = trial.estimate(device, p); cycles < least)
                least = cycles, rows = trial.rows, n_groups = trial.n_groups;
        }
    /* mma is faster for up to 16 rows, and most experts fill less than half of an item. */
    if (rows <= (p.item_rows ? FEW_ITEM_ROWS : ROW_STEP))
        cores = Cores::MMA;
}

/* With few rows, a neighbouring kernel's blocks need a little shared memory too. */
void ProductLayout::grow_rings(const Device &device) {
    const int room = n_blocks > device.n_multiprocessors
                         ? half_room(device)
                         : device.shared_limit - (rows <= FEW_ITEM_ROWS ? 20 << 10 : 0);
    const auto grows = [&](int n_row_stages, int n_weight_stages) {
        ProductLayout trial = *this;
        if (trial.fits(device, n_row_stages, n_weight_stages) && trial.shared_bytes <= room)
            *this = trial;
    };
    fits(device, 2, 1);
    if (rows > 64)
        grows(3, 1); /* This gains more than a second stage of weights. */
    for (int n = 2; n <= MOST_WEIGHT_STAGES; n++) {
        if (n > row_stages && n <= MOST_ROW_STAGES)
            grows(n, weight_stages);
        grows(row_stages, n);
    }
}

ProductLayout::ProductLayout(const Device &device, Product &p, Cores which) : ProductLayout() {
    cores = which;
    for (int i = 0; i < p.n_parts; i++)
        for (const Weights &w : p.parts[i].weights)
            slot_bytes = MAX(slot_bytes, w.bytes_per_tile);
    choose_shape(device, p);
    int n_items = 0;
    for (int i = 0; i < p.n_parts; i++) {
        ProductPart &part = p.parts[i];
        part.n_columns = count_columns(part), part.n_items = count_items(part);
        n_items += part.n_items;
    }
    n_blocks = MIN(n_items, device.n_multiprocessors * blocks_per_multiprocessor(device));
    grow_rings(device);

    /* It is the routed experts, if there are any. */
    const ProductPart &last = p.parts[p.n_parts - 1];
    const bool is_read_once =
        last.groups.blocks ? rows < most_item_rows(which) : last.n_rows <= rows;
    copies = {device.overlaps, is_read_once ? READ_ONCE : READ_AGAIN};
    lets_next_start = rows <= FEW_ITEM_ROWS || n_blocks >= device.n_multiprocessors;
}

int expert_item_rows(const Device &device, Cores cores, int average_rows, int bytes_per_tile) {
    ProductLayout layout = ProductLayout();
    layout.cores = cores, layout.n_groups = MOST_GROUPS, layout.slot_bytes = bytes_per_tile;
    int wanted = MIN(2 * average_rows + 8, most_item_rows(cores)), best = ROW_STEP;
    if (cores == Cores::MMA && average_rows <= FEW_ITEM_ROWS / 2)
        wanted = MIN(wanted, FEW_ITEM_ROWS);
    for (const int rows : ITEM_ROWS)
        if (layout.rows = rows; best < wanted && layout.fits(device, 2, 1))
            best = rows;
    return best;
}
